"""The latest snapshot of each host, and the history behind it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from gputop.analysis.cluster import cluster_keys_in
from gputop.analysis.timeline import steady_time
from gputop.events.event import HostEvent
from gputop.host.clock import boot_clock
from gputop.host.process_stat import is_alive
from gputop.jobs.record import JobRecord
from gputop.jobs.tracker import progress_of, server_of
from gputop.model import Gpu, Process, Progress, Server, Snapshot
from gputop.outputs.phrases import could_be_profiled, index_ranges
from gputop.sampler.config import SamplerConfig
from gputop.sources.filters import Filter
from gputop.sources.source import Playback, Source
from gputop.text import hostlist
from gputop.tui.data import history, series
from gputop.tui.data.history import StateTrack, Track
from gputop.tui.data.jobs import Drop, JobHistories, JobHistory
from gputop.tui.data.log import EventLog
from gputop.tui.data.rows import Key, ProcessEntry, entries_of

if TYPE_CHECKING:
    from gputop.remote.connection import Connection

_PROCESSES_TRACKED = 200
_LATE_S = 3.0
_JUST_REACHED_S = 2.5

_EVENTS_KEPT = 30
_PROCESS_READINGS = (
    "memory_bytes",
    "shared_memory_bytes",
    "util_pct",
    "cpu_pct",
    "host_memory_bytes",
    "run_time_s",
    "idle_s",
    "progress",
    "server",
)


class GpuCard(NamedTuple):
    """A GPU as the screen shows it."""

    key: Key
    host: str
    place: str
    """Its index, after its host's name where there are several hosts."""
    gpu: Gpu
    track: Track
    states: StateTrack
    now: float
    """Where its graphs end."""
    age_s: float
    """0 while its readings are as fresh as the interval allows."""
    shows_verdict: bool = True
    """False where the panel of its job does."""


class JobCard(NamedTuple):
    """A job that has shown progress, or a server, as it was at the moment that the screen shows."""

    history: JobHistory
    place: str
    """Its GPUs, after its host's name where there are several hosts."""
    gpus: Sequence[GpuCard]
    processes: Sequence[Process]
    progress: Progress
    """Without a pace or a time left if the job has ended, or if its readings are stale."""
    drop: Drop | None
    has_ended: bool
    now: float
    is_stale: bool
    server: Server | None = None
    """Without figures if its readings are stale."""

    @property
    def ended(self) -> JobRecord | None:
        return self.history.record if self.has_ended else None


