"""Reads the memory of a GPU or of a MIG slice."""

from gputop.backends.nvml.calls import Caller
from gputop.backends.nvml.library import nv
from gputop.backends.readings import Readings
from gputop.model import Unknown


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
