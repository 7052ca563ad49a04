"""`gputop why`: watches the jobs that are running now for some seconds."""

import time
from collections.abc import Hashable, Iterator
from contextlib import suppress

import psutil

from gputop import units
from gputop.analysis.holders import is_job
from gputop.analysis.no_readings import why_unlisted
from gputop.errors import GputopError
from gputop.model import Gpu, Process, Snapshot
from gputop.outputs.counters import profiler_problems
from gputop.sampler.config import SamplerConfig
from gputop.sources.live import Live
from gputop.why.answer import ANSWER_SCHEMA, Answer
from gputop.why.investigation import Investigation
from gputop.why.permission import is_ours, is_root

DEFAULT_SECONDS = 10.0
_LAST_STRETCH_S = 2.0  # for one that began late, or that py-spy drew out


class Inquiry:
    """`answer` gives what there is, also after `watch` was interrupted or `close` was called from another thread."""

    def __init__(self, config: SamplerConfig, pid: int | None, seconds: float = DEFAULT_SECONDS) -> None:
        self._config = config._replace(interval_s=min(config.interval_s, 1.0), power_samples=True)
        self._pid = pid
        self._seconds = seconds
        self._live = Live(self._config)
        self._investigation: Investigation | None = None
        self._watched_s = 0.0
        self.profiler_problems: set[tuple[str, str]] = set()

    def watch(self) -> None:
        """Raises GputopError if there is no GPU, or the PID is on none."""
        try:
            snapshots = iter(self._live)
            if first := next(snapshots, None):
                self._follow(first, snapshots)
        finally:
            self.close()

    def _follow(self, first: Snapshot, later: Iterator[Snapshot]) -> None:
        self.profiler_problems.update(profiler_problems(first))
        jobs = _chosen_jobs(first, self._pid)
        if not jobs:
            return
        # A process that is ending no longer shows its job.
        job_by_pid = {process.pid: process.job_key for process in _processes(first) if process.job_key in jobs}
        began = time.monotonic()
        self._investigation = investigation = Investigation(
            lambda process: job_by_pid.get(process.pid), self._config.redact, self._seconds
        )
        investigation.add(first)
        for snapshot in later:
            investigation.add(snapshot)
            self.profiler_problems.update(profiler_problems(snapshot))
            self._watched_s = time.monotonic() - began
            has_answered = all(gpu.status == "ok" for gpu in snapshot.gpus)
            is_over = self._watched_s >= self._seconds - self._config.interval_s / 2
            if is_over or (has_answered and not investigation.has_a_job_left):
                investigation.stop(_LAST_STRETCH_S)
                return

    def close(self) -> None:
        self._live.close()
        if self._investigation:
            self._investigation.stop()

    def answer(self) -> Answer:
        jobs = self._investigation.answers() if self._investigation else []
        return Answer(ANSWER_SCHEMA, round(self._watched_s, 1), jobs)


def gpus_of_jobs(snapshot: Snapshot, pid: int | None) -> list[Gpu]:
    """Those that an inquiry would be about. Raises GputopError as `watch` does."""
    jobs = _chosen_jobs(snapshot, pid)
    return [gpu for gpu in snapshot.gpus if any(process.job_key in jobs for process in gpu.processes or ())]


def _processes(snapshot: Snapshot) -> list[Process]:
    return [process for gpu in snapshot.gpus for process in gpu.processes or ()]


def _chosen_jobs(snapshot: Snapshot, pid: int | None) -> set[Hashable]:
    if not snapshot.gpus:
        raise GputopError(snapshot.errors[0].message, snapshot.errors[0].code)
    processes = _processes(snapshot)
    if pid is None:
        jobs: set[Hashable] = {each.job_key for each in processes if is_job(each) and (is_root() or is_ours(each))}
        if not jobs and (unlisted := _unlisted(snapshot)):
            raise GputopError(f"{unlisted} A job of yours may be there. See `gputop doctor`.")
        return jobs
    named = [process for process in processes if pid in (process.pid, process.job and process.job.launcher_pid)]
    if not named:
        raise GputopError(_not_on_a_gpu(pid, snapshot))
    if not any(map(is_job, named)):
        raise GputopError(f"PID {pid} only draws on the GPU, and runs no job there.")
    return {process.job_key for process in named}


def _unlisted(snapshot: Snapshot) -> str:
    """Empty if every job that there is can be seen."""
    sentences = [sentence for gpu in snapshot.gpus if (sentence := why_unlisted(gpu))]
    more = f" So it is with {units.plural(len(sentences) - 1, 'more GPU')}." if len(sentences) > 1 else ""
    return sentences[0] + more if sentences else ""


def _not_on_a_gpu(pid: int, snapshot: Snapshot) -> str:
    if not psutil.pid_exists(pid):
        return f"There is no process with PID {pid}."
    if relative := _relative_on_a_gpu(pid, snapshot):
        return f"PID {pid} is not on a GPU, but {relative}."
    if unlisted := _unlisted(snapshot):
        return f"{unlisted} PID {pid} may be there. See `gputop doctor`."
    if any(process.unidentified == "other_namespace" for process in _processes(snapshot)):
        return f"PID {pid} is not listed on a GPU, but the driver gives the PIDs of the host. See `gputop doctor`."
    return f"PID {pid} is not on a GPU. `gputop --once` lists the processes that are."


def _relative_on_a_gpu(pid: int, snapshot: Snapshot) -> str | None:
    """The PID at hand is often that of a worker, or of the shell that started the job."""
    on_a_gpu = {process.pid for process in _processes(snapshot) if process.start_id is not None}
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        for relation, relatives in (("ancestor", process.parents()), ("descendant", process.children(recursive=True))):
            for relative in relatives:
                if relative.pid in on_a_gpu:
                    return f"its {relation} {relative.pid} is: try `gputop why {relative.pid}`"
    return None
