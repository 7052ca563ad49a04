"""Which GPUs a load goes to: named as the monitor names them, found in CUDA by UUID, and not in use by others."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from gputop.cuda.driver import Device, Driver
from gputop.errors import GputopError
from gputop.model import Gpu, Snapshot
from gputop.sampler.config import SamplerConfig
from gputop.sources.filters import choose_gpus
from gputop.sources.live import Live
from gputop.text import printable

IN_USE_PCT = 30  # more than a desktop takes: a game, or a job whose process can't be seen from here
_LOOKS = 4  # the first snapshot reaches 2 s back, so it may show a job that has since ended


class Target(NamedTuple):
    gpu: Gpu
    device: Device

    @property
    def label(self) -> str:
        return printable(f"GPU {self.gpu.index} ({self.device.name})")


def find_targets(words: Sequence[str] | None, force: bool, config: SamplerConfig) -> list[Target]:
    """`words` are those of --gpu. Without any, the first GPU that CUDA can use."""
    devices = {device.uuid: device for device in Driver().devices()}
    with Live(config._replace(interval_s=0.5)) as live:
        targets: list[Target] = []
        for snapshot in islice(live, _LOOKS):
            targets = _match(snapshot, devices, words or ())
            if force or not any(_workers(target.gpu) is None and _other_use(target.gpu) for target in targets):
                break
    for target in targets:
        if not force and (use := _other_use(target.gpu)):
            raise GputopError(f"{target.label} is in use ({use}): add --force to share it", "in_use")
    return targets


def _match(snapshot: Snapshot, devices: dict[str, Device], words: Sequence[str]) -> list[Target]:
    if not snapshot.gpus and snapshot.errors:
        raise GputopError(snapshot.errors[0].message, snapshot.errors[0].code)
    gpus = list(choose_gpus(snapshot.gpus, named)) if (named := [word for word in words if word != "all"]) else []
    if not words or "all" in words:
        gpus = [gpu for gpu in snapshot.gpus if gpu.uuid in devices or gpu in gpus][: None if words else 1]
    if not gpus:
        raise GputopError("CUDA sees none of the GPUs that gputop can read: run `gputop doctor`")
    for gpu in gpus:
        if gpu.status != "ok":
            raise GputopError(f"GPU {gpu.index} is {gpu.status}: run `gputop doctor`")
        if gpu.uuid not in devices:
            cause = "check CUDA_VISIBLE_DEVICES" if gpu.vendor == "nvidia" else "loads need an NVIDIA GPU"
            raise GputopError(f"CUDA can't see GPU {gpu.index}: {cause}")
    return [Target(gpu, devices[gpu.uuid]) for gpu in gpus]


def _workers(gpu: Gpu) -> str | None:
    # Windows lists a desktop's programs as both graphics and compute.
    others = [process for process in gpu.processes or () if "graphics" not in process.kinds]
    if not others:
        return None
    first = " ".join(filter(None, [f"PID {others[0].pid}", others[0].name]))
    return f"{first} and {len(others) - 1} more" if len(others) > 1 else first


def _other_use(gpu: Gpu) -> str | None:
    if workers := _workers(gpu):
        return workers
    if (gpu.util_pct or 0) >= IN_USE_PCT:
        return f"{gpu.util_pct:.0f}% utilization"
    return "something holds its memory" if gpu.verdict.code == "holding" else None
