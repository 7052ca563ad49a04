"""A line for each GPU, down to a sliver in which index, utilization, memory and state survive."""

from math import ceil

from gputop import units
from gputop.catalog.codes import VERDICTS
from gputop.catalog.readings import GPU_READINGS
from gputop.model import MigSlice, Snapshot
from gputop.outputs import phrases
from gputop.tui import graph, series, status, table
from gputop.tui.cells import Line, Span, bar, cells, crop, fitting, join, line, padded, restyled, side_by_side, wrap
from gputop.tui.layout import scrolled
from gputop.tui.series import Series
from gputop.tui.state import Card, State
from gputop.tui.styles import BOLD, CYAN, DIM, MAGENTA, PLAIN, RED, SELECTED, YELLOW, bold
from gputop.tui.table import Column

Item = Card | MigSlice | Snapshot


def _heading(path: str) -> str:
    return GPU_READINGS[path].heading


_COLUMNS = (
    Column("GPU", 0),
    Column("NAME", 7, left=True),
    Column("", 5, left=True),
    Column("", 6, 6, left=True),
    Column(_heading("util_pct"), 0, 4),
    Column(_heading("activity.sm_pct"), 3, 4),
    Column(_heading("activity.tensor_pct"), 10),
    Column(_heading("activity.dram_pct"), 11),
    Column("", 12, 10),
    Column(_heading("memory.used_bytes"), 0),
    Column(_heading("temperature.gpu_c"), 8),
    Column(_heading("power.draw_w"), 9, 5),
    Column("WHO", 4, left=True),
    Column("STATE", 0, 15, left=True),
)
_NAME, _MARK, _SPARK, _SMS, _TENSOR, _DRAM, _WHO, _STATE = 1, 2, 3, 5, 6, 7, 12, 13
_NOTHING: Span = ("", PLAIN)
_SLIVER, _NARROWEST_BLOCK, _FULL_SPARK = 40, 30, 60


def items_of(state: State) -> list[Item]:
    items: list[Item] = []
    for host in state.hosts:
        items += [state.shown[host]] * state.several_hosts
        for card in state.cards(host):
            items += [card, *card.gpu.mig]
    return items


def gpu_lines(state: State, items: list[Item], width: int, height: int) -> list[Line]:
    cards = [item for item in items if isinstance(item, Card)]
    if len(items) > height > 0:
        return _crowded(state, items, width, height)
    headed = height > len(items) and width >= _SLIVER
    spare = height - len(items) - headed
    remarks = spare // len(cards) if cards else 0
    lines = _block(state, items, width, headed, remarks)
    if cards and len(lines) < height and not remarks:
        speaker = next((card for card in cards if card.key == state.selected_gpu), None) or max(cards, key=_urgency)
        lines.append(line([(f" GPU {speaker.gpu.index}: ", DIM), *_remark(speaker, quiet=False)], width))
    return padded(lines, width, height)


