"""The newest snapshot as Prometheus metrics. A scrape only reads it, so it never reaches a driver."""

import time
from collections.abc import Iterable, Iterator
from operator import attrgetter

from prometheus_client.metrics_core import Metric

from gputop import __version__
from gputop.analysis.warnings.slowdown import SLOWDOWNS
from gputop.catalog.codes import CLOCK_LIMITS
from gputop.model import Gpu, Snapshot
from gputop.text import printable, storable

_PERCENT, _MHZ = 0.01, 1e6
# Name, the snapshot's field, its factor to the base unit, and the help.
_READINGS = (
    ("utilization_ratio", "util_pct", _PERCENT, "Share of the time in which anything ran."),
    ("memory_controller_ratio", "memory_controller_pct", _PERCENT, "Share of the time in which memory was accessed."),
    ("sm_active_ratio", "activity.sm_pct", _PERCENT, "Share of the SMs that had work."),
    ("sm_occupancy_ratio", "activity.occupancy_pct", _PERCENT, "Resident warps, as a share of the most possible."),
    ("tensor_active_ratio", "activity.tensor_pct", _PERCENT, "Activity of the tensor pipes."),
    ("fp64_active_ratio", "activity.fp64_pct", _PERCENT, "Activity of the FP64 pipes."),
    ("fp32_active_ratio", "activity.fp32_pct", _PERCENT, "Activity of the FP32 pipes."),
    ("fp16_active_ratio", "activity.fp16_pct", _PERCENT, "Activity of the FP16 pipes."),
    ("integer_active_ratio", "activity.integer_pct", _PERCENT, "Activity of the integer pipes."),
    ("dram_active_ratio", "activity.dram_pct", _PERCENT, "DRAM traffic, as a share of its peak bandwidth."),
    ("encoder_ratio", "encoder_pct", _PERCENT, "Utilization of the video encoder."),
    ("decoder_ratio", "decoder_pct", _PERCENT, "Utilization of the video decoder."),
    ("memory_used_bytes", "memory.used_bytes", 1, "Memory in use."),
    ("memory_reserved_bytes", "memory.reserved_bytes", 1, "Memory that the driver keeps for itself."),
    ("memory_free_bytes", "memory.free_bytes", 1, "Memory that can be allocated."),
    ("memory_total_bytes", "memory.total_bytes", 1, "Memory in all."),
    ("sm_clock_hertz", "clocks.sm_mhz", _MHZ, "Clock of the SMs."),
    ("sm_clock_max_hertz", "clocks.sm_max_mhz", _MHZ, "Highest clock of the SMs."),
    ("memory_clock_hertz", "clocks.memory_mhz", _MHZ, "Clock of the memory."),
    ("power_watts", "power.draw_w", 1, "Power draw."),
    ("power_limit_watts", "power.limit_w", 1, "Power limit."),
    ("temperature_celsius", "temperature.gpu_c", 1, "Temperature of the chip."),
    ("memory_temperature_celsius", "temperature.memory_c", 1, "Temperature of the memory."),
    ("slowdown_temperature_celsius", "temperature.slowdown_c", 1, "Temperature at which the chip slows down."),
    ("fan_speed_ratio", "fan_pct", _PERCENT, "Fan speed, as a share of its nominal maximum."),
    ("pcie_receive_bytes_per_second", "pcie.rx_bytes_per_s", 1, "PCIe traffic to the GPU."),
    ("pcie_transmit_bytes_per_second", "pcie.tx_bytes_per_s", 1, "PCIe traffic from the GPU."),
    ("nvlink_receive_bytes_per_second", "nvlink.rx_bytes_per_s", 1, "NVLink traffic to the GPU."),
    ("nvlink_transmit_bytes_per_second", "nvlink.tx_bytes_per_s", 1, "NVLink traffic from the GPU."),
    ("nvlinks_up", "nvlink.links_up", 1, "NVLinks that are up."),
    ("ecc_corrected_errors_total", "ecc.corrected_errors", 1, "Corrected ECC errors since the driver was loaded."),
    (
        "ecc_uncorrected_errors_total",
        "ecc.uncorrected_errors",
        1,
        "Uncorrected ECC errors since the driver was loaded.",
    ),
    ("reading_age_seconds", "age_s", 1, "Time since the GPU last answered."),
)
# Every known code has a series, so that an alert can tell "no" from "unknown". Codes only from a file get none.
_STATUSES = ("ok", "lost", "unresponsive", "asleep")
_VERDICTS = (
    "idle", "holding", "waiting", "copying", "underfilled", "bandwidth_bound", "compute_bound", "busy", "unknown",
)  # fmt: skip
_WARNINGS = ("possibly_hung", "job_outlier", "xid")


