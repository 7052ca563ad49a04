"""A day of readings in bounded memory. Each stretch of time keeps its lowest and highest value, so dips survive."""

import threading
from array import array
from collections.abc import Sequence
from math import ceil, inf
from operator import add, attrgetter

from gputop.tui.series import Series

Tiers = Sequence[tuple[int, int]]
"""Seconds that a bucket covers, and buckets kept; the finest first."""
LIVE: Tiers = ((1, 320), (5, 760), (120, 750))
SHORT: Tiers = LIVE[:1]


def for_replay(gpus: int) -> Tiers:
    """Any moment may be sought, so far more is kept: about 60 MiB in all."""
    share = 8 / max(gpus, 8)
    return ((1, int(4000 * share)), (5, int(17400 * share)), (120, max(int(5000 * share), 750)))


class _Tier:
    """A bucket holds each series' lowest value, each one's highest, negated so that one `min` merges both, each
    one's sum, and last the number of readings. Unknown is infinite."""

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
                split = stride // 3 * 2
                merged = array("f", map(min, values[at : at + split], row))
                merged.extend(map(add, values[at + split : at + stride], row[split:]))
                values[at : at + stride] = merged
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
        self._tiers = [_Tier(step, capacity, 3 * len(series) + 1) for step, capacity in tiers]
        self._lock = threading.Lock()
        self.end = -inf

    def add(self, subject: object, at: float, interval_s: float) -> None:
        if at <= self.end:
            return
        values = self._read(subject)
        lows = [inf if value is None else value for value in values]
        row = array("f", lows + [inf if value is None else -value for value in values] + lows + [1])
        # A reading covers the time since the last, unless that was so long ago that it leaves a gap.
        start = self.end if at - self.end <= 2 * interval_s + 1 else at - interval_s
        with self._lock:
            for tier in self._tiers:
                tier.add(start, at, row)
            self.end = at

    def _buckets(self, start: float, end: float) -> tuple["array[float]", int, int, int]:
        """The values of the tier that suits, and the start, stop and step of its buckets between two times."""
        usable = [tier for tier in self._tiers if not tier.trimmed or tier.first * tier.step <= start]
        if not usable:
            return array("f"), 0, 0, 1
        tier = next((each for each in reversed(usable) if each.step * 4 <= end - start), usable[0])
        # A bucket belongs to the stretch that holds its middle: to one only, or lines would be drawn twice.
        first, last = round(start / tier.step + 1e-6) - tier.first, round(end / tier.step + 1e-6) - tier.first
        if first == last:
            first = int((start + end) / 2 // tier.step) - tier.first
            last = first + 1
        return tier.values, max(first, 0) * tier.stride, max(last, 0) * tier.stride, tier.stride

    def extent(self, series: Series, start: float, end: float) -> tuple[float, float] | None:
        """The lowest and highest value between two times, or None where nothing is known."""
        with self._lock:
            values, at, stop, step = self._buckets(start, end)
            at += self._columns[series.path]
            low = min(values[at:stop:step], default=inf)
            return None if low == inf else (low, -min(values[at + step // 3 : stop : step]))

    def mean(self, series: Series, start: float, end: float) -> float | None:
        """Of the buckets in which the value was always known."""
        with self._lock:
            values, at, stop, step = self._buckets(start, end)
            sums = values[at + step // 3 * 2 + self._columns[series.path] : stop : step]
            means = [
                total / count
                for total, count in zip(sums, values[at + step - 1 : stop : step], strict=True)
                if total < inf
            ]
            return sum(means) / len(means) if means else None
