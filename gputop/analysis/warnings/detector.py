"""What a detector is, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import ClassVar

from gputop.analysis import thresholds
from gputop.analysis.timeline import SAME_READING_S, Moment
from gputop.analysis.verdicts.evidence import Evidence, gather_evidence
from gputop.model import Gpu, GpuWarning, Process, Snapshot
from gputop.text import crop
from gputop.text.commands import without_arguments

_LONGEST_NAME = 32

Warnings = Iterable[tuple[Gpu, GpuWarning]]
"""Each with the GPU that it stands on."""


class GpuTick:
    """The readings of a GPU that answers."""

    def __init__(self, gpu: Gpu, seconds: float, is_first: bool) -> None:
        self.gpu = gpu
        self.seconds = seconds
        """The time that they stand for. It is 0 where a slow GPU has given no new ones."""
        self.is_first = is_first
        """Since the start, an outage or a long gap. Nobody knows what the GPU did before."""

    @cached_property
    def evidence(self) -> Evidence:
        """It takes time, so ask for it only once the readings look suspect."""
        return gather_evidence(self.gpu, self.seconds)


class HostTick:
    """One snapshot of a host."""

    def __init__(self, snapshot: Snapshot, moment: Moment, last_gpus: Sequence[Gpu]) -> None:
        self.moment = moment
        self.os = snapshot.host.os
        self.gpus = list(snapshot.gpus)
        """With what the detectors before this one have added."""
        self._last_gpus = last_gpus if moment.gap_s < thresholds.LATE_READER_S else ()
        self._answering: list[GpuTick] | None = None

    @property
    def answering(self) -> list[GpuTick]:
        """Those of `gpus` that gave readings."""
        if self._answering is None:
            ages_s = {gpu.index: gpu.age_s for gpu in self._last_gpus if gpu.status == "ok"}
            self._answering = [self._tick_of(gpu, ages_s.get(gpu.index)) for gpu in self.gpus if gpu.status == "ok"]
        return self._answering

    def _tick_of(self, gpu: Gpu, last_age_s: float | None) -> GpuTick:
        if last_age_s is None:
            return GpuTick(gpu, gpu.activity.window_s or self.moment.covered_s, is_first=True)
        seconds = self.moment.gap_s + self.moment.covered_s + last_age_s - gpu.age_s
        return GpuTick(gpu, seconds if seconds >= SAME_READING_S else 0.0, is_first=False)

    def amend(self, gpu: Gpu) -> None:
        """Put it in the place of the GPU with its index, as a detector does that adds a figure or an event."""
        self.gpus[:] = [gpu if each.index == gpu.index else each for each in self.gpus]
        for each in self._answering or ():
            if each.gpu.index == gpu.index:
                each.gpu = gpu


class Detector(ABC):
    """Follows one host from snapshot to snapshot, and does no I/O. It sees them unfiltered and unredacted."""

    backfills: ClassVar[bool] = True
    """Whether it also goes over snapshots that were made without it, which costs `gputop report` time."""

    @abstractmethod
    def update(self, tick: HostTick) -> Warnings:
        """The warnings that stand now. One whose code the GPU has already is dropped."""


def named(process: Process) -> str:
    """Without any argument: a warning is stored, and `--redact` can't take one out of it afterwards."""
    name = without_arguments(process.name or "")
    return f"{crop(name, _LONGEST_NAME)} (PID {process.pid})" if name else f"PID {process.pid}"
