"""Adds what the operating system knows to the driver's processes, without ever stalling a tick."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from gputop.call_thread import CallThread
from gputop.host import namespace
from gputop.host.process_stat import ProcessStat, read_stat
from gputop.model import Process, Unknown

if TYPE_CHECKING:
    from gputop.host.describe import Description

logger = logging.getLogger(__name__)

_FROM_THE_HOST = (
    "name",
    "user",
    "command",
    "cpu_pct",
    "host_memory_bytes",
    "start_time",
    "start_id",
    "run_time_s",
    "state",
)
_MIN_CPU_WINDOW_S = 0.04  # over less time, a thread's share of a core is mostly chance
_STUCK_S = 0.3  # a description that isn't blocked takes milliseconds
_CHECK_EVERY_S = _STUCK_S / 3
_MAX_THREADS = 8  # stuck threads must not pile up


class _Details(Struct):
    """What the host adds to a Process: values by the name of their field, and why others are missing."""

    fields: dict[str, Any]
    missing: dict[str, str]


class _CpuTime(Struct):
    start_id: int
    used_s: float
    read_at: float


class ProcessReader:
    """Its dicts are by PID, and each refresh makes them anew, so memory doesn't grow as processes come and go."""

    def __init__(self) -> None:
        self._descriptions: dict[int, Description] = {}
        self._cpu_times: dict[int, _CpuTime] = {}
        self._details: dict[int, _Details] = {}
        self._pool = _DescriptionPool()
        self.ready_at = 0.0
        """From when, on the monotonic clock, the next refresh can tell their CPU use."""

    def refresh(self, pids: Iterable[int], budget_s: float) -> None:
        """Read these processes and forget all others. New ones may take `budget_s`; the rest of them comes later."""
        now = time.monotonic()
        self.ready_at = now + _MIN_CPU_WINDOW_S + 0.001  # against rounding
        self._details = {}
        readable: dict[int, ProcessStat] = {}
        for pid in set(pids):
            try:
                readable[pid] = read_stat(pid)
            except OSError as error:
                logger.debug("PID %s: %r", pid, error)
                self._details[pid] = _unreadable(error)

        self._descriptions = {pid: self._description(pid, stat, now) for pid, stat in readable.items()}
        new = [description for description in self._descriptions.values() if description.begun_at is None]
        old = [description for description in self._descriptions.values() if description.needs_another_look(now)]
        self._pool.fill(new + old, deadline=now + budget_s)

        earlier_cpu_times = self._cpu_times
        self._cpu_times = {}
        for pid, stat in readable.items():
            self._details[pid] = self._combine(self._descriptions[pid], stat, earlier_cpu_times.get(pid), now)
        self._add_jobs()

    def complete(self, process: Process) -> Process:
        """For a process of the last refresh."""
        details = self._details[process.pid]
        missing = process.missing | details.missing if details.missing else process.missing
        return replace(process, missing=missing, **details.fields)

    def _description(self, pid: int, stat: ProcessStat, now: float) -> Description:
        known = self._descriptions.get(pid)
        if known and known.holds(stat, now):
            return known
        # Only now, so that psutil's import runs inside the first window of CPU time instead of before it.
        from gputop.host.describe import Description

        return Description(pid, stat, known)

    def _combine(self, description: Description, stat: ProcessStat, earlier: _CpuTime | None, now: float) -> _Details:
        if not description.is_checked:
            return _nothing_known(Unknown.WARMING_UP)
        if description.unidentified:
            return _nothing_known(Unknown.DENIED, description.unidentified)
        missing = description.missing
        cpu_pct = None
        if stat.cpu_s is None:
            missing = missing | dict.fromkeys(("cpu_pct", "host_memory_bytes"), Unknown.DENIED.value)
        else:
            cpu_time = _CpuTime(stat.start_id, stat.cpu_s, now)
            self._cpu_times[description.pid] = cpu_time
            cpu_pct = _cpu_pct(earlier, cpu_time)
            if cpu_pct is None:
                missing = missing | {"cpu_pct": Unknown.WARMING_UP.value}
        if stat.state is None:
            missing = missing | {"state": Unknown.UNSUPPORTED.value}
        changing = {
            "start_id": stat.start_id,
            "run_time_s": round(stat.run_time_s, 1),
            "state": stat.state,
            "cpu_pct": cpu_pct,
            "host_memory_bytes": stat.memory_bytes,
        }
        return _Details(description.fields | changing, missing)

    def _add_jobs(self) -> None:
        identities = {
            pid: description.identity
            for pid, description in self._descriptions.items()
            if "start_id" in self._details[pid].fields  # only an identified process has one
        }
        if not any(each.job or each.rank is not None or each.local_rank is not None for each in identities.values()):
            return
        from gputop.host.jobs import reconcile

        for pid, identity in reconcile(identities).items():
            self._details[pid].fields |= {"job": identity.job, "rank": identity.rank, "local_rank": identity.local_rank}


