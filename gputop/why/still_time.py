"""Joins a job's stacks to the moments at which its GPU stood still, and sums that time by line."""

from typing import NamedTuple

from gputop.why.chrometrace import Stay
from gputop.why.line_tally import LineTally
from gputop.why.places import loads_data, main_thread_first, place_of, waits_for_others, without_torn
from gputop.why.still_moments import StillMoments

_WAITS_FOR_OTHERS_SHARE = 0.3  # of the still time
_LOADS_DATA_SHARE = 0.5  # of the still time
_LEAST_STILL_SHARE = 0.03  # of the sampled time


class Stretch(NamedTuple):
    """The stacks of one process of the job, or of one of its workers."""

    pid: int
    """That of the process on the GPU, also for a worker."""
    threads: list[list[Stay]]
    is_of_a_worker: bool = False

    @property
    def end(self) -> float:
        return max(stays[-1].end for stays in self.threads)

    @property
    def main_thread(self) -> list[Stay]:
        return without_torn(main_thread_first(self.threads)[0])

    @property
    def other_threads(self) -> list[list[Stay]]:
        return [without_torn(stays) for stays in main_thread_first(self.threads)[1:]]


class StillTime:
    def __init__(self) -> None:
        self.sampled_s = 0.0
        """Of the main threads, whether or not the GPU stood still."""
        self.main_threads = LineTally()
        self.other_threads = LineTally()
        self.workers = LineTally()
        self._waited_for_others_s = 0.0
        self._loaded_data_s = 0.0

    def add(self, stretch: Stretch, moments: StillMoments, last_seen_at: float) -> None:
        """A process may run on after it was last seen on its GPU, and that time doesn't count."""
        if stretch.is_of_a_worker:
            for stay in stretch.main_thread:
                _count(stay, moments, self.workers)
            return
        for stay in stretch.main_thread:
            self.sampled_s += max(min(stay.end, last_seen_at) - stay.start, 0)
            still_s = _count(stay, moments, self.main_threads)
            if waits_for_others(stay.frames):
                self._waited_for_others_s += still_s
            if loads_data(stay.frames):
                self._loaded_data_s += still_s
        for stays in stretch.other_threads:
            for stay in stays:
                if place_of(stay.frames).is_own:  # libraries keep many threads that only wait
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
    def main_loads_data(self) -> bool:
        return self.is_enough_for_lines and self._loaded_data_s >= self.main_threads.total_s * _LOADS_DATA_SHARE


def _count(stay: Stay, moments: StillMoments, tally: LineTally) -> float:
    """Returns the time for which the GPU stood still during the stay."""
    if still_s := moments.seconds_within(stay.start, stay.end):
        tally.add(place_of(stay.frames), still_s)
    return still_s
