"""Which processes have a GPU's device files open. One search serves all GPUs, and never touches any of them."""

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

KFD = -1
"""Stands for /dev/kfd among the minor numbers of /dev/dri."""

_SHARED_S = 0.05  # the GPUs of one tick share a search
_FIRST_BUDGET_S, _BUDGET_S = 1.0, 0.05
_LOOKS_A_SECOND = 80
_GAP_S, _BLIND_GAP_S = 120.0, 20.0  # between searches, with and without a number of files to go by
_CPU_SHARE = 0.005  # for any one process: a server may have 100,000 files open, and never the same ones
_NODE = re.compile(r"/dev/dri/(?:card|renderD)(\d+)")


@dataclass(slots=True)
class _Known:
    since: float
    mark: tuple[int, int] | None = None
    next_at: float = 0.0
    search_at: float = 0.0
    denied: bool = False
    files: dict[str, int] = field(default_factory=dict)


class Holders:
    """Looking at every open file on every tick would cost more than all else, so processes take turns. One is
    searched again when its number of files has changed (Linux 6.2 tells), and otherwise less often as it gets older.
    """

    def __init__(self) -> None:
        self.root = proc_root()
        self.hidden = False
        """Whether there are processes whose files can't be seen."""
        self._known: dict[str, _Known] = {}
        self._files: dict[int, dict[str, int]] = {}
        self._lock, self._searched_at = threading.Lock(), -_SHARED_S

    def files(self) -> dict[int, dict[str, int]] | str:
        """By PID and file descriptor the device's minor number, or the reason why nothing is known."""
        if not self._lock.acquire(timeout=_FIRST_BUDGET_S * 1.5):
            return "timeout"
        try:
            if time.monotonic() - self._searched_at >= _SHARED_S:
                self._search()
                self._searched_at = time.monotonic()
            return self._files
        except OSError as error:
            return "denied" if isinstance(error, PermissionError) else "unsupported"
        finally:
            self._lock.release()

    def _search(self) -> None:
        now, first = time.monotonic(), not self._known
        pids = filter(str.isdecimal, os.listdir(self.root))
        self._known = {pid: self._known.get(pid) or _Known(-math.inf if first else now) for pid in pids}
        deadline = now + (_FIRST_BUDGET_S if first else _BUDGET_S)
        for _, pid in sorted((known.next_at, pid) for pid, known in self._known.items() if known.next_at <= now):
            if time.monotonic() > deadline:
                break
            self._look(pid, self._known[pid], now)
        self._files = {int(pid): known.files for pid, known in self._known.items() if known.files}
        contained = self.root == "/proc" and (in_pid_namespace() or "1" not in self._known)  # the latter: hidepid
        self.hidden = contained or any(known.denied or not known.mark for known in self._known.values())

    def _look(self, pid: str, known: _Known, now: float) -> None:
        folder, age_s, cost_s = f"{self.root}/{pid}/fd", now - known.since, 0.0
        spread = 1 - int(pid) % 16 / 32  # or all would fall due in the same tick
        try:
            status = os.stat(folder)
            mark = (status.st_size, status.st_mtime_ns)
            if mark != known.mark or now >= known.search_at:
                known.mark, known.denied, began = mark, False, time.thread_time()
                known.search_at = now + min(age_s / 4, _GAP_S if status.st_size else _BLIND_GAP_S) * spread
                nodes = ((fd, _node_of(f"{folder}/{fd}")) for fd in os.listdir(folder))
                known.files = {fd: node for fd, node in nodes if node is not None}
                cost_s = time.thread_time() - began
        except OSError as error:
            known.mark, known.files, known.denied = known.mark or (0, 0), {}, isinstance(error, PermissionError)
        turn_s = 0 if known.files else min(age_s / 4, len(self._known) / _LOOKS_A_SECOND) * spread
        known.next_at = known.search_at if known.denied else now + max(turn_s, cost_s / _CPU_SHARE)


def _node_of(link: str) -> int | None:
    try:
        target = os.readlink(link)
    except PermissionError:  # a container's root may list the files of others, but not follow them
        raise
    except OSError:
        return None
    if not (named := _NODE.match(target)):
        return KFD if target == "/dev/kfd" else None
    if sys.platform == "linux":  # a container may have it under another's name
        with suppress(OSError):
            if device := os.stat(link).st_rdev:
                return os.minor(device)
    return int(named[1])


def nodes_of(device: str) -> dict[int, bool]:
    """By minor number, whether a file in /dev/dri is this GPU's."""
    folder, own = f"{sysfs_root()}/class/drm", text(f"{device}/uevent")
    nodes = filter(None, (re.fullmatch(r"(?:card|renderD)(\d+)", name) for name in entries(folder)))
    return {int(node[1]): other == own for node in nodes if (other := text(f"{folder}/{node[0]}/device/uevent"))}
