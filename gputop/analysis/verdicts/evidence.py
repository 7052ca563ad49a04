"""The facts that a verdict rests on. The sampler and the job report both gather them here, so that they agree."""

from collections.abc import Iterable
from typing import NamedTuple

from gputop.analysis.holders import Holder, holder_of, job_rests_beside_desktop, only_draws
from gputop.analysis.levels import Levels, levels_of
from gputop.analysis.teams import Team, has_peers
from gputop.model import Gpu, MigSlice, Process


class Workload(NamedTuple):
    """What kind of thing is on the GPU. It decides which advice makes sense."""

    holder: Holder
    has_peers: bool
    """Its job also runs on other GPUs."""
    only_draws: bool
    """All of its processes are graphics, to which advice about CUDA means nothing."""

    @property
    def draws_frames(self) -> bool:
        return self.only_draws or self.holder is Holder.DESKTOP


class Evidence(NamedTuple):
    levels: Levels
    workload: Workload
    used_bytes: int | None = None
    processes: tuple[Process, ...] = ()
    slices: tuple["Evidence", ...] = ()
    """One for each of the GPU's MIG slices, in their order. Such a GPU is judged by slice, and never as a whole."""
    gpu_index: int | None = None
    """A slice has none."""


def gather_evidence(gpu: Gpu, seconds: float, teams: Iterable[Team] = ()) -> Evidence:
    """From one snapshot of a GPU, whose readings cover `seconds`. `teams` are those of its machine."""
    levels = levels_of(gpu, seconds)
    if job_rests_beside_desktop(gpu):
        levels = levels._replace(util_pct=0.0)  # the verdict is about the job
    return Evidence(
        levels,
        Workload(holder_of(gpu), has_peers(gpu, teams), only_draws(gpu)),
        used_bytes=gpu.memory.used_bytes,
        processes=gpu.processes or (),
        slices=tuple(_of_slice(gpu, mig_slice, seconds) for mig_slice in gpu.mig),
        gpu_index=gpu.index,
    )


def _of_slice(gpu: Gpu, mig_slice: MigSlice, seconds: float) -> Evidence:
    processes = None
    if gpu.processes is not None:
        processes = tuple(process for process in gpu.processes if process.mig_index == mig_slice.index)
    as_a_gpu = Gpu(
        mig_slice.index,
        mig_slice.uuid,
        util_pct=mig_slice.activity.kernel_pct,  # a slice has no utilization, but its time in kernels comes close
        activity=mig_slice.activity,
        memory=mig_slice.memory,
        processes=processes,
    )
    evidence = gather_evidence(as_a_gpu, seconds)
    # A slice has no readings of its links, so nothing can be said about waiting for peers.
    return evidence._replace(workload=evidence.workload._replace(has_peers=False), gpu_index=None)
