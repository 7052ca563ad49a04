"""A recording's jobs and events on one page. The screen's page of events words them with the same functions."""

from collections.abc import Callable, Sequence
from functools import partial

from gputop import units
from gputop.catalog.codes import JOB_EVENTS, VERDICTS
from gputop.catalog.readings import GPU_READINGS
from gputop.events.event import HostEvent
from gputop.jobs.record import JobRecord, Limit
from gputop.model import parse_time
from gputop.outputs import phrases
from gputop.report.reading import JobsReport
from gputop.text import crop, printable
from gputop.text.document import Block, Document, Heading, Paragraph, Table
from gputop.text.styles import DIM, PLAIN, RED, bold
from gputop.text.tables import Column, only_known_columns

MOST_ROWS = 100
_COUNTERS = {"sm_pct": 1, "tensor_pct": 4, "dram_pct": 5}
_COLUMNS = {
    "started": Column("STARTED", 0, is_text=True),
    "length": Column("TIME", 0),
    "host": Column("HOST", 1, is_text=True),
    "gpus": Column("GPU", 3),
    "pid": Column("PID", 6),
    "command": Column("COMMAND", 0, is_text=True),
    "util": Column(GPU_READINGS["util_pct"].heading, 0),
    **{field: Column(GPU_READINGS[f"activity.{field}"].heading, rank) for field, rank in _COUNTERS.items()},
    "peak": Column("PEAK", 0),
    "energy": Column(GPU_READINGS["power.energy_j"].heading, 2),
    "limit": Column("MAIN LIMIT", 0, is_text=True),
}
_COMMAND_CELLS = range(20, 61)
_CELLS_BESIDE_THE_COMMAND = 88
_DAY_S = 86400
_WHOLE_SHARE = 0.98  # a tick or two may be missed
_LOST_AT_THE_ENDS_S = 0.05  # between the start of a run's command and that of its sampling

Clock = Callable[[str], str]
"""Shows a time."""


def document(report: JobsReport, name: str, cells: int) -> Document:
    """`cells` is the width, by which commands are shortened."""
    clock = clock_for(report)
    blocks: list[Block] = [heading(report, name), ""]
    blocks += job_table(report.jobs, cells, clock) or ["No job was on a GPU."]
    if limits := _explained_limits(report.jobs):
        blocks += ["", Heading("What held them back"), *limits]
    return [*blocks, "", *(event_list("Events", report.events, clock) or ["Nothing happened."])]


def clock_for(report: JobsReport) -> Clock:
    """Within one day the dates in the heading are enough."""
    times = [report.start_time, report.end_time, *(event.time for event in report.events)]
    spread_s = parse_time(max(times)) - parse_time(min(times))
    return partial(phrases.clock_time, with_date=max(spread_s, report.wall_s) >= _DAY_S)


def heading(report: JobsReport, name: str) -> Paragraph:
    length = units.duration(report.wall_s)
    span = f"{phrases.clock_time(report.start_time)} to {phrases.clock_time(report.end_time)}"
    warnings = sum(event.code not in JOB_EVENTS for event in report.events)
    counts = f"{units.plural(len(report.jobs), 'job')}, {units.plural(warnings, 'warning')}"
    return Paragraph(f"{name}: {span} ({length}), {counts}", margin="DEMO " if report.source == "demo" else "")


def job_table(jobs: Sequence[JobRecord], cells: int, clock: Clock) -> Document:
    """Of too many, it shows the longest."""
    if not jobs:
        return []
    by_length = sorted(range(len(jobs)), key=lambda position: jobs[position].wall_s, reverse=True)
    shown = [jobs[position] for position in sorted(by_length[:MOST_ROWS])]
    names_hosts = len({job.host for job in jobs}) > 1
    command_cells = min(max(cells - _CELLS_BESIDE_THE_COMMAND, _COMMAND_CELLS[0]), _COMMAND_CELLS[-1])
    rows = only_known_columns([_row(job, clock, names_hosts, command_cells) for job in shown])
    notes = []
    if not all(map(is_whole, shown)):
        notes.append("≥ Its start, its end or a part in between is not in the recording.")
    if any(job.shared for job in shown):
        notes.append("* It shared a GPU: all figures but its peak memory include the other jobs' work.")
    if len(jobs) > len(shown):
        notes.append(f"These are the {len(shown)} longest of {len(jobs)} jobs; --json has all.")
    return [Table(list(_COLUMNS.values()), rows), *map(Paragraph, notes)]


