"""Tells a leak from memory that warms up, levels off, or comes and goes.

It looks only at the floor: the amounts that the memory has reached and never again fallen below. Memory that comes and
goes leaves the floor flat. A leak makes it rise along a straight line, steadily or in stairs, for however long.

A warm-up that grows evenly for as long looks the same, and its warning ends soon after it. A leak inside a pool that
was reserved at the start, as JAX and TensorFlow reserve theirs, can't be seen from the driver.
"""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from gputop.analysis import thresholds

_MOST_RISES_KEPT = 128  # beyond this they are thinned, so that each look stays cheap
_MOST_FALLS_KEPT = 16  # enough to see that a peak recurs
_THINNING = 8  # rises are kept about an eighth of their age apart, so that a month of them fits
_SHORTEST_PART_SHARE = 0.5  # of the length that the parts would have if they were equal
_LOOK_EVERY_S = 3.0  # a look searches the whole floor, which is too dear for each tick


class _Rise(NamedTuple):
    """Since this time, at least so much has been held."""

    at: float
    size_bytes: int
    worked_s: float
    """For how long the GPU had worked until then."""


class _Fall(NamedTuple):
    at: float
    size_bytes: int


class Growth(NamedTuple):
    bytes_per_s: float
    swing_bytes: float
    """What it will take on top of its present size at its next recurring peak, such as an evaluation's."""


class _Leak(NamedTuple):
    bytes_per_s: float
    parts: Sequence[_Rise]
    """The ends of the parts in which it was seen."""
    patience_s: float
    """For how long it may rest, as it does on each stair."""
    swing_bytes: int

    def growth(self, size_bytes: int, at: float) -> Growth:
        last = self.parts[-1]
        above_the_floor = max(size_bytes - last.size_bytes - self.bytes_per_s * (at - last.at), 0)
        return Growth(self.bytes_per_s, max(self.swing_bytes - above_the_floor, 0))

    def goes_on(self, size_bytes: int, at: float) -> bool:
        """Whether it has kept up at least half of its rate to reach this size."""
        last = self.parts[-1]
        return size_bytes >= last.size_bytes + self.bytes_per_s / 2 * (at - last.at - self.patience_s)


