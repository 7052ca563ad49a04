"""Turns the counters' shares into TFLOP/s and bytes a second, whichever source they came from."""

from collections.abc import Callable

from gputop.backends.nvml.calls import FOREVER, Caller
from gputop.backends.nvml.library import nv
from gputop.backends.readings import Readings
from gputop.catalog.chips import may_hide_a_slower_clock, tensor_cores
from gputop.model import Unknown

_HZ_PER_MHZ = 1e6
_TRANSFERS_PER_CYCLE = 2  # the driver gives every kind of memory's clock so that this holds
_MOST_BUS_BITS = 2**16
_MOST_CUDA_CORES = 2**20


def add_rates(caller: Caller, handle: object, name: str | None, readings: Readings, tensor_hz: float | None) -> None:
    """A peak is given only beside its counter, so that a GPU without counters has no `activity` at all."""
    if "activity.tensor_pct" in readings.values:
        tera_flop_per_mhz = _product(_tensor_flop_per_cycle(caller, handle, name, readings), _HZ_PER_MHZ / 1e12)
        fp64_pct = readings.values.get("activity.tensor_fp64_pct", 0)  # on an H100 a sixteenth as fast as BF16
        tensor_pct = max(readings.values["activity.tensor_pct"] - fp64_pct, 0)
        work, peak = _rate_and_peak(readings, tera_flop_per_mhz, tensor_pct, "clocks.sm")
        if tensor_hz is not None:  # counted cycles are truer than the clock that the driver reports
            work = _product(tera_flop_per_mhz, tensor_hz / _HZ_PER_MHZ)
        readings.set("activity.tensor_tflops", _rounded(work, 1))
        readings.set("activity.tensor_tflops_is_upper_bound", _is_upper_bound(readings, tensor_hz))
        readings.set("activity.tensor_peak_tflops", _rounded(peak, 1))
    if "activity.dram_pct" in readings.values:
        bus_bits = _constant(caller, "bus width", lambda: nv.nvmlDeviceGetMemoryBusWidth(handle), _MOST_BUS_BITS)
        bytes_per_mhz = _product(bus_bits, _TRANSFERS_PER_CYCLE * _HZ_PER_MHZ / 8)
        traffic, peak = _rate_and_peak(readings, bytes_per_mhz, readings.values["activity.dram_pct"], "clocks.memory")
        if "activity.dram_bytes_per_s" not in readings.values:  # the profiler counts the bytes itself
            readings.set("activity.dram_bytes_per_s", _rounded(traffic))
        readings.set("activity.dram_peak_bytes_per_s", _rounded(peak))


def _is_upper_bound(readings: Readings, tensor_hz: float | None) -> bool | Unknown:
    if isinstance(work := readings.get("activity.tensor_tflops"), Unknown):
        return work
    return tensor_hz is None and may_hide_a_slower_clock(readings.values.get("clocks.limited_by"))


def _tensor_flop_per_cycle(caller: Caller, handle: object, name: str | None, readings: Readings) -> float | Unknown:
    if isinstance(capability := readings.get("compute_capability"), Unknown):
        return capability
    chip = tensor_cores(capability, name)
    if chip is None:
        return Unknown.UNSUPPORTED
    cuda_cores = _constant(caller, "cores", lambda: nv.nvmlDeviceGetNumGpuCores(handle), _MOST_CUDA_CORES)
    return _product(cuda_cores, chip.flop_per_sm_cycle / chip.cuda_cores_per_sm)


def _rate_and_peak(
    readings: Readings, per_mhz: float | Unknown, active_pct: float, clock: str
) -> tuple[float | Unknown, float | Unknown]:
    """The rate is at the present clock, and the peak at the highest."""
    rate = _product(per_mhz, readings.get(f"{clock}_mhz"), active_pct / 100)
    return rate, _product(per_mhz, readings.get(f"{clock}_max_mhz"))


def _constant(caller: Caller, key: str, function: Callable[[], int], most: int) -> int | Unknown:
    value = caller.call(key, function, FOREVER)
    return value if isinstance(value, Unknown) or 0 < value <= most else Unknown.INVALID


def _product(*factors: float | Unknown) -> float | Unknown:
    product = 1.0
    for factor in factors:
        if isinstance(factor, Unknown):
            return factor
        product *= factor
    return product


def _rounded(value: float | Unknown, digits: int | None = None) -> float | Unknown:
    return value if isinstance(value, Unknown) else round(value, digits)
