"""Utilization as a mean over the interval. The plain call is a glimpse: a job steadily 25% busy reads 0, 68, 34, 0."""

import ctypes
import struct
import time

from gputop.backends.nvml.library import NOT_FOUND, Asker, raw

_SAMPLE = struct.Struct("=QI4x")
_ROOM = 1024
FIRST_WINDOW_S = 2.0
_SAMPLE_GAP_S = 0.5  # the driver takes 5 or 6 a second, so a shorter interval may see none
_WORKING_PCT = 20
_PINNED_PCT = 96


class Utilization:
    def __init__(self, ask: Asker) -> None:
        self.rested_s: float | None = None
        self._ask = ask
        self._buffer = ctypes.create_string_buffer(_SAMPLE.size * _ROOM)
        self._newest_us = 0
        self._started = time.monotonic()
        self._sum = self._count = 0
        self._garbled = False
        self._last: tuple[float, float] | None = None

    def _fetch(self, handle: object) -> list[tuple[int, int]]:
        kind, count = ctypes.c_int(), ctypes.c_uint(_ROOM)
        # The stamps follow the wall clock. Asking from a stamp that a clock step left in the future finds nothing.
        since = min(self._newest_us, time.time_ns() // 1000)
        arguments = (handle, 1, ctypes.c_ulonglong(since), ctypes.byref(kind), ctypes.byref(count), self._buffer)
        if raw("nvmlDeviceGetSamples", *arguments, allow=(NOT_FOUND,)):
            return []
        samples = _SAMPLE.iter_unpack(memoryview(self._buffer)[: count.value * _SAMPLE.size])
        return sorted(sample for sample in samples if sample[0] > since)

    def collect(self, handle: object) -> None:
        samples = self._ask("samples", lambda: self._fetch(handle))
        if isinstance(samples, str) or not samples:
            return
        newest = samples[-1][0]
        if not self._newest_us:
            worked = [stamp for stamp, value in samples if _WORKING_PCT <= value <= 100]
            if len(worked) >= 5:  # a second of work, rather than a context being made
                self.rested_s = (newest - worked[-1]) / 1e6
            window_s = max(FIRST_WINDOW_S, time.monotonic() - self._started)
            samples = [sample for sample in samples if sample[0] > newest - window_s * 1e6]
        self._newest_us = newest
        values = [value for _, value in samples if value <= 100]
        self._garbled = not values
        self._sum += sum(values)
        self._count += len(values)

    def read(self, handle: object, glimpse: float | str, kernel_pct: float | None) -> float | str:
        """The mean since the last read, or the glimpse where the driver keeps no samples."""
        # Utilization lies between the time in kernels and 100%. Where that pins it down, the dear call is saved.
        pinned = kernel_pct is not None and kernel_pct >= _PINNED_PCT and self._newest_us
        if pinned and kernel_pct and not isinstance(glimpse, str) and _PINNED_PCT <= glimpse <= 100:
            self._newest_us, self._sum, self._count = time.time_ns() // 1000, 0, 0
            self._last = (time.monotonic(), kernel_pct)
            return kernel_pct
        self.collect(handle)
        now = time.monotonic()
        if self._count:
            self._last = (now, round(self._sum / self._count, 1))
            self._sum = self._count = 0
        return self._last[1] if self._last and now - self._last[0] < _SAMPLE_GAP_S and not self._garbled else glimpse
