"""The list of detectors, and the stage that runs them over one host's snapshots.

It runs outside the sampler, so that what a detector remembers outlasts a pause or a crash of that.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from gputop.analysis.timeline import SAME_READING_S, Moment, Timeline
from gputop.analysis.warnings.detector import Detector, GpuTick, HostTick
from gputop.analysis.warnings.hang import HangDetector
from gputop.analysis.warnings.links import NvLinkDetector
from gputop.analysis.warnings.memory import MemoryDetector, SpillDetector
from gputop.analysis.warnings.outlier import OutlierDetector
from gputop.analysis.warnings.rules import RuleDetector, XidDetector
from gputop.analysis.warnings.slowdown import LoadFaultDetector, SlowdownDetector
from gputop.analysis.warnings.stall import StallDetector
from gputop.model import Gpu, GpuWarning, Snapshot

# A GPU's warnings stand in this order, and each detector sees those of the ones above it.
DETECTORS: list[type[Detector]] = [
    SpillDetector,
    XidDetector,
    SlowdownDetector,
    LoadFaultDetector,
    HangDetector,
    RuleDetector,
    NvLinkDetector,
    OutlierDetector,
    MemoryDetector,
    StallDetector,
]


class WarningStage:
    """Follows one host."""

    def __init__(self, backfill: bool = False) -> None:
        """`backfill` is for snapshots that may have their warnings already, as those of a file or another host do."""
        self._backfill = backfill
        self._detectors = [detector() for detector in DETECTORS if detector.backfills or not backfill]
        self._timeline = Timeline()
        self._read_at: dict[int, float] = {}
        """By index, for the GPUs that answered on the last tick."""

    def apply(self, snapshot: Snapshot) -> Snapshot:
        """The snapshot with what the detectors find. What it has of that already stays as it is."""
        if self._backfill and _has_just_passed_a_stage(snapshot):
            return snapshot
        moment = self._timeline.advance(snapshot)
        tick = HostTick(moment, snapshot.host.os, list(snapshot.gpus), list(self._answering(snapshot.gpus, moment)))
        for detector in self._detectors:
            if found := list(detector.update(tick)):
                tick.gpus[:] = [_with_warnings(gpu, found) for gpu in tick.gpus]
        return replace(snapshot, gpus=tuple(tick.gpus))

    def _answering(self, gpus: tuple[Gpu, ...], moment: Moment) -> Iterator[GpuTick]:
        earlier = {} if moment.gap_s else self._read_at
        self._read_at = {}
        for gpu in gpus:
            if gpu.status != "ok":
                continue
            read_at, last_read_at = moment.elapsed_s - gpu.age_s, earlier.get(gpu.index)
            if last_read_at is None:
                seconds = gpu.activity.window_s or moment.covered_s
            elif read_at < last_read_at + SAME_READING_S:
                read_at, seconds = last_read_at, 0.0
            else:
                seconds = read_at - last_read_at
            self._read_at[gpu.index] = read_at
            yield GpuTick(gpu, seconds, is_first=last_read_at is None)


def _has_just_passed_a_stage(snapshot: Snapshot) -> bool:
    """A running gputop that keeps peaks has this stage too, and it saw the commands before any redaction."""
    return snapshot.source == "live" and any(gpu.memory.peak_bytes is not None for gpu in snapshot.gpus)


def _with_warnings(gpu: Gpu, found: list[tuple[Gpu, GpuWarning]]) -> Gpu:
    stored = {warning.code for warning in gpu.warnings}
    added = [warning for subject, warning in found if subject.index == gpu.index and warning.code not in stored]
    return replace(gpu, warnings=(*gpu.warnings, *added)) if added else gpu
