"""A GPU that only Windows knows, and an NVIDIA GPU with what Windows adds."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from gputop import units
from gputop.backends.base import Device, Readings, blank
from gputop.backends.process import process_with
from gputop.backends.windows.adapters import Adapter, celsius, list_adapters
from gputop.backends.windows.monitor import Monitor
from gputop.backends.windows.usage import Usage
from gputop.errors import GputopError
from gputop.model import Gpu, GpuWarning, Process

_FULL_SHARE = 0.9  # Windows starts to move memory out before a card is quite full
_SPILLED_BYTES = 512 * units.MIB  # a desktop keeps a few hundred MiB of staging buffers in RAM
_SMALLEST_CARD_BYTES = units.GIB  # an integrated GPU's reserve is meant to overflow
_LOST = GpuWarning("gpu_lost", "Windows no longer lists this GPU: see Device Manager.")


def discover(monitor: Monitor, nvidia: Sequence[Device]) -> list[Device]:
    """Where NVML has failed, NVIDIA's cards are read like any others."""
    monitor.adapters = adapters = list_adapters()
    devices: list[Device] = [JoinedGpu(device, nvidia, monitor) for device in nvidia]
    for adapter in sorted(adapters, key=lambda each: each.vendor != "nvidia"):
        if not (nvidia and adapter.vendor == "nvidia"):
            devices.append(WindowsGpu(len(devices), adapter, monitor))
    return devices


def reworded(failure: GputopError) -> GputopError:
    """NVML's failures come with remedies for Linux."""
    if failure.code == "binding_error":
        return failure
    cause = str(failure).partition(". ")[0]
    return GputopError(f"{cause}. See Device Manager; restart Windows, or reinstall the NVIDIA driver.", failure.code)


class WindowsGpu(Device):
    def __init__(self, index: int, adapter: Adapter, monitor: Monitor) -> None:
        self._adapter, self._monitor = adapter, monitor
        address = f"0000:{adapter.address}" if adapter.address else None
        names = {"name": adapter.name, "pci_bus_id": address, "driver_version": None}
        missing = {field: "unsupported" for field, value in names.items() if value is None}
        distinct = address and len(self._lookalikes()) == 1
        uuid = f"GPU-{adapter.vendor}-{address if distinct else index}"
        self.identity = Gpu(index, uuid, adapter.name, adapter.vendor, address, missing=missing)

    def _lookalikes(self) -> list[Adapter]:
        place = (self._adapter.vendor, self._adapter.address)
        return [each for each in self._monitor.adapters if (each.vendor, each.address) == place]

    def read(self) -> Gpu:
        sample, candidates = self._monitor.sample(self), self._lookalikes()
        if len(candidates) > 1:
            candidates = [each for each in candidates if each.luid == self._adapter.luid]
        if not candidates:
            return replace(blank(self.identity, "lost", "error"), warnings=(_LOST,))
        self._adapter = adapter = candidates[0]
        usage, readings, total = Usage(sample, adapter.luid), Readings(), adapter.dedicated_bytes
        for path, load in usage.loads.items():
            readings.set(path, load)
        readings.set("temperature.gpu_c", celsius(adapter.luid))
        readings.set("memory.shared_bytes", usage.shared_bytes)
        if total != 0:
            used = usage.dedicated_bytes
            readings.set("memory.used_bytes", used)
            readings.set("memory.total_bytes", total or "unsupported")
            readings.set(
                "memory.free_bytes", used if isinstance(used, str) else total - used if total else "unsupported"
            )
        pids = usage.pids
        processes = pids if isinstance(pids, str) else [_process(pid, usage, total == 0) for pid in sorted(pids)]
        gpu = readings.build(self.identity, processes, unified=total == 0)
        return gpu if adapter.integrated else _with_spill_warning(gpu)


def _process(pid: int, usage: Usage, unified: bool = False) -> Process:
    figures = usage.of(pid)
    if unified:
        figures |= {"memory_bytes": figures["shared_memory_bytes"], "shared_memory_bytes": "unsupported"}
    return process_with(pid, ("compute", "graphics") if pid in usage.computing else ("graphics",), figures)


