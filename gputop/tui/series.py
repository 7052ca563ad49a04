"""The readings that have a history: where each comes from, and how it is named, coloured and scaled."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from gputop import units
from gputop.model import Gpu
from gputop.tui.styles import BLUE, CYAN, GREEN, MAGENTA, RED, YELLOW


class Series(NamedTuple):
    label: str
    path: str
    style: str
    show: Callable[[float | None], str] = units.percent
    top: str | float | None = 100.0
    """The top of its scale: a number, the path of a reading, or None to follow the data."""

    def value(self, subject: object) -> float | None:
        value: float | None = attrgetter(self.path)(subject)
        return value

    def full(self, subject: object) -> float | None:
        return attrgetter(self.top)(subject) if isinstance(self.top, str) else self.top

    def share(self, subject: object) -> float | None:
        value, full = self.value(subject), self.full(subject)
        return value / full if value is not None and full else None


_CELSIUS, _MHZ = partial(units.quantity, unit="°C"), partial(units.quantity, unit=" MHz")

UTIL = Series("Util", "util_pct", GREEN)
SMS = Series("SMs", "activity.sm_pct", CYAN)
TENSOR = Series("Tensor", "activity.tensor_pct", MAGENTA)
DRAM = Series("DRAM", "activity.dram_pct", YELLOW)
OCCUPANCY = Series("Warps", "activity.occupancy_pct", CYAN)
FP32 = Series("FP32", "activity.fp32_pct", MAGENTA)
FP16 = Series("FP16", "activity.fp16_pct", MAGENTA)
FP64 = Series("FP64", "activity.fp64_pct", MAGENTA)
INTEGER = Series("Integer", "activity.integer_pct", MAGENTA)
MEMORY_IO = Series("Mem I/O", "memory_controller_pct", YELLOW)
MEMORY = Series("Memory", "memory.used_bytes", BLUE, units.size, "memory.total_bytes")
POWER = Series("Power", "power.draw_w", MAGENTA, partial(units.quantity, unit=" W"), "power.limit_w")
CLOCK = Series("Clock", "clocks.sm_mhz", CYAN, _MHZ, "clocks.sm_max_mhz")
MEMORY_CLOCK = Series("Mem clock", "clocks.memory_mhz", CYAN, _MHZ, "clocks.memory_max_mhz")
TEMPERATURE = Series("Temp", "temperature.gpu_c", RED, _CELSIUS)
MEMORY_TEMPERATURE = Series("Mem temp", "temperature.memory_c", RED, _CELSIUS)
FAN = Series("Fan", "fan_pct", CYAN)
ENCODER = Series("Encoder", "encoder_pct", GREEN)
DECODER = Series("Decoder", "decoder_pct", GREEN)
PCIE_IN = Series("PCIe ↓", "pcie.rx_bytes_per_s", GREEN, units.rate, None)
PCIE_OUT = Series("PCIe ↑", "pcie.tx_bytes_per_s", CYAN, units.rate, None)
NVLINK_IN = Series("NVLink ↓", "nvlink.rx_bytes_per_s", MAGENTA, units.rate, None)
NVLINK_OUT = Series("NVLink ↑", "nvlink.tx_bytes_per_s", YELLOW, units.rate, None)

OF_A_GPU = (
    UTIL, SMS, OCCUPANCY, TENSOR, FP32, FP16, FP64, INTEGER, DRAM, MEMORY_IO, MEMORY, POWER, TEMPERATURE,
    MEMORY_TEMPERATURE, CLOCK, MEMORY_CLOCK, FAN, ENCODER, DECODER, PCIE_IN, PCIE_OUT, NVLINK_IN, NVLINK_OUT,
)  # fmt: skip
OF_A_PROCESS = (
    Series("GPU", "util_pct", GREEN),
    Series("GPU mem", "memory_bytes", BLUE, units.size, None),
    Series("CPU", "cpu_pct", CYAN, units.percent, None),
    Series("RAM", "host_memory_bytes", MAGENTA, units.size, None),
)

GRAPHS = ("activity", "units", "memory", "power", "traffic")
SPANS = {"1m": 60, "2m": 120, "5m": 300, "15m": 900, "1h": 3600, "6h": 21600, "24h": 86400}


def has_counters(gpu: Gpu) -> bool:
    return gpu.activity.sm_pct is not None or gpu.why_missing("activity.sm_pct") != "unsupported"


def graphed(name: str, gpu: Gpu) -> tuple[Series, ...]:
    """A GPU without counters shows what it has instead."""
    counted = has_counters(gpu)
    choice: dict[str, Any] = {
        "activity": (UTIL, SMS) if counted else (UTIL, POWER),
        "units": (TENSOR, DRAM, OCCUPANCY) if counted else (MEMORY_IO, ENCODER, DECODER._replace(style=CYAN)),
        "memory": (MEMORY, POWER) if counted else (MEMORY, MEMORY_IO),
        "power": (POWER, TEMPERATURE, CLOCK),
        "traffic": (PCIE_IN, PCIE_OUT, NVLINK_IN, NVLINK_OUT)[: 4 if gpu.nvlink.links_up else 2],
    }
    return tuple(choice[name])
