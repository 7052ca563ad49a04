"""The rig's own waits, on which the tests of whole commands rely."""

import os

import pytest


def test_waiting_for_text_that_never_shows_raises(machine):
    terminal = machine().tui(["sh", "-c", "echo running; exec cat"])
    assert terminal.wait_for("running") > 0
    with pytest.raises(TimeoutError, match="'PAUSED' never showed on:\nrunning"):
        terminal.wait_for("PAUSED", timeout=0.1)


def test_commands_run_and_time_out_without_pidfd_open(machine, monkeypatch):
    """conda's Python is built without it."""
    monkeypatch.delattr(os, "pidfd_open", raising=False)
    rig = machine()
    assert rig.run(["sh", "-c", "exit 3"]).rc == 3
    assert rig.run(["sleep", "60"], timeout=0.1).rc is None