def _crowded(state: State, items: list[Item], width: int, height: int) -> list[Line]:
    """Side by side where that shows them all, and scrolling otherwise."""
    headed = height >= 8 or (
        height > 2 and width >= 2 * _SLIVER and ceil(len(items) / (height - 1)) == ceil(len(items) / height)
    )
    across = ceil(len(items) / (height - headed))
    if not state.several_hosts and (each := width // across) >= _NARROWEST_BLOCK:
        down = ceil(len(items) / across)
        blocks = [_block(state, items[at : at + down], each, headed) for at in range(0, len(items), down)]
        return [line([row], width) for row in side_by_side([padded(block, each, down + headed) for block in blocks])]
    room = height - headed - (height > 1)
    keys = [item.key if isinstance(item, Card) else () for item in items]
    cursor = keys.index(state.selected_gpu) if state.selected_gpu in keys else None
    offset = 0 if cursor == 1 else state.scroll["gpus"]  # the first host's name comes into view with its first GPU
    first = state.scroll["gpus"] = scrolled(offset, cursor, len(items), room)
    lines = _block(state, items[first : first + room], width, headed)
    return padded([*lines, _overflow(items, first, room, width)], width, height)


def _block(state: State, items: list[Item], width: int, headed: bool, remarks: int = 0) -> list[Line]:
    """`remarks` is how many lines each GPU's sentence may take."""
    rows = [_cells(item, width) for item in items if not isinstance(item, Snapshot)]
    columns = _columns([item for item in items if isinstance(item, Card)], rows, width, headed)
    gap, margin = 2 if width >= 72 else 1, (" " * (width >= _SLIVER), PLAIN)
    widths = table.choose(columns, rows, width - len(margin[0]), gap)
    if _SPARK in widths:
        widths[_SPARK] = min(widths[_SPARK] + (width - 1 - table.used(widths, gap)) // 2 * 2, _FULL_SPARK)
    spark_s = series.SPANS[state.span] * widths.get(_SPARK, 0) / _FULL_SPARK
    titles = table.titles(columns)
    titles[_SPARK] = (f"last {units.duration(spark_s)}" * (widths.get(_SPARK, 0) >= 12), DIM)
    lines = [line([margin, *table.spans(columns, titles, widths, gap)], width)] * headed
    for item in items:
        if isinstance(item, Snapshot):
            lines.append(host_line(state, item, width))
            continue
        row, card = rows.pop(0), item if isinstance(item, Card) else None
        if card and spark_s:
            row[_SPARK] = graph.spark(card.track, _tinted(card), 100, card.now, spark_s, widths[_SPARK])
        parts = table.spans(columns, row, widths, gap)
        if card and card.gpu.status != "ok":
            kept = {position: widths[position] for position in (0, _NAME) if position in widths}
            word, style = status.label(card)
            parts = [*table.spans(columns, row, kept, gap), (word, style), ("  " + cells(card.gpu.verdict.text), DIM)]
        shown = line([margin, *parts], width)
        lines.append(restyled(shown, SELECTED) if card and card.key == state.selected_gpu else shown)
        if card and remarks:
            indent = " " * (6 if width >= 72 else len(margin[0]))
            said = wrap(_remark(card, quiet=True), max(width - len(indent), 1), remarks)
            lines += [line([(indent, PLAIN), each], width) for each in said]
    return lines


def _tinted(card: Card) -> Series:
    """A full green bar would pass an underfilled GPU off as a working one."""
    style = status.label(card)[1]
    return series.UTIL._replace(style=style) if style in (YELLOW, MAGENTA) else series.UTIL


def _urgency(card: Card) -> tuple[bool, bool, bool]:
    verdict = VERDICTS.get(card.gpu.verdict.code)
    wasteful = verdict is not None and verdict.use == "wasteful"
    return bool(card.gpu.warnings), wasteful, card.gpu.verdict.code != "idle"


def _remark(card: Card, quiet: bool) -> list[Span]:
    if card.gpu.warnings:
        return status.warnings(card.gpu)[0]
    said = card.gpu.status != "ok" and quiet
    return [("" if said else status.sentence(card)[-1][0].lstrip(), DIM if quiet else PLAIN)]


def _overflow(items: list[Item], first: int, room: int, width: int) -> Line:
    above, below = (
        [item for item in part if isinstance(item, Card)] for part in (items[:first], items[first + room :])
    )
    troubled = sum(bool(card.gpu.warnings) or card.gpu.status == "unresponsive" for card in above + below)
    down = sum(
        isinstance(item, Snapshot) and item.host.status != "ok" for item in items[:first] + items[first + room :]
    )
    notes = [
        (f"↑ {len(above)} more" * bool(above), DIM),
        (f"↓ {len(below)} more" * bool(below), DIM),
        (f"! {troubled} in trouble" * bool(troubled), RED),
        (f"! {down} unreachable" * bool(down), RED),
    ]
    return line([(" ", PLAIN), fitting(notes, width - 1)], width)


def host_line(state: State, snapshot: Snapshot, width: int) -> Line:
    host, silent_s = snapshot.host, state.silent_s(snapshot.host.name)
    name = (f" {crop(cells(host.name), max(width // 3, 8))}  ", BOLD)
    problems = [cells(error.message) for error in snapshot.errors if error.gpu is None]
    problems += [f"Nothing has come for {units.duration(silent_s)}."] * bool(silent_s and host.status == "ok")
    if problems or host.status != "ok":
        return line([name, (" ".join(problems) or cells(host.status), RED)], width)
    facts = ((cells(fact), DIM) for fact in phrases.host_facts(snapshot))
    return line([name, fitting(facts, width - len(name[0]))], width)


def _columns(cards: list[Card], rows: list[list[Span]], width: int, headed: bool) -> list[Column]:
    columns = list(_COLUMNS)
    dropped = [position for position in (_MARK, _WHO) if not any(row[position][0] for row in rows)]
    if not any(series.has_counters(card.gpu) or card.gpu.mig for card in cards if card.gpu.status == "ok"):
        dropped += [_SMS, _TENSOR]
        columns[_DRAM] = Column(_heading("memory_controller_pct"), 10)
        for row in rows:
            row[_DRAM] = row[-1]
    if width < 100:
        columns[_STATE] = columns[_STATE]._replace(width=9 if width >= _SLIVER else 0)
    if not headed:  # bare percentages could not be told apart
        dropped += [_SMS, _TENSOR, _DRAM]
        columns = [column._replace(title="") for column in columns]
    return [column._replace(rank=-1) if position in dropped else column for position, column in enumerate(columns)]


def _cells(item: Card | MigSlice, width: int) -> list[Span]:
    """One for each column, and last the memory controller, which stands in for DRAM where there are no counters."""
    subject = item if isinstance(item, MigSlice) else item.gpu
    activity, memory = subject.activity, subject.memory
    counted = [(units.percent(value), PLAIN) for value in (activity.sm_pct, activity.tensor_pct, activity.dram_pct)]
    amount = phrases.memory(subject) if width >= 60 or memory.unified else units.size(memory.used_bytes)
    fullness = [
        bar(series.MEMORY.share(subject), 10, series.MEMORY.style),
        (amount.rjust(10 if width >= 60 else 7), PLAIN),
    ]
    if isinstance(item, MigSlice):
        said = (crop(cells(phrases.state(item)), 16), status.style_of(item.verdict))
        profile = (cells(phrases.slice_name(item)), PLAIN)
        return [(f".{item.index}", DIM), profile, *[_NOTHING] * 3, *counted, *fullness, *[_NOTHING] * 3, said, _NOTHING]
    gpu, (word, style) = item.gpu, status.label(item)
    word = word.removesuffix("-bound") if width < 100 else word
    name = cells(phrases.gpu_name(gpu))
    row = [
        (str(gpu.index), BOLD), (crop(name, 24) if width >= 120 else _model(name), PLAIN),
        (phrases.cuda_mark(gpu), CYAN), _NOTHING, (units.percent(gpu.util_pct), PLAIN), *counted, *fullness,
        status.temperature(gpu), (units.quantity(gpu.power.draw_w, " W"), PLAIN),
        (status.who(gpu, 10 if width < 100 else 16), PLAIN),
        join([("!" * bool(gpu.warnings), bold(RED)), (crop(word, 16), style)]),
        (units.percent(gpu.memory_controller_pct), PLAIN),
    ]  # fmt: skip
    return [restyled(cell, DIM) if item.age_s and i != _STATE else cell for i, cell in enumerate(row)]


def _model(name: str) -> str:
    """`H100` of `H100 80GB HBM3`: the words up to the first with a digit."""
    words = name.replace("-", " ").split()
    last = next((i for i, word in enumerate(words) if any(map(str.isdigit, word))), len(words))
    return crop(" ".join(words[: last + 1]), 10)
