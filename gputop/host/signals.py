"""Sends a signal to the chosen process, and never to a later one that has its PID."""

import os
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

import psutil

from gputop.host.process_stat import is_alive, read_stat

# Windows has only the one way to end a process.
SIGNALS = ("KILL",) if sys.platform == "win32" else ("TERM", "INT", "KILL")
_STATE_REMARKS = {"D": " (stuck in the kernel, where no signal reaches it)", "T": " (stopped)"}


class SignalTarget(NamedTuple):
    pid: int
    start_id: int | None
    label: str


def send(target: SignalTarget, name: str) -> str | None:
    """None once it is sent; else the words that tell the user why it was not."""
    pidfd = None
    try:
        pidfd = _open_pidfd(target.pid)
        if not is_alive(target.pid, target.start_id):
            return "had already ended"
        if sys.platform == "win32":
            psutil.Process(target.pid).kill()
        elif pidfd is None:
            os.kill(target.pid, signal.Signals[f"SIG{name}"])
        else:
            signal.pidfd_send_signal(pidfd, signal.Signals[f"SIG{name}"])
    except (ProcessLookupError, psutil.NoSuchProcess):
        return "had already ended"
    except (PermissionError, psutil.AccessDenied):
        return "not permitted: it is another user's"
    except OSError as error:
        return f"not sent: {error.strerror}"
    finally:
        if pidfd is not None:
            os.close(pidfd)
    return None


def _open_pidfd(pid: int) -> int | None:
    """A pidfd taken before the identity check leaves no moment in which the PID could be reused."""
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):  # old kernels, sandboxes, and Pythons built without it
            return os.pidfd_open(pid)
    return None


def survival(target: SignalTarget) -> str | None:
    """None once it has ended, or the words for its state."""
    try:
        state = read_stat(target.pid).state
    except OSError:
        return None
    if not is_alive(target.pid, target.start_id):
        return None
    if not state:
        return "still alive"
    return f"still alive, in state {state}{_STATE_REMARKS.get(state, '')}"
