"""Makes what gputop prints, without what differs from one run or host to the next."""

import argparse
import io
import json
import os
import re
import subprocess
import time
import urllib.request
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import msgspec

import gputop
from gputop.cli import main, run, why
from gputop.cuda.trace.model import Trace
from gputop.run.report import RunReport
from gputop.sources.replay import Replay
from gputop.why.answer import JobAnswer, WhyAnswer
from tests.conftest import GPUTOP, ROOT
from tests.support.streams import wait_until

INPUTS = Path(__file__).with_name("inputs")
_FIRST_PID = 4000
_TIME = "2027-01-15T08:00:00.000Z"
_STEADY_HOST = {"name": "node", "cpu_pct": 12.0, "memory_used_bytes": 2**35, "memory_total_bytes": 2**37,
                "monotonic_s": 1000.0, "boot_id": "boot"}  # fmt: skip
_STEADY_PROCESS = {"user": "ann", "cpu_pct": 0.0, "host_memory_bytes": 2**20, "start_time": _TIME, "start_id": 1,
                   "run_time_s": 1.0, "state": "S", "owner": None}  # fmt: skip
_STEADY_ANYWHERE = {"time": _TIME, "age_s": 0.0, "window_s": 0.1, "observed_s": 0.1, "idle_s": 0.0}


@contextmanager
def fixed_surroundings():
    """The repository's root as the folder, UTC, and no settings."""
    folder = os.getcwd()
    os.chdir(ROOT)
    try:
        with TemporaryDirectory() as home, mock.patch.dict(os.environ, HOME=home, TZ="UTC", LANG="C.UTF-8", clear=True):
            time.tzset()
            yield
    finally:
        time.tzset()
        os.chdir(folder)


@contextmanager
def _captured(columns=None):
    """Gives a function that returns stdout, and then stderr."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    width = {"COLUMNS": str(columns)} if columns else {}
    with redirect_stdout(out), redirect_stderr(err), mock.patch.dict(os.environ, width):
        yield lambda: (out.buffer.getvalue() + err.buffer.getvalue()).decode()


def printed(words, columns=None):
    """By a command that needs no driver."""
    with _captured(columns) as text:
        try:
            code = main(words.split())
        except SystemExit as leaving:
            code = leaving.code
    return text() + (f"[exit {code}]\n" if code else "")


def transcript(*commands, columns=None):
    return "\n".join(f"$ gputop {words}\n{printed(words, columns)}" for words in commands)


def printed_on(rig, words):
    result = rig.run([*GPUTOP, *words.split()])
    return (result.stdout + result.stderr).decode() + (f"[exit {result.rc}]\n" if result.rc else "")


def steady_snapshot(rig, words="--json"):
    """The JSON of a simulated machine, with fixed values for its host, its PIDs and its times."""

    def steady(value):
        if isinstance(value, list):
            return [steady(each) for each in value]
        if not isinstance(value, dict):
            return value
        fixed = _STEADY_ANYWHERE | (_STEADY_PROCESS if "start_id" in value else {})
        if value.get("pid") in rig.pids:
            fixed["pid"] = _FIRST_PID + rig.pids.index(value["pid"])
        return {key: fixed[key] if key in fixed and each is not None else steady(each) for key, each in value.items()}

    snapshot = steady(json.loads(rig.run([*GPUTOP, *words.split()]).stdout))
    snapshot["host"] |= _STEADY_HOST
    del snapshot["usage"]  # it names this user and container
    return json.dumps(snapshot) + "\n"


def metrics(path):
    """Of a recording that holds one snapshot."""
    command = [*GPUTOP, "serve", "--listen", "0", "--replay", path]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = server.stderr.readline().split()[-1]

            def once_it_has_a_gpu():
                with opener.open(url, timeout=30) as response:
                    text = response.read().decode()
                return 'uuid="' in text and text

            return _without_version(wait_until(once_it_has_a_gpu))
        finally:
            server.kill()


def _without_version(text):
    return text.replace(gputop.__version__, re.sub(r"\d", "0", gputop.__version__))


class _StoppedReplay(Replay):
    """The screen gets the history from it, and the snapshot to show from the test."""

    def __iter__(self):
        return iter(())


@contextmanager
def replay_screen(open_screen, path, tick, **options):
    """The screen, at that tick of a recording."""
    with closing(Replay(path, paced=False)) as recording:
        snapshots = list(recording)[: tick + 1]
    with closing(_StoppedReplay(path)) as source:
        screen = open_screen(source=source, **options)
        wait_until(lambda: source.indexed)
        screen.show(*snapshots)
        yield screen


def page(screen, size, *keys):
    screen.text(size)
    screen.press(*keys)
    heading = " ".join([f"{size[0]}x{size[1]}", *keys])
    return f"=== {heading}\n{_without_version(screen.text())}\n"


def run_text(path, ascii_only=False):
    """What `gputop run` printed for the job of a saved report."""
    saved = json.loads(Path(path).read_bytes())
    trace = msgspec.convert(saved["trace"], Trace | None)
    answer = msgspec.convert(saved["why"], JobAnswer | None)
    with _captured() as text:
        run._show(msgspec.convert(saved, RunReport), trace, answer, ascii_only)
    return text()


def why_text(path, columns=None, ascii_only=False):
    """What `gputop why` prints for a saved answer."""
    answer = msgspec.json.decode(Path(path).read_bytes(), type=WhyAnswer)
    with _captured(columns) as text:
        why._print(answer, argparse.Namespace(json=False, ascii=ascii_only))
    return text()
