"""Adds what the operating system knows to the driver's processes, without ever stalling a tick."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gputop.call_thread import Call, CallThread
from gputop.host import namespace
from gputop.host.vitals import Vitals, read_vitals
from gputop.model import Process

if TYPE_CHECKING:
    from gputop.host.describe import Description

logger = logging.getLogger(__name__)

_FROM_THE_HOST = ("name", "user", "command", "cpu_pct", "host_memory_bytes", "start_time", "start_id", "run_time_s",
                  "state")  # fmt: skip
_STUCK_S = 0.3
_MAX_STUCK_THREADS = 8
_MIN_CPU_WINDOW_S = 0.04
_RECHECK_S = 10.0


class ProcessTable:
    def __init__(self) -> None:
        self._descriptions: dict[int, Description] = {}
        self._cpu: dict[int, tuple[int, float, float]] = {}
        self._details: dict[int, tuple[dict[str, Any], dict[str, str]]] = {}
        self._waiting: deque[Description] = deque()
        self._threads: list[tuple[Call[None], list[Description]]] = []

    def refresh(self, pids: Iterable[int], budget_s: float) -> None:
        """Read these processes and forget all others."""
        now = time.monotonic()
        vitals: dict[int, Vitals] = {}
        self._details = {}
        for pid in set(pids):
            try:
                vitals[pid] = read_vitals(pid)
            except OSError as error:
                logger.debug("PID %s: %r", pid, error)
                self._details[pid] = _unidentified("denied" if isinstance(error, PermissionError) else "not_found")
        self._descriptions = {pid: self._description(pid, each, now) for pid, each in vitals.items()}
        self._describe(now + budget_s)
        cpu_before, self._cpu = self._cpu, {}
        for pid, each in vitals.items():
            self._details[pid] = self._combine(self._descriptions[pid], each, cpu_before.get(pid), now)
        # A script that starts its own ranks is one of them.
        for job in {job for fields, _ in self._details.values() if (job := fields.get("job"))}:
            if job.launcher_pid in vitals and "start_id" in (leader := self._details[job.launcher_pid][0]):
                leader["job"] = job

    def complete(self, process: Process) -> Process:
        fields, missing = self._details[process.pid]
        return replace(process, missing={**process.missing, **missing} if missing else process.missing, **fields)

    def _description(self, pid: int, vitals: Vitals, now: float) -> Description:
        known = self._descriptions.get(pid)
        outdated = known and known.done and not known.ours and now - (known.begun_at or 0) > _RECHECK_S
        if known and known.key == (vitals.start_id, vitals.title) and not outdated:
            return known
        # Only now, so that psutil's import runs inside the first window of CPU time instead of before it.
        from gputop.host.describe import Description

        return Description(pid, vitals)

    def _describe(self, deadline: float) -> None:
        """Work through the new processes on another thread, and leave a thread behind where it gets stuck."""
        self._waiting.clear()
        self._waiting.extend(each for each in self._descriptions.values() if each.begun_at is None)
        while True:
            self._threads = [(call, current) for call, current in self._threads if call.ended_at is None]
            now = time.monotonic()
            moving = [call for call, current in self._threads if not current or now - _began(current, now) < _STUCK_S]
            if not moving and self._waiting and len(self._threads) < _MAX_STUCK_THREADS:
                moving = [self._start_thread()]
            if not moving or now >= deadline:
                return
            moving[0].wait(min(deadline - now, _STUCK_S / 3))

    def _start_thread(self) -> Call[None]:
        from gputop.host.jobs import JobFinder

        current: list[Description] = []

        def work() -> None:
            finder = JobFinder()
            while self._waiting:
                current[:] = [self._waiting.popleft()]
                current[0].fill(finder)

        thread = CallThread()
        self._threads.append((thread.submit(work), current))
        thread.retire()
        return self._threads[-1][0]

    def _combine(
        self, description: Description, vitals: Vitals, before: tuple[int, float, float] | None, now: float
    ) -> tuple[dict[str, Any], dict[str, str]]:
        if description.ours is None:
            return {}, dict.fromkeys(_FROM_THE_HOST, "warming_up")
        if not description.ours:
            return _unidentified("other_namespace")
        missing, cpu_pct = description.missing, None
        if vitals.cpu_s is None:
            missing = missing | {"cpu_pct": "denied", "host_memory_bytes": "denied"}
        else:
            self._cpu[description.pid] = (vitals.start_id, vitals.cpu_s, now)
            if before and before[0] == vitals.start_id and now - before[2] >= _MIN_CPU_WINDOW_S:
                cpu_pct = round(max(vitals.cpu_s - before[1], 0) / (now - before[2]) * 100, 1)
            else:
                missing = missing | {"cpu_pct": "warming_up"}
        if vitals.state is None:
            missing = missing | {"state": "unsupported"}
        changing = {"start_id": vitals.start_id, "run_time_s": round(vitals.run_time_s, 1), "state": vitals.state,
                    "cpu_pct": cpu_pct, "host_memory_bytes": vitals.memory_bytes}  # fmt: skip
        return description.fields | changing, missing


def _began(current: list[Description], default: float) -> float:
    return current[0].begun_at or default


def _unidentified(why: str) -> tuple[dict[str, Any], dict[str, str]]:
    if why == "not_found" and namespace.in_pid_namespace():
        why = "other_namespace"
    return {"unidentified": why}, dict.fromkeys(_FROM_THE_HOST, "error" if why == "not_found" else "denied")
