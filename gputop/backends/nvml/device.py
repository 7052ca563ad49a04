"""One NVIDIA GPU."""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from gputop.backends.base import Device, Readings, blank
from gputop.backends.nvml import head_start, library
from gputop.backends.nvml.counters import Counters
from gputop.backends.nvml.events import Xids
from gputop.backends.nvml.library import FOREVER, Asker, nv, read_fields
from gputop.backends.nvml.links import Links
from gputop.backends.nvml.memory import read_memory
from gputop.backends.nvml.mig import Slices
from gputop.backends.nvml.processes import Lister, Listing, Shares
from gputop.backends.nvml.utilization import Utilization
from gputop.backends.process import process_with
from gputop.errors import SYSTEM_LOG, GputopError
from gputop.model import Gpu, GpuWarning, MigSlice, Process
from gputop.text import storable

_SM_CLOCK, _MEMORY_CLOCK, _SLOWDOWN_THRESHOLD, _MEMORY_TEMPERATURE = 1, 2, 1, 82
# 0x1 only means idle. 0x8 is also set beside its two named causes, 0x40 and 0x80.
_CLOCK_LIMITS = {"power_cap": 0x4, "thermal": 0x60, "hardware_slowdown": 0x8, "power_brake": 0x80,
                 "clock_setting": 0x102, "sync_boost": 0x10}  # fmt: skip
_MAX_GPUS = 1024
_SECOND_LOOK_S = 0.3
PCI_DEVICES = "/sys/bus/pci/devices"


def discover(counters: bool, on_started: Callable[[], None]) -> list["NvidiaGpu"]:
    library.start()
    on_started()
    try:
        count = head_start.count.value or nv.nvmlDeviceGetCount()
    except Exception as error:
        raise library.start_failure(error) from None
    if count > _MAX_GPUS:
        raise GputopError(f"The NVIDIA driver claims {count} GPUs. See {SYSTEM_LOG} and `nvidia-smi`.", "driver_error")
    if not count:
        message = "The NVIDIA driver works but offers no GPU. In a container or batch job, ask for one."
        raise GputopError(message, "no_gpus")
    return [NvidiaGpu(index, counters) for index in range(count)]


