"""Tells a job that has paused from one that only holds memory, by whether it worked a short while ago."""

from collections.abc import Sequence

from gputop.analysis import thresholds
from gputop.analysis.levels import Levels
from gputop.analysis.verdicts.case import Stillness
from gputop.analysis.verdicts.cycles import Rhythm
from gputop.model import Process


class PauseTracker:
    def __init__(self, rested_s: float | None = None) -> None:
        """`rested_s` is how long before the first reading the GPU last worked, if the driver remembers that."""
        self.still_s = rested_s or 0.0
        self._worked_s = 0.0 if rested_s is None else thresholds.WORKED_S

    def update(self, levels: Levels, woke_up: bool) -> None:
        util_pct = levels.util_pct or 0
        if util_pct < thresholds.STILL_PCT:
            self.still_s += levels.seconds
            if self.still_s >= thresholds.PAUSE_S:
                self._worked_s = 0.0
            return
        self.still_s = 0.0
        busy_s = max(util_pct, thresholds.LIGHT_WORK_PCT) / 100 * levels.seconds
        if woke_up:  # brief work counts once it has come twice, as a server's requests do
            busy_s = max(busy_s, thresholds.WORKED_S / 2)
        self._worked_s += busy_s

    def stillness(self, processes: Sequence[Process], rhythm: Rhythm | None = None) -> Stillness:
        worked_recently = self._worked_s >= thresholds.WORKED_S and self.still_s < thresholds.PAUSE_S
        is_a_pause = worked_recently and self._could_have_done_the_work(processes)
        return Stillness(self.still_s, is_a_pause, rhythm)

    def _could_have_done_the_work(self, processes: Sequence[Process]) -> bool:
        """Not if all of them started after the work had stopped."""
        if not processes:
            return True
        return any(not process.run_time_s or process.run_time_s > self.still_s for process in processes)
