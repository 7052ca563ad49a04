"""Finds the processes that have a GPU's device files open. One search serves all GPUs, and never touches any of them.

Looking at every open file on every tick would cost more than all else, so processes take turns at a cheap check. One's
files are listed again when their number has changed (Linux 6.2 tells), and otherwise less often as it gets older.
"""

import math
import os
import re
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

from gputop.backends.drm import entries, proc_root, sysfs_root
from gputop.backends.drm.files import text
from gputop.host.namespace import in_pid_namespace
from gputop.model import Unknown

NodesByPid = dict[int, dict[str, int]]
"""By PID and then by file descriptor, the node: the minor number of a file in /dev/dri, or KFD."""

KFD = -1
"""Stands for /dev/kfd, through which ROCm works."""

_REUSE_SEARCH_S = 0.05  # the GPUs of one tick share a search
_FIRST_BUDGET_S = 1.0
_BUDGET_S = 0.05
_LOCK_TIMEOUT_S = _FIRST_BUDGET_S * 1.5
_CHECKS_A_SECOND = 80
_RELIST_S = 120.0
_RELIST_WITHOUT_COUNT_S = 20.0  # where the kernel doesn't tell the number of files
_SHARE_OF_AGE = 0.25  # no wait is longer than this share of the process's age
_CPU_SHARE = 0.005  # for any one process: a server may have 100,000 files open, and never the same ones
_NODE_NAME = re.compile(r"(?:card|renderD)(\d+)")
_NODE_PATH = re.compile(f"/dev/dri/{_NODE_NAME.pattern}")


@dataclass(slots=True)
class _Tracked:
    """What is known of one process."""

    first_seen_at: float
    was_checked: bool = False
    fingerprint: object = None
    """Changes when its open files do, as far as the kernel tells."""
    check_at: float = 0.0
    relist_at: float = 0.0
    denied: bool = False
    nodes: dict[str, int] = field(default_factory=dict)


class OpenFiles:
    def __init__(self) -> None:
        self.proc_root = proc_root()
        self.some_hidden = False
        """Whether there are processes whose files can't be seen."""
        self._tracked: dict[str, _Tracked] = {}
        self._found: NodesByPid = {}
        self._lock = threading.Lock()
        self._searched_at = -_REUSE_SEARCH_S

    def find(self) -> NodesByPid | Unknown:
        if not self._lock.acquire(timeout=_LOCK_TIMEOUT_S):
            return Unknown.TIMEOUT
        try:
            if time.monotonic() - self._searched_at >= _REUSE_SEARCH_S:
                self._search()
                self._searched_at = time.monotonic()
            return self._found
        except PermissionError:
            return Unknown.DENIED
        except OSError:
            return Unknown.UNSUPPORTED
        finally:
            self._lock.release()

    def _search(self) -> None:
        now = time.monotonic()
        is_first = not self._tracked
        first_seen_at = -math.inf if is_first else now  # what was there from the start counts as old
        deadline = now + (_FIRST_BUDGET_S if is_first else _BUDGET_S)
        pids = filter(str.isdecimal, os.listdir(self.proc_root))
        self._tracked = {pid: self._tracked.get(pid) or _Tracked(first_seen_at) for pid in pids}
        due = [(process.check_at, pid) for pid, process in self._tracked.items() if process.check_at <= now]
        for _check_at, pid in sorted(due):
            if time.monotonic() > deadline:
                break
            self._check(pid, self._tracked[pid], now)
        self._found = {int(pid): process.nodes for pid, process in self._tracked.items() if process.nodes}
        self.some_hidden = self._are_some_hidden()

    def _are_some_hidden(self) -> bool:
        # PID 1 is absent where /proc is mounted with hidepid.
        if self.proc_root == "/proc" and (in_pid_namespace() or "1" not in self._tracked):
            return True
        return any(process.denied or not process.was_checked for process in self._tracked.values())

    def _check(self, pid: str, process: _Tracked, now: float) -> None:
        """List its files if that is due, and plan its next check."""
        process.was_checked = True
        cost_s = 0.0
        try:
            cost_s = self._relist_if_due(pid, process, now)
        except OSError as error:
            process.nodes = {}
            process.denied = isinstance(error, PermissionError)
        if process.denied:
            process.check_at = process.relist_at
            return
        wait_s = 0.0  # one that has a GPU open is checked on every tick
        if not process.nodes:
            wait_s = _wait_s(pid, process, now, longest_s=len(self._tracked) / _CHECKS_A_SECOND)
        process.check_at = now + max(wait_s, cost_s / _CPU_SHARE)

    def _relist_if_due(self, pid: str, process: _Tracked, now: float) -> float:
        """Returns the CPU time that the listing took."""
        folder = f"{self.proc_root}/{pid}/fd"
        status = os.stat(folder)
        file_count = status.st_size
        fingerprint = (file_count, status.st_mtime_ns)
        if fingerprint == process.fingerprint and now < process.relist_at:
            return 0.0
        began = time.thread_time()
        process.fingerprint = fingerprint
        process.denied = False
        process.relist_at = now + _wait_s(pid, process, now, _RELIST_S if file_count else _RELIST_WITHOUT_COUNT_S)
        process.nodes = _list_nodes(folder)
        return time.thread_time() - began


def _wait_s(pid: str, process: _Tracked, now: float, longest_s: float) -> float:
    """Young processes wait less, since they are the likeliest to open a GPU."""
    age_s = now - process.first_seen_at
    # Each process's wait is cut by up to a half, or all would fall due in the same tick.
    cut = (int(pid) % 16) / 32
    return min(age_s * _SHARE_OF_AGE, longest_s) * (1 - cut)


def _list_nodes(folder: str) -> dict[str, int]:
    nodes = {}
    for fd in os.listdir(folder):
        node = _node_of(f"{folder}/{fd}")
        if node is not None:
            nodes[fd] = node
    return nodes


def _node_of(link: str) -> int | None:
    try:
        target = os.readlink(link)
    except PermissionError:  # a container's root may list the files of others, but not follow them
        raise
    except OSError:
        return None
    if target == "/dev/kfd":
        return KFD
    match = _NODE_PATH.match(target)
    if not match:
        return None
    if sys.platform == "linux":  # a container may have the device under another one's name
        with suppress(OSError):
            if device := os.stat(link).st_rdev:
                return os.minor(device)
    return int(match[1])


def node_ownership(device: str) -> dict[int, bool]:
    """By node, whether it is this GPU's. A node whose GPU can't be told is left out."""
    folder = f"{sysfs_root()}/class/drm"
    own_uevent = text(f"{device}/uevent")
    is_own = {}
    for name in entries(folder):
        match = _NODE_NAME.fullmatch(name)
        if not match:
            continue
        if uevent := text(f"{folder}/{name}/device/uevent"):
            is_own[int(match[1])] = uevent == own_uevent
    return is_own
