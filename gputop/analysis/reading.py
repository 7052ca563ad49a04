"""The few numbers of a tick that verdicts and warnings rest on."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.model import Gpu

_LANE_BYTES_PER_S = {1: 0.25e9, 2: 0.5e9, 3: 0.985e9, 4: 1.97e9, 5: 3.94e9, 6: 7.56e9}


class Reading(NamedTuple):
    seconds: float
    util: float | None = None
    kernel: float | None = None
    sm: float | None = None
    occupancy: float | None = None
    tensor: float | None = None
    fp64: float | None = None
    fp32: float | None = None
    fp16: float | None = None
    integer: float | None = None
    dram: float | None = None
    memory_controller: float | None = None
    video: float | None = None
    pcie: float | None = None
    """Bytes a second in the busier direction, and below as a percentage of the link's peak."""
    pcie_pct: float | None = None
    nvlink: float | None = None
    watts: float | None = None
    power_pct: float | None = None
    sm_mhz: float | None = None


def _larger(first: float | None, second: float | None) -> float | None:
    return second if first is None else first if second is None else max(first, second)


def reading_of(gpu: Gpu, seconds: float) -> Reading:
    activity, link, power = gpu.activity, gpu.pcie, gpu.power
    pcie = _larger(link.rx_bytes_per_s, link.tx_bytes_per_s)
    peak = _LANE_BYTES_PER_S.get(link.generation or 4, 15e9) * (link.width or 16)
    return Reading(
        seconds, gpu.util_pct, activity.kernel_pct, activity.sm_pct, activity.occupancy_pct, activity.tensor_pct,
        activity.fp64_pct, activity.fp32_pct, activity.fp16_pct, activity.integer_pct, activity.dram_pct,
        gpu.memory_controller_pct, _larger(gpu.encoder_pct, gpu.decoder_pct),
        pcie, None if pcie is None else pcie / peak * 100,
        _larger(gpu.nvlink.rx_bytes_per_s, gpu.nvlink.tx_bytes_per_s),
        power.draw_w, power.draw_w / power.limit_w * 100 if power.draw_w is not None and power.limit_w else None,
        gpu.clocks.sm_mhz,
    )  # fmt: skip


def latest(readings: Sequence[Reading], seconds: float) -> Sequence[Reading]:
    """The last readings, covering about this long."""
    start, covered = len(readings), 0.0
    while start and covered < seconds * 0.95:
        start -= 1
        covered += readings[start].seconds
    return readings[start:]


def mean(readings: Sequence[Reading]) -> Reading:
    """Weighted by time. A value is unknown only where no reading has it."""
    if len(readings) == 1:
        return readings[0]
    weights, *columns = zip(*readings, strict=True)
    seconds = sum(weights)
    means: list[float | None] = []
    for column in columns:
        if None not in column:
            means.append(sum(map(float.__mul__, weights, map(float, column))) / seconds)
        elif known := [(weight, value) for weight, value in zip(weights, column, strict=True) if value is not None]:
            means.append(sum(weight * value for weight, value in known) / sum(weight for weight, _ in known))
        else:
            means.append(None)
    return Reading(seconds, *means)


def typical(readings: Sequence[Reading]) -> Reading:
    """The mean, for judging."""
    overall = mean(readings)
    if overall.sm is not None:
        return overall
    # Without counters PCIe is a 20 ms glimpse, which now and then catches one batch in flight.
    middle = sorted(readings, key=lambda reading: reading.pcie or 0)[(len(readings) - 1) // 2]
    return overall._replace(pcie=middle.pcie, pcie_pct=middle.pcie_pct)
