"""Several readings, each in a filled area of its own, over one strip of verdicts and one time axis."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.text.styles import BOLD, DIM, PLAIN
from gputop.tui.data.history import StateTrack, Track
from gputop.tui.data.series import Series
from gputop.tui.drawing import plots
from gputop.tui.drawing.cells import NOTHING, Line, blank, join, line, padded, spread
from gputop.tui.drawing.plots import Window

_CAPTIONED_ROWS = 3  # with so many rows, an area can spare one for its name and scale
_LEAST_PLOT_WIDTH = 6
_VALUE_WIDTH = 9
_STRIP_LABEL = "Verdict"


class Chart(NamedTuple):
    series: Sequence[Series]
    track: Track
    subject: object
    """The GPU or process as it is now."""
    now: float
    span_s: int
    states: StateTrack | None = None
    is_stale: bool = False
    lists_values: bool = False
    """Whether even an area of one row has its value beside its name."""
    axis_style: str = DIM


def draw(chart: Chart, width: int, height: int) -> list[Line]:
    has_strip = chart.states is not None and height >= 4
    rows = height - (2 if has_strip else 1)
    shown = _that_fit(chart.series, rows)
    if not shown:
        return padded([], width, height)
    has_captions = rows // len(shown) >= _CAPTIONED_ROWS
    margin = 0 if has_captions else max(len(_STRIP_LABEL), *(len(each.label) for each in shown)) + 1
    if chart.lists_values and margin:
        margin += _VALUE_WIDTH + 2
    window = Window(chart.now, chart.span_s, max(width - margin, _LEAST_PLOT_WIDTH))

    lines = []
    even_share, left_over = divmod(rows, len(shown))
    for position, series in enumerate(shown):
        own_rows = even_share + 1 if position < left_over else even_share
        if has_captions:
            lines += _under_a_caption(chart, series, window, own_rows)
        else:
            lines += _beside_its_name(chart, series, window, own_rows, margin)
    if has_strip and chart.states:
        name = line([(_STRIP_LABEL, DIM)], margin)
        lines.append(join([name, plots.verdict_strip(chart.states, window)]))
    lines.append(join([("─" * margin + plots.time_axis(chart.span_s, window.width), chart.axis_style)]))
    if margin + window.width > width:
        return [line([each], width) for each in lines]
    return lines


def _that_fit(series: Sequence[Series], rows: int) -> Sequence[Series]:
    """The first and the last stay longest: in the default graph they are utilization and memory."""
    if rows >= len(series):
        return series
    return [*series[: rows - 1], series[-1]] if rows >= 2 else series[: max(rows, 0)]


def _under_a_caption(chart: Chart, series: Series, window: Window, rows: int) -> list[Line]:
    top = plots.top_of(chart.track, series, chart.subject, window)
    value = series.value(chart.subject)
    value_style = DIM if chart.is_stale or value is None else BOLD
    name = join([(series.label, series.style), (f" {series.show(value)} ", value_style)])
    caption = spread(name, (f" {series.show(top)}", DIM), window.width, fill=("┄", DIM))
    return [caption, *plots.area(chart.track, series, top, window, rows - 1)]


def _beside_its_name(chart: Chart, series: Series, window: Window, rows: int, margin: int) -> list[Line]:
    """The name stands on the area's floor, where even a low value is next to it."""
    top = plots.top_of(chart.track, series, chart.subject, window)
    if chart.lists_values:
        value = series.value(chart.subject)
        shown = (f"{series.show(value)}  ", DIM if chart.is_stale or value is None else PLAIN)
        name = spread((series.label, DIM), shown, margin)
    else:
        name = spread((series.label, series.style), NOTHING, margin)
    areas = plots.area(chart.track, series, top, window, rows)
    return [join([name if row == rows else blank(margin), area]) for row, area in enumerate(areas, 1)]
