"""A child's own end of its pipes. It imports little, since the sampler uses it before anything else."""

from __future__ import annotations

import os
import signal
import sys
import threading
from queue import SimpleQueue

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import BinaryIO

_STDIN = 0
_STDOUT = 1
_STDERR = 2


def ignore_signals() -> None:
    """`scancel` and systemd signal every process of a job. The parent decides whether that is the end."""
    if sys.platform != "win32":
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, signal.SIG_IGN)


def take_stdout() -> BinaryIO:
    """The stream to the parent. Whatever a driver prints goes to stderr from now on, and stays out of it."""
    output = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(_STDERR, _STDOUT)
    return output


def take_stdin() -> SimpleQueue[bytes]:
    """The parent's requests, as they arrive."""
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=[os.dup(_STDIN), requests], daemon=True).start()
    # On Windows a library that looks at stdin as it loads would wait behind the pending read, so stdin is moved away.
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    return requests


def _listen(pipe: int, requests: SimpleQueue[bytes]) -> None:
    """The pipe closes however the parent ends, also when it is killed, and this process ends with it."""
    try:
        while request := os.read(pipe, 1):
            requests.put(request)
    finally:
        os._exit(0)  # without the usual clean-up, which could wait for a hung driver
