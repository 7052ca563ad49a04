"""The readings that each take one plain call: memory, clocks, power, temperatures, the fan, video engines and ECC."""

from collections.abc import Callable

from gputop.backends.nvml.calls import FOREVER, Caller, read_fields
from gputop.backends.nvml.library import nv
from gputop.backends.readings import Readings
from gputop.host import machine
from gputop.model import Unknown

# NVML's numbers for what a call is to read.
_SM_CLOCK = 1
_MEMORY_CLOCK = 2
_CHIP_SENSOR = 0
_SLOWDOWN_THRESHOLD = 1
_MEMORY_TEMPERATURE_FIELD = 82
_CORRECTED = 0
_UNCORRECTED = 1
_SINCE_DRIVER_LOAD = 0

_COMPUTE_MODES = {0: "default", 1: "exclusive", 2: "prohibited", 3: "exclusive"}  # to one thread, or to one process

# The bits of NVML's clock events. 0x8 is also set beside its two named causes, 0x40 and 0x80.
_CLOCK_LIMITS = {
    "power_cap": 0x4,
    "thermal": 0x20 | 0x40,
    "hardware_slowdown": 0x8,
    "power_brake": 0x80,
    "clock_setting": 0x2 | 0x100,
    "sync_boost": 0x10,
    "board_limit": 0x200,
    "reliability": 0x400,
}
_IDLE = 0x1  # which holds nothing down
_KNOWN_CLOCK_EVENTS = _IDLE | sum(_CLOCK_LIMITS.values())
_MOST_CLOCK_EVENTS = 16  # more at once stand for "not available"
_VIRTUALIZATION = {0: "none", 1: "passthrough", 2: "vgpu", 3: "vgpu_host", 4: "vgpu_host"}
_MAX_CAPABILITY = 99
_MAX_CUDA = 99
_MAX_MILLIJOULES = 10**18 - 1

_Calls = dict[str, Callable[[], object]]


def read_sensors(caller: Caller, handle: object, readings: Readings) -> None:
    """What is read on every tick."""
    calls: _Calls = {
        "clocks.sm_mhz": lambda: nv.nvmlDeviceGetClockInfo(handle, _SM_CLOCK),
        "clocks.memory_mhz": lambda: nv.nvmlDeviceGetClockInfo(handle, _MEMORY_CLOCK),
        "power.draw_w": lambda: watts(nv.nvmlDeviceGetPowerUsage(handle)),
        "power.limit_w": lambda: watts(nv.nvmlDeviceGetEnforcedPowerLimit(handle)),
        "temperature.memory_c": lambda: read_fields(handle, _MEMORY_TEMPERATURE_FIELD)[0],
        "fan_pct": lambda: nv.nvmlDeviceGetFanSpeed(handle),
        # These two also return their sampling period.
        "encoder_pct": lambda: nv.nvmlDeviceGetEncoderUtilization(handle)[0],
        "decoder_pct": lambda: nv.nvmlDeviceGetDecoderUtilization(handle)[0],
    }
    for path, function in calls.items():
        readings.set(path, caller.call(path, function))
    readings.set("temperature.gpu_c", _temperature(caller, handle))
    readings.set("clocks.limited_by", _clock_limits(caller, handle))
    readings.highest_power_limit_w = caller.call("power limits", lambda: _highest_power_limit_w(handle), FOREVER)


def read_constants(caller: Caller, handle: object, readings: Readings) -> None:
    """What never or seldom changes."""
    constants: _Calls = {
        "clocks.sm_max_mhz": lambda: nv.nvmlDeviceGetMaxClockInfo(handle, _SM_CLOCK),
        "clocks.memory_max_mhz": lambda: nv.nvmlDeviceGetMaxClockInfo(handle, _MEMORY_CLOCK),
        "temperature.slowdown_c": lambda: nv.nvmlDeviceGetTemperatureThreshold(handle, _SLOWDOWN_THRESHOLD),
        "ecc.enabled": lambda: _is_ecc_enabled(handle),
    }
    for path, function in constants.items():
        readings.set(path, caller.call(path, function, FOREVER))
    readings.set("cuda_version", _cuda_version(caller))
    readings.set("compute_capability", read_capability(caller, handle))
    slow_readings: _Calls = {
        "compute_mode": lambda: _COMPUTE_MODES[nv.nvmlDeviceGetComputeMode(handle)],
        "ecc.corrected_errors": lambda: nv.nvmlDeviceGetTotalEccErrors(handle, _CORRECTED, _SINCE_DRIVER_LOAD),
        "ecc.uncorrected_errors": lambda: nv.nvmlDeviceGetTotalEccErrors(handle, _UNCORRECTED, _SINCE_DRIVER_LOAD),
    }
    for path, function in slow_readings.items():
        readings.set(path, caller.call(path, function))