class JoinedGpu(Device):
    """NVML's figures for the GPU stand. Under WDDM it knows nothing of a process's memory, or of memory in RAM."""

    def __init__(self, device: Device, peers: Sequence[Device], monitor: Monitor) -> None:
        self._device, self._peers, self._monitor = device, peers, monitor
        self.identity = device.identity

    def prepare(self) -> Iterable[int]:
        try:
            return self._device.prepare()
        finally:
            self.identity = self._device.identity

    def collect(self) -> None:
        self._device.collect()

    def read_energy(self) -> float | None:
        return self._device.read_energy()

    def _adapter(self) -> Adapter | None:
        """By address alone, never by index or name, and only where that is unambiguous. A card in TCC mode has none."""
        places = [(peer.identity.pci_bus_id or "").partition(":")[2] for peer in (self._device, *self._peers)]
        matches = [each for each in self._monitor.adapters if (each.vendor, each.address) == ("nvidia", places[0])]
        return matches[0] if len(matches) == 1 and places[1:].count(places[0]) == 1 else None

    def read(self) -> Gpu:
        gpu = self._device.read()
        self.identity, self.rested_s = self._device.identity, self._device.rested_s
        if gpu.status != "ok" or not self._monitor.adapters:
            return gpu
        sample, adapter = self._monitor.sample(self), self._adapter()
        return _with_spill_warning(_joined(gpu, Usage(sample, adapter.luid))) if adapter else gpu


def _joined(gpu: Gpu, usage: Usage) -> Gpu:
    readings = Readings()
    for path in ("used_bytes", "reserved_bytes", "free_bytes", "total_bytes"):
        value = getattr(gpu.memory, path)
        readings.set(f"memory.{path}", gpu.why_missing(f"memory.{path}") if value is None else value)
    readings.set("memory.shared_bytes", usage.shared_bytes)
    listed = {process.pid: process for process in gpu.processes or ()}
    others = set() if isinstance(usage.pids, str) else usage.pids.difference(listed)
    processes = [*(_completed(each, usage) for each in listed.values()), *(_process(p, usage) for p in sorted(others))]
    unlisted = gpu.why_missing("processes") if isinstance(usage.pids, str) else None
    part = readings.build(Gpu(gpu.index, gpu.uuid), unlisted or processes, gpu.memory.unified)
    redone = ("memory", "processes")
    missing = {path: why for path, why in gpu.missing.items() if path.partition(".")[0] not in redone}
    missing |= {path: why for path, why in part.missing.items() if path.partition(".")[0] in redone}
    loads: dict[str, Any] = {p: v for p, v in usage.loads.items() if p in missing and not isinstance(v, str)}
    missing = {path: why for path, why in missing.items() if path not in loads}
    return replace(gpu, memory=part.memory, processes=part.processes, missing=missing, **loads)


def _completed(process: Process, usage: Usage) -> Process:
    figures = usage.of(process.pid)
    for field, value in figures.items():
        if isinstance(value, str) and getattr(process, field) is not None:
            figures[field] = getattr(process, field)
    return replace(process_with(process.pid, process.kinds, figures), mig_index=process.mig_index)


def _with_spill_warning(gpu: Gpu) -> Gpu:
    total, free, shared = gpu.memory.total_bytes or 0, gpu.memory.free_bytes, gpu.memory.shared_bytes or 0
    if total < _SMALLEST_CARD_BYTES or free is None or free > total * (1 - _FULL_SHARE) or shared < _SPILLED_BYTES:
        return gpu
    most = max(gpu.processes or (), key=lambda process: process.shared_memory_bytes or 0, default=None)
    whose = f", mostly PID {most.pid}'s" if most and (most.shared_memory_bytes or 0) > shared / 2 else ""
    text = (f"Its memory is full, and {units.size(shared)} has spilled into system RAM{whose}. "
            "That is many times slower: use a smaller batch or model.")  # fmt: skip
    return replace(gpu, warnings=(*gpu.warnings, GpuWarning("memory_spill", text)))
