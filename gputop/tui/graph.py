"""Line graphs in braille, and one-line sparks.

Columns are tied to absolute time, so a finished column never changes: it is drawn once, and the picture doesn't
shimmer as it scrolls.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import ceil, log2
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gputop import units
from gputop.tui.cells import Line, Span, join
from gputop.tui.history import Track
from gputop.tui.series import Series
from gputop.tui.styles import DIM, PLAIN

_DOTS = ((0x40, 0x04, 0x02, 0x01), (0x80, 0x20, 0x10, 0x08))  # each half of a cell, from the bottom up
_SPARKS = "▁▂▃▄▅▆▇"  # without the full block, which would touch the line above
_PICTURES_KEPT = 32


class _Picture(NamedTuple):
    """Columns end to end, numbered by their place in time. Those before `finished` won't change."""

    first: int = 0
    finished: int = 0
    depth: int = 0
    cells: Line = ("", "")


_pictures: "WeakKeyDictionary[Track, dict[object, _Picture]]" = WeakKeyDictionary()


def _columns(
    track: Track, key: object, now: float, span_s: float, width: int, draw: Callable[[float, float], Span]
) -> Line:
    """All columns end to end. `draw` gets the start and end of one."""
    pictures, seconds = _pictures.setdefault(track, {}), span_s / width
    # Readings are filed by whole seconds, so the picture ends with the second that holds the latest.
    last = ceil(ceil(now) / seconds)
    first = last - width
    settled_at = ceil(max(min(now, track.end), 0)) - 1 - seconds / 8
    finished = min(int(settled_at / seconds), last)
    old = pictures.pop((key, span_s, width), _Picture())
    reusable = min(old.finished, finished)
    resume = reusable if old.first <= first < reusable else first
    kept = slice((first - old.first) * old.depth, (resume - old.first) * old.depth)
    fresh = (draw(column * seconds, (column + 1) * seconds) for column in range(resume, last))
    cells = join([(old.cells[0][kept], old.cells[1][kept]), *fresh])
    pictures[key, span_s, width] = _Picture(first, finished, len(cells[0]) // width, cells)
    if len(pictures) > _PICTURES_KEPT:
        del pictures[next(iter(pictures))]
    return cells


def top_of(track: Track, series: Sequence[Series], subject: object, now: float, span_s: float) -> list[float]:
    """Each one's full scale. Those that follow the data share one, which moves in doublings."""
    tops = [each.full(subject) for each in series]
    extents = [track.extent(each, now - span_s, now) for each, top in zip(series, tops, strict=True) if not top]
    newest = [each.value(subject) or 0 for each, top in zip(series, tops, strict=True) if not top]
    peak = max([*(extent[1] for extent in extents if extent), *newest], default=0)
    unit = 100 if series[0].show is units.percent else units.MIB if series[0].top is None else 1
    return [top or unit * 2 ** ceil(log2(max(peak / unit, 1))) for top in tops]


def _level(value: float, top: float, height: int) -> int:
    """In dots from the bottom."""
    return round(min(max(value / top, 0), 1) * (height * 4 - 1))


def plot(
    track: Track, series: Sequence[Series], tops: Sequence[float], now: float, span_s: float, width: int, height: int
) -> list[Line]:
    """The first series is drawn over the others."""

    def draw(start: float, end: float) -> Span:
        dots, styles = [0] * height, [PLAIN] * height
        half, latest = (end - start) / 2, ceil(now)
        for each, top in zip(series, tops, strict=True):
            before, *halves = (
                track.extent(each, at, min(at + half, latest)) if at < latest else None
                for at in (start - half, start, start + half)
            )
            for side, extent in enumerate(halves):
                if extent:
                    # It reaches to the column before, so that a step is a line rather than two dashes.
                    low, high = (min(extent[0], before[1]), max(extent[1], before[0])) if before else extent
                    for level in range(_level(low, top, height), _level(high, top, height) + 1):
                        if styles[row := ~(level // 4)] in (PLAIN, each.style):  # a cell has only one colour
                            dots[row] |= _DOTS[side][level % 4]
                            styles[row] = each.style
                before = extent
        return "".join(chr(0x2800 + cell) if cell else " " for cell in dots), "".join(styles)

    text, styles = _columns(track, (tuple(series), tuple(tops), height), now, span_s, width, draw)
    return [(text[row::height], styles[row::height]) for row in range(height)]


def spark(track: Track, series: Series, top: float, now: float, span_s: float, width: int) -> Line:
    def draw(start: float, end: float) -> Span:
        if not (extent := track.extent(series, start, min(end, ceil(now)))):
            return " ", PLAIN
        mean = track.mean(series, start, min(end, ceil(now)))
        share = min(max((extent[0] if mean is None else mean) / top, 0), 1)
        dipped = extent[0] / top < share - 0.5  # however short, it leaves a notch
        return _SPARKS[round(share * 6) - dipped], series.style if extent[1] / top >= 0.005 else DIM

    return _columns(track, (series, top), now, span_s, width, draw)


def chart(
    track: Track, series: Sequence[Series], subject: object, now: float, span_s: float, width: int, height: int
) -> tuple[list[Line], int, int]:
    """A plot with its scale on the left and its lines' names on the right; and where the plot starts and ends."""
    tops = top_of(track, series, subject, now, span_s)
    fixed = len(series) > 1 and series[0].top is not None  # lines of mixed units share a scale in percent
    ticks = {0: "100%" if fixed else series[0].show(tops[0])}
    if height >= 7:
        ticks[height // 2] = "50%" if fixed else series[0].show(tops[0] / 2)
    ticks.setdefault(height - 1, "0")
    left = max(9 if series[0].top is None and len(series) > 1 else 4, *map(len, ticks.values())) + 1
    right = max(6, *(len(each.label) for each in series)) + 1
    right = right if width - left - right >= 24 and height >= len(series) > 1 else 0
    names = _names(series, tops, subject, right, height) if right else {}
    rows = plot(track, series, tops, now, span_s, max(width - left - right, 1), height)
    scale = [(f"{ticks[row]}┤" if row in ticks else "│").rjust(left) for row in range(height)]
    gap = (" " * right, PLAIN)
    dim, ends = DIM * left, [names.get(y, gap) for y in range(height)]
    lines = [
        (tick + text + name, dim + styles + style * right)
        for tick, (text, styles), (name, style) in zip(scale, rows, ends, strict=True)
    ]
    return lines, left, width - right


def _names(
    series: Sequence[Series], tops: Sequence[float], subject: object, width: int, height: int
) -> dict[int, Span]:
    """By row: each beside the end of its line, or as near to it as the others allow."""
    ends = [
        (each, value / top)
        for each, top in zip(series, tops, strict=True)
        if (value := each.value(subject)) is not None
    ]
    names, row = {}, -1
    for position, (each, share) in enumerate(sorted(ends, key=lambda end: -end[1])):
        row = min(max(height - 1 - _level(share, 1, height) // 4, row + 1), height - len(ends) + position)
        names[row] = (f" {each.label}".ljust(width), each.style)
    return names


@lru_cache(maxsize=16)
def time_axis(span_s: float, width: int) -> str:
    def ago(seconds: float) -> str:
        size, unit = next((size, unit) for size, unit in ((3600, "h"), (60, "m"), (1, "s")) if seconds % size == 0)
        return f" -{seconds / size:g}{unit} "

    axis = "─" * width
    if width < 12:
        return axis
    parts = 1 if width < 30 else {300: 5, 900: 3, 21600: 3}.get(int(span_s), 2 if width < 70 else 4)
    parts = parts if width / parts >= 10 else 1
    for part in range(parts):
        label = ago(span_s * (parts - part) / parts)
        at = max(round(width * part / parts) - len(label) // 2, 0)
        axis = axis[:at] + label + axis[at + len(label) :]
    return axis[:-5] + " now "
