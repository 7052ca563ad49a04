"""How long each process on a GPU has held memory without working."""

from msgspec.structs import replace

from gputop.analysis import thresholds as limit
from gputop.model import Gpu, Process


class IdleTracker:
    def __init__(self) -> None:
        self._idle: dict[tuple[int, int | None], tuple[float, bool]] = {}
        self._first = True

    def update(self, gpu: Gpu, seconds: float) -> tuple[Process, ...] | None:
        before, self._idle = self._idle, {}
        first, self._first = self._first, gpu.processes is None
        if gpu.processes is None:
            return None
        still = gpu.util_pct is not None and gpu.util_pct < limit.STILL_PCT
        # The driver's shares miss light work, so a share of 0 counts only where others explain the GPU's.
        explained = any(process.util_pct for process in gpu.processes)
        processes = []
        for process in gpu.processes:
            key = (process.pid, process.start_id)
            if not still and process.util_pct is None:
                missing = {**process.missing, "idle_s": process.missing.get("util_pct", "unsupported")}
                self._idle[key] = (0.0, True)
                processes.append(replace(process, missing=missing))
                continue
            idle_s, lower_bound = before.get(key, (-seconds, first))
            resting = still or (process.util_pct == 0 and explained)
            self._idle[key] = idle_s, lower_bound = (idle_s + seconds, lower_bound) if resting else (0.0, False)
            processes.append(replace(process, idle_s=round(idle_s, 1), idle_is_lower_bound=lower_bound))
        return tuple(processes)
