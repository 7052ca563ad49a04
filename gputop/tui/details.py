"""The pages for one GPU, for one process, and for who holds the memory."""

import shlex
import time
from collections.abc import Iterable, Sequence

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.catalog.codes import CLOCK_LIMITS
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.model import Gpu, parse_time
from gputop.outputs import phrases
from gputop.tui import graph, series, status, table
from gputop.tui.cells import Line, Span, blank, cells, crop, join, line, padded, side_by_side, wrap
from gputop.tui.history import Track
from gputop.tui.rows import Entry
from gputop.tui.series import Series
from gputop.tui.state import Card, State
from gputop.tui.styles import BOLD, DIM, PLAIN, RED
from gputop.tui.table import Column

_LABEL = 14
_TWO_COLUMNS_WIDTH = 116


def indented(spans: Iterable[Span], width: int) -> list[Line]:
    return [line([(" ", PLAIN), each], width) for each in wrap(spans, max(width - 2, 1))]


def fact(label: str, text: str, width: int, style: str = PLAIN, label_width: int = _LABEL) -> list[Line]:
    if width < label_width + 16:
        return indented([(label + " " * bool(label), DIM), (cells(text), style)], width)
    parts = wrap([(cells(text), style)], width - label_width - 2)
    return [line([(f" {label * (not i):{label_width}}", DIM), part], width) for i, part in enumerate(parts)]


def section(title: str, lines: Sequence[Line], width: int) -> list[Line]:
    return [line([(" " + title, BOLD)], width), *lines, blank(width)] if lines else []


def _facts(pairs: Iterable[tuple[str, str | None]], width: int) -> list[Line]:
    return [each for label, text in pairs if text for each in fact(label, text, width)]


def _label(path: str) -> str:
    return GPU_READINGS[path].label


def _clock_time(moment: str) -> str:
    try:
        return time.strftime("%b %d %H:%M:%S", time.localtime(parse_time(moment)))
    except (ValueError, OverflowError, OSError):
        return moment


