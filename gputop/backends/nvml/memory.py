"""Memory of a GPU or of a MIG slice."""

from gputop.backends.base import Readings
from gputop.backends.nvml.library import Asker, nv


def read_memory(ask: Asker, handle: object, readings: Readings) -> None:
    # Version 1 counts the driver's reserve as used; version 2 agrees with nvidia-smi.
    memory = ask.first(
        "memory",
        lambda: nv.nvmlDeviceGetMemoryInfo(handle, nv.nvmlMemory_v2),
        lambda: nv.nvmlDeviceGetMemoryInfo(handle),
    )
    if isinstance(memory, str):
        readings.set("memory", memory)
        return
    for part in ("used", "free", "total", "reserved"):
        readings.set(f"memory.{part}_bytes", getattr(memory, part, "unsupported"))
