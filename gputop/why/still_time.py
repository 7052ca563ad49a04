"""Joins a job's stacks to the moments at which its GPU stood still, and sums that time by line."""

from gputop.why.chrometrace import Stay
from gputop.why.line_tally import LineTally
from gputop.why.places import loads_data, place_of, waits_for_others
from gputop.why.still_moments import StillMoments
from gputop.why.stretch import Stretch, moves

_WAITS_FOR_OTHERS_SHARE = 0.3  # of the still time
_WORKERS_AHEAD_SHARE = 0.5  # of the still time
_LOADS_DATA_SHARE = 0.5  # of the still time
_LEAST_STILL_SHARE = 0.03  # of the sampled time


class StillTime:
    def __init__(self) -> None:
        self.sampled_s = 0.0
        """Of the main threads, whether or not the GPU stood still."""
        self.main_threads = LineTally()
        self.other_threads = LineTally()
        self.workers = LineTally()
        self._waited_for_others_s = 0.0
        self._workers_waited_s = 0.0
        self._loaded_data_s = 0.0
        self._main_has_moved = False
        self._others_have_moved = False

    def add(self, stretch: Stretch, moments: StillMoments, last_seen_at: float) -> None:
        """A process may run on after it was last seen on its GPU, and that time doesn't count."""
        if stretch.is_of_a_worker:
            for stay in stretch.main_thread:
                still_s = _count(stay, moments, self.workers)
                if waits_for_others(stay.frames):
                    self._workers_waited_s += still_s
            return
        for stay in stretch.main_thread:
            self.sampled_s += max(min(stay.end, last_seen_at) - stay.start, 0)
            still_s = _count(stay, moments, self.main_threads)
            if waits_for_others(stay.frames):
                self._waited_for_others_s += still_s
            if loads_data(stay.frames):
                self._loaded_data_s += still_s
        moving_threads = list(filter(moves, stretch.other_threads))
        self._main_has_moved |= moves(stretch.main_thread)
        self._others_have_moved |= bool(moving_threads)
        for stays in moving_threads or stretch.other_threads:
            for stay in stays:
                if place_of(stay.frames).is_own:
                    _count(stay, moments, self.other_threads)

    @property
    def share(self) -> float | None:
        """Of the sampled time."""
        return min(self.main_threads.total_s / self.sampled_s, 1) if self.sampled_s else None

    @property
    def is_enough_for_lines(self) -> bool:
        return (self.share or 0) >= _LEAST_STILL_SHARE

    @property
    def main_waits_for_others(self) -> bool:
        return self._waited_for_others_s >= self.main_threads.total_s * _WAITS_FOR_OTHERS_SHARE

    @property
    def only_other_threads_move(self) -> bool:
        return self._others_have_moved and not self._main_has_moved

    @property
    def workers_wait_for_main(self) -> bool:
        workers_wait = self._workers_waited_s > self.workers.total_s * _WORKERS_AHEAD_SHARE
        return workers_wait and not self.main_waits_for_others

    @property
    def main_loads_data(self) -> bool:
        return self.is_enough_for_lines and self._loaded_data_s >= self.main_threads.total_s * _LOADS_DATA_SHARE


def _count(stay: Stay, moments: StillMoments, tally: LineTally) -> float:
    """Returns the time for which the GPU stood still during the stay."""
    if still_s := moments.seconds_within(stay.start, stay.end):
        tally.add(place_of(stay.frames), still_s)
    return still_s
