"""The GPUs on Windows: NVML's, joined to what Windows adds, and those that only Windows knows."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from gputop.backends.device import Device, lost, made_up_uuid
from gputop.backends.readings import Readings, build_process
from gputop.backends.windows.adapters import Adapter, celsius, list_adapters
from gputop.backends.windows.counters import CounterReader
from gputop.backends.windows.usage import AdapterUsage
from gputop.catalog.readings import GPU_READINGS
from gputop.errors import GputopError
from gputop.model import Error, Gpu, PowerSample, Process, Unknown

_MEMORY_FROM_NVML = [
    reading
    for path, reading in GPU_READINGS.items()
    if path.startswith("memory.")
    and path not in ("memory.shared_bytes", "memory.unattributed_bytes")
    and not reading.from_history
]


def discover(reader: CounterReader, nvml_devices: Sequence[Device]) -> list[Device]:
    """NVIDIA's cards come first. Where NVML has failed, they are read like any others."""
    adapters = list_adapters()
    reader.adapters = adapters
    nvidia = [adapter for adapter in adapters if adapter.vendor == "nvidia"]
    others = [adapter for adapter in adapters if adapter.vendor != "nvidia"]
    without_nvml = others if nvml_devices else nvidia + others

    devices: list[Device] = [JoinedGpu(device, nvml_devices, reader) for device in nvml_devices]
    for adapter in without_nvml:
        devices.append(WindowsGpu(len(devices), adapter, reader))
    return devices


def has_other_vendors_gpus() -> bool:
    return any(adapter.vendor != "nvidia" for adapter in list_adapters())


def with_windows_remedy(failure: GputopError) -> GputopError:
    """NVML's failures come with remedies for Linux, after a first sentence that gives the cause."""
    if failure.code == "binding_error":
        return failure
    cause, _, _linux_remedy = str(failure).partition(". ")
    return GputopError(f"{cause}. See Device Manager; restart Windows, or reinstall the NVIDIA driver.", failure.code)


class WindowsGpu(Device):
    """A GPU that only Windows knows: another vendor's, or NVIDIA's where NVML has failed."""

    def __init__(self, index: int, adapter: Adapter, reader: CounterReader) -> None:
        self._adapter = adapter
        self._reader = reader
        address = f"0000:{adapter.address}" if adapter.address else None
        if address and len(self._adapters_at_its_address()) == 1:
            uuid = made_up_uuid(adapter.vendor, address)
        else:
            uuid = made_up_uuid(adapter.vendor, index)
        names = {"name": adapter.name, "pci_bus_id": address, "driver_version": None}
        missing = {field: Unknown.UNSUPPORTED.value for field, value in names.items() if value is None}
        self.identity = Gpu(index, uuid, name=adapter.name, vendor=adapter.vendor, pci_bus_id=address, missing=missing)

    def read(self) -> Gpu:
        sample = self._reader.sample(self)
        adapter = self._find_adapter()
        if adapter is None:
            return lost(self.identity, "Windows no longer lists this GPU: see Device Manager.")
        self._adapter = adapter
        usage = AdapterUsage(sample, adapter.luid, adapter.dedicated_bytes, adapter.integrated)

        readings = Readings()
        for path, load in usage.loads.items():
            readings.set(path, load)
        readings.set("temperature.gpu_c", celsius(adapter.luid))
        readings.set("memory.shared_bytes", usage.shared_bytes)
        readings.set_memory(usage.used_bytes, _total_bytes(adapter))
        return readings.build(self.identity, _processes(usage), adapter.integrated)

    def _adapters_at_its_address(self) -> list[Adapter]:
        return self._reader.adapters_at(self._adapter.vendor, self._adapter.address)

    def _find_adapter(self) -> Adapter | None:
        """By address, which outlasts a restart of the driver. The LUID decides only between several."""
        candidates = self._adapters_at_its_address()
        if len(candidates) > 1:
            candidates = [adapter for adapter in candidates if adapter.luid == self._adapter.luid]
        return candidates[0] if candidates else None


def _total_bytes(adapter: Adapter) -> int | Unknown:
    total = adapter.dedicated_bytes or 0
    if adapter.integrated:
        total += adapter.shareable_bytes or 0
    return total or Unknown.UNSUPPORTED


def _processes(usage: AdapterUsage) -> list[Process] | Unknown:
    if isinstance(usage.pids, Unknown):
        return usage.pids
    return [usage.process(pid) for pid in sorted(usage.pids)]


