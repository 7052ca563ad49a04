"""GPM, the hardware counters of Hopper and newer: what the SMs, pipes and links really did."""

import ctypes
import struct
import time

from gputop.backends.base import Readings
from gputop.backends.nvml.library import Asker, nv, raw, reason_for

_METRICS = {
    1: "activity.kernel_pct", 2: "activity.sm_pct", 3: "activity.occupancy_pct", 4: "activity.integer_pct",
    5: "activity.tensor_pct", 10: "activity.dram_pct", 11: "activity.fp64_pct", 12: "activity.fp32_pct",
    13: "activity.fp16_pct", 20: "pcie.tx_bytes_per_s", 21: "pcie.rx_bytes_per_s",
    60: "nvlink.rx_bytes_per_s", 61: "nvlink.tx_bytes_per_s",
}  # fmt: skip
_HEADER = struct.Struct("@IIPP")
_METRIC = struct.Struct("@IidPPP")
_ROOM = 1024  # the driver's struct ends in an array that has grown with each release
MIN_WINDOW_S = 0.101  # a shorter window gives SUCCESS with zeros
_LONGEST_BACKOFF_S = 60.0


class Counters:
    """The counters of one GPU, or of one MIG instance on it."""

    def __init__(self, ask: Asker, instance: int | None = None) -> None:
        self._ask, self._instance = ask, instance
        self._samples: list[ctypes.c_void_p] = []
        self._request = ctypes.create_string_buffer(_HEADER.size + _METRIC.size * _ROOM)
        self._sampled_at: float | None = None
        self._backoff_s = 0.0
        self._resting_until, self._reason = 0.0, "warming_up"

    def _sample(self, handle: object) -> float:
        while len(self._samples) < 2:
            sample = ctypes.c_void_p()
            raw("nvmlGpmSampleAlloc", ctypes.byref(sample))
            self._samples.insert(0, sample)
        self._samples.reverse()
        if self._instance is None:
            raw("nvmlGpmSampleGet", handle, self._samples[1])
        else:
            raw("nvmlGpmMigSampleGet", handle, self._instance, self._samples[1])
        return time.monotonic()

    def _metrics(self, nvlink: bool) -> list[tuple[int, int, float]]:
        wanted = list(_METRICS)[: None if nvlink else -2]  # links that don't exist would read 0
        _HEADER.pack_into(self._request, 0, 1, len(wanted), self._samples[0].value, self._samples[1].value)
        for position, metric in enumerate(wanted):
            _METRIC.pack_into(self._request, _HEADER.size + position * _METRIC.size, metric, 0, 0.0, 0, 0, 0)
        raw("nvmlGpmMetricsGet", self._request)
        answers = memoryview(self._request)[_HEADER.size : _HEADER.size + _METRIC.size * len(wanted)]
        return [answer[:3] for answer in _METRIC.iter_unpack(answers)]

    def _fail(self, reason: str) -> None:
        """Some GPUs claim support and then fail every time, slowly."""
        self._sampled_at, self._reason = None, reason
        self._resting_until = time.monotonic() + self._backoff_s
        self._backoff_s = min(self._backoff_s * 2 + 1, _LONGEST_BACKOFF_S)

    def adopt(self, sample: ctypes.c_void_p, taken_at: float) -> None:
        """Go on from a window that is open already."""
        self._samples, self._sampled_at = [sample], taken_at

    def begin(self, handle: object) -> None:
        """Open a window."""
        if time.monotonic() < self._resting_until:
            return
        if self._ask("gpm support", lambda: nv.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice, 300) == 0:
            self._reason = "unsupported"
        elif isinstance(moment := self._ask("gpm sample", lambda: self._sample(handle)), str):
            self._fail(moment)
        else:
            self._sampled_at = moment
            self._reason = self._reason if self._backoff_s else "warming_up"

    def read(self, handle: object, readings: Readings, nvlink: bool = False) -> None:
        """Close the window, which opens the next."""
        opened = self._sampled_at
        if opened is not None:
            time.sleep(max(opened + MIN_WINDOW_S - time.monotonic(), 0))
            self._sampled_at = None
        self.begin(handle)
        if opened is not None and self._sampled_at is not None:
            window_s = self._sampled_at - opened
            if not isinstance(answers := self._ask("gpm metrics", lambda: self._metrics(nvlink)), str):
                self._backoff_s = 0.0
                readings.set("activity.window_s", round(window_s, 3))
                for metric, code, value in answers:
                    readings.set(_METRICS[metric], reason_for(code) if code else _converted(_METRICS[metric], value))
                return
            self._fail(answers)
        readings.set("activity", self._reason)

    def free(self) -> None:
        while self._samples:
            self._ask("gpm free", lambda: raw("nvmlGpmSampleFree", self._samples.pop()))


def _converted(path: str, value: float) -> float:
    if path.endswith("_pct"):
        return 100.0 if 100 < value < 100.5 else round(value, 1)  # the counters and their clock are read apart
    return round(value * 2**20) if 0 <= value < 1e12 else value
