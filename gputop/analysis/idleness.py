"""How long each process on a GPU has held memory without working, and what its workers do meanwhile."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputop.analysis import thresholds
from gputop.analysis.causes.tracker import Probe
from gputop.analysis.holders import is_job
from gputop.analysis.levels import busiest_engine_pct
from gputop.host.activity.model import JobReading, activity_between
from gputop.model import Gpu, Process, Unknown


class _Idle(NamedTuple):
    seconds: float
    is_lower_bound: bool
    """Nobody saw when it began."""


_WORKING = _Idle(0.0, is_lower_bound=False)
_NOT_KNOWN = _Idle(0.0, is_lower_bound=True)


def who_works(util_pct: float | None, processes: Sequence[Process]) -> list[bool | None]:
    """For each process of a GPU whose busiest engine has this load, whether it works, or None if nobody can tell."""
    if util_pct is not None and util_pct < thresholds.STILL_PCT:
        return [False] * len(processes)
    shares = [process.util_pct for process in processes]
    # The driver's shares miss light work, so a share of 0 counts only where others explain the GPU's work.
    others_work = any(shares)
    return [None if share is None else share > 0 or not others_work for share in shares]


class IdleTracker:
    def __init__(self) -> None:
        self._by_process: dict[tuple[int, int | None], _Idle] | None = None
        """As of the last tick, by PID and start. It is None if that tick had no list of processes."""

    def update(self, gpu: Gpu, seconds: float) -> tuple[Process, ...] | None:
        """The GPU's processes, with their idle times."""
        previous = self._by_process
        if gpu.processes is None:
            self._by_process = None
            return None
        self._by_process = {}
        processes = []
        for process, works in zip(gpu.processes, who_works(busiest_engine_pct(gpu), gpu.processes), strict=True):
            key = (process.pid, process.start_id)
            if works is None:
                self._by_process[key] = _NOT_KNOWN
                processes.append(_with_unknown_idle_time(process))
                continue
            if works:
                idle = _WORKING
            elif previous is not None and key in previous:
                idle = _Idle(previous[key].seconds + seconds, previous[key].is_lower_bound)
            else:
                idle = _Idle(0.0, is_lower_bound=previous is None)
            self._by_process[key] = idle
            processes.append(replace(process, idle_s=round(idle.seconds, 1), idle_is_lower_bound=idle.is_lower_bound))
        return tuple(processes)


def _with_unknown_idle_time(process: Process) -> Process:
    reason = process.missing.get("util_pct", Unknown.UNSUPPORTED.value)
    return replace(process, missing={**process.missing, "idle_s": reason})


class WorkerTracker:
    """Tells a job that has left its work to child processes, as some evaluations do, from one that has stalled."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self._readings: dict[int, JobReading] = {}
        self._cpu_pct: dict[int, float] = {}
        self._since_look_s = 0.0

    def update(self, processes: tuple[Process, ...] | None, seconds: float) -> tuple[Process, ...] | None:
        """The processes, with `workers_cpu_pct` for those that are near a stall."""
        pids = [process.pid for process in processes or () if _may_have_stalled(process)]
        self._since_look_s += seconds
        if not pids:
            self._readings, self._cpu_pct = {}, {}
        elif self._since_look_s >= thresholds.LOOK_AT_WORKERS_EVERY_S:
            self._since_look_s = 0.0
            self._look_at(pids)
        if not processes or not self._cpu_pct:
            return processes
        return tuple(
            replace(each, workers_cpu_pct=self._cpu_pct.get(each.pid)) if each.pid in pids else each
            for each in processes
        )

    def _look_at(self, pids: Sequence[int]) -> None:
        earlier, self._readings, self._cpu_pct = self._readings, {}, {}
        for pid in pids:
            if reading := self._probe.read_job(pid):
                self._readings[pid] = reading
                if pid in earlier and earlier[pid].start_id == reading.start_id:
                    activity = activity_between(earlier[pid], reading)
                    running_pct = sum(load.running_pct for load in activity.children.values())
                    self._cpu_pct[pid] = round(running_pct + activity.ended_children_pct, 1)


def _may_have_stalled(process: Process) -> bool:
    """One that was idle all along has not."""
    is_long_idle = (process.idle_s or 0) >= thresholds.LOOK_AT_WORKERS_AFTER_S
    return is_long_idle and not process.idle_is_lower_bound and process.start_id is not None and is_job(process)
