"""Reads the text of the lines at which a job was seen. It may block, as the files may be on a network."""

import linecache
import os
import stat
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import psutil

from gputop.masking.source import masked_source
from gputop.why.stacks import Frame

_MOST_LINES = 2000
_LARGEST_FILE_BYTES = 2**22
_LONGEST_LINE = 200
_START_RESOLUTION_S = 1.0


class SourceOrigin(NamedTuple):
    """What it takes to find a process's files. It is read beforehand, since the process may end in any stretch."""

    root: str
    directory: str
    started_at: float


def origin_of(pid: int) -> SourceOrigin | None:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        root = f"/proc/{pid}/root"
        has_files_of_its_own = sys.platform == "linux" and not os.path.samefile(root, "/")  # as in a container
        return SourceOrigin(root if has_files_of_its_own else "", process.cwd(), process.create_time())
    return None


class SourceLines:
    def __init__(self) -> None:
        self._texts: dict[Frame, str | None] = {}

    def text_of(self, frame: Frame) -> str | None:
        return self._texts.get(frame)

    def read(self, frames: Iterable[Frame], origin: SourceOrigin) -> None:
        for frame in frames:
            if frame not in self._texts and len(self._texts) < _MOST_LINES:
                self._texts[frame] = _read_line(frame, origin)
        linecache.clearcache()


def _read_line(frame: Frame, origin: SourceOrigin) -> str | None:
    """None if the file can't be read, or has changed since the process started and may now have another line there."""
    path = origin.root + os.path.join(origin.directory, frame.file)
    try:
        status = os.stat(path)
        has_changed = status.st_mtime > origin.started_at + _START_RESOLUTION_S
        if has_changed or not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE_BYTES:
            return None
        return masked_source(linecache.getline(path, frame.line).strip(), _LONGEST_LINE) or None
    except (OSError, ValueError, LookupError):  # the last is for a file that declares a codec which is not for text
        return None
