"""The GPU that differs from the rest of its group, and so may hold up their job.

The slow rank often has the lowest utilization, since its peers spin while they wait for it.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gputop.analysis import thresholds
from gputop.analysis.holders import is_job
from gputop.analysis.levels import Levels, lasts, latest, mean
from gputop.analysis.peers import find_peer_groups
from gputop.analysis.warnings.detector import Detector, GpuTick, HostTick, Warnings
from gputop.analysis.warnings.slowdown import SLOWDOWNS
from gputop.model import Gpu, GpuWarning


class _Peer(NamedTuple):
    gpu: Gpu
    levels: Levels
    """Its recent means."""


class _Recent(NamedTuple):
    pids: frozenset[int]
    levels: Sequence[Levels]


class _Usual(NamedTuple):
    """What the members of a group are compared with. None is for a comparison that means nothing in this group."""

    util_pct: float | None
    sm_pct: float | None
    sm_mhz: float | None
    is_throttled: bool


class OutlierDetector(Detector):
    backfills = False

    def __init__(self) -> None:
        self._recent: dict[int, _Recent] = {}
        """By index, for the GPUs that are in a group."""
        self._outliers: set[int] = set()
        """A GPU that was one on the last tick stays one in a close call."""

    def update(self, tick: HostTick) -> Warnings:
        groups = find_peer_groups(tick.gpus) if len(tick.gpus) > 1 else []
        uuids = {uuid for group in groups for uuid in group.uuids}
        self._recent = {each.gpu.index: self._extended(each) for each in tick.answering if each.gpu.uuid in uuids}
        found: dict[int, tuple[Gpu, GpuWarning]] = {}
        for group in groups:
            peers = self._peers([gpu for gpu in tick.gpus if gpu.uuid in group.uuids and gpu.index in self._recent])
            found |= {gpu.index: (gpu, warning) for gpu, warning in self._compare(peers, group.works_in_step)}
        self._outliers = set(found)
        return found.values()

    def _extended(self, tick: GpuTick) -> _Recent:
        """With this tick, and without the work of jobs that have gone."""
        pids = frozenset(process.pid for process in tick.gpu.processes or () if is_job(process))
        earlier = self._recent.get(tick.gpu.index)
        if earlier is None or tick.is_first or (pids != earlier.pids and pids.isdisjoint(earlier.pids)):
            return _Recent(pids, [tick.evidence.levels])
        return _Recent(pids, latest([*earlier.levels, tick.evidence.levels], thresholds.OUTLIER_WINDOW_S))

    def _peers(self, gpus: Sequence[Gpu]) -> list[_Peer]:
        """Without one that has just joined or come back: in a job that stops and goes, its mean is of other moments."""
        ticks = {gpu.index: self._recent[gpu.index].levels for gpu in gpus}
        most_ticks = max(map(len, ticks.values()), default=0)
        peers = [_Peer(gpu, mean(ticks[gpu.index])) for gpu in gpus]
        return [
            peer
            for peer in peers
            if len(ticks[peer.gpu.index]) == most_ticks or lasts(peer.levels.seconds, thresholds.OUTLIER_WINDOW_S)
        ]

    def _compare(self, group: Sequence[_Peer], works_in_step: bool) -> Warnings:
        running_pct = thresholds.OUTLIER_PCT if works_in_step else thresholds.BLIP_PCT
        if _median(member.levels.util_pct for member in group) < running_pct:
            return  # most of the job is not running, so there is nothing to keep up with
        usual = _usual(group, works_in_step)
        for member in group:
            if not works_in_step and (member.levels.util_pct or 0) < thresholds.BLIP_PCT:
                continue  # it is not its turn, so its clock may rest
            margin_pct = thresholds.MARGIN_PCT if member.gpu.index in self._outliers else 0.0
            if differences := _differences(member, usual, margin_pct):
                yield member.gpu, GpuWarning("job_outlier", f"May hold up its job: {', '.join(differences)}.")


def _usual(group: Sequence[_Peer], works_in_step: bool) -> _Usual:
    same_model = len({member.gpu.name for member in group}) == 1
    has_a_majority = len(group) > 2
    throttled = [member for member in group if _slowdown(member.gpu)]
    return _Usual(
        util_pct=_median(member.levels.util_pct for member in group) if works_in_step else None,
        sm_pct=_median(member.levels.sm_pct for member in group) if works_in_step and has_a_majority else None,
        sm_mhz=_median(member.levels.sm_mhz for member in group) if same_model else None,
        is_throttled=len(throttled) > len(group) / 2,
    )


def _median(values: Iterable[float | None]) -> float:
    known = sorted(value for value in values if value is not None)
    return known[len(known) // 2] if known else 0.0  # of two, the higher


def _slowdown(gpu: Gpu) -> str | None:
    return next((warning.code for warning in gpu.warnings if warning.code in SLOWDOWNS), None)


def _differences(member: _Peer, usual: _Usual, margin_pct: float) -> list[str]:
    own = member.levels
    differences = []
    slowdown = _slowdown(member.gpu)
    if slowdown and not usual.is_throttled:
        differences.append(f"{slowdown.replace('_', ' ')} throttling")

    if own.sm_mhz is not None and usual.sm_mhz is not None:
        lowest_mhz = usual.sm_mhz * (thresholds.OUTLIER_CLOCK_SHARE + margin_pct / 100)
        if own.sm_mhz < lowest_mhz:
            differences.append(f"clock {own.sm_mhz:.0f} MHz against {usual.sm_mhz:.0f}")

    gap_pct = thresholds.OUTLIER_PCT - 2 * margin_pct
    if own.util_pct is not None and usual.util_pct is not None and own.util_pct < usual.util_pct - gap_pct:
        differences.append(f"utilization {own.util_pct:.0f}% against {usual.util_pct:.0f}%")
    elif own.sm_pct is not None and usual.sm_pct is not None:
        is_long_enough = own.seconds >= 1  # a one-shot's counters may catch each rank in another part of a step
        if is_long_enough and abs(own.sm_pct - usual.sm_pct) > gap_pct:
            differences.append(f"SMs {own.sm_pct:.0f}% against {usual.sm_pct:.0f}%")
    return differences
