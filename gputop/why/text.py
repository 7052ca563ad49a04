"""An answer in words, for the command line and for the screen. None of its texts is yet printable."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gputop import units
from gputop.catalog.codes import VERDICTS
from gputop.outputs.phrases import index_ranges
from gputop.text import crop, short_command
from gputop.why.answer import JobAnswer, Line, RankGroup
from gputop.why.places import short_path

_COMMAND_CELLS = 60
_MOST_LINES = 5
_MOST_RANKS_LISTED = 4


class Entry(NamedTuple):
    """A line of code. Its three phrases read as one: `Rank 2 is at `, `train.py:7`, ` in next_batch`."""

    who: str
    location: str
    doing: str
    source: str | None
    share_pct: float | None = None


class Section(NamedTuple):
    label: str
    sentence: str
    entries: Sequence[Entry] = ()


def title(job: JobAnswer) -> str:
    command = crop(short_command(job.command or ()), _COMMAND_CELLS) or "A job"
    pids = f"PID {job.pids[0]}" if len(job.pids) == 1 else f"{len(job.pids)} processes"
    gpus = "GPU" if len(job.gpus) == 1 else "GPUs"
    return f"{command} ({pids} on {gpus} {index_ranges(job.gpus)})"


def verdict_name(job: JobAnswer) -> str:
    return VERDICTS[job.verdict.code].label.capitalize()


def sections(job: JobAnswer) -> Iterator[Section]:
    """All that follows the verdict."""
    lines = sorted([*job.lines, *job.library_lines], key=lambda line: line.share_pct, reverse=True)
    # For a lone process that stands still, the lines say the same.
    tells_ranks = bool(job.ranks) and (len(job.pids) > 1 or not lines)
    if tells_ranks:
        sentence = "No work was seen on its GPUs." if len(job.gpus) > 1 else "No work was seen on its GPU."
        yield Section("Stuck", sentence, [_entry(group, _who(group, len(job.pids))) for group in job.ranks])
    elif lines:
        sentence = f"The GPU stood still for {units.percent(job.still_pct)} of the time, with the job at:"
        yield Section("Lines", sentence, _with_shares(lines))
    elif job.stacks == "sampled":
        yield Section("Lines", "The GPU hardly stood still, so no line of Python holds it up.")
    if job.worker_lines:
        yield Section("Workers", "Meanwhile its workers were at:", _with_shares(job.worker_lines))
    if job.advice:
        yield Section("Advice", job.advice)
    for note in job.notes:
        yield Section("Note", note)


def stack_rows(job: JobAnswer) -> Iterator[tuple[str, str]]:
    """The sections as labels and texts."""
    for section in sections(job):
        yield section.label, section.sentence
        for entry in section.entries:
            share = "" if entry.share_pct is None else f"{entry.share_pct:11.0f}%"
            yield share, entry.who + entry.location + entry.doing
            if entry.source:
                yield "", f"    {entry.source}"


def _with_shares(lines: Sequence[Line]) -> list[Entry]:
    return [_entry(line, inside=line.inside)._replace(share_pct=line.share_pct) for line in lines[:_MOST_LINES]]


def _entry(place: Line | RankGroup, who: str = "", inside: str | None = None) -> Entry:
    calling = f", calling {place.calls}" if place.calls else ""
    mostly = f", mostly in {inside}" if inside else ""
    return Entry(who, f"{short_path(place.file)}:{place.line}", f" in {place.function}{calling}{mostly}", place.source)


def _who(group: RankGroup, processes: int) -> str:
    if processes == 1:
        return "It is at "
    *others, last = group.ranks
    if not others:
        return f"Rank {last} is at "
    if len(group.ranks) > _MOST_RANKS_LISTED:
        return f"Ranks {index_ranges(group.ranks)} are at "
    return f"Ranks {', '.join(map(str, others))} and {last} are at "
