"""Keeps one GPU's recent readings, and its verdict steady."""

from collections.abc import Sequence

from gputop import units
from gputop.analysis import thresholds as limit
from gputop.analysis.cycles import while_working, whole_cycles
from gputop.analysis.holders import holder_of, job_rests_beside_desktop, only_draws
from gputop.analysis.reading import Reading, latest, typical
from gputop.analysis.verdict import Circumstances, Finding, judge
from gputop.model import Gpu, Verdict

_STARTING = Finding("unknown", "Work has just started.")
_STILL = ("idle", "holding")
_MOST_READINGS = 200  # so that a short interval doesn't make each tick dear


class VerdictTracker:
    def __init__(self, rested_s: float | None = None) -> None:
        """`rested_s` is how long before the first reading the GPU last worked, if that is known."""
        self.readings: list[Reading] = []
        self._shown, self._shown_s = _STARTING, 0.0
        self._challenger, self._challenged_s = "", 0.0
        self._followed_s = 0.0
        """Since the last fresh start. Readings before it count only towards cycles."""
        self._pids: frozenset[int] | None = None
        self._same_pids_s = 0.0
        self._worked_s = 0.0 if rested_s is None else limit.WORKED_S
        self._still_s = rested_s or 0.0

    def update(self, gpu: Gpu, reading: Reading, has_peers: bool) -> Verdict:
        if job_rests_beside_desktop(gpu):
            reading = reading._replace(util=0.0)
        holder, util = holder_of(gpu), reading.util or 0
        replaced = self._is_a_new_workload(gpu, reading.seconds)
        woke = holder != "desktop" and self._wakes(util)
        if replaced:
            self.readings = []
        if replaced or woke or self._is_getting_going(util):
            self._followed_s = 0.0
        self._count_work(reading, woke)
        self.readings = [
            *self.readings[-min(int(limit.CYCLE_MEMORY_S / reading.seconds) + 2, _MOST_READINGS) :],
            reading,
        ]
        if (replaced or woke) and util >= limit.STILL_PCT and reading.seconds < limit.WINDOW_S:
            # This reading is part old and part new, so it decides nothing.
            self._show(_STARTING if self._shown.code in _STILL else self._shown, reading.seconds)
        else:
            self._weigh(self._circumstances(gpu, holder, has_peers), reading)
        basis = "estimate" if reading.sm is None else "counters"
        return Verdict(self._shown.code, basis, round(self._shown_s, 1), self._shown.text)

    def _is_a_new_workload(self, gpu: Gpu, seconds: float) -> bool:
        pids = frozenset(process.pid for process in gpu.processes or ())
        before, self._pids = self._pids, pids
        if before is None or pids == before or not pids.isdisjoint(before):
            self._same_pids_s += seconds
            return False
        lasted_s, self._same_pids_s, self._worked_s, self._still_s = self._same_pids_s, 0.0, 0.0, 0.0
        # Short-lived processes that follow each other without a gap are one workload.
        return lasted_s >= limit.WINDOW_S or not pids or self._shown.code == "idle"

    def _wakes(self, util: float) -> bool:
        if not self.readings or (self._shown.code not in _STILL and self._still_s < limit.DWELL_S):
            return False
        return util >= limit.STARTED_PCT or min(util, self.readings[-1].util or 0) >= limit.BLIP_PCT

    def _is_getting_going(self, util: float) -> bool:
        if not 0 < self._followed_s < limit.WARM_UP_S or util < limit.WAITING_PCT:
            return False
        return all(util - (each.util or 0) >= limit.JUMP_PCT for each in latest(self.readings, self._followed_s))

    def _count_work(self, reading: Reading, woke: bool) -> None:
        if (reading.util or 0) < limit.STILL_PCT:
            self._still_s += reading.seconds
            self._worked_s *= self._still_s < limit.PAUSE_S
        else:
            self._still_s = 0.0
            # Light work counts if it lasts or comes again, as a server's does; else its pauses would read `holding`.
            self._worked_s += max(max((reading.util or 0) / 100, 0.25) * reading.seconds, woke * limit.WORKED_S / 2)

    def _circumstances(self, gpu: Gpu, holder: str, has_peers: bool) -> Circumstances:
        processes = gpu.processes or ()
        was_there = not processes or any((each.run_time_s or limit.PAUSE_S) > self._still_s for each in processes)
        paused = was_there and self._worked_s >= limit.WORKED_S and self._still_s < limit.PAUSE_S
        return Circumstances(gpu.memory.used_bytes, holder, self._still_s, paused, has_peers, only_draws(gpu))

    def _recent(self, seconds: float) -> Sequence[Reading]:
        return latest(self.readings, min(seconds, self._followed_s))

    def _cycles(self, around: Circumstances) -> Sequence[Reading]:
        """None where the job now does something other than what it did in them."""
        cycles, recent = whole_cycles(self.readings), latest(self.readings, limit.WINDOW_S)
        if cycles and len(while_working(recent)) == len(recent):
            usual = judge(typical(while_working(cycles)), around).code
            return cycles if judge(typical(recent), around, usual).code == usual else ()
        return cycles

    def _weigh(self, around: Circumstances, reading: Reading) -> None:
        seconds, cycles = reading.seconds, self._cycles(around)
        settling = self._followed_s < limit.NEWEST_S and not cycles  # a first glimpse is soon corrected
        self._followed_s += seconds
        standing = "unknown" if settling else self._shown.code
        if cycles:
            overall = typical(cycles)
            code, text = judge(overall, around, standing)
            found = newest = Finding(code, f"{text[:-1]} (over {units.duration(overall.seconds)}).")
        else:
            # An estimate rests on glimpses, of which it needs several.
            least_s = min(3 * seconds, limit.GLIMPSES_S) if reading.sm is None else 0.0
            found = judge(typical(self._recent(max(limit.WINDOW_S, least_s))), around, standing)
            newest = judge(typical(self._recent(max(limit.NEWEST_S, least_s))), around, standing)
        if standing == "unknown" or {found.code, standing} == set(_STILL):
            self._show(found, seconds)
            return
        self._challenged_s = seconds + self._challenged_s * (newest.code == self._challenger)
        self._challenger = newest.code
        if found.code == newest.code == standing:
            # Halfway through a change, the mean's figures would be those of neither side.
            steady = cycles or judge(reading, around, standing).code == standing
            self._show(found if steady else self._shown, seconds)
        elif found.code == newest.code and self._challenged_s >= limit.DWELL_S * 0.95:
            self._show(newest, seconds)
        else:
            self._shown_s += seconds

    def _show(self, finding: Finding, seconds: float) -> None:
        self._shown_s = seconds + self._shown_s * (finding.code == self._shown.code)
        self._shown, self._challenger = finding, ""
