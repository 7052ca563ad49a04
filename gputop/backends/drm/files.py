"""Reading the kernel's small files, any of which may be absent, refuse, or be slow."""

import errno
import logging
import os
import time
from functools import partial

from gputop.call_thread import Call, CallThread

logger = logging.getLogger(__name__)

SLOW_S = 0.4
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EOPNOTSUPP, errno.EINVAL, errno.ENODATA, errno.ENXIO)


def _read(path: str) -> bytes | str:
    try:
        file = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            return os.read(file, 2**14).strip(b"\0 \n") or "unsupported"
        finally:
            os.close(file)
    except OSError as error:
        if error.errno in _ABSENT:
            return "unsupported"
        logger.debug("%s: %r", path, error)
        # amdgpu says EPERM and EBUSY during a reset or on its way to sleep, whoever asks.
        return "denied" if error.errno == errno.EACCES else "error"


def text(path: str) -> str:
    """Empty where there is none. For files that the kernel answers without asking the GPU."""
    content = _read(path)
    return "" if isinstance(content, str) else content.decode(errors="replace")


class Files:
    """One GPU's files. An answer is the value, or as a string the reason why there is none.

    A file that was slow once is tried only on another thread from then on, until it is quick again.
    """

    def __init__(self) -> None:
        self._slow: dict[str, Call[bool]] = {}
        self._thread: CallThread | None = None

    def read(self, path: str) -> bytes | str:
        if trial := self._slow.get(path):
            if trial.ended_at is None:
                return "timeout"
            if not trial.result():
                self._try_aside(path)
                return "timeout"
            del self._slow[path]
        began = time.monotonic()
        content = _read(path)
        if time.monotonic() - began > SLOW_S:
            self._try_aside(path)
        return content

    def _try_aside(self, path: str) -> None:
        self._thread = self._thread or CallThread()
        self._slow[path] = self._thread.submit(partial(_is_quick, path))

    def number(self, *paths: str, per: float = 1, digits: int | None = None) -> float | str:
        """From the first of these files that has one, divided by `per`. A real failure outranks `unsupported`."""
        reason = "unsupported"
        for path in paths:
            content = self.read(path)
            if isinstance(content, bytes):
                if content.lstrip(b"-").isdigit() and len(content) <= 20 and content[:2] != b"--":
                    return int(content) if per == 1 else round(int(content) / per, digits)
                content = "invalid"
            reason = content if reason == "unsupported" else reason
        return reason


def _is_quick(path: str) -> bool:
    began = time.monotonic()
    _read(path)
    return time.monotonic() - began <= SLOW_S
