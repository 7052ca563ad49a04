"""The jobs that show their progress, and the servers: the history of each one's pace, its drops, and its end."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import median

from gputop.events.tracker import HostUpdate
from gputop.jobs.record import JobRecord
from gputop.jobs.tracker import TrackedJob
from gputop.model import Process, Progress, Server
from gputop.text.hostlist import natural_order
from gputop.tui.data import series
from gputop.tui.data.history import Resolution, Track

_ENDED_SHOWN_S = 600
_FIRST_STEP_S = 30  # for so long a new job is expected to show progress, and the layout waits for it

_SAMPLE_S = 10
_WARM_UP_SAMPLES = 3
_LASTING_SAMPLES = 6
_USUAL_SAMPLES = 360
_DROPPED_SHARE = 0.9
_RECOVERED_SHARE = 0.95


@dataclass(eq=False)
class Drop:
    was: float
    """The usual pace before it."""
    start: float
    noticed_at: float
    end: float = inf


class DropFinder:
    """It samples the pace only when the job has stepped, so a pause of any length gives no samples."""

    def __init__(self) -> None:
        self.drops: list[Drop] = []
        self._sampled_at = -inf
        self._sampled = Progress()
        self._count = 0
        self._latest: deque[tuple[float, float]] = deque(maxlen=_LASTING_SAMPLES)
        self._earlier: deque[float] = deque(maxlen=_USUAL_SAMPLES)

    def add(self, progress: Progress, at: float) -> None:
        stands_still = progress.step is not None and progress.step == self._sampled.step
        if not progress.steps_per_s or stands_still or at - self._sampled_at < _SAMPLE_S:
            return
        drop = self.drops[-1] if self.drops and self.drops[-1].end == inf else None
        if progress.total != self._sampled.total:  # another loop, whose steps are other work
            self._count = 0
            self._latest.clear()
            self._earlier.clear()
            if drop:
                drop.end = at
        self._sampled, self._sampled_at = progress, at
        self._count += 1
        if self._count <= _WARM_UP_SAMPLES:
            return
        if len(self._latest) == _LASTING_SAMPLES and not drop:
            self._earlier.append(self._latest[0][1])
        self._latest.append((at, progress.steps_per_s))
        paces = [pace for _, pace in self._latest]
        if drop:
            if median(paces[-3:]) >= drop.was * _RECOVERED_SHARE:
                drop.end = at
        elif len(self._earlier) >= _LASTING_SAMPLES and max(paces) < median(self._earlier) * _DROPPED_SHARE:
            self.drops.append(Drop(median(self._earlier), self._latest[0][0] - _SAMPLE_S / 2, at))


class JobHistory:
    """Of one job, from when it first showed a pace. In a replay it reaches beyond the moment that is shown."""

    def __init__(self, host: str, job: TrackedJob, start: float, resolutions: Sequence[Resolution]) -> None:
        self.host = host
        self.job = job
        self.gpus = job.gpus
        self.start = start
        self.end = self.shown_until = inf
        self.record: JobRecord | None = None
        """Once it has ended."""
        self.server = job.server and Server(job.server.kind, job.server.model, pid=job.server.pid)
        """Which server it is, without any figure."""
        self.series = series.TOKENS if job.server else series.PACE
        self.has_a_graph = not job.server
        """A server has one from its first metrics on, so that the layout stays while figures come and go."""
        self.pace = Track([self.series], resolutions)
        self.last_progress = Progress()
        self._last_processes = {job: job.processes}
        self._finder = DropFinder()

    def add(self, at: float, interval_s: float) -> None:
        self._last_processes |= {part: part.processes for part in self.job.parts if part.members}
        if self.server:
            server = self.job.server or self.server
            self.has_a_graph |= server.requests_running is not None
            self.pace.add(server, at, interval_s)
        elif progress := self.job.progress:
            self.last_progress = progress
            self.pace.add(progress, at, interval_s)
            self._finder.add(progress, at)
        if all(part.has_ended for part in self.job.parts):  # how it ended comes a few seconds later
            self.finish(self.job.record(), at)

    @property
    def last_processes(self) -> list[Process]:
        """Of all its hosts, though they end one after the other."""
        return [process for own in self._last_processes.values() for process in own]

    def finish(self, record: JobRecord, at: float) -> None:
        self.record = record
        if self.end == inf:
            # Ollama ends a runner whenever its model has rested for some minutes.
            self.end, self.shown_until = at, min(at + (0 if self.server else _ENDED_SHOWN_S), self.shown_until)

    def includes(self, host: str, process: Process) -> bool:
        server = process.server if host == self.host else None
        is_of_its_server = self.server and server and self.server.pid and self.server.pid == server.pid
        return any(part.host == host and process.pid in part.pids for part in self.job.parts) or bool(is_of_its_server)

    def drop_at(self, now: float) -> Drop | None:
        return next((drop for drop in reversed(self._finder.drops) if drop.noticed_at <= now < drop.end), None)


class JobHistories:
    """In a replay one thread adds while another reads."""

    def __init__(self, is_replay: bool) -> None:
        self._is_replay = is_replay
        self._running: dict[str, dict[TrackedJob, JobHistory | None]] = {}
        self._histories: list[JobHistory] = []

    def add(self, update: HostUpdate, at: float, resolutions: Sequence[Resolution]) -> None:
        host = update.snapshot.host.name
        running = self._running.setdefault(host, {})
        running.update(dict.fromkeys(update.started))
        for job, record in update.ended.items():
            for of_a_host in self._running.values():  # it may end on another host than it began on
                if history := of_a_host.pop(job, None):
                    history.finish(record, at)
        for job in update.started:
            self._hide_the_ended_under(job, host, at + _FIRST_STEP_S)
        for job, history in running.items():
            if history and job.server and not history.server:  # it has shown how its model was loading
                history.shown_until, history = at, None
            if history is None and (job.progress or job.server):
                self._hide_the_ended_under(job, host, at)
                history = running[job] = JobHistory(host, job, at, resolutions)
                self._histories = [*(self._histories if self._is_replay else self.at(at)), history]
            if history:
                history.add(at, update.snapshot.interval_s)

    def _hide_the_ended_under(self, new: TrackedJob, host: str, at: float) -> None:
        """It takes the place of those that ran on its GPUs."""
        for each in self.at(at):
            if each.record and each.host == host and not set(each.gpus).isdisjoint(new.gpus):
                each.shown_until = at

    def at(self, now: float) -> list[JobHistory]:
        """Those that run or have just ended, in the order of their GPUs."""
        shown = (each for each in self._histories if each.start <= now < each.shown_until)
        return sorted(shown, key=lambda each: (natural_order(each.host), each.gpus))
