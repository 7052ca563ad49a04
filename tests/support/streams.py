"""Made-up snapshots in files, and the command line run on them."""

import queue
import threading
import time
from typing import NamedTuple

import pytest

from gputop.cli import main
from gputop.codec import encode
from gputop.model import Gpu, Host, Snapshot, format_time

START = 1_800_000_000


def snapshot(second=0, host="node", gpus=None, **fields):
    gpus = [Gpu(0, "GPU-0", util_pct=second % 101)] if gpus is None else gpus
    host = Host(host) if isinstance(host, str) else host
    return Snapshot(schema=1, time=format_time(START + second), host=host, gpus=tuple(gpus), **fields)


def lines(snapshots):
    return b"".join(encode(each) + b"\n" for each in snapshots)


def seconds(snapshots):
    return [round(each.timestamp - START) for each in snapshots]


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return result


def follow(source):
    """Iterate on a thread, as the screen does. The function returned gives the next snapshot, and None at the end."""
    arrivals = queue.SimpleQueue()

    def pump():
        for each in source:
            arrivals.put(each)
        arrivals.put(None)

    threading.Thread(target=pump, daemon=True).start()
    return lambda timeout=30: arrivals.get(timeout=timeout)


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path):
    """Run the command line in this process; `replay` is put into a file for --replay."""
    for variable in ("XDG_CONFIG_HOME", "APPDATA"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setattr("gputop.cli.options.wants_ascii", lambda args: args.ascii)

    def run(*words, replay=None):
        if replay is not None:
            (tmp_path / "saved").write_bytes(replay if isinstance(replay, bytes) else lines(replay))
            words = ("--replay", tmp_path / "saved", *words)
        try:
            code = main([str(word) for word in words])
        except SystemExit as leaving:
            code = leaving.code
        return Outcome(code, *capsys.readouterr())

    return run
