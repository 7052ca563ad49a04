"""Jobs that keep stopping and going. Over whole cycles their mean holds still, where no fixed window's does."""

from collections.abc import Sequence

from gputop.analysis import thresholds as limit
from gputop.analysis.reading import Reading

_CYCLES_JUDGED = 3


def whole_cycles(readings: Sequence[Reading]) -> Sequence[Reading]:
    """The latest few, from one stop to another; none once the present phase has outlasted its like."""
    stops: list[int] = []
    working, phase_s, longest_s = False, 0.0, [0.0, 0.0]
    for position, reading in enumerate(readings):
        util = reading.util or 0
        if util <= limit.CYCLE_LOW_PCT if working else util >= limit.CYCLE_HIGH_PCT:
            if stops:
                longest_s[working] = max(longest_s[working], phase_s)
            if working:
                stops.append(position)
            working, phase_s = not working, 0.0
        phase_s += reading.seconds
    if len(stops) < 2 or phase_s > longest_s[working] * 1.25 + limit.NEWEST_S:
        return ()
    return readings[stops[-_CYCLES_JUDGED - 1 :][0] : stops[-1]]


def while_working(readings: Sequence[Reading]) -> list[Reading]:
    return [reading for reading in readings if (reading.util or 0) >= limit.CYCLE_HIGH_PCT]