class Store:
    def __init__(
        self,
        source: Source,
        wanted: Filter | None = None,
        readonly: bool = False,
        connections: Sequence["Connection"] = (),
        clock: Callable[[], float] = boot_clock,
        config: SamplerConfig | None = None,
    ) -> None:
        """`connections` are those of a source that watches other hosts."""
        self.connections = {each.name: each for each in connections}
        self.config = config or SamplerConfig()
        self._listeners: set[Callable[[Snapshot], None]] = set()
        self.readonly = readonly
        self.clock = clock
        self.start(source, wanted or Filter())

    def start(self, source: Source, wanted: Filter) -> None:
        """Forget everything, and follow this source."""
        self.source = source
        self.playback = source if isinstance(source, Playback) else None
        self.wanted = wanted
        self.paused = False
        self.started_at = self._resumed_at = self.clock()
        self.unfiltered: dict[str, Snapshot] = {}
        self.shown: dict[str, Snapshot] = {}
        """By host, in the order of their names."""
        self.shown_at = 0.0
        """The time of the snapshot that came last, on the clock of the graphs and the log."""
        self._all_entries: list[ProcessEntry] | None = None
        self.followed: Key | None = None
        """A process whose history is kept however many others there are."""
        self._entries: dict[str, list[ProcessEntry]] = {}
        self._arrived_at: dict[str, float] = {}
        self._last_known: defaultdict[str, LastKnown] = defaultdict(LastKnown)
        self._gpu_tracks: dict[Key, tuple[Track, StateTrack]] = {}
        self._process_tracks: dict[str, dict[Key, Track]] = {}
        self._jobs = JobHistories(is_replay=self.playback is not None)
        self._sought: float | None = None
        """Where a replay was last sent, until it has arrived."""
        self._event_sought = 0.0
        self.log = EventLog(wanted, is_replay=self.playback is not None, hosts_count=source.hosts_count)
        if self.playback:
            self.playback.index(self._remember, partial(self._finish, self.playback))

    # --- What comes in

    def receive(self, snapshot: Snapshot, arrived_at: float) -> None:
        """Raises UsageError if the first snapshot has no GPU that `--gpu` names."""
        host = snapshot.host.name
        if not self.shown and not self.has_several_hosts:
            self.wanted.check(snapshot)
        if not self.playback:
            self._remember(snapshot, arrived_at)
            for listener in self._listeners.copy():
                listener(snapshot)
            if self.paused:
                return
            snapshot = self._last_known[host].apply(snapshot, self.is_local)
        is_new_host = host not in self.shown
        self._sought = None
        self.shown_at = steady_time(snapshot) if self.playback else arrived_at
        self._arrived_at[host] = arrived_at
        self.unfiltered[host] = snapshot
        self.shown[host] = self.wanted.apply(snapshot)
        if is_new_host:
            self.shown = {name: self.shown[name] for name in sorted(self.shown, key=hostlist.natural_order)}
        self._entries[host] = entries_of(self.shown[host])
        self._all_entries = None
        self._remember_processes(host, snapshot.interval_s)

    def _remember(self, snapshot: Snapshot, at: float) -> None:
        self._jobs.add(self.log.add(snapshot, at), at, self._resolutions_for(snapshot))
        for gpu in snapshot.gpus:
            track, states = self._tracks_of(snapshot, gpu)
            if gpu.status != "ok":
                states.add(gpu.status, at, snapshot.interval_s)
            elif gpu.age_s <= snapshot.interval_s:
                track.add(gpu, at, snapshot.interval_s)
                states.add(gpu.verdict.code, at, snapshot.interval_s)

    def _finish(self, playback: Playback) -> None:
        """A recording may stop while a job's ending is being read."""
        for update in self.log.finish(playback.end):
            self._jobs.add(update, playback.end, self._resolutions_for(update.snapshot))

    def _tracks_of(self, snapshot: Snapshot, gpu: Gpu) -> tuple[Track, StateTrack]:
        key = (snapshot.host.name, gpu.index)
        if tracks := self._gpu_tracks.get(key):
            return tracks
        return self._gpu_tracks.setdefault(key, (Track(series.OF_A_GPU, self._resolutions_for(snapshot)), StateTrack()))

    def _resolutions_for(self, snapshot: Snapshot) -> Sequence[history.Resolution]:
        return history.for_replay(len(snapshot.gpus) * self.source.hosts_count) if self.playback else history.LIVE

    def _remember_processes(self, host: str, interval_s: float) -> None:
        """Those that have a history keep it, and new ones get one while there is room."""
        at = self.now(host)
        before = self._process_tracks.pop(host, {})
        room = _PROCESSES_TRACKED - sum(map(len, self._process_tracks.values()))
        tracks = self._process_tracks[host] = {}
        for entry in self._entries[host]:
            track = before.get(entry.key)
            if track is None and len(tracks) >= room and entry.key != self.followed:
                continue
            if track is None or track.end > at:  # a replay has gone back
                track = Track(series.OF_A_PROCESS, history.SHORT)
            track.add(entry.process, at, interval_s)
            tracks[entry.key] = track

    # --- Steering the source

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        self._resumed_at = self.clock()
        self._steer_source()

    @contextmanager
    def sharing_snapshots(self, listener: Callable[[Snapshot], None]) -> Iterator[None]:
        """Meanwhile the listener gets each one, unfiltered and with the driver's power samples, even in a pause.

        Any thread may use this.
        """
        self._listeners.add(listener)
        self._steer_source()
        try:
            yield
        finally:
            self._listeners.remove(listener)
            self._steer_source()

    def _steer_source(self) -> None:
        self.source.set_power_samples(bool(self._listeners))
        self.source.set_paused(self.paused and not self._listeners)

    def seek_by(self, seconds: float) -> None:
        if self.playback and self.shown:
            self._sought = max(self._position + seconds, self.playback.start)
            self.playback.seek(self._sought, onward=seconds > 0)

    def seek_events(self, direction: int) -> list[HostEvent]:
        """Go to the next moment that has events, or with -1 to the one before. Returns those events."""
        if not (self.playback and self.shown):
            return []
        position = self._position
        # The replay stands a little past the event that was last sought, which doesn't count as an earlier one.
        tick_s = max(snapshot.interval_s for snapshot in self.shown.values())
        if direction < 0 and 0 < position - self._event_sought < tick_s + _JUST_REACHED_S * self.playback.speed:
            position = self._event_sought
        if found := self.log.beside(position, direction):
            self._sought = self._event_sought = found[0].at
            self.playback.seek(self._sought, onward=True)
        return [entry.event for entry in found]

    @property
    def _position(self) -> float:
        return self.shown_at if self._sought is None else self._sought

    # --- What there is to show

    @property
    def entries(self) -> list[ProcessEntry]:
        """It stays the same list until a snapshot comes."""
        if self._all_entries is None:
            entries = [entry for name in self.shown for entry in self._entries[name]]
            if len(self.shown) > 1 and (keys := cluster_keys_in(self.shown.values())):
                entries = [each._replace(cluster_key=keys.get((each.host, each.process.job_key))) for each in entries]
            self._all_entries = entries
        return self._all_entries

    def cards(self) -> list[GpuCard]:
        cards = []
        for host, snapshot in self.shown.items():
            now, silent_s = self.now(host), self.silent_s(host)
            for gpu in snapshot.gpus:
                is_late = gpu.status == "ok" and (silent_s > 0 or gpu.age_s >= 1)
                age_s = gpu.age_s + silent_s if is_late else 0.0
                place = f"{host}:{gpu.index}" if self.has_several_hosts else str(gpu.index)
                cards.append(GpuCard((host, gpu.index), host, place, gpu, *self._tracks_of(snapshot, gpu), now, age_s))
        return cards

    def job_cards(self, gpus: Sequence[GpuCard]) -> list[JobCard]:
        """A server with several engines may be several jobs, and has one card."""
        cards: dict[object, JobCard] = {}
        for job in self._jobs.at(self.shown_at):
            key = (job.host, job.server.pid) if job.server and job.server.pid else job
            if job.host in self.shown and key not in cards:
                cards[key] = self._job_card(job, gpus)
        return list(cards.values())

    def _job_card(self, job: JobHistory, gpus: Sequence[GpuCard]) -> JobCard:
        ended = job.record if job.end <= self.shown_at else None
        hosts = sorted({part.host for part in job.job.parts})
        entries = (entry for host in hosts for entry in self._entries.get(host, ()))
        own = [] if ended else [entry for entry in entries if job.includes(entry.host, entry.process)]
        places = {(entry.host, entry.gpu.index) for entry in own}
        indexes = ended.gpus if ended else {index for _, index in places}
        place = f"GPU {index_ranges(indexes)}" if indexes and len(hosts) == 1 else ""
        if self.has_several_hosts:
            place = f"{hostlist.compress(hosts)} {place}".rstrip()
        gpus = [card for card in gpus if card.key in places]
        is_stale = not ended and (not gpus or any(card.age_s or card.gpu.status != "ok" for card in gpus))
        processes = job.last_processes if ended else [entry.process for entry in own]
        progress = job.last_progress if ended else progress_of(processes) or Progress()
        drop = job.drop_at(self.shown_at)
        if ended or is_stale:
            progress, drop = Progress(progress.step, progress.total), None
        server = job.server if is_stale or not job.server else server_of(processes) or job.server
        return JobCard(job, place, gpus, processes, progress, drop, bool(ended), self.now(job.host), is_stale, server)

    def processes_on(self, gpu_key: Key) -> Sequence[Process]:
        return [entry.process for entry in self.entries if (entry.host, entry.gpu.index) == gpu_key]

    def pids_of_job(self, process: Process) -> dict[str, int]:
        """For a process that is shown: one for each of the hosts of its job."""
        entries = self.entries
        own = next(each for each in entries if each.process == process)
        parts = [each for each in entries if own.cluster_key and each.cluster_key == own.cluster_key]
        return {each.host: each.process.pid for each in (*parts, own)}

    def track_of(self, entry: ProcessEntry) -> Track | None:
        return self._process_tracks[entry.host].get(entry.key)

    def has_idle_gap(self, entry: ProcessEntry) -> bool:
        return self._last_known[entry.host].has_idle_gap(entry.gpu, entry.process)

    def now(self, host: str) -> float:
        """Where this host's graphs end."""
        if self.playback:
            return steady_time(self.shown[host])
        return self.clock() if self.silent_s(host) else self._arrived_at[host]

    def silent_s(self, host: str) -> float:
        """How long nothing has come from a host, once that is longer than it should be."""
        if self.playback or self.paused or self.shown[host].host.status == "ended":
            return 0.0
        now, arrived_at = self.clock(), self._arrived_at[host]
        is_overdue = now - max(arrived_at, self._resumed_at) > self.shown[host].interval_s * 1.5 + _LATE_S
        return now - arrived_at if is_overdue else 0.0

    @property
    def newest(self) -> Snapshot:
        """Of those that are shown. A replay that has gone back may still show a host from further on."""
        if self.playback:
            of_this_tick = (each for each in self.shown.values() if steady_time(each) == self.shown_at)
            return max(of_this_tick, key=lambda snapshot: snapshot.time)
        return max(self.shown.values(), key=steady_time)

    @property
    def has_several_hosts(self) -> bool:
        return len(self.shown) > 1 or self.source.hosts_count > 1

    @property
    def has_a_list(self) -> bool:
        """Whether there are GPUs or hosts to list. Otherwise the driver is still starting, or can't."""
        return self.has_several_hosts or any(snapshot.gpus for snapshot in self.shown.values())

    @property
    def is_local(self) -> bool:
        """Whether its PIDs are this machine's, now."""
        if self.playback or self.connections:
            return False
        return all(snapshot.source == "live" for snapshot in self.shown.values())

    @property
    def is_profiling(self) -> bool:
        """Whether a profiler of this gputop's holds some GPU's counters now."""
        if self.playback or (self.paused and self.source.pause_frees_gpus):
            return False
        return any(gpu.activity.source == "profiler" for snapshot in self.shown.values() for gpu in snapshot.gpus)

    @property
    def could_profile(self) -> bool:
        """Whether the profiler would give counters to a GPU that has none, and the user hasn't chosen against it."""
        if self.playback or self.config.counters != "auto":
            return False
        return any(could_be_profiled(snapshot, gpu) for snapshot in self.shown.values() for gpu in snapshot.gpus)

    @property
    def may_signal(self) -> bool:
        return self.is_local and not self.readonly

    @property
    def offers_demo(self) -> bool:
        return self.is_local and bool(self.shown) and not any(snapshot.gpus for snapshot in self.unfiltered.values())


