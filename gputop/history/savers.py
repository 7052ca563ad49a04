"""Saves what the monitor and `run` see, on a thread of its own: no tick and no job ever waits for the disk."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from gputop.analysis.timeline import Moment, steady_time
from gputop.call_thread import Call, CallThread
from gputop.catalog.codes import JOB_EVENTS
from gputop.errors import GputopError
from gputop.events.event import HostEvent, job_ended, job_started
from gputop.events.tracker import EventTracker, HostUpdate
from gputop.history import files
from gputop.history.observations import Observation
from gputop.host.clock import boot_clock, boot_id
from gputop.host.launch import ForegroundJob
from gputop.host.machine import host_name
from gputop.host.relatives import directory_of, own_user
from gputop.host.scripts import script_of
from gputop.jobs.record import JobRecord
from gputop.jobs.tracker import TrackedJob, members_of
from gputop.masking import masked_command
from gputop.model import Process, Snapshot, format_time, parse_time
from gputop.run.report import RunReport, record_of
from gputop.sources.filters import Filter

_SAVE_EVERY_S = 50.0  # at least, so that `kill -9` loses less than a minute
_LAST_SAVE_S = 1.0
_LAST_LOOK_UP_S = 0.3
_MOST_UNSAVED = 1000
_MOST_PROCESSES = 256  # a job may start new workers for as long as it runs
_RECALLED = 200
_FIRST_LOOKS_S = 10.0  # a warning that comes so soon already stood


class _WatchedJob:
    """What is saved of a job beside its record."""

    def __init__(self, start_s: float, is_of_run: bool = False) -> None:
        self.id = os.urandom(8).hex()
        self.start_s = start_s
        self.is_of_run = is_of_run
        self.processes: set[tuple[int, int]] = set()
        self.script: str | None = None

    def note(self, job: TrackedJob) -> None:
        if len(self.processes) < _MOST_PROCESSES:
            self.processes.update((each.pid, each.start_id) for each in job.processes if each.start_id is not None)

    def find_script(self, process: Process) -> None:
        """It may block."""
        if self.script is None and (folder := directory_of(process.pid, process.start_id)):
            self.script = script_of(process.command or (), folder, is_on_a_gpu=True)


class _Saver:
    """One thread writes. Another does all reading, which may hang on other disks than the history's."""

    def __init__(self, redact: bool) -> None:
        self.failure: str | None = None
        """What went wrong since the last save. What could not be saved is tried again."""
        self.path = files.path_of(host_name())
        self.warnings: deque[tuple[HostEvent, bool]] = deque(maxlen=_MOST_UNSAVED)
        self._jobs: dict[_WatchedJob, files.JobUpdate] = {}
        self._redact = redact
        self._writer, self._reader = CallThread(), CallThread()
        self._saved_at_s = 0.0
        self._has_saved = False

    def is_due(self, snapshot: Snapshot) -> bool:
        now_s = steady_time(snapshot)
        is_due = now_s + snapshot.interval_s - self._saved_at_s >= _SAVE_EVERY_S
        if is_due:
            self._saved_at_s = now_s
        return is_due

    def add(self, job: _WatchedJob, record: JobRecord) -> None:
        if len(self._jobs) < _MOST_UNSAVED or job in self._jobs:
            observation = Observation(record, job.start_s, job.is_of_run)
            processes = [(boot_id() or "", *process) for process in job.processes]
            script = None if self._redact else job.script
            self._jobs[job] = files.JobUpdate(job.id, observation, time.time(), processes, script)

    def read_soon(self, read: Callable[[], None]) -> Call[None]:
        return self._reader.submit(partial(self._attempt, read, "can't be read"))

    def write_soon(self) -> Call[None]:
        return self._writer.submit(partial(self._attempt, self._write, "is not kept"))

    def close(self) -> None:
        """It waits only a moment."""
        if not self.write_soon().wait(_LAST_SAVE_S):
            self.failure = self.failure or f"The history may lack its last changes: {self.path} is locked or slow."
        self._writer.retire()
        self._reader.retire()

    def _attempt(self, work: Callable[[], None], consequence: str) -> None:
        try:
            work()
        except Exception as error:
            self.failure = f"The history {consequence}: {error if isinstance(error, GputopError) else repr(error)}."

    def _write(self) -> None:
        """Another thread may add more meanwhile."""
        jobs = {job: self._jobs.pop(job) for job in list(self._jobs)}
        warnings = [self.warnings.popleft() for _ in range(len(self.warnings))]
        if not (jobs or warnings):
            return
        try:
            files.save(self.path, jobs.values(), warnings)
        except GputopError:
            for job, update in jobs.items():
                self._jobs.setdefault(job, update)
            self.warnings.extend(warnings)
            raise
        self.failure = None
        if not self._has_saved:
            self._has_saved = True
            self.read_soon(files.remove_expired_files)


