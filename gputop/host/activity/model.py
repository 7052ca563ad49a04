"""Two readings of a process's running totals, and the activity between them. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

# A child that does less than this, or than this share of the busiest one, is a helper such as a logger.
_LEAST_WORKER_PCT = 1.0
_LEAST_WORKER_SHARE = 0.2


class Sleep(Enum):
    """What a thread sleeps on, as far as the kernel's function tells."""

    QUEUE = auto()
    """A lock, a pipe or a poll. A read from a socket with a timeout looks the same."""
    EVENT_LOOP = auto()
    OTHER = auto()
    """A timer, a disk or a socket."""


class Role(Enum):
    """What a thread or a child process is, as far as its name and its command tell."""

    OWN = auto()
    """It runs the job's own program: a thread of Python, a fork, or a worker of `multiprocessing`."""
    LOADER = auto()
    COMPILER = auto()
    OTHER = auto()


class Task(NamedTuple):
    """The totals of a thread, or of a child process with all of its threads."""

    running_s: float
    queued_s: float | None
    """Time spent ready to run but without a core. Some kernels, and Windows, don't count it."""
    name: str = ""
    role: Role = Role.OWN


class Child(NamedTuple):
    parent_pid: int
    start_id: int
    run_time_s: float
    task: Task
    cores: frozenset[int]
    """Those that its affinity allows."""
    ended_children_s: float = 0.0


class Quota(NamedTuple):
    """A cgroup's limit, which the kernel enforces anew in each period."""

    cores: float
    periods: int
    throttled_periods: int
    used_s: float | None = None
    """By all processes in the cgroup, which may be other jobs' too."""
    cgroup: str = ""


class JobReading(NamedTuple):
    """The totals of a process that is on a GPU, and of its descendants that are not."""

    at: float
    """On the monotonic clock."""
    start_id: int
    main_thread: Task
    other_threads: Mapping[int, Task]
    children: Mapping[int, Child]
    ended_children_s: float
    written_bytes: int | None
    """By its main thread, where the system counts for each thread."""
    cores: frozenset[int]
    idle_s_by_core: Sequence[float]
    quota: Quota | None
    """The tightest."""
    main_sleeps_on: Sleep | None = None
    children_ahead: frozenset[int] = frozenset()
    """Those that waited in a queue at this moment, while the main thread slept on something else."""
    looser_quotas: Sequence[Quota] = ()
    """One that it shares with other jobs can run out before its own does."""

    @property
    def quotas(self) -> list[Quota]:
        return [self.quota, *self.looser_quotas] if self.quota else []


class WorkerSample(NamedTuple):
    """One moment of a job that may be stepping simulators."""

    main_waits: bool
    at_work: frozenset[int]
    """The children that don't wait for a request."""


class CpuLoad(NamedTuple):
    """Of a thread or a process, in percent of one core."""

    running_pct: float
    queued_pct: float | None = None
    name: str = ""
    role: Role = Role.OWN

    @property
    def awake_pct(self) -> float:
        return self.running_pct + (self.queued_pct or 0)


class JobActivity(NamedTuple):
    seconds: float
    main_thread: CpuLoad
    other_threads: Sequence[CpuLoad] = ()
    """Those that ran at all, as most of a job's many threads don't."""
    children: Mapping[int, CpuLoad] = {}
    """By PID."""
    ended_children_pct: float = 0.0
    written_bytes_per_s: float | None = None
    allowed_cores: int = 1
    """By affinity: that of its workers, or else its own."""
    free_cores: float | None = None
    """How many more it could have kept busy, within its affinity and its quotas."""
    quota_cores: float | None = None
    """Of the quota that ran out most often, or else of the tightest."""
    throttled_pct: float = 0.0
    """The share of the quota's periods in which it ran out."""
    runs_an_event_loop: bool = False
    """In its main thread, as a server does."""
    workers_are_ahead: bool = False
    """Most of them were seen waiting for the main thread."""
    compilers: Sequence[CpuLoad] = ()
    """The child processes that compiled, with the time of those that ended in between."""

    @property
    def workers(self) -> dict[int, CpuLoad]:
        return workers_among(self.children)

    @property
    def used_cores(self) -> float:
        loads = (self.main_thread, *self.other_threads, *self.children.values())
        return sum(load.running_pct for load in loads) / 100


class _QuotaUse(NamedTuple):
    cores: float
    throttled_pct: float = 0.0
    used_cores: float | None = None


_NOT_YET_STARTED = Task(0.0, 0.0)
_SHORTEST_LIFE_S = 0.05  # a start is timed only to a hundredth of a second


def workers_among(children: Mapping[int, CpuLoad]) -> dict[int, CpuLoad]:
    """The children that do most of the work, apart from compilers. They need not be loaders."""
    children = {pid: load for pid, load in children.items() if load.role is not Role.COMPILER}
    busiest_pct = max((load.awake_pct for load in children.values()), default=0)
    least_pct = max(_LEAST_WORKER_PCT, busiest_pct * _LEAST_WORKER_SHARE)
    return {pid: load for pid, load in children.items() if load.awake_pct >= least_pct}


def possible_simulators(last: JobReading, earlier: JobReading | None) -> list[int]:
    """The largest group of like children that ran in between. They use next to no CPU if their steps sleep."""
    groups = defaultdict(list)
    for pid, child in last.children.items():
        before = earlier.children.get(pid) if earlier else None
        if child.task.role in (Role.OWN, Role.OTHER) and (before is None or before.task != child.task):
            groups[child.parent_pid, child.task.name, child.task.role].append(pid)
    return max(groups.values(), key=len, default=[])


