"""A line for each GPU, down to a sliver in which index, utilization, memory and state survive."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.model import Gpu, MigSlice, Snapshot
from gputop.outputs import phrases
from gputop.text.styles import BOLD, CYAN, DIM, MAGENTA, PLAIN, RED, SELECTED, YELLOW, Span, bold
from gputop.text.tables import Column
from gputop.tui.data import faults, series
from gputop.tui.data.rows import Key
from gputop.tui.data.series import Series
from gputop.tui.data.store import Card
from gputop.tui.drawing import plots, status
from gputop.tui.drawing.cells import NOTHING, Line, bar, blank, cells, crop, fitting, line, padded, restyled, wrap
from gputop.tui.drawing.plots import Window
from gputop.tui.drawing.table import TableLayout


class HostLine(NamedTuple):
    snapshot: Snapshot
    silent_s: float


Item = Card | MigSlice | HostLine

SLIVER = 40
_NARROW = 60
_ROOMY = 72
_WIDE = 100
_FULL_SPARK = 60  # a shorter spark covers less time
_PERCENTAGES = (series.SMS, series.TENSOR, series.DRAM, series.MEMORY_IO)
_COLUMNS = {
    "index": Column("GPU", 0),
    "name": Column("NAME", 7, is_text=True),
    "cuda": Column("", 5, is_text=True),
    "spark": Column("", 6, 6, is_text=True),
    series.UTIL.path: Column(series.UTIL.heading, 0, 4),
    series.SMS.path: Column(series.SMS.heading, 3, 4),
    series.TENSOR.path: Column(series.TENSOR.heading, 10),
    series.DRAM.path: Column(series.DRAM.heading, 11),
    series.MEMORY_IO.path: Column(series.MEMORY_IO.heading, 11),
    series.MEMORY.path: Column(series.MEMORY.heading, 0),
    "bar": Column("", 12, 10),  # after the memory's figure, since beside DRAM's percentage it would read as that one's
    "temperature": Column(series.TEMPERATURE.heading, 8),
    "power": Column(series.POWER.heading, 9, 5),
    "who": Column("WHO", 4, is_text=True),
    "state": Column("STATE", 0, is_text=True),
    "evidence": Column("", 1, is_text=True),
    "fault": Column("", 0, is_text=True),
}


class Block(NamedTuple):
    """How some items are drawn, one below the other."""

    width: int
    span_s: int
    has_heading: bool
    selected: Key | None
    extra_rows: int = 0
    """Below each GPU, for its sentence."""


def draw(items: Sequence[Item], block: Block) -> list[Line]:
    width = block.width
    margin = blank(1 if width >= SLIVER else 0)
    cards = [item for item in items if isinstance(item, Card)]
    rows = [_cells(item, block) for item in items]
    table = TableLayout(_columns(cards, block), rows, width - len(margin[0]), gap=2 if width >= _ROOMY else 1)
    titles = table.titles()
    spark_s = 0.0
    if "spark" in table.widths:
        spare = max(width - table.width, 0) // 2 * 2
        spark_width = table.widths["spark"] = min(table.widths["spark"] + spare, _FULL_SPARK)
        spark_s = block.span_s * spark_width / _FULL_SPARK
        titles["spark"] = (f"last {units.duration(spark_s)}", DIM) if spark_width >= 12 else NOTHING

    lines = [line([margin, table.line(titles)], width)] if block.has_heading else []
    for item, row in zip(items, rows, strict=True):
        if isinstance(item, HostLine):
            lines.append(host_line(item, width))
        elif isinstance(item, MigSlice):
            lines.append(line([margin, table.line(row)], width))
        else:
            if spark_s:
                row["spark"] = _spark(item, spark_s, table.widths["spark"])
            spans = [table.line(row)] if item.gpu.status == "ok" else _without_readings(item, row, table)
            shown = line([margin, *spans], width)
            lines.append(restyled(shown, SELECTED) if item.key == block.selected else shown)
            lines += _below(item, block, has_spark=bool(spark_s))
    return lines


def host_line(host: HostLine, width: int) -> Line:
    name = (f" {crop(cells(host.snapshot.host.name), max(width // 3, 8))}  ", BOLD)
    if problems := faults.host_problems(host.snapshot, host.silent_s):
        return line([name, (cells(" ".join(problems)), RED)], width)
    facts = ((cells(fact), DIM) for fact in phrases.host_facts(host.snapshot))
    return line([name, fitting(facts, width - len(name[0]))], width)


def _columns(cards: Sequence[Card], block: Block) -> dict[str, Column]:
    columns = dict(_COLUMNS)
    if block.width >= SLIVER:  # wide enough for most verdicts, so that a new one moves nothing
        columns["state"] = columns["state"]._replace(width=15 if block.width >= _WIDE else 9)
    for card in cards:
        evidence = series.behind_verdict(card.gpu)
        if evidence and evidence in _PERCENTAGES:
            columns[evidence.path] = columns[evidence.path]._replace(rank=1)
    if not block.has_heading:
        return {name: column._replace(title="") for name, column in columns.items()}
    return columns


def _cells(item: Item, block: Block) -> dict[str, Span]:
    if isinstance(item, HostLine):
        return {}
    subject = item if isinstance(item, MigSlice) else item.gpu
    if phrases.has_little_free(subject):
        amount = status.free_memory(subject)
    elif block.width >= _NARROW or (isinstance(subject, Gpu) and subject.memory.unified and subject.held_bytes is None):
        amount = (phrases.memory(subject).rjust(len("14/140 GiB")), PLAIN)
    else:
        amount = (units.size(subject.memory.used_bytes).rjust(len("518 MiB")), PLAIN)
    row = {"bar": bar(series.MEMORY.share(subject), 10, series.MEMORY.style), series.MEMORY.path: amount}
    if block.has_heading:  # without one, bare percentages could not be told apart
        row |= {each.path: (each.show(each.value(subject)), PLAIN) for each in _percentages_of(item)}
    if isinstance(item, Card):
        return _with_cells_of_a_gpu(row, item, block)
    row["index"] = (f".{item.index}", DIM)
    row["name"] = (cells(phrases.slice_name(item)), PLAIN)
    row["state"] = (crop(cells(phrases.state(item)), 16), status.style_of(item.verdict.code))
    return row


def _percentages_of(item: Card | MigSlice) -> Sequence[Series]:
    if isinstance(item, Card) and item.gpu.status != "ok":
        return ()
    if isinstance(item, Card) and not series.has_counters(item.gpu):
        return (series.MEMORY_IO,)
    return series.SMS, series.TENSOR, series.DRAM


def _with_cells_of_a_gpu(row: dict[str, Span], card: Card, block: Block) -> dict[str, Span]:
    gpu, width = card.gpu, block.width
    row["index"] = (str(gpu.index), BOLD)
    row["name"] = (crop(cells(phrases.gpu_name(gpu)), 24) if width >= 120 else status.model(gpu), PLAIN)
    row["spark"] = NOTHING  # drawn once its width is known
    row[series.UTIL.path] = (units.percent(gpu.util_pct), PLAIN)
    row["temperature"] = status.temperature(gpu)
    row["power"] = (units.quantity(gpu.power.draw_w, " W"), PLAIN)
    if mark := phrases.cuda_mark(gpu):
        row["cuda"] = (mark, CYAN)
    if who := status.who(gpu, 16 if width >= _WIDE else 10):
        row["who"] = (who, PLAIN)
    evidence = series.behind_verdict(gpu)
    if evidence and evidence.path not in row:
        row["evidence"] = (f"{evidence.label} {evidence.show(evidence.value(gpu))}", PLAIN)
    if card.age_s:
        row = {name: restyled(cell, DIM) for name, cell in row.items()}

    state, style = status.label(card)
    if width < _WIDE:
        state = state.removesuffix("-bound")
    if phrases.is_estimated(gpu) and not card.age_s:
        state += "?"
    row["state"] = (crop(state, 17), style)
    if gpu.status == "ok" and (wrong := faults.of_gpu(gpu)):
        # Where there is no room for both, the fault takes the verdict's place.
        column = "fault" if width >= _NARROW else "state"
        row[column] = (f"{status.FAULT_MARK} {crop(cells(wrong[0].label), 12)}", bold(RED))
    return row


def _without_readings(card: Card, row: dict[str, Span], table: TableLayout) -> list[Span]:
    """Its index and name keep their columns, and the rest of the line says why there is no more."""
    text, styles = table.line(row)
    end = max(end for name, end in table.ends() if name in ("index", "name"))
    return [(text[:end], styles[:end]), status.label(card), (f"  {cells(card.gpu.verdict.text)}", DIM)]


def _spark(card: Card, span_s: float, width: int) -> Line:
    """A full green spark would pass an underfilled GPU off as a working one, so it takes the verdict's colour."""
    _, verdict_style = status.label(card)
    style = verdict_style if verdict_style in (YELLOW, MAGENTA) else series.UTIL.style
    return plots.spark(card.track, series.UTIL, 100, Window(card.now, span_s, width), style)


def _below(card: Card, block: Block, has_spark: bool) -> list[Line]:
    """Its sentence, and in a narrow, tall pane the spark for which its line had no room."""
    if not block.extra_rows:
        return []
    indent = 6 if block.width >= _ROOMY else 3
    width = max(block.width - indent - 1, 1)
    sparks = [_spark(card, block.span_s, width)] if block.extra_rows >= 3 and not has_spark else []
    sentence = status.sentence(card) if card.gpu.status == "ok" else ""
    rows = [*sparks, *wrap([(sentence, DIM)], width, block.extra_rows - len(sparks))]
    return [line([blank(indent), row], block.width) for row in padded(rows, width, block.extra_rows)]