class EarlierLog(NamedTuple):
    """From before a screen began, as far as its filters let it through. The latest come first."""

    ended_jobs: list[JobRecord]
    events: list[HostEvent]


def _moment(time: str) -> Moment:
    return Moment(parse_time(time), elapsed_s=0.0, covered_s=0.0, gap_s=0.0)


class MonitorHistory:
    """Saves this user's jobs and the warnings, whatever the filters hide, and reads what was saved before."""

    def __init__(self, wanted: Filter) -> None:
        self.earlier = EarlierLog([], [])
        """It is empty until it has been read."""
        self._user = own_user()
        self._wanted = wanted
        self._tracker = EventTracker(Filter(redact=wanted.redact))
        self._jobs: dict[TrackedJob, _WatchedJob] = {}
        self._began_at = time.time()
        self._first_s: float | None = None
        self._saver = _Saver(wanted.redact)
        self._saver.read_soon(self._recall)

    @property
    def failure(self) -> str | None:
        return self._saver.failure

    def _recall(self) -> None:
        """Starts and ends are told anew from the jobs' records, so they stand once however many gputops saw them."""
        path, began = self._saver.path, format_time(self._began_at)
        jobs = files.narrowed_jobs(islice(files.read_jobs(path), _RECALLED), self._wanted)
        ended = [job for job in jobs if job.end_time and (job.end_time < began or job.ended_unseen)]
        events = [job_started(job, _moment(job.start_time)) for job in jobs if job.pids and not job.started_unseen]
        events += [job_ended(job, None, _moment(job.end_time)) for job in ended if job.pids and job.end_time]
        events += files.narrowed_warnings(files.read_warnings(path), self._wanted)[-_RECALLED:]
        self.earlier = EarlierLog(
            sorted(ended, key=attrgetter("end_time"), reverse=True),
            sorted((event for event in events if event.time < began), key=attrgetter("time"), reverse=True),
        )

    def add(self, snapshot: Snapshot, update: HostUpdate | None = None) -> None:
        """`update` is what the screen's own tracker made of the snapshot."""
        if update is None or self._wanted.narrows:  # through a filter, a job would be seen only in part
            update = self._tracker.follow(snapshot)
        now_s = steady_time(snapshot)
        self._first_s = self._first_s or now_s
        is_due = self._saver.is_due(snapshot)
        for job in update.started:
            self._jobs[job] = _WatchedJob(now_s)
            if self._is_own(job.first):
                self._saver.read_soon(partial(self._jobs[job].find_script, job.first))
        for job in self._jobs if is_due else update.started:
            self._add_job(job)
        for job, record in update.ended.items():
            self._add_job(job, record)
            del self._jobs[job]
        for event in update.events:
            if event.code not in JOB_EVENTS and self._concerns_no_other_user(event, snapshot):
                self._saver.warnings.append((event, now_s - self._first_s < _FIRST_LOOKS_S))
        if is_due or update.started or update.events:
            self._saver.write_soon()

    def _add_job(self, job: TrackedJob, record: JobRecord | None = None) -> None:
        if self._is_own(job.first):
            self._jobs[job].note(job)
            self._saver.add(self._jobs[job], record or job.record())

    def _is_own(self, process: Process) -> bool:
        return process.user is not None and process.user == self._user

    def _concerns_no_other_user(self, event: HostEvent, snapshot: Snapshot) -> bool:
        named = (each.process for each in members_of(snapshot) if each.process.pid == event.pid)
        return event.pid is None or any(map(self._is_own, named))

    def earlier_events(self, apart_from: Sequence[HostEvent]) -> list[HostEvent]:
        """Without the warnings that this screen found still standing, and so has told of itself."""
        soon = format_time(self._began_at + _FIRST_LOOKS_S)
        standing = [event for event in apart_from if event.time < soon and event.code not in JOB_EVENTS]
        return [old for old in self.earlier.events if not any(files.is_repeat(new, old, True) for new in standing)]

    def close(self) -> None:
        with suppress(RuntimeError, KeyError):  # when the terminal has gone, another thread calls this in mid-tick
            for job in self._jobs:
                self._add_job(job)
        self._saver.close()


