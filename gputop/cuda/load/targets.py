"""Which GPUs a load goes to: named as the monitor names them, found in CUDA by UUID, and not in use by others."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from gputop.analysis.holders import is_job
from gputop.cuda.driver import CudaDevice, Driver
from gputop.errors import GputopError
from gputop.model import Gpu, Process
from gputop.sampler.config import SamplerConfig
from gputop.sources.filters import choose_gpus
from gputop.sources.live import Live
from gputop.text import printable
from gputop.text.commands import without_arguments

IN_USE_PCT = 30  # more than a desktop takes: a game, or a job whose process can't be seen from here

# The first snapshot reaches 2 s back, so it may show the work of a job that has since ended. Later ones tell.
_MAX_SNAPSHOTS = 4
_SNAPSHOT_INTERVAL_S = 0.5


class LoadTarget(NamedTuple):
    """One GPU, as the monitor reads it and as CUDA knows it."""

    gpu: Gpu
    device: CudaDevice

    @property
    def label(self) -> str:
        return printable(f"GPU {self.gpu.index} ({self.device.name})")


def find_targets(words: Sequence[str] | None, force: bool, config: SamplerConfig) -> list[LoadTarget]:
    """`words` are those of --gpu. Without any, the first GPU that CUDA can use."""
    gpus, devices = survey(words or (), config, waits_for_rest=not force)
    if "all" in (words or ()):  # which here means all that CUDA sees
        named = choose_gpus(gpus, [word for word in words or () if word != "all"])
        gpus = [gpu for gpu in gpus if gpu.uuid in devices or gpu in named]
    if not gpus:
        raise GputopError("CUDA sees none of the GPUs that gputop can read: run `gputop doctor`")
    for gpu in gpus:
        if gpu.status != "ok":
            raise GputopError(f"GPU {gpu.index} is {gpu.status}: run `gputop doctor`")
        if gpu.uuid not in devices:
            raise GputopError(f"CUDA can't see GPU {gpu.index}: {_why_unseen(gpu)}")
    targets = [LoadTarget(gpu, devices[gpu.uuid]) for gpu in gpus]
    for target in targets:
        if not force and (use := _use_by_others(target.gpu)):
            raise GputopError(f"{target.label} is in use ({use}): add --force to share it", "in_use")
    return targets


def survey(
    words: Sequence[str], config: SamplerConfig, waits_for_rest: bool = True
) -> tuple[list[Gpu], dict[str, CudaDevice]]:
    """The GPUs that `words` name, and CUDA's devices by their UUIDs."""
    devices = {device.uuid: device for device in Driver().devices()}
    gpus: list[Gpu] = []
    with Live(config._replace(interval_s=_SNAPSHOT_INTERVAL_S)) as live:
        for snapshot in islice(live, _MAX_SNAPSHOTS):
            if not snapshot.gpus:
                raise GputopError(snapshot.errors[0].message, snapshot.errors[0].code)
            gpus = _wanted_gpus(snapshot.gpus, devices, words)
            if not waits_for_rest or not any(map(_use_may_have_ended, gpus)):
                break
    return gpus, devices


def why_not_free(gpu: Gpu, devices: dict[str, CudaDevice]) -> str | None:
    """What keeps a GPU from showing its full speed. It names no process."""
    if gpu.status != "ok":
        return f"it is {gpu.status}"
    if gpu.mig:
        return "it is split by MIG"
    if gpu.uuid not in devices:
        return f"CUDA can't see it: {_why_unseen(gpu)}"
    if gpu.compute_mode == "prohibited":
        return "its compute mode is prohibited"
    if use := _use_by_others(gpu):
        return f"it is in use ({'a job is on it' if _jobs_on(gpu) else use})"
    return None


def _why_unseen(gpu: Gpu) -> str:
    return "check CUDA_VISIBLE_DEVICES" if gpu.vendor == "nvidia" else "loads need an NVIDIA GPU"


def _wanted_gpus(gpus: Sequence[Gpu], devices: dict[str, CudaDevice], words: Sequence[str]) -> list[Gpu]:
    """A GPU that is named is wanted even if CUDA doesn't see it."""
    if not words:
        seen_by_cuda = [gpu for gpu in gpus if gpu.uuid in devices]
        return seen_by_cuda[:1]
    return list(gpus) if "all" in words else choose_gpus(gpus, words)


def _jobs_on(gpu: Gpu) -> list[Process]:
    return [process for process in gpu.processes or () if is_job(process)]


def _use_may_have_ended(gpu: Gpu) -> bool:
    """Whether the GPU looks used though no job is listed."""
    return not _jobs_on(gpu) and _use_by_others(gpu) is not None


def _use_by_others(gpu: Gpu) -> str | None:
    """What shows that the GPU is in use, in words. None where it is free, or has only a desktop."""
    if jobs := _jobs_on(gpu):
        return _name_jobs(jobs)
    if (gpu.util_pct or 0) >= IN_USE_PCT:
        return f"{gpu.util_pct:.0f}% utilization"
    if gpu.verdict.code == "holding":
        return "something holds its memory"
    return None


def _name_jobs(jobs: Sequence[Process]) -> str:
    first, *others = jobs
    text = f"PID {first.pid}"
    if first.name:
        text += f" {without_arguments(first.name)}"
    if others:
        text += f" and {len(others)} more"
    return text
