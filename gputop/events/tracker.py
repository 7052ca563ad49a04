"""Turns snapshots, of any number of hosts, into events and the stories of jobs."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from gputop.analysis.outlook import Outlook
from gputop.analysis.timeline import Timeline
from gputop.events import sentences
from gputop.events.model import HostEvent
from gputop.events.new_warnings import NewWarnings
from gputop.jobs.job import FollowedJob, Start
from gputop.jobs.record import JobRecord
from gputop.jobs.roster import Roster
from gputop.model import Snapshot, format_time
from gputop.sources.filters import Filter
from gputop.text import MAX_MESSAGE, storable


class NumberedJob(NamedTuple):
    number: int
    """Of jobs in the order in which they were first listed, on any host."""
    story: JobRecord


class News(NamedTuple):
    """What one snapshot brought."""

    snapshot: Snapshot
    """Filtered, and with the warnings that an older gputop did not store."""
    events: list[HostEvent]
    ended: list[NumberedJob]


class EventTracker:
    """It keeps only what is going on. What is over is handed to the caller, who decides how much of it to keep."""

    def __init__(self, wanted: Filter | None = None) -> None:
        self._wanted = wanted or Filter()
        self._hosts: dict[str, _HostTracker] = {}
        self._job_numbers = count()

    def follow(self, snapshot: Snapshot) -> News:
        """Give it every snapshot, in order and unfiltered."""
        name = snapshot.host.name
        if name not in self._hosts:
            self._hosts[name] = _HostTracker(name, self._wanted, self._job_numbers)
        return self._hosts[name].follow(snapshot)

    def running(self) -> list[NumberedJob]:
        return [job for host in self._hosts.values() for job in host.running()]


class _HostTracker:
    def __init__(self, name: str, wanted: Filter, job_numbers: Iterator[int]) -> None:
        self._name = storable(name)
        self._wanted = wanted
        self._outlook = Outlook()
        self._timeline = Timeline()
        self._roster = Roster(self._name)
        self._warnings = NewWarnings()
        self._last_covered_s = 0.0
        self._job_numbers = job_numbers
        self._number_of: dict[FollowedJob, int] = {}

    def follow(self, snapshot: Snapshot) -> News:
        unfiltered = snapshot if _has_its_outlook(snapshot) else self._outlook.apply(snapshot)
        snapshot = self._wanted.apply(unfiltered)
        moment = self._timeline.advance(snapshot)
        self._last_covered_s = moment.covered_s
        changes = self._roster.update(snapshot, moment)
        self._number_of.update(zip(changes.started, self._job_numbers, strict=False))
        news = News(snapshot, [], [])

        def tell(code: str, text: str, gpu: int | None, pid: int | None) -> None:
            time = format_time(moment.timestamp)
            news.events.append(HostEvent(time, storable(code), storable(text, MAX_MESSAGE), self._name, gpu, pid))

        for job in changes.ended:
            story = job.story(moment.covered_s)
            news.ended.append(NumberedJob(self._number_of.pop(job), story))
            tell("job_ended", sentences.ended(story, job.earlier_s), story.gpus[0], story.pids[0])
        for job in changes.started:
            if job.start is not Start.BEFORE_WATCHING:
                story = job.story(0.0)
                tell("job_started", sentences.started(story), story.gpus[0], story.pids[0])
        for gpu_index, warning in self._warnings.update(snapshot, unfiltered, moment):
            tell(warning.code, warning.text, gpu_index, warning.pid)
        return news

    def running(self) -> list[NumberedJob]:
        return [NumberedJob(self._number_of[job], job.story(self._last_covered_s)) for job in self._roster.running]


def _has_its_outlook(snapshot: Snapshot) -> bool:
    """A running gputop that keeps peaks gives those warnings too, and it saw the commands before any redaction."""
    return snapshot.source == "live" and any(gpu.memory.peak_bytes is not None for gpu in snapshot.gpus)
