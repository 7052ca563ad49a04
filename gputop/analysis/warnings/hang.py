"""A GPU that is always busy, but moves no data and computes nothing, which is what a deadlock looks like.

It is only a suspicion: without counters, a long kernel that computes in registers at little power looks the same.
"""

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.levels import Levels, highest, levels_of
from gputop.analysis.warnings.detector import Detector, HostTick, Warnings
from gputop.model import GpuWarning

_SMOOTHING = 0.1  # the usual power draw follows the readings slowly, so that warming up is no swing


class HangDetector(Detector):
    backfills = False

    def __init__(self) -> None:
        self._spins: dict[int, _Spin] = {}

    def update(self, tick: HostTick) -> Warnings:
        for each in tick.answering:
            gpu = each.gpu
            if each.is_first:
                self._spins[gpu.index] = _Spin()
            spin = self._spins[gpu.index]
            if each.seconds:
                spin.update(levels_of(gpu, each.seconds))
            if spin.warning:
                yield gpu, spin.warning


class _Spin:
    """For how long one GPU has been spinning."""

    def __init__(self) -> None:
        self._reset(power_w=None)

    def _reset(self, power_w: float | None) -> None:
        self.warning: GpuWarning | None = None
        self._spinning_s = 0.0
        self._spinning_ticks = 0
        self._usual_power_w = power_w
        self._was_active_last_tick = False

    def update(self, levels: Levels) -> None:
        usual_w = self._usual_power_w or levels.power_w
        swing = 0.0
        if usual_w and levels.power_w:
            swing = abs(levels.power_w / usual_w - 1)
            usual_w += (levels.power_w - usual_w) * _SMOOTHING

        # One tick with a little activity is noise, such as another monitor starting. Two in a row are signs of life.
        is_active = _traffic(levels) > thresholds.HUNG_BYTES_PER_S or swing > thresholds.HUNG_POWER_SWING
        shows_life = swing > 2 * thresholds.HUNG_POWER_SWING or (is_active and self._was_active_last_tick)
        if shows_life or not spins(levels):
            self._reset(levels.power_w)
            return
        self._spinning_s += levels.seconds
        self._spinning_ticks += 1
        self._usual_power_w = usual_w
        self._was_active_last_tick = is_active
        if self._spinning_s >= thresholds.HUNG_S and self._spinning_ticks >= thresholds.HUNG_TICKS:
            self.warning = GpuWarning("possibly_hung", _sentence(levels, self._spinning_s))


def _traffic(levels: Levels) -> float:
    return highest(levels.pcie_bytes_per_s, levels.nvlink_bytes_per_s) or 0


def _memory_pct(levels: Levels) -> float | None:
    return highest(levels.dram_pct, levels.memory_controller_pct)


def spins(levels: Levels) -> bool:
    """Whether it is busy, moves no data and computes nothing."""
    memory_pct = _memory_pct(levels)
    return (
        (levels.util_pct or 0) >= thresholds.HUNG_UTIL_PCT
        and memory_pct is not None
        and max(memory_pct, levels.tensor_pct or 0, levels.video_pct or 0) <= thresholds.HUNG_UNIT_PCT
        and _traffic(levels) < thresholds.COPY_BYTES_PER_S
        and not _computes(levels)
        and not levels.clock_crawls
    )


def _computes(levels: Levels) -> bool:
    """As a password search does, all in registers. Without counters only its power shows that."""
    pipe_pct = highest(levels.integer_pct, levels.fp32_pct, levels.fp16_pct, levels.fp64_pct)
    return (
        (pipe_pct or 0) >= thresholds.HUNG_PIPE_PCT
        or (levels.issue_pct or 0) >= thresholds.HUNG_ISSUE_PCT
        or (levels.power_pct or 0) >= thresholds.HUNG_POWER_PCT
    )


def _sentence(levels: Levels, spinning_s: float) -> str:
    """It names only what was really read."""
    watched = {
        "tensor": levels.tensor_pct,
        "memory": _memory_pct(levels),
        "NVLink": levels.nvlink_bytes_per_s,
        "PCIe": levels.pcie_bytes_per_s,
    }
    *others, last = (name for name, level in watched.items() if level is not None)
    names = f"{', '.join(others)} or {last}" if others else last
    busy = f"busy for {units.duration(spinning_s)}"
    if levels.power_w is not None:
        busy += f" at a flat {levels.power_w:.0f} W"
    return f"Possibly hung: {busy}, with almost no {names} traffic."