class _Families:
    def __init__(self, labels: dict[str, str]) -> None:
        self.by_name: dict[str, Metric] = {}
        self._labels = labels

    def add(self, name: str, help_text: str, value: float | None, /, **labels: str | None) -> None:
        if value is None:
            return
        name, kind = f"gputop_{name}", "counter" if name.endswith("_total") else "gauge"
        if name not in self.by_name:
            self.by_name[name] = Metric(name.removesuffix("_total"), help_text, kind)
        known = {key: printable(storable(text, 100)) for key, text in (self._labels | labels).items() if text}
        self.by_name[name].add_sample(name, known, round(value, 6))


class Collector:
    def __init__(self, stale_s: float) -> None:
        """A snapshot is withdrawn once it is older than `stale_s` and three of its intervals."""
        self._stale_s = stale_s
        self._latest: tuple[Snapshot, float] | None = None

    def update(self, snapshot: Snapshot) -> None:
        self._latest = snapshot, time.monotonic()

    def collect(self) -> Iterable[Metric]:
        snapshot, arrived_at = self._latest or (None, 0.0)
        families = _Families({"source": snapshot.source} if snapshot and snapshot.source != "live" else {})
        families.add("build_info", "The version of gputop.", 1, version=__version__)
        if snapshot and time.monotonic() - arrived_at > self._stale_s + 3 * snapshot.interval_s:
            snapshot = None
        healthy = snapshot is not None and bool(snapshot.gpus) and all(each.gpu is not None for each in snapshot.errors)
        families.add("up", "Whether the sampler runs and every driver answers it.", healthy)
        if snapshot:
            families.add("snapshot_timestamp_seconds", "When the readings were taken.", snapshot.timestamp)
            for gpu in snapshot.gpus:
                for name, help_text, value, labels in _of_gpu(gpu):
                    families.add(name, help_text, value, gpu=str(gpu.index), uuid=gpu.uuid, **labels)
        return families.by_name.values()


def _of_gpu(gpu: Gpu) -> Iterator[tuple[str, str, float | None, dict[str, str | None]]]:
    identity = {field: getattr(gpu, field) for field in ("name", "vendor", "driver_version", "pci_bus_id")}
    yield "gpu_info", "What the GPU is.", 1, identity
    for status in _STATUSES:
        yield "gpu_status", "1 for the GPU's status.", gpu.status == status, {"status": status}
    for name, field, factor, help_text in _READINGS:
        value = attrgetter(field)(gpu)
        yield f"gpu_{name}", help_text, value and value * factor, {}
    if gpu.status != "ok":
        return
    yield "gpu_processes", "Processes on the GPU.", None if gpu.processes is None else len(gpu.processes), {}
    for code in _VERDICTS:
        yield "gpu_verdict", "1 for what limits the GPU.", gpu.verdict.code == code, {"verdict": code}
    yield "gpu_verdict_observed_seconds", "For how long the verdict was seen to hold.", gpu.verdict.observed_s, {}
    limits, warnings = gpu.clocks.limited_by, {warning.code for warning in gpu.warnings}
    for code in () if limits is None else CLOCK_LIMITS:
        yield "gpu_clock_limited", "1 for what holds the clocks down.", code in (limits or ()), {"reason": code}
    for code in _WARNINGS + (() if limits is None else SLOWDOWNS):
        yield "gpu_warning", "1 for each warning that stands.", code in warnings, {"warning": code}
    for piece in gpu.mig:
        labels: dict[str, str | None] = {"mig": str(piece.index)}
        sm_pct = piece.activity.sm_pct
        yield "mig_sm_active_ratio", "Share of the slice's SMs that had work.", sm_pct and sm_pct * _PERCENT, labels
        yield "mig_memory_used_bytes", "Memory in use in the slice.", piece.memory.used_bytes, labels
        yield "mig_memory_total_bytes", "Memory of the slice.", piece.memory.total_bytes, labels