def _row(job: JobRecord, clock: Clock, names_hosts: bool, command_cells: int) -> list[str]:
    texts = job_texts(job)
    texts["started"] = clock(job.start_time)
    texts["host"] = crop(printable(job.host), 20) if names_hosts else ""
    texts["gpus"] += "*" if job.shared else ""
    texts["command"] = crop(texts["command"], command_cells)
    return [texts[name] for name in _COLUMNS]


def job_texts(job: JobRecord) -> dict[str, str]:
    """For a row of a table, by the names of its columns."""
    return {
        "length": length(job),
        "gpus": phrases.index_ranges(job.gpus),
        "pid": str(job.pids[0]) if job.pids else units.UNKNOWN,
        "user": units.or_unknown(job.user),
        "command": job.short_command,
        "util": units.percent(job.util_pct),
        **{field: units.percent(job.activity[field]) for field in _COUNTERS},
        "peak": units.size(job.peak_memory_bytes),
        "energy": energy(job),
        "limit": limit(job.main_limit),
    }


def is_partly_seen(job: JobRecord) -> bool:
    return job.started_unseen or job.ended_unseen or job.end_time is None


def is_whole(job: JobRecord) -> bool:
    """Whether its figures cover all of it, with no gap in the middle either."""
    return not is_partly_seen(job) and job.sampled_s >= job.wall_s * _WHOLE_SHARE - _LOST_AT_THE_ENDS_S


def energy(job: JobRecord) -> str:
    return ("" if is_whole(job) or job.energy_j is None else "≥") + units.energy(job.energy_j)


def length(job: JobRecord) -> str:
    return ("≥" if is_partly_seen(job) else "") + units.precise_duration(round(job.wall_s, 1) or job.wall_s)


def limit(main: Limit | None) -> str:
    if main is None:
        return units.UNKNOWN
    label = VERDICTS[main.code].label if main.code in VERDICTS else crop(printable(main.code), 20)
    return f"{label}{'?' if phrases.is_an_estimate(main.code, main.basis) else ''} {units.percent(main.time_pct)}"


def _explained_limits(jobs: Sequence[JobRecord]) -> list[Paragraph]:
    """Where a cause was seen, the verdict's own sentence says what to try."""
    explained = [(job, job.main_limit.text) for job in jobs if job.main_limit and job.main_limit.cause]
    return [Paragraph(text, margin=f"PID {job.pids[0]}  " if job.pids else "") for job, text in explained[:MOST_ROWS]]


def event_list(title: str, events: Sequence[HostEvent], clock: Clock) -> Document:
    """Of too many, warnings come before the starts and ends of jobs, and then the earliest."""
    if not events:
        return []
    by_weight = sorted(range(len(events)), key=lambda position: events[position].code in JOB_EVENTS)
    names_hosts = len({event.host for event in events}) > 1
    blocks: list[Block] = [Heading(title)]
    blocks += [event_line(events[position], clock, names_hosts) for position in sorted(by_weight[:MOST_ROWS])]
    if len(events) > MOST_ROWS:
        blocks.append(f"These are {MOST_ROWS} of {len(events)} events; --json has all.")
    return blocks


def event_line(event: HostEvent, clock: Clock, names_host: bool, warning_mark: str = "!") -> Paragraph:
    mark, style = (" ", PLAIN) if event.code in JOB_EVENTS else (warning_mark, RED)
    margin = [(f"{clock(event.time)} ", DIM), (f"{mark} ", bold(RED))]
    return Paragraph([(event.placed_text(names_host), style)], margin)
