"""One GPU as a panel: what limits it, its levels as bars, and their history."""

from functools import lru_cache

from gputop import units
from gputop.model import Gpu
from gputop.outputs import phrases
from gputop.tui import graph, series, status
from gputop.tui.cells import (
    Line,
    bar,
    blank,
    cells,
    crop,
    fitting,
    join,
    line,
    padded,
    restyled,
    side_by_side,
    spread,
    wrap,
)
from gputop.tui.series import Series
from gputop.tui.state import Card, State
from gputop.tui.styles import ACCENT, BOLD, BORDER, CYAN, DIM, PLAIN, SELECTED

_SECOND_GRAPH_HEIGHT = 20


def panel(card: Card, state: State, width: int, height: int) -> list[Line]:
    inner, room = width - 4, height - 2
    border = ACCENT if card.key == state.selected_gpu else BORDER
    words = _words(card, inner, room)
    room -= len(words)
    left = inner if inner < 42 else min(max(inner * 3 // 10, 30 if inner >= 72 else 22), 40)
    levels = padded(_levels(card.gpu, left, room), left, room)
    axis, legend = "─" * inner, ("", PLAIN)
    if left < inner and room > 0:
        graphs, start, end = _graphs(card, state, inner - left - 2, room)
        levels = side_by_side([levels, [blank(2)] * room, graphs])
        start, end = start + left + 2, end + left + 2
        axis = axis[:start] + graph.time_axis(series.SPANS[state.span], end - start) + axis[end:]
        if end == inner:  # no room for names beside the lines
            legend = fitting(
                ((each.label, each.style) for each in series.graphed(state.graph, card.gpu)), start - 3, " "
            )
    if card.age_s:
        levels = [restyled(each, DIM) for each in levels]
    edge = border + PLAIN
    body = [(f"│ {text} │", edge + styles + edge[::-1]) for text, styles in words + levels]
    named = join([(" ", PLAIN), legend, (" ", PLAIN)]) if legend[0] else legend
    bottom = join([("╰─", border), named, (f"{axis[len(named[0]) :]}─╯", border)])
    return [_title(card, state, width, border), *body, bottom]


def _title(card: Card, state: State, width: int, border: str) -> Line:
    gpu = card.gpu
    place = f"{crop(cells(card.host), 16)}:{gpu.index}" if state.several_hosts else str(gpu.index)
    name = (crop(f" {place}  {cells(phrases.gpu_name(gpu))}", width - 6) + " ", SELECTED if border == ACCENT else BOLD)
    mark = phrases.cuda_mark(gpu)
    left = join([("╭─", border), name, (f"{mark} " if mark and len(name[0]) + len(mark) + 6 < width else "", CYAN)])
    heat, power = status.temperature(gpu), phrases.power(gpu)
    clock = "" if gpu.clocks.sm_mhz is None else f"{gpu.clocks.sm_mhz:4} MHz"
    facts = [heat, (power.rjust(9), PLAIN), (status.who(gpu), PLAIN), (clock, PLAIN)]
    right = fitting((fact for fact in facts if fact[0].strip() != units.UNKNOWN), width - len(left[0]) - 5)
    right = restyled(right, DIM) if card.age_s else right
    ending = join([(" ", PLAIN), right, (" ─╮", border)]) if right[0] else ("╮", border)
    return spread(left, ending, width, ("─", border))


def _words(card: Card, width: int, room: int) -> list[Line]:
    lines = wrap(status.sentence(card), width, 1 if room < 5 else 2 if room < 9 else 3)
    alarms = [each for warning in status.warnings(card.gpu) for each in wrap(warning, width, 1 if room < 9 else 2)]
    lines = (lines + alarms)[: max(room - 3, 2)]
    return lines + [blank(width)] * (room >= 10 and len(lines) == 1)  # a longer sentence then moves nothing


def _graphs(card: Card, state: State, width: int, height: int) -> tuple[list[Line], int, int]:
    names, heights = [state.graph], [height]
    if height >= _SECOND_GRAPH_HEIGHT:
        names.append(series.GRAPHS[(series.GRAPHS.index(state.graph) + 1) % len(series.GRAPHS)])
        heights = [height - height * 2 // 5 - 1, height * 2 // 5]
    lines: list[Line] = []
    for name, each in zip(names, heights, strict=True):
        chosen = series.graphed(name, card.gpu)
        chart, start, end = graph.chart(card.track, chosen, card.gpu, card.now, series.SPANS[state.span], width, each)
        lines += [blank(width)] * bool(lines) + chart
    return lines, start, end


@lru_cache(maxsize=256)
def _level(label: str, share: float | None, value: str, style: str, width: int, value_width: int = 4) -> Line:
    value = value.rjust(value_width)
    room = width - 9 - len(value)
    known = DIM if value.strip() == units.UNKNOWN else PLAIN
    return line(
        [(f"{label:8}", PLAIN), bar(share, max(room, 0), style), (" " * (room >= 0), PLAIN), (value, known)], width
    )


def _levels(gpu: Gpu, width: int, room: int) -> list[Line]:
    """As many as there is room for, the most telling first."""
    wide = 11 if width >= 30 else 8

    def level(each: Series) -> Line:
        value = (
            phrases.memory(gpu)
            if each is series.MEMORY and (wide > 8 or gpu.memory.unified)
            else each.show(each.value(gpu))
        )
        share = each.share(gpu)
        return _level(each.label, share and round(share, 2), value, each.style, width, wide)

    if gpu.mig:
        slices = [
            _level(
                f"MIG {piece.index}",
                series.MEMORY.share(piece),
                phrases.memory(piece),
                series.MEMORY.style,
                width,
                wide,
            )
            for piece in gpu.mig
        ]
        return [level(series.MEMORY), *slices]
    if series.has_counters(gpu):
        main = [series.UTIL, series.SMS, series.TENSOR, series.DRAM]
        more = [series.OCCUPANCY, series.FP32, series.FP16, series.FP64, series.INTEGER, series.POWER, series.CLOCK]
    else:
        main = [
            series.UTIL,
            *(each for each in (series.POWER, series.MEMORY_IO, series.CLOCK) if each.value(gpu) is not None),
        ]
        more = []
    lines = [level(each) for each in (*main[: max(room - 1, 1)], series.MEMORY)]
    if room <= len(lines) or gpu.status != "ok":
        return lines
    more += [series.FAN, series.ENCODER, series.DECODER]
    known = [each for each in more if each.value(gpu) is not None]
    facts = _facts(gpu, width)
    spare = room - len(lines) - len(facts)
    gap = [blank(width)] * (spare >= 6)
    spare = max(spare - 2 * len(gap), 0)
    if spare < len(known):  # when not all fit, the units that mostly rest give way
        known.sort(key=lambda each: each in (series.FP16, series.FP64, series.INTEGER, series.ENCODER, series.DECODER))
    return [*lines, *gap, *map(level, known[:spare]), *gap * bool(known), *facts]


def _facts(gpu: Gpu, width: int) -> list[Line]:
    def fact(label: str, value: str) -> Line:
        return spread((label, PLAIN), (value, PLAIN), width)

    def traffic(label: str, received: int | None, sent: int | None) -> list[Line]:
        if width < 30:
            return [fact(f"{label} ↓", units.rate(received)), fact(f"{label} ↑", units.rate(sent))]
        return [fact(label, f"{'↓' + units.rate(received):>10} {'↑' + units.rate(sent):>10}")]

    facts: list[Line] = []
    if gpu.pcie.rx_bytes_per_s is not None:
        facts += traffic("PCIe", gpu.pcie.rx_bytes_per_s, gpu.pcie.tx_bytes_per_s)
    if gpu.nvlink.links_up and gpu.nvlink.rx_bytes_per_s is not None and width >= 30:
        facts += traffic("NVLink", gpu.nvlink.rx_bytes_per_s, gpu.nvlink.tx_bytes_per_s)
    if gpu.memory.shared_bytes is not None:
        facts.append(fact("Shared", units.size(gpu.memory.shared_bytes)))
    return facts