class JoinedGpu(Device):
    """NVML's figures for the GPU stand. Under WDDM it knows neither memory by process nor memory in RAM."""

    def __init__(self, device: Device, nvml_devices: Sequence[Device], reader: CounterReader) -> None:
        self.identity = device.identity
        self._device = device
        self._nvml_devices = nvml_devices
        self._reader = reader

    def prepare(self) -> Iterable[int]:
        try:
            return self._device.prepare()
        finally:
            self.identity = self._device.identity

    def collect(self) -> None:
        self._device.collect()

    def read_energy(self) -> float | None:
        return self._device.read_energy()

    def read_power_samples(self) -> Sequence[PowerSample]:
        return self._device.read_power_samples()

    def counters_error(self) -> Error | None:
        return self._device.counters_error()

    def read(self) -> Gpu:
        gpu = self._device.read()
        self.identity = self._device.identity
        self.rested_s = self._device.rested_s
        if gpu.status != "ok" or not self._reader.adapters:
            return gpu
        sample = self._reader.sample(self)
        adapter = self._find_adapter()
        if adapter is None:
            return gpu
        usage = AdapterUsage(
            sample, adapter.luid, gpu.memory.total_bytes or adapter.dedicated_bytes, gpu.memory.unified
        )
        gpu = _with_memory_and_processes(gpu, usage)
        return _with_missing_loads(gpu, usage)

    def _find_adapter(self) -> Adapter | None:
        """By address alone, never by index or name, and only where that is unambiguous. A card in TCC mode has none."""
        address = _address_without_domain(self._device)
        adapters = self._reader.adapters_at("nvidia", address)
        devices = [device for device in self._nvml_devices if _address_without_domain(device) == address]
        if len(adapters) == 1 and len(devices) == 1:
            return adapters[0]
        return None


def _address_without_domain(device: Device) -> str:
    _domain, _, rest = (device.identity.pci_bus_id or "").partition(":")
    return rest


def _with_memory_and_processes(gpu: Gpu, usage: AdapterUsage) -> Gpu:
    """The two are built anew together, since the unattributed memory depends on the processes."""
    readings = Readings()
    for reading in _MEMORY_FROM_NVML:
        value = reading.value(gpu)
        readings.set(reading.path, Unknown(gpu.why_missing(reading.path)) if value is None else value)
    readings.set("memory.shared_bytes", usage.shared_bytes)
    rebuilt = readings.build(Gpu(gpu.index, gpu.uuid), _joined_processes(gpu, usage), gpu.memory.unified)
    missing = {path: reason for path, reason in gpu.missing.items() if not _is_rebuilt(path)}
    missing |= {path: reason for path, reason in rebuilt.missing.items() if _is_rebuilt(path)}
    return replace(gpu, memory=rebuilt.memory, processes=rebuilt.processes, missing=missing)


def _is_rebuilt(path: str) -> bool:
    return path in ("memory", "processes") or path.startswith("memory.")


def _joined_processes(gpu: Gpu, usage: AdapterUsage) -> list[Process] | Unknown:
    """Those that NVML lists, and then those that only Windows does."""
    if gpu.processes is None and isinstance(usage.pids, Unknown):
        return Unknown(gpu.why_missing("processes"))
    listed = {process.pid: process for process in gpu.processes or ()}
    processes = [_joined_process(process, usage) for process in listed.values()]
    if not isinstance(usage.pids, Unknown):
        processes += [usage.process(pid) for pid in sorted(usage.pids.difference(listed))]
    return processes


def _joined_process(process: Process, usage: AdapterUsage) -> Process:
    """Windows' figures come first, and NVML's fill their gaps. Work that only NVML sees counts too."""
    values = usage.values_of(process.pid)
    for field, value in values.items():
        from_nvml = getattr(process, field)
        if from_nvml is None:
            continue
        if value in (Unknown.ERROR, Unknown.INVALID) and from_nvml == 0:  # NVML misses the work of some engines
            continue
        if isinstance(value, Unknown) or (field == "util_pct" and value == 0):
            values[field] = from_nvml
    return build_process(process.pid, process.kinds, values, process.mig_index)


def _with_missing_loads(gpu: Gpu, usage: AdapterUsage) -> Gpu:
    """Windows' loads of the whole GPU stand in for those that NVML lacks."""
    missing = dict(gpu.missing)
    loads: dict[str, Any] = {}
    for path, load in usage.loads.items():
        if path in missing and not isinstance(load, Unknown):
            loads[path] = load
            del missing[path]
    return replace(gpu, missing=missing, **loads)
