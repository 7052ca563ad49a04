"""Sums the time at each line of a job, in memory that does not grow with the job's length."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from gputop.why.answer import Line
from gputop.why.chrometrace import Frame
from gputop.why.places import Place

T = TypeVar("T")

SourceOf = Callable[[Frame], str | None]

_MOST_PLACES = 2000
_MOST_LINES = 8
_LEAST_SHARE_PCT = 2.0


class LineTally:
    def __init__(self) -> None:
        self.total_s = 0.0
        self._seconds: defaultdict[Place, float] = defaultdict(float)

    def add(self, place: Place, seconds: float) -> None:
        self.total_s += seconds
        self._seconds[place] += seconds
        if len(self._seconds) > _MOST_PLACES:
            self._seconds = defaultdict(float, _longest_first(self._seconds.items())[: _MOST_PLACES // 2])

    def lines(self, source_of: SourceOf, own: bool | None = None) -> list[Line]:
        """The largest first. `own` chooses the user's own lines, or the libraries'; None is both."""
        chosen = {place: seconds for place, seconds in self._seconds.items() if own in (None, place.is_own)}
        frames = _longest_first((place.frame, seconds) for place, seconds in chosen.items())
        return [
            self._line(frame, {place: chosen[place] for place in chosen if place.frame == frame}, source_of(frame))
            for frame, seconds in frames[:_MOST_LINES]
            if seconds / self.total_s * 100 >= _LEAST_SHARE_PCT
        ]

    def _line(self, frame: Frame, places: Mapping[Place, float], source: str | None) -> Line:
        line_s = sum(places.values())
        calls, _ = _longest_first((place.calls, seconds) for place, seconds in places.items())[0]
        inside, inside_s = _longest_first((place.inside, seconds) for place, seconds in places.items())[0]
        share_pct = round(line_s / self.total_s * 100, 1)
        return Line(*frame, calls, inside if inside_s > line_s / 2 else None, share_pct, source)


def _longest_first(times: Iterable[tuple[T, float]]) -> list[tuple[T, float]]:
    """Each thing once, with the sum of its times."""
    totals: defaultdict[T, float] = defaultdict(float)
    for thing, seconds in times:
        totals[thing] += seconds
    return sorted(totals.items(), key=lambda total: total[1], reverse=True)
