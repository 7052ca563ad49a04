"""A recording's story on one page."""

import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from gputop import units
from gputop.catalog.codes import JOB_EVENTS, VERDICTS
from gputop.catalog.readings import GPU_READINGS
from gputop.events import sentences
from gputop.events.model import HostEvent
from gputop.jobs.record import JobRecord, Limit
from gputop.model import parse_time
from gputop.outputs import phrases
from gputop.report.model import JobsReport
from gputop.text import Column, crop, fitted_table, printable

MOST_ROWS = 100
_COUNTERS = {"sm_pct": 1, "tensor_pct": 4, "dram_pct": 5}
_COLUMNS = (
    Column("STARTED", 0, is_text=True),
    Column("TIME", 0),
    Column("HOST", 1, is_text=True),
    Column("GPU", 3),
    Column("PID", 6),
    Column("COMMAND", 0, is_text=True),
    Column(GPU_READINGS["util_pct"].heading, 0),
    *(Column(GPU_READINGS[f"activity.{field}"].heading, rank) for field, rank in _COUNTERS.items()),
    Column("PEAK", 0),
    Column(GPU_READINGS["power.energy_j"].heading, 2),
    Column("MAIN LIMIT", 0, is_text=True),
)
_COMMAND_CELLS = range(20, 61)
_CELLS_BESIDE_THE_COMMAND = 88
_DAY_S = 86400
_WHOLE_SHARE = 0.98  # a tick or two may be missed

Clock = Callable[[str], str]
"""Shows a time."""


def render(story: JobsReport, name: str, cells: int) -> list[str]:
    clock = clock_for(story)
    lines = [*heading(story, name, cells), ""]
    lines += job_table(story.jobs, cells, clock) or ["No job was on a GPU."]
    if limits := list(_explained_limits(story.jobs, cells)):
        lines += ["", "What held them back", *limits]
    return [*lines, "", *(event_list("Events", story.events, cells, clock) or ["Nothing happened."])]


def clock_for(story: JobsReport) -> Clock:
    """Within one day the dates in the heading are enough."""
    times = [story.start_time, story.end_time, *(event.time for event in story.events)]
    spread_s = parse_time(max(times)) - parse_time(min(times))
    return partial(phrases.clock_time, with_date=max(spread_s, story.wall_s) >= _DAY_S)


def heading(story: JobsReport, name: str, cells: int) -> list[str]:
    length = units.duration(story.wall_s)
    span = f"{phrases.clock_time(story.start_time)} to {phrases.clock_time(story.end_time)}"
    warnings = sum(event.code not in JOB_EVENTS for event in story.events)
    counts = f"{units.plural(len(story.jobs), 'job')}, {units.plural(warnings, 'warning')}"
    return _wrapped("DEMO " if story.source == "demo" else "", f"{name}: {span} ({length}), {counts}", cells)


def job_table(jobs: Sequence[JobRecord], cells: int, clock: Clock) -> list[str]:
    """Of too many, it shows the longest."""
    if not jobs:
        return []
    by_length = sorted(range(len(jobs)), key=lambda position: jobs[position].wall_s, reverse=True)
    shown = [jobs[position] for position in sorted(by_length[:MOST_ROWS])]
    names_hosts = len({job.host for job in jobs}) > 1
    command_cells = min(max(cells - _CELLS_BESIDE_THE_COMMAND, _COMMAND_CELLS[0]), _COMMAND_CELLS[-1])
    lines = fitted_table(_COLUMNS, [_row(job, clock, names_hosts, command_cells) for job in shown], cells)
    notes = []
    if not all(map(is_whole, shown)):
        notes.append("≥ Its start, its end or a part in between is not in the recording.")
    if any(job.shared for job in shown):
        notes.append("* It shared a GPU: all figures but its peak memory include the other jobs' work.")
    if len(jobs) > len(shown):
        notes.append(f"These are the {len(shown)} longest of {len(jobs)} jobs; --json has all.")
    return lines + [line for note in notes for line in _wrapped("", note, cells)]


def _row(job: JobRecord, clock: Clock, names_hosts: bool, command_cells: int) -> list[str]:
    return [
        clock(job.start_time),
        length(job),
        crop(printable(job.host), 20) if names_hosts else "",
        phrases.index_ranges(job.gpus) + ("*" if job.shared else ""),
        str(job.pids[0]),
        crop(sentences.command(job), command_cells),
        units.percent(job.util_pct),
        *(units.percent(job.activity[field]) for field in _COUNTERS),
        units.size(job.peak_memory_bytes),
        energy(job),
        limit(job.main_limit),
    ]


def is_partly_seen(job: JobRecord) -> bool:
    return job.started_unseen or job.ended_unseen or job.end_time is None


def is_whole(job: JobRecord) -> bool:
    """Whether its figures cover all of it, with no gap in the middle either."""
    return not is_partly_seen(job) and job.sampled_s >= job.wall_s * _WHOLE_SHARE


def energy(job: JobRecord) -> str:
    return ("" if is_whole(job) or job.energy_j is None else "≥") + units.energy(job.energy_j)


def length(job: JobRecord) -> str:
    return ("≥" if is_partly_seen(job) else "") + units.precise_duration(round(job.wall_s, 1))


def limit(main: Limit | None) -> str:
    if main is None:
        return units.UNKNOWN
    label = VERDICTS[main.code].label if main.code in VERDICTS else crop(printable(main.code), 20)
    return f"{label}{'?' if phrases.is_an_estimate(main.code, main.basis) else ''} {units.percent(main.time_pct)}"


def _explained_limits(jobs: Sequence[JobRecord], cells: int) -> Iterator[str]:
    """Where a cause was seen, the verdict's own sentence says what to try."""
    explained = [(job, job.main_limit.text) for job in jobs if job.main_limit and job.main_limit.cause]
    for job, text in explained[:MOST_ROWS]:
        yield from _wrapped(f"PID {job.pids[0]}  ", text, cells)


def event_list(title: str, events: Sequence[HostEvent], cells: int, clock: Clock) -> list[str]:
    """Of too many, warnings come before the starts and ends of jobs, and then the earliest."""
    if not events:
        return []
    by_weight = sorted(range(len(events)), key=lambda position: events[position].code in JOB_EVENTS)
    names_hosts = len({event.host for event in events}) > 1
    lines = [printable(title)]
    for position in sorted(by_weight[:MOST_ROWS]):
        event = events[position]
        mark = " " if event.code in JOB_EVENTS else "!"
        lines += _wrapped(f"{clock(event.time)} {mark} ", sentences.placed(event, names_hosts), cells)
    if len(events) > MOST_ROWS:
        lines.append(f"These are {MOST_ROWS} of {len(events)} events; --json has all.")
    return lines


def _wrapped(margin: str, text: str, cells: int) -> list[str]:
    room = max(cells, len(margin) + 20)
    return textwrap.wrap(
        printable(text), room, initial_indent=margin, subsequent_indent=" " * len(margin), break_on_hyphens=False
    )
