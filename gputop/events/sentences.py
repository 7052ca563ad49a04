"""Jobs and events in words. Each text is printable."""

from gputop import units
from gputop.catalog.codes import JOB_EVENTS
from gputop.events.model import HostEvent
from gputop.jobs.record import JobRecord
from gputop.outputs import phrases
from gputop.text import crop, printable
from gputop.text.commands import program_and_script, short_command

_COMMAND_CELLS = 60


def command(job: JobRecord) -> str:
    return short_command(job.command or ()) or printable(job.name or units.UNKNOWN)


def _title(job: JobRecord) -> str:
    """An event leaves the machine, as for a chat, so it names no argument."""
    program = program_and_script(job.command or [job.name or ""])
    others = f" and {len(job.pids) - 1} more" if len(job.pids) > 1 else ""
    pids = f"PID {job.pids[0]}{others}"
    return f"{crop(program, _COMMAND_CELLS)} ({pids})" if program else pids


def started(job: JobRecord) -> str:
    when = " while gputop could not watch" if job.started_unseen else ""
    return f"{_title(job)} started on GPU {phrases.index_ranges(job.gpus)}{when}."


def ended(job: JobRecord, earlier_s: float | None) -> str:
    """It claims no cause: all that was seen is that the job left the GPU."""
    length_s = job.wall_s
    if job.started_unseen:
        length_s += earlier_s or 0
    bound = "at least " if job.ended_unseen or (job.started_unseen and earlier_s is None) else ""
    when = " while gputop could not watch," if job.ended_unseen else ""
    text = f"{_title(job)} ended{when} after {bound}{units.precise_duration(round(length_s, 1))}"
    if job.peak_memory_bytes is not None:
        text += f", with a peak of {units.size(job.peak_memory_bytes)}"
    return f"{text}. Memory was nearly full just before." if job.memory_was_full else f"{text}."


def placed(event: HostEvent, names_host: bool) -> str:
    """Its text, after where it happened."""
    where = [event.host] if names_host and event.code != "host_unreachable" else []
    if event.gpu is not None and event.code not in JOB_EVENTS:
        where.append(f"GPU {event.gpu}")
    return printable(f"{' '.join(where)}: {event.text}" if where else event.text)
