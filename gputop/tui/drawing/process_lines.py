"""The cells of the process table."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.catalog.readings import PROCESS_READINGS
from gputop.outputs import phrases
from gputop.text.commands import short_command
from gputop.text.styles import BOLD, CYAN, DIM, PLAIN, YELLOW, Span
from gputop.text.tables import Column
from gputop.tui.data.rows import ASCENDING, Entry, Row
from gputop.tui.data.store import Store
from gputop.tui.data.view import View
from gputop.tui.drawing.cells import cells, crop
from gputop.tui.drawing.table import Cells

# The command is no column: it takes the rest of the line.
_COLUMNS = {
    "host": Column("HOST", 1, is_text=True),
    "gpu": Column("GPU", 0),
    "pid": Column("PID", 1, 5),
    "user": Column("USER", 2, is_text=True),
    "memory": Column(PROCESS_READINGS["memory_bytes"].heading, 0),
    "shared": Column(PROCESS_READINGS["shared_memory_bytes"].heading, 7),
    "util": Column(PROCESS_READINGS["util_pct"].heading, 3),
    "cpu": Column(PROCESS_READINGS["cpu_pct"].heading, 5),
    "ram": Column(PROCESS_READINGS["host_memory_bytes"].heading, 8, 7),
    "time": Column(PROCESS_READINGS["run_time_s"].heading, 6),
    "idle": Column(PROCESS_READINGS["idle_s"].heading, 4),
}
_BRANCHES = {"job": "▾ ", "folded job": "▸ ", "member": "├ ", "last member": "└ "}
_FOLDERS = re.compile(r"(?<=[ =])[^ =]{2,}/(?=[^ /]+)")


def titles(view: View) -> Cells:
    """That of the column by which the rows are sorted says in which direction."""
    shown = {name: (column.title, DIM) for name, column in _COLUMNS.items()} | {"command": ("COMMAND", DIM)}
    arrow = "▲" if (view.sort in ASCENDING) != view.reverse else "▼"
    return shown | {view.sort: (shown[view.sort][0] + arrow, BOLD)}


def columns(view: View) -> dict[str, Column]:
    """The column by which the rows are sorted stays at any width."""
    if view.sort not in _COLUMNS:
        return _COLUMNS
    title, _ = titles(view)[view.sort]
    return _COLUMNS | {view.sort: _COLUMNS[view.sort]._replace(title=title, rank=0)}


def cells_of(row: Row, store: Store) -> Cells:
    entry = row.entries[0]
    texts = _texts_of_a_job(row.entries) if row.is_job else _texts_of_a_process(entry)
    texts["user"] = crop(cells(phrases.who(entry.process)), 14)
    if store.has_several_hosts:
        texts["host"] = crop(cells(entry.host), 16)
    style = BOLD if row.is_job else PLAIN
    row_cells = {name: (text, style) for name, text in texts.items()}
    if not row.is_job and (idle := phrases.idleness(entry.process)):
        row_cells["idle"] = (f"{idle} (gap)" if store.has_idle_gap(entry) else idle, YELLOW)
    return row_cells


def _texts_of_a_process(entry: Entry) -> dict[str, str]:
    process = entry.process
    texts = {
        "gpu": phrases.place(entry.gpu, process),
        "pid": str(process.pid),
        "memory": units.size(process.memory_bytes),
        "util": units.percent(process.util_pct),
        "cpu": units.percent(process.cpu_pct),
        "ram": units.size(process.host_memory_bytes),
        "time": units.run_time(process.run_time_s),
    }
    if process.shared_memory_bytes is not None:
        texts["shared"] = units.size(process.shared_memory_bytes)
    return texts


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) if known else None


def _texts_of_a_job(entries: Sequence[Entry]) -> dict[str, str]:
    job = entries[0].process.job
    gpus = {entry.gpu.index for entry in entries}
    ranges = phrases.index_ranges(gpus)
    processes = {entry.process.pid: entry.process for entry in entries}.values()
    share = _total(entry.process.util_pct for entry in entries)
    run_times = [process.run_time_s for process in processes if process.run_time_s is not None]
    return {
        "gpu": ranges if len(ranges) <= 7 else f"×{len(gpus)}",
        "pid": str(job.launcher_pid) if job and job.launcher_pid else "",
        "memory": units.size(memory_of(entry.process for entry in entries)),
        "util": units.percent(None if share is None else min(share / len(gpus), 100)),
        "cpu": units.percent(_total(process.cpu_pct for process in processes)),
        "ram": units.size(_total(process.host_memory_bytes for process in processes)),
        "time": units.run_time(max(run_times, default=None)),
    }


def command(row: Row, room: int) -> list[Span]:
    process = row.entries[0].process
    spans = [(_BRANCHES.get(row.kind, ""), DIM)]
    rank = phrases.rank(process)
    if row.is_job and process.job:
        count = len({entry.process.pid for entry in row.entries})
        size = units.plural(count, "rank") if rank else units.plural(count, "process", "processes")
        spans += [(cells(process.job.name), BOLD), (f" {size}  ", CYAN)]
    else:
        spans.append((rank, CYAN))
    if not process.command:
        return [*spans, (cells(phrases.command(process)), DIM)]
    return [*spans, (_shortened(process.command, room - sum(len(text) for text, _ in spans)), PLAIN)]


@lru_cache(maxsize=256)
def _shortened(arguments: tuple[str, ...], room: int) -> str:
    """Where it doesn't fit, folders go first: the end of a path is its telling part."""
    text = cells(short_command(arguments)[:400])
    return text if len(text) <= room else _FOLDERS.sub("…/", text)


def why_empty(store: Store) -> str:
    if store.entries or store.wanted.users or store.wanted.pids:
        return "No process matches."
    gpus = [gpu for snapshot in store.shown.values() for gpu in snapshot.gpus]
    for gpu in gpus:
        if gpu.processes is None:
            return f"GPU {gpu.index}'s processes can't be listed: {phrases.reason(gpu.why_missing('processes'))}."
    return phrases.no_processes(gpus)
