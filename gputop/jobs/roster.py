"""Which jobs one host has: it notices when they start and end, and has their GPUs metered in between."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from gputop.analysis.holders import is_job
from gputop.analysis.timeline import Moment
from gputop.jobs.job import FollowedJob, Place, Start
from gputop.jobs.meter import Meter
from gputop.model import Gpu, Process, Snapshot, Unknown

_NAMING_S = 5.0  # for how long a new process may stay nameless before it counts as a job of its own


class _Seat(NamedTuple):
    pid: int
    gpu: int
    mig_index: int | None

    @property
    def place(self) -> Place:
        return Place(self.gpu, self.mig_index)


class _Seated(NamedTuple):
    job: FollowedJob
    start_id: int | None


class _Waiting(NamedTuple):
    """A process that doesn't count as a job, or not yet."""

    since: float
    start: Start


class Changes(NamedTuple):
    ended: list[FollowedJob]
    started: list[FollowedJob]


class Roster:
    def __init__(self, host: str) -> None:
        self._host = host
        self._seats: dict[_Seat, _Seated] = {}
        self._waiting: dict[_Seat, _Waiting] = {}
        self._meters: defaultdict[Place, Meter] = defaultdict(Meter)
        self._shared: set[Place] = set()
        self._listed_before: set[int] = set()
        """The GPUs whose processes have been known at some time."""
        self._just_listed: set[int] = set()
        """Those whose processes were known a moment ago, so that a change on them is seen as it happens."""

    @property
    def running(self) -> list[FollowedJob]:
        return list(dict.fromkeys(seated.job for seated in self._seats.values()))

    def update(self, snapshot: Snapshot, moment: Moment) -> Changes:
        listed = {
            _Seat(each.pid, gpu.index, each.mig_index): each for gpu in snapshot.gpus for each in gpu.processes or ()
        }
        # A job on a GPU that can't be read has not been seen to end.
        known = {gpu.index for gpu in snapshot.gpus if gpu.processes is not None or gpu.status == "asleep"}
        if moment.gap_s:
            self._just_listed = set()
        ended = self._vacate(self._taken_over(listed))
        started = self._admit(listed, moment)
        self._note_memory(listed, moment)
        ended += self._vacate(seat for seat in self._seats.keys() - listed.keys() if seat.gpu in known)
        self._listed_before |= known
        self._just_listed = known
        for gpu in snapshot.gpus:
            if gpu.status == "ok":
                self._meter(gpu, moment)
        return Changes(ended, started)

    def _taken_over(self, listed: Mapping[_Seat, Process]) -> Iterator[_Seat]:
        """The seats whose PID now belongs to another process."""
        for seat, (_job, start_id) in self._seats.items():
            process = listed.get(seat)
            if process and process.start_id != start_id and not process.may_be(start_id):
                yield seat

    def _vacate(self, seats: Iterable[_Seat]) -> list[FollowedJob]:
        """Returns the jobs that this ends."""
        ended = []
        vacated = sorted(seats, key=_in_order)
        for seat in vacated:
            job = self._seats.pop(seat).job
            job.leave(seat.place, was_seen=seat.gpu in self._just_listed)
            if job.has_ended:
                ended.append(job)
        if vacated:
            self._find_shared()
        return ended

    def _admit(self, listed: Mapping[_Seat, Process], moment: Moment) -> list[FollowedJob]:
        """Returns the jobs that are new."""
        arrivals = self._arrivals(listed, moment)
        if not arrivals:
            return []
        by_key = {key: job for seat, (job, _) in self._seats.items() for key in _keys(listed.get(seat), seat.pid)}
        started = []
        for seat, start in arrivals:
            process = listed[seat]
            keys = _keys(process, process.pid)
            job = next((by_key[key] for key in keys if key in by_key), None)
            if job is None:
                job = FollowedJob(self._host, moment, start)
                started.append(job)
            by_key |= dict.fromkeys(keys, job)
            self._seats[seat] = _Seated(job, process.start_id)
            job.arrive(process, seat.place, self._meters[seat.place])
        self._find_shared()
        return started

    def _arrivals(self, listed: Mapping[_Seat, Process], moment: Moment) -> list[tuple[_Seat, Start]]:
        """The processes that count from now on."""
        earlier, self._waiting = self._waiting, {}
        arrivals = []
        for seat in sorted(listed.keys() - self._seats.keys(), key=_in_order):
            process = listed[seat]
            waiting = earlier.get(seat) or _Waiting(moment.elapsed_s, self._start_on(seat.gpu))
            is_being_named = process.missing.get("command") == Unknown.WARMING_UP.value
            if is_job(process) and not (is_being_named and moment.elapsed_s - waiting.since < _NAMING_S):
                arrivals.append((seat, waiting.start))
            else:
                self._waiting[seat] = waiting
        return arrivals

    def _start_on(self, gpu_index: int) -> Start:
        if gpu_index in self._just_listed:
            return Start.SEEN
        return Start.IN_A_GAP if gpu_index in self._listed_before else Start.BEFORE_WATCHING

    def _note_memory(self, listed: Mapping[_Seat, Process], moment: Moment) -> None:
        held: dict[FollowedJob, int] = {}
        for seat, (job, _) in self._seats.items():
            if process := listed.get(seat):
                job.last_listed = moment
                if process.memory_bytes is not None:
                    held[job] = held.get(job, 0) + process.memory_bytes
        for job, size_bytes in held.items():
            if job.peak_bytes is None or size_bytes > job.peak_bytes:
                job.peak_bytes = size_bytes

    def _find_shared(self) -> None:
        first_on: dict[Place, FollowedJob] = {}
        self._shared = {
            seat.place for seat, (job, _) in self._seats.items() if first_on.setdefault(seat.place, job) is not job
        }

    def _meter(self, gpu: Gpu, moment: Moment) -> None:
        place = Place(gpu.index, None)
        self._meters[place].add(gpu, moment, place in self._shared)
        for mig_slice in gpu.mig:
            place = Place(gpu.index, mig_slice.index)
            self._meters[place].add(mig_slice, moment, place in self._shared)


def _in_order(seat: _Seat) -> tuple[int, int]:
    return seat.pid, seat.gpu


def _keys(process: Process | None, pid: int) -> list[str | int]:
    """Processes that have any of these in common are one job. A script that starts its own ranks is one of them."""
    if process is None or process.job is None:
        return [pid]
    launcher = [process.job.launcher_pid] if process.job.launcher_pid else []
    return [pid, process.job_key, *launcher]