def _cpu_pct(earlier: _CpuTime | None, latest: _CpuTime) -> float | None:
    """None until the same process has been read twice, far enough apart."""
    if earlier is None or earlier.start_id != latest.start_id:
        return None
    window_s = latest.read_at - earlier.read_at
    if window_s < _MIN_CPU_WINDOW_S:
        return None
    used_s = max(latest.used_s - earlier.used_s, 0)
    return round(used_s / window_s * 100, 1)


def _unreadable(error: OSError) -> _Details:
    """The process keeps its row, which says why it has no name."""
    if isinstance(error, PermissionError):
        return _nothing_known(Unknown.DENIED, unidentified="denied")
    if namespace.in_pid_namespace():
        return _nothing_known(Unknown.DENIED, unidentified="other_namespace")
    return _nothing_known(Unknown.ERROR, unidentified="not_found")


def _nothing_known(reason: Unknown, unidentified: str | None = None) -> _Details:
    fields = {"unidentified": unidentified} if unidentified else {}
    return _Details(fields, dict.fromkeys(_FROM_THE_HOST, reason.value))


# --- Descriptions are filled in on another thread, which is left behind where it gets stuck


class _DescriptionThread:
    """A thread that fills descriptions from the queue until that is empty."""

    def __init__(self, queue: deque[Description]) -> None:
        from gputop.host.lineage import Lineages  # it imports psutil, which a machine with no GPU process never needs

        self._queue = queue
        self._lineages = Lineages()
        self._current: Description | None = None
        thread = CallThread()
        self.call = thread.submit(self._work)
        thread.retire()

    def _work(self) -> None:
        while self._queue:
            self._current = self._queue.popleft()
            self._current.fill(self._lineages)

    def is_stuck(self, now: float) -> bool:
        current = self._current
        if current is None or current.begun_at is None:
            return False
        return now - current.begun_at >= _STUCK_S


class _DescriptionPool:
    def __init__(self) -> None:
        self._queue: deque[Description] = deque()
        self._workers: list[_DescriptionThread] = []

    def fill(self, descriptions: Iterable[Description], deadline: float) -> None:
        """Work on these instead of any that still wait. It returns at the deadline, even if the work goes on."""
        self._queue.clear()
        self._queue.extend(descriptions)
        while worker := self._active_worker():
            left_s = deadline - time.monotonic()
            if left_s <= 0:
                return
            worker.call.wait(min(left_s, _CHECK_EVERY_S))

    def _active_worker(self) -> _DescriptionThread | None:
        """One that is getting on. If there is none, and work is waiting, a new one."""
        self._workers = [worker for worker in self._workers if worker.call.ended_at is None]
        now = time.monotonic()
        for worker in self._workers:
            if not worker.is_stuck(now):
                return worker
        if not self._queue or len(self._workers) >= _MAX_THREADS:
            return None
        worker = _DescriptionThread(self._queue)
        self._workers.append(worker)
        return worker
