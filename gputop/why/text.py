"""An answer as labelled rows of text, for the command line and for the screen."""

from collections.abc import Iterator, Sequence

from gputop import units
from gputop.catalog.codes import VERDICTS
from gputop.outputs.phrases import index_ranges
from gputop.text import crop, short_command
from gputop.why.answer import JobAnswer, Line, RankGroup
from gputop.why.places import short_path

Row = tuple[str, str]
"""A label, and a text that is not yet printable."""

_COMMAND_CELLS = 60
_MOST_LINES = 5
_MOST_RANKS_LISTED = 4


def title(job: JobAnswer) -> str:
    command = crop(short_command(job.command or ()), _COMMAND_CELLS) or "A job"
    pids = f"PID {job.pids[0]}" if len(job.pids) == 1 else f"{len(job.pids)} processes"
    gpus = "GPU" if len(job.gpus) == 1 else "GPUs"
    return f"{command} ({pids} on {gpus} {index_ranges(job.gpus)})"


def verdict_row(job: JobAnswer) -> Row:
    verdict = job.verdict
    return "Verdict", f"{VERDICTS[verdict.code].label.capitalize()}. {verdict.text}"


def stack_rows(job: JobAnswer) -> Iterator[Row]:
    lines = sorted([*job.lines, *job.library_lines], key=lambda line: line.share_pct, reverse=True)
    # For a lone process that stands still, the lines say the same.
    tells_ranks = bool(job.ranks) and (len(job.pids) > 1 or not lines)
    if tells_ranks:
        yield "Stuck", "No work was seen on its GPUs." if len(job.gpus) > 1 else "No work was seen on its GPU."
        for group in job.ranks:
            yield "", f"{_who(group, len(job.pids))} {_where(group)}"
            yield from _source(group)
    elif lines:
        yield "Lines", f"The GPU stood still for {units.percent(job.still_pct)} of the time, with the job at:"
        yield from _listed(lines)
    elif job.stacks == "sampled":
        yield "Lines", "The GPU hardly stood still, so no line of Python holds it up."
    if job.worker_lines:
        yield "Workers", "Meanwhile its workers were at:"
        yield from _listed(job.worker_lines)
    if job.advice:
        yield "Advice", job.advice
    for note in job.notes:
        yield "Note", note


def _listed(lines: Sequence[Line]) -> Iterator[Row]:
    for line in lines[:_MOST_LINES]:
        inside = f", mostly in {line.inside}" if line.inside else ""
        yield f"{line.share_pct:11.0f}%", _where(line) + inside
        yield from _source(line)


def _source(place: Line | RankGroup) -> Iterator[Row]:
    if place.source:
        yield "", f"    {place.source}"


def _where(place: Line | RankGroup) -> str:
    calling = f", calling {place.calls}" if place.calls else ""
    return f"{short_path(place.file)}:{place.line} in {place.function}{calling}"


def _who(group: RankGroup, processes: int) -> str:
    if processes == 1:
        return "It is at"
    *others, last = group.ranks
    if not others:
        return f"Rank {last} is at"
    if len(group.ranks) > _MOST_RANKS_LISTED:
        return f"Ranks {index_ranges(group.ranks)} are at"
    return f"Ranks {', '.join(map(str, others))} and {last} are at"
