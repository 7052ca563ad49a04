"""Which GPUs a load goes to: named as the monitor names them, found in CUDA by UUID, and not in use by others."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from gputop.analysis.holders import is_job
from gputop.cuda.driver import Device, Driver
from gputop.errors import GputopError
from gputop.model import Gpu, Process, Snapshot
from gputop.sampler.config import SamplerConfig
from gputop.sources.filters import choose_gpus
from gputop.sources.live import Live
from gputop.text import printable

IN_USE_PCT = 30  # more than a desktop takes: a game, or a job whose process can't be seen from here

# The first snapshot reaches 2 s back, so it may show the work of a job that has since ended. Later ones tell.
_MAX_SNAPSHOTS = 4
_SNAPSHOT_INTERVAL_S = 0.5


class Target(NamedTuple):
    """One GPU, as the monitor reads it and as CUDA knows it."""

    gpu: Gpu
    device: Device

    @property
    def label(self) -> str:
        return printable(f"GPU {self.gpu.index} ({self.device.name})")


def find_targets(words: Sequence[str] | None, force: bool, config: SamplerConfig) -> list[Target]:
    """`words` are those of --gpu. Without any, the first GPU that CUDA can use."""
    devices = {device.uuid: device for device in Driver().devices()}
    targets: list[Target] = []
    with Live(config._replace(interval_s=_SNAPSHOT_INTERVAL_S)) as live:
        for snapshot in islice(live, _MAX_SNAPSHOTS):
            targets = _targets_in(snapshot, devices, words or ())
            if force or not any(_use_may_have_ended(target.gpu) for target in targets):
                break
    if not force:
        for target in targets:
            if use := _use_by_others(target.gpu):
                raise GputopError(f"{target.label} is in use ({use}): add --force to share it", "in_use")
    return targets


def _targets_in(snapshot: Snapshot, devices: dict[str, Device], words: Sequence[str]) -> list[Target]:
    if not snapshot.gpus and snapshot.errors:
        error = snapshot.errors[0]
        raise GputopError(error.message, error.code)
    gpus = _wanted_gpus(snapshot.gpus, devices, words)
    if not gpus:
        raise GputopError("CUDA sees none of the GPUs that gputop can read: run `gputop doctor`")
    for gpu in gpus:
        if gpu.status != "ok":
            raise GputopError(f"GPU {gpu.index} is {gpu.status}: run `gputop doctor`")
        if gpu.uuid not in devices:
            cause = "check CUDA_VISIBLE_DEVICES" if gpu.vendor == "nvidia" else "loads need an NVIDIA GPU"
            raise GputopError(f"CUDA can't see GPU {gpu.index}: {cause}")
    return [Target(gpu, devices[gpu.uuid]) for gpu in gpus]


def _wanted_gpus(gpus: Sequence[Gpu], devices: dict[str, Device], words: Sequence[str]) -> list[Gpu]:
    """`all` means those that CUDA sees. A GPU that is named is wanted even if CUDA doesn't see it."""
    if not words:
        seen_by_cuda = [gpu for gpu in gpus if gpu.uuid in devices]
        return seen_by_cuda[:1]
    named = choose_gpus(gpus, [word for word in words if word != "all"])
    if "all" in words:
        return [gpu for gpu in gpus if gpu.uuid in devices or gpu in named]
    return named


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
        text += f" {first.name}"
    if others:
        text += f" and {len(others)} more"
    return text
