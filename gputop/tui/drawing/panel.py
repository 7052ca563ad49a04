"""A GPU's panel: its frame, its faults, its verdict and its bars, around the place that is left for its graphs."""

from typing import NamedTuple

from textual.geometry import NULL_REGION, Region

from gputop import units
from gputop.outputs import phrases
from gputop.text.styles import ACCENT, BOLD, CYAN, DIM, PLAIN, RED, SELECTED, Span
from gputop.tui.data import faults
from gputop.tui.data.store import Card
from gputop.tui.drawing import levels, status
from gputop.tui.drawing.cells import (
    Line,
    blank,
    cells,
    crop,
    fitting,
    join,
    line,
    padded,
    restyled,
    spread,
    styled,
    wrap,
)

_SIDE = 2  # the frame, and a space inside it
_LEAST_BARS = 3  # utilization, memory, and the reading that the verdict rests on
_MOST_ROWS_OF_A_SENTENCE = 4
_LEAST_WIDTH_FOR_TWO_PARTS = 44
_LEAST_WIDTH_FOR_RATES = 76


class Panel(NamedTuple):
    lines: list[Line]
    graph: Region
    """Where its graphs go. Their time axis takes the place of the bottom edge."""
    verdict_rows: int


def frame_style(card: Card, is_selected: bool) -> str:
    if is_selected:
        return ACCENT
    return RED if faults.of_gpu(card.gpu) else DIM


def shows_every_fault(card: Card, width: int, height: int) -> bool:
    """Whether a panel of this size has room for every word of them."""
    return _fault_lines(card, width - 2 * _SIDE, height - 2)[1]


def draw(card: Card, span_s: float, is_selected: bool, width: int, height: int, least_verdict_rows: int) -> Panel:
    inner, room = width - 2 * _SIDE, height - 2
    if inner < 1 or room < 1:
        return Panel(padded([], width, height), NULL_REGION, 0)
    fault_lines, _ = _fault_lines(card, inner, room)
    most_rows = min(max(room - len(fault_lines) - _LEAST_BARS, 1), _MOST_ROWS_OF_A_SENTENCE)
    verdict = wrap([styled(status.verdict(card))], inner, most_rows)
    verdict_rows = min(max(len(verdict), least_verdict_rows), most_rows)
    has_spacer = room >= (20 if inner < _LEAST_WIDTH_FOR_TWO_PARTS else 12)
    words = fault_lines + padded(verdict, inner, verdict_rows + 1 if has_spacer else verdict_rows)

    room -= len(words)
    top = 1 + len(words)
    if _stacks(inner, room):
        bars = levels.in_columns(card, span_s, inner, max(room * 2 // 7, _LEAST_BARS + 1))
        top += len(bars) + 1 if room >= 12 else len(bars)
        graph = Region(_SIDE, top, inner, height - top)
    elif inner >= _LEAST_WIDTH_FOR_TWO_PARTS and room > 0:
        bars_width = _bars_width(card, inner, room)
        bars = levels.draw(card, span_s, bars_width, room)
        graph = Region(_SIDE + bars_width + 3, top, inner - bars_width - 3, height - top)
    else:
        bars = levels.draw(card, span_s, inner, room) if room > 0 else []
        graph = NULL_REGION
    if card.age_s:
        bars = [restyled(each, DIM) for each in bars]

    style = frame_style(card, is_selected)
    body = [
        (f"│ {text.ljust(inner)} │", f"{style}{PLAIN}{styles.ljust(inner, PLAIN)}{PLAIN}{style}")
        for text, styles in padded(words + bars, inner, height - 2)
    ]
    lines = [_top_edge(card, is_selected, style, width), *body, _bottom_edge(graph, style, width)]
    return Panel(lines, graph, verdict_rows)


def _bars_width(card: Card, inner: int, room: int) -> int:
    """Beside the graphs. The rates need more, but stand in rows that a low panel leaves out."""
    if levels.has_rates(card.gpu) and inner >= _LEAST_WIDTH_FOR_RATES and room > _LEAST_BARS:
        return min(max(inner * 4 // 10, levels.WIDTH_FOR_RATES), 50)
    return min(max(inner * 3 // 10, 30 if inner >= 64 else 24), 40)


def _stacks(inner: int, room: int) -> bool:
    """Whether the graphs go below the bars, instead of beside them."""
    return room >= (8 if inner < 54 else 18)


def _fault_lines(card: Card, inner: int, room: int) -> tuple[list[Line], bool]:
    """Also whether they are complete. They leave a row for the verdict, and rows for the bars that matter most."""
    spans = [status.fault(each) for each in faults.of_gpu(card.gpu)]
    if not spans:
        return [], True
    most = max(room - 1 - _LEAST_BARS, 1)
    whole = [each for fault in spans for each in wrap(fault, inner, most + 1)]
    if len(whole) <= most:
        return whole, not any(text.rstrip().endswith("…") for text, _ in whole)
    return [line(fault, inner) for fault in spans[:most]], False


def _top_edge(card: Card, is_selected: bool, style: str, width: int) -> Line:
    gpu = card.gpu
    name = cells(phrases.gpu_name(gpu)) if width >= 72 else status.model(gpu)
    title = crop(f" {crop(cells(card.place), 20)}  {name}", width - 6) + " "
    left: list[Span] = [("╭─", style), (title, SELECTED if is_selected else BOLD)]
    mark = phrases.cuda_mark(gpu)
    if mark and len(title) + len(mark) + 6 < width:
        left.append((f"{mark} ", CYAN))
    start = join(left)

    # Changing figures are padded, so that the others stay where they are.
    facts = [
        (units.size_of(gpu.memory.used_bytes, gpu.memory.total_bytes), PLAIN),
        status.temperature(gpu),
        (phrases.power(gpu).rjust(len("700/700 W")), PLAIN),
        (status.who(gpu, 14), PLAIN),
        (units.quantity(gpu.clocks.sm_mhz, " MHz").rjust(len("1980 MHz")), PLAIN),
    ]
    known = fitting((fact for fact in facts if fact[0].strip() != units.UNKNOWN), width - len(start[0]) - 5)
    if card.age_s:
        known = restyled(known, DIM)
    end = join([blank(1), known, (" ─╮", style)]) if known[0] else ("╮", style)
    return spread(start, end, width, fill=("─", style))


def _bottom_edge(graph: Region, style: str, width: int) -> Line:
    if not graph:
        return spread(("╰", style), ("╯", style), width, fill=("─", style))
    return join([("╰".ljust(graph.x, "─"), style), blank(graph.width), ("─╯", style)])
