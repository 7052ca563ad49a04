"""Keeps one GPU's recent readings, and its verdict steady."""

from collections.abc import Sequence

from gputop.analysis import thresholds as limit
from gputop.analysis.reading import Reading, latest, mean
from gputop.analysis.verdict import Circumstances, Finding, judge
from gputop.model import Gpu, Verdict

_CHANGED = Finding("unknown", "The work has just changed.")
_STILL = ("idle", "holding")


class VerdictTracker:
    def __init__(self, rested_s: float | None = None) -> None:
        """`rested_s` is how long before the first reading the GPU last worked, if that is known."""
        self.readings: Sequence[Reading] = []
        self._shown = _CHANGED
        self._shown_s = self._followed_s = self._same_pids_s = 0.0
        self._challenger, self._challenged_s = "", 0.0
        self._pids: frozenset[int] | None = None
        self._worked_s = 0.0 if rested_s is None else limit.WORKED_S
        self._still_s = rested_s or 0.0

    def update(self, gpu: Gpu, reading: Reading, has_peers: bool) -> Verdict:
        self._count_work(reading)
        changed = self._work_changed(gpu, reading)
        if changed or self._is_getting_going(reading):
            self.readings, self._followed_s = [], 0.0
        if changed and (reading.util or 0) >= limit.STILL_PCT and reading.seconds < limit.WINDOW_S:
            self._show(_CHANGED, 0.0)  # this reading is part old and part new, so it is left out
        else:
            self.readings = latest([*self.readings, reading], limit.CYCLE_MEMORY_S)
            self._weigh(self._circumstances(gpu, has_peers), reading.seconds)
        basis = "estimate" if reading.sm is None else "counters"
        return Verdict(self._shown.code, basis, round(self._shown_s, 1), self._shown.text)

    def _count_work(self, reading: Reading) -> None:
        if (reading.util or 0) < limit.STILL_PCT:
            self._still_s += reading.seconds
            self._worked_s *= self._still_s < limit.PAUSE_S
        else:
            self._still_s = 0.0
            # A long run of even the lightest work counts, or its pauses would read as memory merely held.
            self._worked_s += max((reading.util or 0) / 100, 0.25) * max(reading.seconds, 0)

    def _work_changed(self, gpu: Gpu, reading: Reading) -> bool:
        pids = frozenset(process.pid for process in gpu.processes or ())
        before, self._pids = self._pids, pids
        if before is None:
            return False
        replaced = pids != before and pids.isdisjoint(before)
        # A run of short-lived processes is one workload.
        new_workload = replaced and (self._same_pids_s >= limit.WINDOW_S or self._shown.code == "idle")
        self._same_pids_s = 0.0 if replaced else self._same_pids_s + reading.seconds
        if replaced:
            self._worked_s = self._still_s = 0.0
        util = reading.util or 0
        twice = self.readings and min(util, self.readings[-1].util or 0) >= limit.BLIP_PCT
        woke = self._shown.code in _STILL and bool(twice or util >= limit.STARTED_PCT) and _holder(gpu) != "desktop"
        return new_workload or woke

    def _is_getting_going(self, reading: Reading) -> bool:
        if not 0 < self._followed_s < limit.WARM_UP_S or (util := reading.util or 0) < limit.WAITING_PCT:
            return False
        return all(util - (each.util or 0) >= limit.JUMP_PCT for each in self.readings)

    def _circumstances(self, gpu: Gpu, has_peers: bool) -> Circumstances:
        processes = gpu.processes or ()
        was_there = not processes or any((each.run_time_s or limit.PAUSE_S) > self._still_s for each in processes)
        paused = was_there and self._worked_s >= limit.WORKED_S and self._still_s < limit.PAUSE_S
        return Circumstances(gpu.memory.used_bytes, _holder(gpu), self._still_s, paused, has_peers)

    def _weigh(self, around: Circumstances, seconds: float) -> None:
        settling = self._followed_s < limit.NEWEST_S  # a first glimpse is soon corrected
        self._followed_s += seconds
        standing = "unknown" if settling else self._shown.code
        cycles = _whole_cycles(self.readings)
        found = judge(mean(cycles or latest(self.readings, limit.WINDOW_S)), around, standing)
        no_dispute = found.code == standing or standing == "unknown" or {found.code, standing} == set(_STILL)
        if settling or no_dispute or seconds >= limit.WINDOW_S:
            self._show(found, seconds)
            return
        newest = found if cycles else judge(mean(latest(self.readings, limit.NEWEST_S)), around, standing)
        if newest.code != self._challenger:
            self._challenger, self._challenged_s = newest.code, 0.0
        self._challenged_s += seconds
        if found.code == newest.code and self._challenged_s >= limit.DWELL_S * 0.95:
            self._show(found, seconds)
        else:
            self._shown_s += seconds

    def _show(self, finding: Finding, seconds: float) -> None:
        self._shown_s = seconds + self._shown_s * (finding.code == self._shown.code)
        self._shown, self._challenger = finding, ""


def _holder(gpu: Gpu) -> str:
    used, processes = gpu.memory.used_bytes or 0, gpu.processes or ()
    desktop_bytes = min((gpu.memory.total_bytes or 0) * limit.DESKTOP_SHARE, limit.DESKTOP_BYTES)
    if any("graphics" not in process.kinds for process in processes):
        return "process"
    if processes:
        return "desktop" if used <= max(desktop_bytes, limit.HELD_BYTES) else "process"
    # Without its own figure, the driver's reserve counts as used; and other vendors hide other users' desktops.
    exact = gpu.memory.reserved_bytes is not None and gpu.processes is not None
    return "unseen" if used > max(limit.HELD_BYTES, 0 if exact else desktop_bytes) else "none"


def _whole_cycles(readings: Sequence[Reading]) -> Sequence[Reading]:
    """From the first stop to the last, if the job keeps stopping and going: over those its mean holds still."""
    stops: list[int] = []
    high, phase_s, longest_phase_s = False, 0.0, 0.0
    for position, reading in enumerate(readings):
        util = reading.util or 0
        if util <= limit.CYCLE_LOW_PCT if high else util >= limit.CYCLE_HIGH_PCT:
            if stops:
                longest_phase_s = max(longest_phase_s, phase_s)
            if high:
                stops.append(position)
            high, phase_s = not high, 0.0
        phase_s += reading.seconds
    if len(stops) < 2 or phase_s > longest_phase_s * 1.25 + limit.NEWEST_S:
        return ()
    return readings[stops[0] : stops[-1]]