class NvidiaGpu(Device):
    def __init__(self, index: int, counters: bool) -> None:
        self.identity = Gpu(index, f"GPU-nvidia-{index}")
        self._ask = ask = Asker(f"GPU {index}")
        self._handle: Any = None
        self._counters = Counters(ask) if counters else None
        self._utilization, self._links, self._slices = Utilization(ask), Links(ask), Slices(ask, counters)
        self._lister, self._shares = Lister(ask), Shares(ask)
        self._xids = Xids(Asker(ask.label))  # its calls go on working when the GPU is lost
        self._power_state: str | None = None
        self._first = True
        self._has_memory = False

    def _connect(self) -> bool:
        if self._handle is None:
            self._ask.forget()
            handle = self._ask("handle", lambda: nv.nvmlDeviceGetHandleByIndex(self.identity.index))
            self._handle = None if isinstance(handle, str) else handle
        return self._handle is not None

    def _identify(self) -> None:
        handle, old = self._handle, self.identity
        calls: dict[str, Callable[[], str | bytes]] = {
            "uuid": lambda: nv.nvmlDeviceGetUUID(handle),
            "name": lambda: nv.nvmlDeviceGetName(handle),
            "pci_bus_id": lambda: _kernel_form(storable(nv.nvmlDeviceGetPciInfo(handle).busId)),
            "driver_version": lambda: nv.nvmlSystemGetDriverVersion(),
        }
        names: dict[str, Any] = {}
        missing = {}
        for field, call in calls.items():
            answer = self._ask(field, partial(_text, call), FOREVER)
            names[field] = getattr(old, field) if isinstance(answer, str) else answer[0]
            if isinstance(answer, str) and names[field] is None:
                missing[field] = answer
        if names["pci_bus_id"] and names["uuid"].startswith("GPU-nvidia-"):
            names["uuid"] = f"GPU-nvidia-{names['pci_bus_id']}"
        self.identity = Gpu(old.index, missing=missing, **names)
        power = f"{PCI_DEVICES}/{names['pci_bus_id']}/power"
        self._power_state = f"{power}/runtime_status" if _first_word(f"{power}/control") == "auto" else None

    def prepare(self) -> Iterable[int]:
        if not self._connect():
            return ()
        if self._counters and (baseline := head_start.baselines.pop(self.identity.index, None)):
            self._counters.adopt(*baseline)
        elif self._counters:
            self._counters.begin(self._handle)
        self._identify()
        if self._slices.enabled(self._handle):
            self._slices.find(self._handle)
        self._links.nvlink(self._handle, Readings())
        listing = self._lister.read(self._handle)
        return () if isinstance(listing, str) else listing.kinds

    def settle(self) -> None:
        if self._handle is not None:
            self._constants(Readings())
            self._xids.read(self._handle)

    def collect(self) -> None:
        if self._handle is not None and not self._asleep():
            self._utilization.collect(self._handle)

    def _asleep(self) -> bool:
        return self._power_state is not None and _first_word(self._power_state) in ("suspended", "suspending")

    def read(self) -> Gpu:
        if self._asleep():
            return blank(self.identity, "asleep", "unsupported")
        ask, readings, reconnecting = self._ask, Readings(), self._handle is None
        ask.failure = None
        if not self._connect():
            return self._lost()
        if reconnecting or self.identity.missing:
            self._identify()
        ask.answered = False
        read_memory(ask, self._handle, readings)
        glimpse = self._sensors(readings)
        if ask.failure and not ask.answered:  # one call that fails is one field; all of them is the GPU
            return self._lost()
        self._constants(readings)
        slices, listings = self._read_slices() if self._slices.enabled(self._handle) else ((), {})
        if self._counters and not slices:
            self._counters.read(self._handle, readings, self._links.has_nvlink(self._handle))
        kernel_pct = readings.values.get("activity.kernel_pct")
        readings.set("util_pct", self._utilization.read(self._handle, glimpse, kernel_pct))
        self.rested_s = self._utilization.rested_s
        first, self._first = self._first, False
        if first and self._counters and not slices and _fell_in_a_gap(readings):
            time.sleep(_SECOND_LOOK_S)
            self._counters.read(self._handle, readings, self._links.has_nvlink(self._handle))
        self._links.read(self._handle, readings)
        processes, warnings = self._processes(listings or {None: self._lister.read(self._handle)}, readings)
        self._has_memory |= "memory.total_bytes" in readings.values or bool(slices)
        unified = readings.reasons.get("memory") == "unsupported" and not self._has_memory
        events = self._xids.read(self._handle)
        gpu = readings.build(self.identity, processes, unified, mig=slices, warnings=warnings, events=events)
        gpu.missing.update(self._slices.missing)
        return gpu

    def read_energy(self) -> float | None:
        millijoules = self._ask("energy", lambda: nv.nvmlDeviceGetTotalEnergyConsumption(self._handle))
        return None if isinstance(millijoules, str) or millijoules >= 10**18 else millijoules / 1000

    def _lost(self) -> Gpu:
        self._handle, failure = None, self._ask.failure
        denied = library.reason_for(getattr(failure, "value", None)) == "denied"
        cause = "gputop may not open it" if denied else f"it has stopped working; {SYSTEM_LOG} may say why"
        text = f"The driver lists this GPU, but {cause}" + (f" ({library.describe(failure)})." if failure else ".")
        gpu = blank(self.identity, "lost", "denied" if denied else "error")
        return replace(gpu, warnings=(GpuWarning("gpu_lost", text),), events=self._xids.read(None))

    def _sensors(self, readings: Readings) -> float | str:
        """Returns the driver's glimpse of utilization."""
        ask, handle = self._ask, self._handle
        rates = ask("utilization", lambda: nv.nvmlDeviceGetUtilizationRates(handle))
        readings.set("memory_controller_pct", rates if isinstance(rates, str) else rates.memory)
        calls: dict[str, Callable[[], object]] = {
            "clocks.sm_mhz": lambda: nv.nvmlDeviceGetClockInfo(handle, _SM_CLOCK),
            "clocks.memory_mhz": lambda: nv.nvmlDeviceGetClockInfo(handle, _MEMORY_CLOCK),
            "power.draw_w": lambda: round(nv.nvmlDeviceGetPowerUsage(handle) / 1000, 1),
            "power.limit_w": lambda: round(nv.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000, 1),
            "temperature.memory_c": lambda: read_fields(handle, _MEMORY_TEMPERATURE)[0],
            "fan_pct": lambda: nv.nvmlDeviceGetFanSpeed(handle),
            "encoder_pct": lambda: nv.nvmlDeviceGetEncoderUtilization(handle)[0],
            "decoder_pct": lambda: nv.nvmlDeviceGetDecoderUtilization(handle)[0],
        }
        for path, call in calls.items():
            readings.set(path, ask(path, call))
        celsius = ask.first(
            "temperature",
            lambda: nv.nvmlDeviceGetTemperature(handle, 0),
            lambda: nv.nvmlDeviceGetTemperatureV(handle, 0),
        )
        readings.set("temperature.gpu_c", celsius)
        bits = ask.first(
            "clock events",
            lambda: nv.nvmlDeviceGetCurrentClocksEventReasons(handle),
            lambda: nv.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
        )
        readings.set("clocks.limited_by", bits if isinstance(bits, str) else _clock_limits(bits))
        return rates if isinstance(rates, str) else int(rates.gpu)

    def _constants(self, readings: Readings) -> None:
        """What never or seldom changes."""
        ask, handle = self._ask, self._handle
        calls: dict[str, Callable[[], object]] = {
            "clocks.sm_max_mhz": lambda: nv.nvmlDeviceGetMaxClockInfo(handle, _SM_CLOCK),
            "clocks.memory_max_mhz": lambda: nv.nvmlDeviceGetMaxClockInfo(handle, _MEMORY_CLOCK),
            "temperature.slowdown_c": lambda: nv.nvmlDeviceGetTemperatureThreshold(handle, _SLOWDOWN_THRESHOLD),
            "ecc.enabled": lambda: bool(nv.nvmlDeviceGetEccMode(handle)[0]),
        }
        for path, call in calls.items():
            readings.set(path, ask(path, call, FOREVER))
        for kind, path in enumerate(("ecc.corrected_errors", "ecc.uncorrected_errors")):
            readings.set(path, ask(path, partial(nv.nvmlDeviceGetTotalEccErrors, handle, kind, 0), 9.5))

    def _read_slices(self) -> tuple[tuple[MigSlice, ...], dict[int | None, Listing | str]]:
        read = [piece.read(index, handle, self._handle) for index, handle, piece in self._slices.find(self._handle)]
        return tuple(piece for piece, _ in read), {piece.index: listing for piece, listing in read}

    def _processes(
        self, by_slice: dict[int | None, Listing | str], readings: Readings
    ) -> tuple[list[Process] | str, tuple[GpuWarning, ...]]:
        listings = {index: listing for index, listing in by_slice.items() if not isinstance(listing, str)}
        gaps = [gap for each in by_slice.values() if (gap := each if isinstance(each, str) else each.incomplete)]
        if not listings:
            return gaps[0], ()
        pids = {pid for listing in listings.values() for pid in listing.kinds}
        self._shares.update(self._handle, pids, readings.values.get("util_pct"))
        total = readings.values.get("memory.total_bytes", FOREVER)
        processes = []
        for index, listing in listings.items():
            for pid, kinds in listing.kinds.items():
                memory = listing.memory[pid]
                values: dict[str, float | str] = {
                    "shared_memory_bytes": "unsupported",
                    "memory_bytes": memory if isinstance(memory, str) or memory <= total else "invalid",
                    "util_pct": self._shares.of(pid),
                }
                processes.append(process_with(pid, kinds, values, index))
        if not gaps:
            return processes, ()
        readings.set("memory.unattributed_bytes", gaps[0])
        text = f"The driver's process list is suspect ({gaps[0]}): some processes may be missing."
        return processes, (GpuWarning("process_list_suspect", text),)