def lifetime_load(child: Child) -> CpuLoad:
    return _load(_NOT_YET_STARTED, child.task, max(child.run_time_s, _SHORTEST_LIFE_S))


def activity_between(first: JobReading, last: JobReading) -> JobActivity:
    seconds = last.at - first.at
    written_bytes_per_s = None
    if first.written_bytes is not None and last.written_bytes is not None:
        written_bytes_per_s = (last.written_bytes - first.written_bytes) / seconds
    quotas = _quota_uses(first, last)
    binding = max(quotas, key=lambda quota: quota.throttled_pct, default=None)
    activity = JobActivity(
        seconds,
        main_thread=_load(first.main_thread, last.main_thread, seconds),
        other_threads=[
            _load(first.other_threads.get(thread_id, _NOT_YET_STARTED), task, seconds)
            for thread_id, task in last.other_threads.items()
            if task != first.other_threads.get(thread_id)
        ],
        children={pid: _child_load(first.children.get(pid), child, seconds) for pid, child in last.children.items()},
        ended_children_pct=(last.ended_children_s - first.ended_children_s) / seconds * 100,
        written_bytes_per_s=written_bytes_per_s,
        quota_cores=binding.cores if binding else None,
        throttled_pct=binding.throttled_pct if binding else 0.0,
        runs_an_event_loop=Sleep.EVENT_LOOP in (first.main_sleeps_on, last.main_sleeps_on),
        compilers=_compilers(first, last),
    )
    workers = set(activity.workers)
    cores = frozenset().union(*(last.children[pid].cores for pid in workers)) or last.cores
    free_cores = _idle_cores(first, last, cores)
    if free_cores is not None:
        left_of_quotas = [quota.cores - (quota.used_cores or activity.used_cores) for quota in quotas]
        free_cores = max(min([free_cores, *left_of_quotas]), 0.0)
    return activity._replace(
        allowed_cores=len(cores),
        free_cores=free_cores,
        workers_are_ahead=len(workers & (first.children_ahead | last.children_ahead)) > len(workers) / 2,
    )


def _load(first: Task, last: Task, seconds: float) -> CpuLoad:
    queued_pct = None
    if first.queued_s is not None and last.queued_s is not None:
        queued_pct = max(last.queued_s - first.queued_s, 0) / seconds * 100
    return CpuLoad(max(last.running_s - first.running_s, 0) / seconds * 100, queued_pct, last.name, last.role)


def _child_load(first: Child | None, last: Child, seconds: float) -> CpuLoad:
    """Loaders start new workers for each epoch. Such a worker is measured over its own life."""
    if first and first.start_id == last.start_id:
        return _load(first.task, last.task, seconds)
    return lifetime_load(last)


def _compilers(first: JobReading, last: JobReading) -> list[CpuLoad]:
    """Most live too briefly to be seen twice. So where one is seen at work, the children that ended count with it."""
    seconds = last.at - first.at
    loads = []
    for pid, child in {**first.children, **last.children}.items():
        if child.task.role is not Role.COMPILER:
            continue
        if pid not in last.children:
            loads.append(CpuLoad(0.0, name=child.task.name))
        elif pid not in first.children:
            loads.append(_load(_NOT_YET_STARTED, child.task, seconds))
        elif (load := _load(first.children[pid].task, child.task, seconds)).awake_pct >= _LEAST_WORKER_PCT:
            loads.append(load)  # Inductor's workers stay, idle, after they have compiled
    if not loads:
        return []
    # A parent is credited with the whole life of a child that ends.
    earlier_s = sum(child.task.running_s for pid, child in first.children.items() if pid not in last.children)
    ended_s = _ended_descendants_s(last) - _ended_descendants_s(first) - earlier_s
    return [*loads, CpuLoad(max(ended_s, 0) / seconds * 100)]


def _ended_descendants_s(reading: JobReading) -> float:
    return reading.ended_children_s + sum(child.ended_children_s for child in reading.children.values())


def _quota_uses(first: JobReading, last: JobReading) -> list[_QuotaUse]:
    earlier = {quota.cgroup: quota for quota in first.quotas}
    return [_quota_use(earlier.get(quota.cgroup), quota, last.at - first.at) for quota in last.quotas]


def _quota_use(first: Quota | None, last: Quota, seconds: float) -> _QuotaUse:
    if first is None or last.periods <= first.periods:
        return _QuotaUse(last.cores)
    throttled_pct = (last.throttled_periods - first.throttled_periods) / (last.periods - first.periods) * 100
    if first.used_s is None or last.used_s is None:
        return _QuotaUse(last.cores, throttled_pct)
    return _QuotaUse(last.cores, throttled_pct, (last.used_s - first.used_s) / seconds)


def _idle_cores(first: JobReading, last: JobReading, cores: frozenset[int]) -> float | None:
    if not cores or max(cores) >= min(len(first.idle_s_by_core), len(last.idle_s_by_core)):
        return None
    if not any(last.idle_s_by_core):  # a sandbox that doesn't count idle time gives zeros
        return None
    idle_s = sum(last.idle_s_by_core[core] - first.idle_s_by_core[core] for core in cores)
    return idle_s / (last.at - first.at)
