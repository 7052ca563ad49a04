"""Adds what the operating system knows to the driver's processes, without ever stalling a tick."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from gputop.host import namespace
from gputop.host.vitals import Vitals, read_vitals
from gputop.host.workers import Workers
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
_MIN_CPU_WINDOW_S = 0.04


class _Details(Struct):
    """What the host adds to a Process: values by the name of their field, and why others are missing."""

    fields: dict[str, Any]
    missing: dict[str, str]


class _CpuTime(Struct):
    start_id: int
    used_s: float
    read_at: float


class ProcessTable:
    """Its dicts are by PID, and each refresh makes them anew, so memory doesn't grow as processes come and go."""

    def __init__(self) -> None:
        self._descriptions: dict[int, Description] = {}
        self._cpu_times: dict[int, _CpuTime] = {}
        self._details: dict[int, _Details] = {}
        self._workers = Workers()

    def refresh(self, pids: Iterable[int], budget_s: float) -> None:
        """Read these processes and forget all others. New ones may take `budget_s`; the rest of them comes later."""
        now = time.monotonic()
        self._details = {}
        readable: dict[int, Vitals] = {}
        for pid in set(pids):
            try:
                readable[pid] = read_vitals(pid)
            except OSError as error:
                logger.debug("PID %s: %r", pid, error)
                self._details[pid] = _unreadable(error)

        self._descriptions = {pid: self._description(pid, vitals, now) for pid, vitals in readable.items()}
        new = [description for description in self._descriptions.values() if description.begun_at is None]
        old = [description for description in self._descriptions.values() if description.needs_another_look(now)]
        self._workers.fill(new + old, deadline=now + budget_s)

        earlier_cpu_times = self._cpu_times
        self._cpu_times = {}
        for pid, vitals in readable.items():
            self._details[pid] = self._combine(self._descriptions[pid], vitals, earlier_cpu_times.get(pid), now)
        self._add_jobs()

    def complete(self, process: Process) -> Process:
        """For a process of the last refresh."""
        details = self._details[process.pid]
        missing = process.missing | details.missing if details.missing else process.missing
        return replace(process, missing=missing, **details.fields)

    def _description(self, pid: int, vitals: Vitals, now: float) -> Description:
        known = self._descriptions.get(pid)
        if known and known.holds(vitals, now):
            return known
        # Only now, so that psutil's import runs inside the first window of CPU time instead of before it.
        from gputop.host.describe import Description

        return Description(pid, vitals, known)

    def _combine(self, description: Description, vitals: Vitals, earlier: _CpuTime | None, now: float) -> _Details:
        if not description.is_checked:
            return _nothing_known(Unknown.WARMING_UP)
        if description.unidentified:
            return _nothing_known(Unknown.DENIED, description.unidentified)
        missing = description.missing
        cpu_pct = None
        if vitals.cpu_s is None:
            missing = missing | dict.fromkeys(("cpu_pct", "host_memory_bytes"), Unknown.DENIED.value)
        else:
            cpu_time = _CpuTime(vitals.start_id, vitals.cpu_s, now)
            self._cpu_times[description.pid] = cpu_time
            cpu_pct = _cpu_pct(earlier, cpu_time)
            if cpu_pct is None:
                missing = missing | {"cpu_pct": Unknown.WARMING_UP.value}
        if vitals.state is None:
            missing = missing | {"state": Unknown.UNSUPPORTED.value}
        changing = {
            "start_id": vitals.start_id,
            "run_time_s": round(vitals.run_time_s, 1),
            "state": vitals.state,
            "cpu_pct": cpu_pct,
            "host_memory_bytes": vitals.memory_bytes,
        }
        return _Details(description.fields | changing, missing)

    def _add_jobs(self) -> None:
        identities = {
            pid: description.identity
            for pid, description in self._descriptions.items()
            if "start_id" in self._details[pid].fields  # only an identified process has one
        }
        if not identities:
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