class _IdleTime(NamedTuple):
    reported_s: float
    """What the sampler last said."""
    earlier_s: float
    """What the samplers before it had counted."""
    is_lower_bound: bool


class LastKnown:
    """What the screen keeps showing of one host, although its latest snapshot lacks it.

    A sampler that was paused or has crashed starts anew, and a GPU that hangs lists no processes.
    """

    def __init__(self) -> None:
        self._gpus: dict[str, Gpu] = {}
        self._idle: dict[str, dict[tuple[int, int | None], _IdleTime]] = {}  # by UUID, then by PID and start

    def apply(self, snapshot: Snapshot, is_local: bool) -> Snapshot:
        gpus = tuple(self._completed(gpu, is_local) for gpu in snapshot.gpus)
        self._gpus = {gpu.uuid: gpu for gpu in gpus}
        return replace(snapshot, gpus=gpus)

    def has_idle_gap(self, gpu: Gpu, process: Process) -> bool:
        """Whether its idle time leaves out a stretch in which nobody watched."""
        idle = self._idle.get(gpu.uuid, {}).get((process.pid, process.start_id))
        return idle is not None and idle.earlier_s > 0

    def _completed(self, gpu: Gpu, is_local: bool) -> Gpu:
        before = self._gpus.get(gpu.uuid, gpu)
        if before.events != gpu.events:
            events = list(dict.fromkeys((*before.events, *gpu.events)))  # as they came, since the clock may be set
            gpu = replace(gpu, events=tuple(events[-_EVENTS_KEPT:]))
        if gpu.status in ("lost", "unresponsive") and before.processes:  # just when somebody wants to end them
            alive = (each for each in before.processes if not is_local or is_alive(each.pid, each.start_id))
            unread = tuple(replace(each, state=None, **dict.fromkeys(_PROCESS_READINGS)) for each in alive)
            return replace(gpu, processes=unread or None)
        if gpu.processes is None:
            return gpu
        return replace(gpu, processes=self._with_earlier_idle_times(gpu.uuid, gpu.processes))

    def _with_earlier_idle_times(self, uuid: str, processes: tuple[Process, ...]) -> tuple[Process, ...]:
        known = self._idle.get(uuid, {})
        remembered = self._idle[uuid] = {}
        completed = []
        for process in processes:
            is_working = process.idle_s == 0 and not process.idle_is_lower_bound
            key = (process.pid, process.start_id)
            if not is_working and (idle := _continued(known.get(key), process)):
                remembered[key] = idle
                if idle.earlier_s and process.idle_s is not None:
                    total_s = idle.earlier_s + idle.reported_s
                    process = replace(process, idle_s=total_s, idle_is_lower_bound=idle.is_lower_bound)
            completed.append(process)
        return tuple(completed)


def _continued(before: _IdleTime | None, process: Process) -> _IdleTime | None:
    if process.idle_s is None:
        return before
    if before is None or not process.idle_is_lower_bound:  # the sampler saw the idle time begin
        return _IdleTime(process.idle_s, 0.0, process.idle_is_lower_bound)
    if process.idle_s < before.reported_s:  # it counts anew
        return _IdleTime(process.idle_s, before.earlier_s + before.reported_s, before.is_lower_bound)
    return before._replace(reported_s=process.idle_s)