def read_capability(caller: Caller, handle: object) -> str | Unknown:
    version = caller.call("capability", lambda: nv.nvmlDeviceGetCudaComputeCapability(handle), FOREVER)
    if isinstance(version, Unknown):
        return version
    major, minor = version
    return f"{major}.{minor}" if 0 < major <= _MAX_CAPABILITY and 0 <= minor <= 9 else Unknown.INVALID


def read_virtualization(caller: Caller, handle: object) -> str | Unknown:
    return caller.call("virtualization", lambda: _VIRTUALIZATION[nv.nvmlDeviceGetVirtualizationMode(handle)], FOREVER)


def _cuda_version(caller: Caller) -> str | Unknown:
    number = caller.call("cuda version", lambda: nv.nvmlSystemGetCudaDriverVersion(), FOREVER)
    if isinstance(number, Unknown):
        return number
    major, rest = divmod(number, 1000)  # 12.8 is given as 12080
    return f"{major}.{rest // 10}" if 0 < major <= _MAX_CUDA else Unknown.INVALID


def read_joules(caller: Caller, handle: object) -> float | None:
    millijoules: int | Unknown = caller.call("energy", lambda: nv.nvmlDeviceGetTotalEnergyConsumption(handle))
    if isinstance(millijoules, Unknown) or millijoules > _MAX_MILLIJOULES:
        return None
    return millijoules / 1000


def watts(milliwatts: int) -> float:
    return round(milliwatts / 1000, 1)


def _highest_power_limit_w(handle: object) -> float:
    _lowest, highest = nv.nvmlDeviceGetPowerManagementLimitConstraints(handle)
    return watts(highest)


def _is_ecc_enabled(handle: object) -> bool:
    current, _pending = nv.nvmlDeviceGetEccMode(handle)
    return bool(current)


def _temperature(caller: Caller, handle: object) -> int | Unknown:
    return caller.call_first(
        "temperature",
        lambda: nv.nvmlDeviceGetTemperature(handle, _CHIP_SENSOR),
        lambda: nv.nvmlDeviceGetTemperatureV(handle, _CHIP_SENSOR),
    )


def _clock_limits(caller: Caller, handle: object) -> tuple[str, ...] | Unknown:
    bits = caller.call_first(
        "clock events",
        lambda: nv.nvmlDeviceGetCurrentClocksEventReasons(handle),
        lambda: nv.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
    )
    if isinstance(bits, Unknown):
        return bits
    if bits <= _IDLE:
        return ()
    if bits.bit_count() > _MOST_CLOCK_EVENTS:
        return Unknown.INVALID
    named = [name for name, mask in _CLOCK_LIMITS.items() if bits & mask]
    others = bits & ~_KNOWN_CLOCK_EVENTS
    return (*named, *(hex(1 << place) for place in range(others.bit_length()) if others >> place & 1))


def read_memory(caller: Caller, handle: object, readings: Readings) -> None:
    # Version 2 agrees with nvidia-smi. Version 1 has no `reserved`, and counts the driver's reserve as used.
    memory = caller.call_first(
        "memory",
        lambda: nv.nvmlDeviceGetMemoryInfo(handle, nv.nvmlMemory_v2),
        lambda: nv.nvmlDeviceGetMemoryInfo(handle),
    )
    if isinstance(memory, Unknown):
        readings.set("memory", memory)
        return
    readings.set("memory.used_bytes", memory.used)
    readings.set("memory.free_bytes", memory.free)
    readings.set("memory.total_bytes", memory.total)
    readings.set("memory.reserved_bytes", getattr(memory, "reserved", Unknown.UNSUPPORTED))


def read_host_memory(readings: Readings) -> None:
    """For a GPU that has none of its own, such as a GB10. Any of the host's that is available is free for it."""
    memory = machine.read_memory()
    if isinstance(memory, Unknown):
        readings.set("memory", memory)
        return
    readings.set_memory(memory.used_bytes, memory.total_bytes)
    readings.set("memory.unattributed_bytes", Unknown.UNSUPPORTED)  # the rest is the host's own
