"""What the tests of faults share: ways to run gputop on a simulated machine, and what every snapshot must hold to."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path

import msgspec
import psutil
import pytest

from gputop.codec import decode
from gputop.host.namespace import in_pid_namespace
from gputop.model import Snapshot
from gputop.sampler.facts import FACT_SOURCES
from tests.conftest import GPUTOP, ROOT

REASONS = {"unsupported", "denied", "warming_up", "invalid", "timeout", "error"}
_NOT_READINGS = {"index", "age_s", "cuda_visible", "cuda_index", "owner", "job", "rank", "local_rank", "mig_index",
                 "unidentified", "missing", "verdict", "warnings", "events", "full_in_s",
                 *(source.field for source in FACT_SOURCES)}  # fmt: skip

names_processes = pytest.mark.skipif(
    in_pid_namespace(), reason="in a PID namespace only a process with a real GPU device open is named"
)


def leaves(entry, prefix=""):
    """The readings of a GPU, slice or process in its JSON form, by dotted path."""
    found = {}
    for key, value in entry.items():
        if isinstance(value, dict) and key not in _NOT_READINGS:
            found |= leaves(value, f"{key}.")
        elif key not in _NOT_READINGS and not (key in ("processes", "mig") and value is not None):
            found[prefix + key] = value
    return found


def reason(entry, path):
    return entry["missing"].get(path) or entry["missing"].get(path.partition(".")[0])


@cache
def _validator():
    import jsonschema

    return jsonschema.Draft202012Validator(msgspec.json.schema(Snapshot))


def sound(line, schema=True, unread=()):
    """Parse a snapshot, and check that it is valid and that just its null readings have reasons."""
    decode(line)
    snapshot = json.loads(line, parse_constant=pytest.fail)
    if schema:
        _validator().validate(snapshot)
    for gpu in snapshot["gpus"]:
        for entry in (gpu, *gpu["mig"], *(gpu["processes"] or ())):
            for path, value in leaves(entry).items():
                if value is None:
                    assert reason(entry, path) in REASONS or ("pid" in entry and path in unread), (
                        f"{path} is null without a reason"
                    )
                else:
                    assert path not in entry["missing"], f"{path} has both a value and a reason"
    return snapshot


def once(rig, *words, env=None):
    result = rig.run([*GPUTOP, "--json", *words], env=env)
    assert (result.rc, result.stderr) == (0, b"")
    return sound(result.stdout)


def helper(rig, module, *words, timeout=120):
    """Run a module of tests/ in a process of its own, where the simulated driver is the one that loads."""
    result = rig.run([sys.executable, "-m", f"tests.{module}", *words], timeout, {"PYTHONPATH": str(ROOT)})
    assert result.rc == 0, result.stderr.decode()
    return result.stdout.splitlines()


def set_scenario(text):
    """For a helper, which has no Rig. Rewriting the file in place would wait for the disk."""
    path = Path(os.environ["FAKE_NVML_SCENARIO"])
    path.unlink()
    path.write_text(text)
    os.utime(path, ns=(time.time_ns(),) * 2)


def statuses(snapshot):
    return [gpu["status"] for gpu in snapshot["gpus"]]


def codes(entries):
    return [entry["code"] for entry in entries]


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Stream:
    """`gputop --json --stream`, read as it comes."""

    def __init__(self, rig, *words, command=GPUTOP, env=None):
        words = [*command, "--json", "--stream", "--interval", "0.2", "--driver-timeout", "1", *words]
        pipe = subprocess.PIPE
        self.popen = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=rig.env(**env or {})
        )
        self.process = psutil.Process(self.popen.pid)
        self._lines = queue.SimpleQueue()
        threading.Thread(target=lambda: [*map(self._lines.put, self.popen.stdout), self._lines.put(b"")]).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.popen.kill()
        self.errors = self.popen.stderr.read().decode()
        self.popen.stderr.close()
        self.popen.wait()

    def next(self):
        line = self._lines.get(timeout=30)
        assert line, "the stream ended"
        return sound(line, schema=False)

    def until(self, condition):
        deadline = time.monotonic() + 40
        while not condition(snapshot := self.next()):
            assert time.monotonic() < deadline, f"it never came true; the last snapshot was {snapshot}"
        return snapshot

    def until_statuses(self, *wanted):
        return self.until(lambda snapshot: statuses(snapshot) == list(wanted))

    def sampler(self):
        (child,) = filter(is_running, self.process.children())
        return child


def patched(statements):
    """The command, with these statements run first."""
    return [sys.executable, "-c", f"import sys; {statements}; from gputop.cli import main; sys.exit(main())"]


def unused_pid():
    return int(Path("/proc/sys/kernel/pid_max").read_text()) + os.getpid() % 1000
