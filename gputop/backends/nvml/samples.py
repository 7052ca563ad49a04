"""Fetches one of the driver's buffers of recent samples."""

import ctypes
import struct
from typing import NamedTuple

from gputop.backends.nvml import status
from gputop.backends.nvml.calls import call_directly

# nvmlSamplingType_t
POWER_MILLIWATTS = 0
UTILIZATION_PCT = 1

_SAMPLE = struct.Struct("=QI4x")  # nvmlSample_t
_MAX_SAMPLES = 1024


class Sample(NamedTuple):
    time_us: int
    """By the wall clock."""
    value: int


def fetch_samples(handle: object, kind: int, since_us: int = 0) -> list[Sample]:
    """Oldest first. Raises NVMLError."""
    buffer = ctypes.create_string_buffer(_SAMPLE.size * _MAX_SAMPLES)
    value_type = ctypes.c_int()
    count = ctypes.c_uint(_MAX_SAMPLES)
    code = call_directly(
        "nvmlDeviceGetSamples",
        handle,
        kind,
        ctypes.c_ulonglong(since_us),
        ctypes.byref(value_type),
        ctypes.byref(count),
        buffer,
        allow=(status.NOT_FOUND,),
    )
    if code == status.NOT_FOUND:
        return []
    records = _SAMPLE.iter_unpack(memoryview(buffer)[: count.value * _SAMPLE.size])
    return sorted(Sample(time_us, value) for time_us, value in records if time_us > since_us)
