"""Sending a signal to one very process, and never to a later one that has its PID."""

import os
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from gputop.host.vitals import is_alive, read_vitals

# Windows has only the one way to end a process.
SIGNALS = ("KILL",) if sys.platform == "win32" else ("TERM", "INT", "KILL")


class Target(NamedTuple):
    pid: int
    start_id: int | None
    label: str


def send(target: Target, name: str) -> str | None:
    """None once it is sent, or why it was not."""
    handle = None
    try:
        handle = _pin(target.pid)
        if not is_alive(target.pid, target.start_id):
            return "had already ended"
        if sys.platform == "win32":
            psutil.Process(target.pid).kill()
        elif handle is None:
            os.kill(target.pid, signal.Signals[f"SIG{name}"])
        else:
            signal.pidfd_send_signal(handle, signal.Signals[f"SIG{name}"])
    except (ProcessLookupError, psutil.NoSuchProcess):
        return "had already ended"
    except (PermissionError, psutil.AccessDenied):
        return "not permitted: it is another user's"
    except OSError as error:
        return f"not sent: {error.strerror}"
    finally:
        if handle is not None:
            os.close(handle)
    return None


def _pin(pid: int) -> int | None:
    """A handle taken before the identity check leaves no moment in which the PID could be reused."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # old kernels, sandboxes, and Pythons built without it
            return os.pidfd_open(pid)
    return None


def survival(target: Target) -> str | None:
    """None once it has ended, or the words for its state."""
    try:
        state = read_vitals(target.pid).state
    except OSError:
        return None
    if not is_alive(target.pid, target.start_id):
        return None
    remark = {"D": " (stuck in the kernel, where no signal reaches it)", "T": " (stopped)"}.get(state or "", "")
    return f"still alive, in state {state}{remark}" if state else "still alive"
