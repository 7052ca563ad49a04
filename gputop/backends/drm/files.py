"""Reads the kernel's small files, any of which may be absent, refuse, or be slow."""

import errno
import logging
import os
import time
from functools import partial

from gputop.call_thread import Call, CallThread
from gputop.model import Unknown

logger = logging.getLogger(__name__)

_SLOW_S = 0.4
_MAX_BYTES = 2**14
_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.EOPNOTSUPP, errno.EINVAL, errno.ENODATA, errno.ENXIO)


def _read(path: str) -> bytes | Unknown:
    try:
        file = os.open(path, os.O_RDONLY | getattr(os, "O_NONBLOCK", 0))
        try:
            content = os.read(file, _MAX_BYTES).strip(b"\0 \n")
        finally:
            os.close(file)
    except OSError as error:
        if error.errno in _ABSENT:
            return Unknown.UNSUPPORTED
        logger.debug("%s: %r", path, error)
        # EPERM is no matter of permission: amdgpu says it, and EBUSY, during a reset or on its way to sleep.
        return Unknown.DENIED if error.errno == errno.EACCES else Unknown.ERROR
    return content or Unknown.UNSUPPORTED


def text(path: str) -> str:
    """Empty where there is none. For files that the kernel answers without asking the GPU."""
    content = _read(path)
    return "" if isinstance(content, Unknown) else content.decode(errors="replace")


class Files:
    """Reads one GPU's files. One that was slow is tried only on another thread, until it is quick again."""

    def __init__(self) -> None:
        self._trials: dict[str, Call[bool]] = {}
        """By the path of a slow file, the latest test of whether it is quick."""
        self._thread: CallThread | None = None

    def read(self, path: str) -> bytes | Unknown:
        if self._is_still_slow(path):
            return Unknown.TIMEOUT
        began = time.monotonic()
        content = _read(path)
        if time.monotonic() - began > _SLOW_S:
            self._start_trial(path)
        return content

    def number(self, *paths: str, per: float = 1, digits: int | None = None) -> float | Unknown:
        """From the first of these files that has one, divided by `per`. A real failure outranks `unsupported`."""
        reason = Unknown.UNSUPPORTED
        for path in paths:
            number = _as_integer(self.read(path))
            if not isinstance(number, Unknown):
                return number if per == 1 else round(number / per, digits)
            if reason is Unknown.UNSUPPORTED:
                reason = number
        return reason

    def _is_still_slow(self, path: str) -> bool:
        trial = self._trials.get(path)
        if trial is None:
            return False
        if trial.ended_at is None:
            return True
        if trial.result():
            del self._trials[path]
            return False
        self._start_trial(path)
        return True

    def _start_trial(self, path: str) -> None:
        if self._thread is None:
            self._thread = CallThread()
        self._trials[path] = self._thread.submit(partial(_is_quick, path))


def _as_integer(content: bytes | Unknown) -> int | Unknown:
    if isinstance(content, Unknown):
        return content
    if content.removeprefix(b"-").isdigit():
        return int(content)
    return Unknown.INVALID


def _is_quick(path: str) -> bool:
    began = time.monotonic()
    _read(path)
    return time.monotonic() - began <= _SLOW_S