def gpu_page(state: State, card: Card, width: int) -> list[Line]:
    gpu = card.gpu
    place = f"{cells(card.host)} " * state.several_hosts
    head = indented([(f"{place}GPU {gpu.index}  {cells(gpu.name or '')}", BOLD)], width)
    lasting = f"  Seen for {units.duration(gpu.verdict.observed_s)}." if gpu.verdict.observed_s >= 5 else ""
    for words in ([*status.sentence(card), (lasting, DIM)], *status.warnings(gpu)):
        head += indented(words, width)
    head.append(blank(width))
    if width < _TWO_COLUMNS_WIDTH:
        return head + _readings(state, card, width) + _particulars(gpu, width)
    right = min(width * 9 // 20, 72)
    blocks = (_readings(state, card, width - right), _particulars(gpu, right))
    height = max(map(len, blocks))
    return head + side_by_side([padded(blocks[0], width - right, height), padded(blocks[1], right, height)])


def _readings(state: State, card: Card, width: int) -> list[Line]:
    gpu, span_s, room = card.gpu, series.SPANS[state.span], width - 24
    lines: list[Line] = []
    lacking: dict[str, list[str]] = {}
    for each in series.OF_A_GPU:
        value = each.value(gpu)
        if value is None and not card.track.extent(each, card.now - span_s, card.now):
            lacking.setdefault(phrases.reason(gpu.why_missing(each.path)), []).append(each.label)
            continue
        top = graph.top_of(card.track, [each], gpu, card.now, span_s)[0]
        spark = graph.spark(card.track, each, top, card.now, span_s, room) if room > 3 else ("", PLAIN)
        style = DIM if card.age_s or value is None else PLAIN
        lines.append(line([(f" {each.label:10}", DIM), (f"{each.show(value):>9}  ", style), spark], width))
    if lines and room >= 12:
        lines.append(line([(" " * 22 + graph.time_axis(span_s, room), DIM)], width))
    for reason, labels in lacking.items():
        lines += indented([(cells(f"{', '.join(labels)}: {reason}."), DIM)], width)
    return section("Readings", lines, width)


def _particulars(gpu: Gpu, width: int) -> list[Line]:
    def known(path: str, value: object, text: str) -> str:
        return f"{units.UNKNOWN} {phrases.reason(gpu.why_missing(path))}" if value is None else text

    memory, clocks, link, ecc = gpu.memory, gpu.clocks, gpu.nvlink, gpu.ecc
    count = len(gpu.processes or ())
    held = units.size(memory_of(gpu.processes or ()) if count else 0)
    parts = [GPU_READINGS[f"memory.{part}_bytes"] for part in ("unattributed", "reserved", "free", "total")]
    sizes = [(part.label, known(part.path, part.value(gpu), part.text(gpu))) for part in parts]
    split: list[tuple[str, str | None]] = [
        ("Processes", known("processes", gpu.processes, f"{held} in {count}" if count else "none visible")),
        *([(_label("memory.total_bytes"), "shared with the host")] if memory.unified else sizes),
        (_label("memory.shared_bytes"), None if memory.shared_bytes is None else units.size(memory.shared_bytes)),
    ]
    causes = "; ".join(CLOCK_LIMITS.get(cause, cause) for cause in clocks.limited_by or ()) or "nothing"
    corrected, uncorrected = units.quantity(ecc.corrected_errors, ""), units.quantity(ecc.uncorrected_errors, "")
    errors = f"{corrected} corrected, {uncorrected} uncorrected"
    hardware = [
        (
            _label("clocks.sm_mhz"),
            known("clocks.sm_mhz", clocks.sm_mhz, f"{clocks.sm_mhz} of {units.quantity(clocks.sm_max_mhz, ' MHz')}"),
        ),
        (_label("clocks.limited_by"), known("clocks.limited_by", clocks.limited_by, causes)),
        (_label("power.limit_w"), known("power.limit_w", gpu.power.limit_w, units.quantity(gpu.power.limit_w, " W"))),
        (
            _label("temperature.slowdown_c"),
            (gpu.temperature.slowdown_c and units.quantity(gpu.temperature.slowdown_c, "°C")) or None,
        ),
        (
            _label("pcie.generation"),
            known(
                "pcie.generation",
                gpu.pcie.generation,
                f"generation {gpu.pcie.generation}, {units.quantity(gpu.pcie.width, '')} lanes",
            ),
        ),
        (
            _label("nvlink.links"),
            known("nvlink.links", link.links, f"{units.quantity(link.links_up, '')} of {link.links} links up"),
        ),
        (_label("ecc.enabled"), known("ecc.enabled", ecc.enabled, errors if ecc.enabled else "off")),
    ]
    names = [
        ("UUID", gpu.uuid),
        ("PCI address", gpu.pci_bus_id),
        ("Driver", gpu.driver_version),
        ("In this shell", phrases.cuda_mark(gpu)),
    ]
    events = [
        each
        for event in reversed(gpu.events)
        for each in fact(crop(cells(_clock_time(event.time)), 15), event.text, width, RED if event.xid else PLAIN, 17)
    ]
    return [
        *section("Memory", _facts(split, width), width),
        *section("MIG slices", _slices(gpu, width), width),
        *section("Clocks and links", _facts(hardware, width), width),
        *section("Events", events or indented([("None since gputop started.", DIM)], width), width),
        *section("Identity", _facts(names, width), width),
    ]


def _slices(gpu: Gpu, width: int) -> list[Line]:
    columns = [
        Column("", 0),
        Column("NAME", 1, left=True),
        Column(GPU_READINGS["activity.sm_pct"].heading, 2),
        Column(GPU_READINGS["memory.used_bytes"].heading, 0),
        Column("PIDS", 3, left=True),
    ]
    rows = []
    for piece in gpu.mig:
        pids = " ".join(str(each.pid) for each in gpu.processes or () if each.mig_index == piece.index)
        texts = (
            str(piece.index),
            cells(phrases.slice_name(piece)),
            units.percent(piece.activity.sm_pct),
            phrases.memory(piece),
            crop(pids, 16),
        )
        rows.append([(text, PLAIN) for text in texts])
    return table.simple(columns, rows, width) if rows else []


def process_page(state: State, entry: Entry, width: int, height: int) -> list[Line]:
    process = entry.process
    ranks = ", ".join(
        f"{name} {rank}"
        for name, rank in (("rank", process.rank), ("local rank", process.local_rank))
        if rank is not None
    )
    started = process.start_time and f"{_clock_time(process.start_time)}, {units.duration(process.run_time_s)} ago"
    resting = phrases.idleness(process) and "at least " * process.idle_is_lower_bound + units.duration(process.idle_s)
    pairs = [
        ("Command", shlex.join(process.command) if process.command else phrases.command(process)),
        ("Host", entry.host * state.several_hosts),
        ("GPU", f"{phrases.place(entry.gpu, process)}, {phrases.gpu_name(entry.gpu)} ({', '.join(process.kinds)})"),
        ("User", process.user),
        ("Runs in", process.owner.label if process.owner else None),
        ("Job", ", ".join(filter(None, (process.job.name if process.job else None, ranks)))),
        ("Started", started),
        ("State", process.state),
        ("Idle for", resting),
    ]
    lines = section(f"Process {process.pid}", _facts(pairs, width) + _relatives(state, width), width)
    track = state.process_tracks.get(entry.key)
    return lines + (_process_graphs(state, entry, track, width, height - len(lines)) if track and width >= 30 else [])


def _relatives(state: State, width: int) -> list[Line]:
    if state.relatives is None:
        return []
    if state.relatives.ended_at is None:
        return fact("Directory", "reading…", width, DIM)
    found = state.relatives.result()
    lines = fact("Directory", found.directory or f"{units.UNKNOWN} can't be read", width)
    for label, family in (("Parents", found.parents), ("Children", found.children)):
        names = [f"{pid} {name}" for pid, name in family or ()] or [units.UNKNOWN if family is None else "none"]
        names = names if len(names) <= 9 else [*names[:8], f"and {len(names) - 8} more"]
        lines += [
            line([(f" {label * (not i):{_LABEL}}", DIM), (cells(name), PLAIN)], width) for i, name in enumerate(names)
        ]
    return lines


def _process_graphs(state: State, entry: Entry, track: Track, width: int, height: int) -> list[Line]:
    across = 2 if width >= 76 else 1
    each_width, span_s = width // across, min(series.SPANS[state.span], 300)
    each_height = min(max(height * across // 4 - 3, 3), 12)

    def block(each: Series) -> list[Line]:
        title = [(f" {each.label}  ", BOLD), (each.show(each.value(entry.process)), PLAIN)]
        chart, start, end = graph.chart(
            track, [each], entry.process, state.now(entry.host), span_s, each_width - 2, each_height
        )
        axis = (" " * start + graph.time_axis(span_s, end - start), DIM)
        rows = [join(title), *(join([(" ", PLAIN), row]) for row in (*chart, axis)), ("", PLAIN)]
        return [line([row], each_width) for row in rows]

    blocks = [block(each) for each in series.OF_A_PROCESS]
    return [line([row], width) for at in range(0, 4, across) for row in side_by_side(blocks[at : at + across])]


def usage_page(state: State, width: int) -> list[Line]:
    columns = [
        Column("HOST", 1 if state.several_hosts else -1, left=True), Column("KIND", 3, left=True),
        Column("NAME", 0, left=True), Column(PROCESS_READINGS["memory_bytes"].heading, 0),
        Column("PROCESSES", 4), Column("GPUS", 2, left=True),
    ]  # fmt: skip
    rows = [
        [
            (crop(cells(text), 32), PLAIN)
            for text in (
                host,
                each.kind,
                each.name,
                units.size(each.memory_bytes),
                str(each.process_count),
                phrases.index_ranges(each.gpus),
            )
        ]
        for host in state.hosts
        for each in state.shown[host].usage
    ]
    lines = table.simple(columns, rows, width) if rows else indented([("Nobody that can be named.", DIM)], width)
    return section("Who holds the memory", lines, width)
