"""A day of readings in bounded memory. Each stretch of time keeps its lowest and highest value, so dips survive."""

import threading
from array import array
from collections.abc import Sequence
from math import ceil, inf
from operator import attrgetter

from gputop.tui.series import Series

Tiers = Sequence[tuple[int, int]]
"""Seconds that a bucket covers, and buckets kept; the finest first."""
LIVE: Tiers = ((1, 320), (5, 760), (120, 750))
SHORT: Tiers = LIVE[:1]


def for_replay(gpus: int) -> Tiers:
    """Any moment may be sought, so far more is kept: about 40 MiB in all."""
    share = 8 / max(gpus, 8)
    return ((1, int(4000 * share)), (5, int(17400 * share)), (120, max(int(5000 * share), 750)))


class _Tier:
    """A bucket holds each series' lowest value, then each one's highest, negated: one `min` merges both."""

    def __init__(self, step: int, capacity: int, stride: int) -> None:
        self.step, self.capacity, self.stride = step, capacity, stride
        self.values = array("f")
        self.first = 0
        self.trimmed = False

    def add(self, start: float, end: float, row: "array[float]") -> None:
        stride, values, last = self.stride, self.values, ceil(end / self.step) - 1
        first = min(max(ceil(start / self.step), last - self.capacity), last)
        if not values or first - self.first - len(values) // stride > self.capacity:
            self.trimmed, self.first = bool(values), first
            del values[:]
        for bucket in range(max(first, self.first), last + 1):
            at = (bucket - self.first) * stride
            if at < len(values):
                values[at : at + stride] = array("f", map(min, values[at : at + stride], row))
            else:
                values.extend(array("f", [inf]) * (at - len(values)) + row)
        if (excess := len(values) // stride - self.capacity) > self.capacity // 16:
            del values[: excess * stride]
            self.first += excess
            self.trimmed = True


class Track:
    """The history of one GPU or process. A replay fills it from another thread."""

    def __init__(self, series: Sequence[Series], tiers: Tiers) -> None:
        self._columns = {each.path: column for column, each in enumerate(series)}
        self._read = attrgetter(*self._columns)
        self._tiers = [_Tier(step, capacity, 2 * len(series)) for step, capacity in tiers]
        self._lock = threading.Lock()
        self.end = -inf

    def add(self, subject: object, at: float, interval_s: float) -> None:
        if at <= self.end:
            return
        values = self._read(subject)
        lows = [inf if value is None else value for value in values]
        row = array("f", lows + [inf if value is None else -value for value in values])
        # A reading covers the time since the last, unless that was so long ago that it leaves a gap.
        start = self.end if at - self.end <= 2 * interval_s + 1 else at - interval_s
        with self._lock:
            for tier in self._tiers:
                tier.add(start, at, row)
            self.end = at

    def extent(self, series: Series, start: float, end: float) -> tuple[float, float] | None:
        """The lowest and highest value between two times, or None where nothing is known."""
        with self._lock:
            usable = [tier for tier in self._tiers if not tier.trimmed or tier.first * tier.step <= start]
            if not usable:
                return None
            tier = next((each for each in reversed(usable) if each.step * 4 <= end - start), usable[0])
            # A bucket belongs to the stretch that holds its middle: to one only, or lines would be drawn twice.
            first, last = round(start / tier.step + 1e-6) - tier.first, round(end / tier.step + 1e-6) - tier.first
            if first == last:
                first = int((start + end) / 2 // tier.step) - tier.first
                last = first + 1
            at, stop = max(first, 0) * tier.stride + self._columns[series.path], max(last, 0) * tier.stride
            low = min(tier.values[at : stop : tier.stride], default=inf)
            if low == inf:
                return None
            return low, -min(tier.values[at + tier.stride // 2 : stop : tier.stride])