class RunHistory:
    """Saves the job of `gputop run`, and looks up the last run of its script."""

    def __init__(self, command: list[str], job: ForegroundJob, redact: bool) -> None:
        self.last_run: JobRecord | None = None
        self._command = masked_command(command[:1] if redact else command)
        self._user = own_user()
        self._start_time = format_time(job.start_time)
        self._first_seen_s = boot_clock()
        self._job = _WatchedJob(self._first_seen_s, is_of_run=True)
        self._job.processes.update([job.identity] if job.identity else [])
        self._is_on_a_gpu = self._has_ended = False
        self._lock = threading.Lock()  # the last snapshot may come just as the job ends
        self._saver = _Saver(redact)
        self._looking_up = self._saver.read_soon(partial(self._look_up, command, None))

    @property
    def failure(self) -> str | None:
        return self._saver.failure

    def _look_up(self, command: list[str], process: Process | None) -> None:
        """Where the command names no script, as with a shell's, its process on the GPU may."""
        if self._job.script:
            return
        if process:
            self._job.find_script(process)
        else:
            with suppress(OSError):  # the working folder has been removed
                self._job.script = script_of(command, os.getcwd())
        if self._job.script:
            self.last_run = files.last_run_of(self._job.script, self._start_time)

    def add(self, snapshot: Snapshot, job: TrackedJob) -> None:
        with self._lock:
            if self._has_ended:
                return
            self._job.note(job)
            if not self._is_on_a_gpu:
                self._is_on_a_gpu, self._first_seen_s = True, steady_time(snapshot)
                self._looking_up = self._saver.read_soon(partial(self._look_up, [], job.first))
            if self._saver.is_due(snapshot):
                self._add(replace(job.record(), end_time=None))  # it may have left the GPUs only for a while
                self._saver.write_soon()

    def end(self, record: JobRecord | None, report: RunReport) -> None:
        """The record is the tracker's, which `--gpu` has no say in. There is none if the job never got to a GPU."""
        self._looking_up.wait(_LAST_LOOK_UP_S)
        with self._lock:
            self._has_ended = True
            self._add(record or _without_a_gpu(report))
        self._saver.close()

    def _add(self, record: JobRecord) -> None:
        # The last tick is cut short at the job's end, but the first still stands for the time before it.
        earlier_s = max(record.sampled_s - record.wall_s, 0)
        self._job.start_s = self._first_seen_s - earlier_s
        whole = replace(
            record,
            command=self._command,
            user=self._user,
            start_time=format_time(parse_time(record.start_time) - earlier_s),
            wall_s=round(record.wall_s + earlier_s, 3),
            started_unseen=False,
            ended_unseen=False,
        )
        self._saver.add(self._job, whole)


def _without_a_gpu(report: RunReport) -> JobRecord:
    """Someone who asks in the morning also wants to hear of a job that failed at its start."""
    return record_of(replace(report, host=host_name(), gpus=[], peak_memory_bytes=None, energy_j=None, main_limit=None))
