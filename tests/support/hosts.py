"""A made-up host, on which each job's threads and workers keep steady rates."""

from collections import Counter
from itertools import cycle, islice

from gputop.analysis.causes.tracker import Probe
from gputop.host.activity.model import Child, JobReading, Quota, Role, Task, WorkerSample
from gputop.host.activity.roles import role_of_child, role_of_thread
from gputop.model import PowerSample


def job(main, threads=(), workers=(), cores=16, free=14.0, writes=0, quota=None, throttled=0, ended=0, queues=True):
    """The reading at a time. A thread or worker is its percent on a core, or that, its percent queued and a name."""

    def role_of_worker(name, _main_name):
        return role_of_child(name, [name or "python"], ["python"], Role.OWN)

    def task(at, rates, role_of=role_of_thread):
        running, queued, name = (*rates, "")[:3] if isinstance(rates, tuple) else (rates, 0, "")
        return Task(running / 100 * at, queued / 100 * at if queues else None, name, role_of(name, ""))

    allowed = frozenset(range(cores))
    return lambda at: JobReading(
        at,
        start_id=1,
        main_thread=task(at, main),
        other_threads={n: task(at, rates) for n, rates in enumerate(threads)},
        children={
            n: Child(100, 1, at, task(at, rates, role_of_worker), allowed) for n, rates in enumerate(workers, 1000)
        },
        ended_children_s=ended / 100 * at,
        written_bytes=int(writes(at) if callable(writes) else writes * at),
        cores=allowed,
        idle_s_by_core=[1 + free / cores * at] * cores,
        quota=quota and Quota(quota, int(at * 100), int(at * throttled)),
    )


class MadeUpHost(Probe):
    """`scenes.follow` moves its clock. `jobs` is one job for every PID, or several by PID."""

    def __init__(self, jobs, framework="PyTorch", watts=(), has_an_event_loop=False, at_work=()):
        """`at_work` has, for one moment after another, the numbers of the workers that are at work."""
        self.at_work = cycle(at_work)
        self.jobs, self.framework, self.watts = jobs, framework, watts
        self.has_an_event_loop = has_an_event_loop
        self.now = 0.0
        self.asked = Counter()

    def read_job(self, pid):
        self.asked["job"] += 1
        reading_at = self.jobs.get(pid) if isinstance(self.jobs, dict) else self.jobs
        return reading_at and reading_at(self.now)

    def runs_an_event_loop(self, pid):
        self.asked["event loop"] += 1
        return self.has_an_event_loop

    def watch_children(self, pid, children):
        self.asked["children"] += 1
        return [WorkerSample(True, frozenset(1000 + n for n in numbers)) for numbers in islice(self.at_work, 6)]

    def framework_of(self, pid):
        self.asked["framework"] += 1
        return self.framework

    def power_samples(self, gpu_index):
        self.asked["power"] += 1
        return [PowerSample(n * 0.02, watts) for n, watts in enumerate(self.watts * 10)]