class GrowthTracker:
    """Follows the memory of one process on one GPU."""

    def __init__(self) -> None:
        self._floor: list[_Rise] = []
        self._falls: list[_Fall] = []
        self._leak: _Leak | None = None
        self._highest_since_look = 0
        self._has_changed = False
        self._next_look_at = 0.0
        self._longest_false_alarm_s = 0.0

    def update(self, size_bytes: int, free_bytes: int, at: float, worked_s: float) -> Growth | None:
        """None unless it leaks."""
        if not self._floor or size_bytes != self._floor[-1].size_bytes:
            self._move_floor(_Rise(at, size_bytes, worked_s))
            self._has_changed = True
        if self._has_changed and at >= self._next_look_at:
            self._has_changed = False
            self._next_look_at = at + _LOOK_EVERY_S
            if (leak := self._find_leak(free_bytes)) and leak.goes_on(size_bytes, at):
                self._leak = leak
                self._highest_since_look = size_bytes
        if self._leak:
            self._end_if_over(self._leak, size_bytes, at)
        return self._leak.growth(size_bytes, at) if self._leak else None

    def _move_floor(self, latest: _Rise) -> None:
        floor = self._floor
        if floor and (fallen_bytes := floor[-1].size_bytes - latest.size_bytes) >= thresholds.LEAK_BYTES:
            self._falls = [*self._falls[-_MOST_FALLS_KEPT:], _Fall(latest.at, fallen_bytes)]
        while floor and floor[-1].size_bytes >= latest.size_bytes:
            latest = floor.pop()._replace(size_bytes=latest.size_bytes)
        floor.append(latest)
        if len(floor) > _MOST_RISES_KEPT:
            self._floor = _thinned(floor)

    def _find_leak(self, free_bytes: int) -> _Leak | None:
        """The longest stretch, up to now, that looks like one."""
        last = self._floor[-1]
        least_bytes = max(thresholds.LEAK_BYTES, free_bytes * thresholds.LEAK_SHARE_OF_FREE)
        for position, first in enumerate(self._floor[: -thresholds.LEAK_PARTS]):
            if last.size_bytes - first.size_bytes < least_bytes or last.at - first.at < thresholds.URGENT_LEAK_S:
                break
            if not self._is_long_enough(first, last, free_bytes):
                continue
            rises = self._floor[position:]
            if (parts := _in_equal_parts(rises)) and (bytes_per_s := _steady_rate(parts, free_bytes)):
                return _Leak(bytes_per_s, parts, _patience_s(rises, since=parts[-2].at), self._swing_bytes(parts))
        return None

    def _swing_bytes(self, parts: Sequence[_Rise]) -> int:
        """As much as it has given back at least twice in this time, and not only at its start."""
        falls = [fall for fall in self._falls if fall.at > parts[0].at]
        if len(falls) < 2 or falls[-1].at < parts[len(parts) // 2].at:
            return 0
        return sorted(fall.size_bytes for fall in falls)[-2]

    def _is_long_enough(self, first: _Rise, last: _Rise, free_bytes: int) -> bool:
        length_s = last.at - first.at
        if length_s < thresholds.FALSE_ALARM_FACTOR * self._longest_false_alarm_s:
            return False
        if last.worked_s - first.worked_s < length_s * thresholds.LEAK_WORK_SHARE:
            return length_s >= thresholds.LOADING_S
        time_left_s = free_bytes / _rate(first, last)
        if time_left_s <= length_s:
            return True
        patience_s = min(time_left_s * thresholds.LEAK_SHARE_OF_TIME_LEFT, thresholds.PATIENT_LEAK_S)
        return length_s >= max(thresholds.LEAK_S, patience_s)

    def _end_if_over(self, leak: _Leak, size_bytes: int, at: float) -> None:
        first, middle = leak.parts[0], leak.parts[len(leak.parts) // 2]
        self._highest_since_look = max(self._highest_since_look, size_bytes)
        if size_bytes < middle.size_bytes:  # it was given back, as it will be the next time
            self._longest_false_alarm_s = at - first.at
            self._leak = None
        elif not leak.goes_on(self._highest_since_look, at):
            self._leak = None


def _thinned(floor: Sequence[_Rise]) -> list[_Rise]:
    now = floor[-1].at
    kept = [floor[0]]
    for rise in floor[1:-1]:
        if rise.at - kept[-1].at > (now - rise.at) / _THINNING:
            kept.append(rise)
    return [*kept, floor[-1]]


def _in_equal_parts(rises: Sequence[_Rise]) -> list[_Rise] | None:
    """The rises that divide these into parts of about the same time, if there are such. Both ends are among them."""
    part_s = (rises[-1].at - rises[0].at) / thresholds.LEAK_PARTS
    ends = [rises[0]]
    for number in range(1, thresholds.LEAK_PARTS + 1):
        wanted = rises[0].at + number * part_s
        following = min(bisect_left(rises, (wanted,)), len(rises) - 1)
        before, after = rises[following - 1], rises[following]
        ends.append(before if wanted - before.at < after.at - wanted else after)
        if ends[-1].at - ends[-2].at < part_s * _SHORTEST_PART_SHARE:
            return None
    return ends


def _steady_rate(parts: Sequence[_Rise], free_bytes: int) -> float | None:
    """None if the parts differ much, or if it slows down so that it would level off before the memory is full."""
    rates = [_rate(first, last) for first, last in pairwise(parts)]
    if max(rates) > min(rates) * thresholds.LEAK_UNEVENNESS:
        return None
    first, middle, last = parts[0], parts[len(parts) // 2], parts[-1]
    slowing = _rate(middle, last) / _rate(first, middle)
    if slowing < 1:
        still_to_come = (last.size_bytes - middle.size_bytes) * slowing / (1 - slowing)  # a geometric series
        if still_to_come < free_bytes:
            return None
    rates.sort()
    return (rates[(len(rates) - 1) // 2] + rates[len(rates) // 2]) / 2  # `statistics` would cost each start 5 ms


def _rate(first: _Rise, last: _Rise) -> float:
    return (last.size_bytes - first.size_bytes) / (last.at - first.at)


def _patience_s(rises: Sequence[_Rise], since: float) -> float:
    longest_stair_s = max(later.at - earlier.at for earlier, later in pairwise(rises) if later.at > since)
    return max(thresholds.LEAK_PATIENCE_S, thresholds.LEAK_PATIENCE_STAIRS * longest_stair_s)