def _fell_in_a_gap(readings: Readings) -> bool:
    """Whether a one-shot's short window caught a mostly busy GPU between two steps, and so shows nothing."""
    window_s, kernel_pct = readings.values.get("activity.window_s", 1), readings.values.get("activity.kernel_pct", 100)
    copying = max(readings.values.get(f"pcie.{way}_bytes_per_s", 0) for way in ("rx", "tx")) > 2**29
    return bool(
        window_s < _SECOND_LOOK_S and kernel_pct < 20 and readings.values.get("util_pct", 0) > 65 and not copying
    )


def _text(call: Callable[[], str | bytes]) -> list[str]:
    """In a list, because a bare string would read as a reason."""
    if not (text := storable(call())):
        raise ValueError("empty text")
    return [text]


def _kernel_form(address: str) -> str:
    """NVML's `00000000:3B:00.0` as sysfs and lspci write it."""
    domain, _, rest = address.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}"


def _clock_limits(bits: int) -> tuple[str, ...] | str:
    return "invalid" if bits >= 2**31 else tuple(name for name, mask in _CLOCK_LIMITS.items() if bits & mask)


def _first_word(path: str) -> str | None:
    try:
        with open(path, encoding="ascii") as file:
            return file.read().strip()
    except OSError:
        return None
