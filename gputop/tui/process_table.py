"""The process table."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.catalog.readings import PROCESS_READINGS
from gputop.outputs import phrases
from gputop.text import short_command
from gputop.tui import table
from gputop.tui.cells import Line, Span, cells, crop, line, padded, restyled, spread
from gputop.tui.layout import scrolled
from gputop.tui.rows import Entry, Row
from gputop.tui.state import State
from gputop.tui.styles import BOLD, CYAN, DIM, PLAIN, SELECTED, YELLOW, bold
from gputop.tui.table import Column

_COLUMNS = {
    "host": Column("HOST", 1, left=True),
    "gpu": Column("GPU", 0),
    "pid": Column("PID", 1, 5),
    "user": Column("USER", 2, left=True),
    "memory": Column(PROCESS_READINGS["memory_bytes"].heading, 0),
    "shared": Column(PROCESS_READINGS["shared_memory_bytes"].heading, 7),
    "util": Column(PROCESS_READINGS["util_pct"].heading, 3),
    "cpu": Column(PROCESS_READINGS["cpu_pct"].heading, 5),
    "ram": Column(PROCESS_READINGS["host_memory_bytes"].heading, 8, 7),
    "time": Column(PROCESS_READINGS["run_time_s"].heading, 6),
    "idle": Column(PROCESS_READINGS["idle_s"].heading, 4),
}
_OPTIONAL = ("host", "shared", "idle")
_BRANCHES = {"job": "▾ ", "folded": "▸ ", "member": "├ ", "last member": "└ "}


def process_table(state: State, width: int, height: int) -> list[Line]:
    if height < 2:
        return padded([], width, height)
    room, count = height - 1, len(state.rows)
    first = state.scroll["rows"] = scrolled(state.scroll["rows"], state.row_index(), count, room)
    shown = state.rows[first : first + room]
    rows = [_cells(row, state.several_hosts) for row in shown]
    columns, gap = _columns(state, rows), 2 if width >= 72 else 1
    widths = table.choose(columns, rows, width - 2 - min(width * 2 // 5, 44), gap)
    heading = line([(" ", PLAIN), *table.spans(columns, table.titles(columns), widths, gap), ("COMMAND", DIM)], width)
    position = f"{first + 1}-{first + len(shown)} of {count} " if count > room else ""
    if position and len(heading[0].rstrip()) + len(position) < width:
        heading = spread((heading[0].rstrip(), heading[1][: len(heading[0].rstrip())]), (position, DIM), width)
    lines = [heading]
    for row, row_cells in zip(shown, rows, strict=True):
        tag = ("●", bold(YELLOW)) if row.key in state.tagged else (" ", PLAIN)
        shown_line = line(
            [tag, *table.spans(columns, row_cells, widths, gap), *_command(row, width - table.used(widths, gap) - gap)],
            width,
        )
        entry = row.entries[0]
        stale = entry.gpu.age_s >= 1 or entry.gpu.status != "ok" or state.silent_s(entry.host)
        style = SELECTED if row.key == state.selected_row else DIM if stale else None
        lines.append(restyled(shown_line, style) if style else shown_line)
    if not shown:
        lines.append(line([(" " + _why_empty(state), DIM)], width))
    return padded(lines, width, height)


def _why_empty(state: State) -> str:
    if state.entries or state.wanted.users or state.wanted.pids:
        return "No process matches."
    hidden = next((card.gpu for card in state.cards() if card.gpu.processes is None), None)
    if hidden:
        return cells(
            f"GPU {hidden.index}'s processes can't be listed: {phrases.reason(hidden.why_missing('processes'))}."
        )
    return phrases.no_processes(card.gpu for card in state.cards())


def _columns(state: State, rows: Sequence[Sequence[Span]]) -> list[Column]:
    columns = []
    for position, (name, column) in enumerate(_COLUMNS.items()):
        if name in _OPTIONAL and not any(row[position][0] for row in rows):
            column = column._replace(rank=-1)
        elif name == state.sort:
            arrow = "▲" if (name in ("gpu", "pid", "user", "host")) != state.reverse else "▼"
            column = column._replace(title=column.title + arrow, rank=0, style=BOLD)
        columns.append(column)
    return columns


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _cells(row: Row, several_hosts: bool) -> list[Span]:
    entry = row.entries[0]
    process = entry.process
    host, user = crop(cells(entry.host), 16) * several_hosts, crop(cells(phrases.who(process)), 14)
    if row.is_job:
        return [(text, BOLD) for text in (host, *_job_cells(row.entries, user))]
    texts = (
        host, phrases.place(entry.gpu, process), str(process.pid), user, units.size(process.memory_bytes),
        "" if process.shared_memory_bytes is None else units.size(process.shared_memory_bytes),
        units.percent(process.util_pct), units.percent(process.cpu_pct), units.size(process.host_memory_bytes),
        units.run_time(process.run_time_s),
    )  # fmt: skip
    return [*[(text, PLAIN) for text in texts], (phrases.idleness(process), YELLOW)]


def _job_cells(entries: Sequence[Entry], user: str) -> tuple[str, ...]:
    job, gpus = entries[0].process.job, sorted({entry.gpu.index for entry in entries})
    processes = {entry.process.pid: entry.process for entry in entries}.values()
    share = _total(entry.process.util_pct for entry in entries)
    return (
        phrases.index_ranges(gpus) if len(phrases.index_ranges(gpus)) <= 7 else f"×{len(gpus)}",
        str(job.launcher_pid or "") if job else "", user, units.size(memory_of(entry.process for entry in entries)), "",
        units.percent(share and min(share / len(gpus), 100)), units.percent(_total(each.cpu_pct for each in processes)),
        units.size(_total(each.host_memory_bytes for each in processes)),
        units.run_time(max((each.run_time_s for each in processes if each.run_time_s is not None), default=None)), "",
    )  # fmt: skip


@lru_cache(maxsize=256)
def _shortened(command: tuple[str, ...], room: int) -> str:
    """Where it doesn't fit, folders go first: the end of a path is its telling part."""
    text = cells(short_command(command)[:400])
    return text if len(text) <= room else re.sub(r"(?<=[ =])[^ =]{2,}/(?=[^ /]+)", "…/", text)


def _command(row: Row, room: int) -> list[Span]:
    process = row.entries[0].process
    command = (
        (_shortened(process.command, room - 10), PLAIN) if process.command else (cells(phrases.command(process)), DIM)
    )
    branch = (_BRANCHES.get(row.kind, ""), DIM)
    if row.is_job and process.job:
        count = len({entry.process.pid for entry in row.entries})
        noun = ("rank", "ranks") if phrases.rank(process) else ("process", "processes")
        return [branch, (cells(process.job.name), BOLD), (f" {count} {noun[count != 1]}  ", CYAN), command]
    return [branch, (phrases.rank(process), CYAN), command]
