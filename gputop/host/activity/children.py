"""Finds a process's children. Linux lists only each process's parent, so that takes a look at every process."""

import sys
import time
from collections import defaultdict
from contextlib import suppress

import psutil

_SAME_SCAN_S = 0.5  # the jobs that are read in one tick share a scan
_PID_REUSE_S = 30.0  # after a longer gap, a PID that is still there may be another process's


class ChildFinder:
    """Remembers each process's parent, so that a scan reads only the processes that are new."""

    def __init__(self) -> None:
        self._parents: dict[int, int] = {}
        self._children: dict[int, list[int]] = {}
        self._scanned_at = -_PID_REUSE_S

    def children_of(self, pid: int) -> list[int]:
        if sys.platform == "win32":  # there one call lists every parent, and psutil makes it
            return [child.pid for child in psutil.Process(pid).children()]
        if time.monotonic() - self._scanned_at > _SAME_SCAN_S:
            self._scan()
        return self._children.get(pid, [])

    def _scan(self) -> None:
        known = self._parents if time.monotonic() - self._scanned_at < _PID_REUSE_S else {}
        pids = set(psutil.pids())
        self._parents = {pid: parent for pid, parent in known.items() if pid in pids and parent in pids}
        for pid in pids - self._parents.keys():
            with suppress(psutil.Error, OSError):
                self._parents[pid] = psutil.Process(pid).ppid()
        self._children = defaultdict(list)
        for pid, parent in sorted(self._parents.items()):
            self._children[parent].append(pid)
        self._scanned_at = time.monotonic()
