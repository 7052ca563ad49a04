"""The story of a whole recording."""

from collections.abc import Callable

from gputop.errors import GputopError
from gputop.events.model import HostEvent
from gputop.events.tracker import EventTracker, NumberedJob
from gputop.model import format_time
from gputop.recording.reader import Reader, Tick
from gputop.report.model import REPORT_SCHEMA, JobsReport
from gputop.sources.filters import Filter

_MOST_EVENTS = 100_000
_BYTES_FOR_A_FURTHER_EVENT = 8  # a real one takes more, even when gzipped


def read_report(
    reader: Reader, wanted: Filter, on_progress: Callable[[float], None], on_skipped: Callable[[str], None]
) -> JobsReport:
    """`on_progress` gets the share of the file that has been read, and `on_skipped` what could not be."""
    tracker = EventTracker(wanted)
    jobs: list[NumberedJob] = []
    events: list[HostEvent] = []
    first: Tick | None = None
    source = "replay"
    most_events = _MOST_EVENTS + reader.size_bytes // _BYTES_FOR_A_FURTHER_EVENT
    for tick in reader.ticks():
        if first is None and len(tick.snapshots) == 1:
            wanted.check(tick.snapshots[0])
        first, last = first or tick, tick
        for snapshot in tick.snapshots:
            news = tracker.follow(snapshot)
            jobs += news.ended
            events += news.events
            if snapshot.source == "demo":
                source = "demo"
        if tick.skipped:
            on_skipped(tick.skipped)
        on_progress(reader.share_read)
        if len(events) > most_events:
            limit = f"the limit of {most_events:,} events for a file of this size"
            on_skipped(f"The report ends at line {tick.location.line}, with more than {limit}.")
            break
    if first is None:
        raise GputopError("the recording was emptied while it was read", "unreadable")
    return JobsReport(
        schema=REPORT_SCHEMA,
        start_time=format_time(first.snapshots[0].timestamp),
        end_time=format_time(last.snapshots[-1].timestamp),
        jobs=[job.story for job in sorted(jobs + tracker.running())],
        events=events,
        source=source,
        wall_s=round(last.at - first.at, 3),
    )
