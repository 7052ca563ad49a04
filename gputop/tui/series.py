"""The readings that have a history: the catalog's rows, each with its colour."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from gputop.catalog.columns import Reading
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.model import Gpu
from gputop.tui.styles import BLUE, CYAN, GREEN, MAGENTA, RED, YELLOW


class Series(NamedTuple):
    label: str
    path: str
    style: str
    show: Callable[[float | None], str]
    top: str | float | None
    """The top of its scale: a number, the path of a reading, or None to follow the data."""

    def value(self, subject: object) -> float | None:
        value: float | None = attrgetter(self.path)(subject)
        return value

    def full(self, subject: object) -> float | None:
        return attrgetter(self.top)(subject) if isinstance(self.top, str) else self.top

    def share(self, subject: object) -> float | None:
        value, full = self.value(subject), self.full(subject)
        return value / full if value is not None and full else None


def _series(reading: Reading, style: str) -> Series:
    return Series(reading.label, reading.path, style, reading.unit.show, reading.share_of or reading.unit.full_scale)


def _graphed_series(readings: Mapping[str, Reading], styles: Mapping[str, str]) -> dict[str, Series]:
    return {path: _series(reading, styles.get(path, CYAN)) for path, reading in readings.items() if reading.graphed}


# A reading that is not named here is drawn in cyan.
_GPU_STYLES = {
    **dict.fromkeys(("util_pct", "encoder_pct", "decoder_pct", "pcie.rx_bytes_per_s"), GREEN),
    **dict.fromkeys((f"activity.{pipe}_pct" for pipe in ("tensor", "fp32", "fp16", "fp64", "integer")), MAGENTA),
    **dict.fromkeys(("power.draw_w", "nvlink.rx_bytes_per_s"), MAGENTA),
    **dict.fromkeys(("activity.dram_pct", "memory_controller_pct", "nvlink.tx_bytes_per_s"), YELLOW),
    **dict.fromkeys(("temperature.gpu_c", "temperature.memory_c"), RED),
    "memory.used_bytes": BLUE,
}
_PROCESS_STYLES = {"util_pct": GREEN, "memory_bytes": BLUE, "host_memory_bytes": MAGENTA}

_BY_PATH = _graphed_series(GPU_READINGS, _GPU_STYLES)
OF_A_GPU = tuple(_BY_PATH.values())
OF_A_PROCESS = tuple(_graphed_series(PROCESS_READINGS, _PROCESS_STYLES).values())

UTIL = _BY_PATH["util_pct"]
SMS = _BY_PATH["activity.sm_pct"]
TENSOR = _BY_PATH["activity.tensor_pct"]
DRAM = _BY_PATH["activity.dram_pct"]
OCCUPANCY = _BY_PATH["activity.occupancy_pct"]
FP32 = _BY_PATH["activity.fp32_pct"]
FP16 = _BY_PATH["activity.fp16_pct"]
FP64 = _BY_PATH["activity.fp64_pct"]
INTEGER = _BY_PATH["activity.integer_pct"]
MEMORY_IO = _BY_PATH["memory_controller_pct"]
MEMORY = _BY_PATH["memory.used_bytes"]
POWER = _BY_PATH["power.draw_w"]
CLOCK = _BY_PATH["clocks.sm_mhz"]
TEMPERATURE = _BY_PATH["temperature.gpu_c"]
FAN = _BY_PATH["fan_pct"]
ENCODER = _BY_PATH["encoder_pct"]
DECODER = _BY_PATH["decoder_pct"]
PCIE_IN = _BY_PATH["pcie.rx_bytes_per_s"]
PCIE_OUT = _BY_PATH["pcie.tx_bytes_per_s"]
NVLINK_IN = _BY_PATH["nvlink.rx_bytes_per_s"]
NVLINK_OUT = _BY_PATH["nvlink.tx_bytes_per_s"]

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
