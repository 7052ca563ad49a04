"""Turns the snapshots of any number of hosts into events, and into the records of their jobs."""

from typing import NamedTuple

from gputop.analysis.timeline import Timeline
from gputop.analysis.warnings.stage import WarningStage
from gputop.events.event import HostEvent, job_ended, job_started
from gputop.events.warnings import WarningEvents
from gputop.jobs.record import JobRecord
from gputop.jobs.tracker import JobTracker, Start, TrackedJob
from gputop.model import Snapshot
from gputop.sources.filters import Filter


class HostUpdate(NamedTuple):
    """What one snapshot brought."""

    snapshot: Snapshot
    """Filtered, and with the warnings that an older gputop did not store."""
    events: list[HostEvent]
    started: list[TrackedJob]
    """Those that it lists for the first time."""
    ended: dict[TrackedJob, JobRecord]


class EventTracker:
    """It keeps only what is going on. What is over is handed to the caller, who decides how much of it to keep."""

    def __init__(self, wanted: Filter | None = None) -> None:
        self._wanted = wanted or Filter()
        self._hosts: dict[str, _HostTracker] = {}

    def follow(self, snapshot: Snapshot) -> HostUpdate:
        """Give it every snapshot, in order and unfiltered."""
        if snapshot.host.name not in self._hosts:
            self._hosts[snapshot.host.name] = _HostTracker(self._wanted)
        return self._hosts[snapshot.host.name].follow(snapshot)


class _HostTracker:
    def __init__(self, wanted: Filter) -> None:
        self._wanted = wanted
        self._warning_stage = WarningStage(backfill=True)
        self._timeline = Timeline()
        self._jobs = JobTracker()
        self._warnings = WarningEvents()

    def follow(self, snapshot: Snapshot) -> HostUpdate:
        unfiltered = self._warning_stage.apply(snapshot)
        snapshot = self._wanted.apply(unfiltered)
        moment = self._timeline.advance(snapshot)
        changes = self._jobs.update(snapshot, moment, unfiltered)
        ended = {job: job.record() for job in changes.ended}
        events = [job_ended(record, job.first.run_time_s, moment) for job, record in ended.items()]
        events += [
            job_started(job.record(), moment) for job in changes.started if job.start is not Start.BEFORE_WATCHING
        ]
        events += self._warnings.update(snapshot, unfiltered, moment)
        return HostUpdate(snapshot, events, changes.started, ended)
