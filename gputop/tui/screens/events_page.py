"""The jobs that have ended, and the log of events."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop import units
from gputop.catalog.codes import JOB_EVENTS
from gputop.events import sentences
from gputop.events.model import HostEvent
from gputop.jobs.record import JobRecord
from gputop.outputs import phrases
from gputop.report import text
from gputop.text import Column
from gputop.tui.drawing.cells import cells
from gputop.tui.drawing.prose import Block, Entry, Listing, Paragraph
from gputop.tui.drawing.status import FAULT_MARK
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.page import DetailsPage
from gputop.tui.styles import BOLD, DIM, PLAIN, RED, YELLOW, bold
from gputop.tui.widgets.document import Document

_COLUMNS = {
    "ended": Column("ENDED", 0, is_text=True),
    "time": Column("AFTER", 1),
    "host": Column("HOST", 4, is_text=True),
    "gpus": Column("GPU", 5),
    "pid": Column("PID", 9),
    "user": Column("USER", 8, is_text=True),
    "command": Column("COMMAND", 0, is_text=True),
    "util": Column("UTIL", 6),
    "peak": Column("PEAK", 2),
    "full": Column("MEMORY", 3, is_text=True),
    "limit": Column("MAIN LIMIT", 7, is_text=True),
}
_WIDTH_FOR_DATES = 100
_JOBS_ON_TOP = 8
_MOST_EVENTS = 400
_MOST_AHEAD = 20


class EventsPage(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [key("v", "back"), *keys.TIME]

    _shown_for: object = None

    def compose_details(self) -> ComposeResult:
        yield Document()

    def show_details(self) -> None:
        log, with_dates = self.store.log, self.app.size.width >= _WIDTH_FOR_DATES
        count, logged = log.count, log.entries()
        ahead = sum(each.at > self.store.shown_at for each in logged) if self.store.playback else 0
        if (count, ahead, with_dates) == self._shown_for:
            return
        self._shown_for = (count, ahead, with_dates)
        later = max(ahead - _MOST_AHEAD, 0)
        events = [each.event for each in logged[later : later + _MOST_EVENTS]]
        blocks: list[Block] = [Paragraph([("Events", BOLD)])]
        if later:
            blocks.append(Paragraph([(f"Further on: {units.plural(later, 'later event')}.", DIM)]))
        blocks += self._entries(events, ahead - later, with_dates)
        if not events:
            blocks.append(Paragraph([("No job has started or ended, and no warning has begun.", DIM)]))
        elif (earlier := count - later - len(events)) > 0:
            blocks.append(Paragraph([(f"Not shown: {units.plural(earlier, 'earlier event')}.", DIM)]))
        jobs = [self._row(job, with_dates) for job in log.ended_jobs()]
        self.query_one(Document).show(_arranged(jobs, blocks))

    def _entries(self, events: Sequence[HostEvent], ahead: int, with_dates: bool) -> Iterator[Entry]:
        """In a replay, those that are still to come are dim, and the last that has come is marked."""
        for position, event in enumerate(events):
            is_warning = event.code not in JOB_EVENTS
            style = DIM if position < ahead else RED if is_warning else PLAIN
            margin = [(f"{phrases.clock_time(event.time, with_dates)} ", DIM)]
            if self.store.playback:
                margin.insert(0, ("▸ " if position == ahead else "  ", bold(YELLOW)))
            margin.append((f"{FAULT_MARK} " if is_warning else "  ", bold(RED)))
            yield Entry(margin, [(cells(sentences.placed(event, self.store.has_several_hosts)), style)])

    def _row(self, job: JobRecord, with_dates: bool) -> dict[str, str]:
        row = {
            "ended": phrases.clock_time(job.end_time or "", with_dates),
            "time": text.length(job),
            "gpus": phrases.index_ranges(job.gpus),
            "pid": str(job.pids[0]),
            "user": units.or_unknown(job.user),
            "command": sentences.command(job),
            "util": units.percent(job.util_pct),
            "peak": units.size(job.peak_memory_bytes),
            "limit": text.limit(job.main_limit),
        }
        if job.memory_was_full:
            row["full"] = "nearly full"
        if self.store.has_several_hosts:
            row["host"] = job.host
        return row


def _arranged(jobs: Sequence[dict[str, str]], events: Sequence[Block]) -> list[Block]:
    """The latest jobs come first, but a long list of them must not push the events out of sight."""
    return [
        Listing("Ended jobs", _COLUMNS, jobs[:_JOBS_ON_TOP]),
        *events,
        Paragraph([(" ", PLAIN)]),
        Listing("Jobs that ended earlier", _COLUMNS, jobs[_JOBS_ON_TOP:]),
    ]
