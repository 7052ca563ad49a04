"""Works out utilization as a mean over the interval, from the samples that the driver keeps.

NVML's plain call is a point sample: a job that is steadily 25% busy reads 0, 68, 34, 0.
"""

import math
import time
from itertools import pairwise

from gputop.backends.nvml.calls import UTILIZATION_PCT, Caller, DriverSample, fetch_samples
from gputop.backends.nvml.library import nv
from gputop.backends.readings import Readings
from gputop.model import Unknown

_FIRST_WINDOW_S = 2.0
_SAMPLE_GAP_S = 0.5  # the driver takes 5 or 6 a second, so a shorter interval may see none
_WORKING_PCT = 20
_MIN_WORKING_SAMPLES = 5  # a second of work, rather than a context being made
_MIN_BURSTS = 2  # or less, if it comes in bursts, as it does when a job is badly starved
_BETWEEN_BURSTS_S = 1.0
_FULL_LOAD_PCT = 96


class Utilization:
    def __init__(self, caller: Caller) -> None:
        self.rested_s: float | None = None
        """How long before the first reading the GPU last worked, if the driver's samples reach back to that."""
        self._caller = caller
        self._started_at = time.monotonic()
        self._point_sample: int | Unknown = Unknown.WARMING_UP
        self._newest_us = 0
        """The time up to which samples have been used. It is 0 before the first ones."""
        self._sum = 0
        self._count = 0
        self._garbled = False
        self._mean = 0.0
        self._mean_at = -math.inf

    def take_point_sample(self, handle: object, readings: Readings) -> None:
        """The plain call, for `read` to fall back on. It also gives the memory controller's load."""
        rates = self._caller.call("utilization", lambda: nv.nvmlDeviceGetUtilizationRates(handle))
        if isinstance(rates, Unknown):
            self._point_sample = rates
            readings.set("memory_controller_pct", rates)
        else:
            self._point_sample = int(rates.gpu)
            readings.set("memory_controller_pct", rates.memory)

    def read(self, handle: object, kernel_pct: float | None) -> float | Unknown:
        """The mean since the last read, or the point sample where the driver keeps no samples."""
        if kernel_pct is not None and self._is_fully_loaded(kernel_pct):
            self._newest_us = _wall_clock_us()
            self._end_interval(kernel_pct)
            return kernel_pct
        self.collect(handle)
        if self._count:
            self._end_interval(round(self._sum / self._count, 1))
        if self._garbled or time.monotonic() - self._mean_at >= _SAMPLE_GAP_S:
            return self._point_sample
        return self._mean

    def collect(self, handle: object) -> None:
        """Add the driver's new samples to the interval."""
        samples = self._caller.call("samples", lambda: self._fetch(handle))
        if isinstance(samples, Unknown) or not samples:
            return
        newest_us = samples[-1].time_us
        if not self._newest_us:  # the first ones reach back to before gputop started
            self.rested_s = _seconds_since_work(samples)
            window_s = max(_FIRST_WINDOW_S, time.monotonic() - self._started_at)
            samples = [sample for sample in samples if sample.time_us > newest_us - window_s * 1e6]
        self._newest_us = newest_us
        percents = [sample.value for sample in samples if sample.value <= 100]
        self._garbled = not percents
        self._sum += sum(percents)
        self._count += len(percents)

    def _is_fully_loaded(self, kernel_pct: float) -> bool:
        """Utilization lies between the time in kernels and 100%. Where those meet, the expensive call can be saved."""
        if not self._newest_us or isinstance(self._point_sample, Unknown):
            return False
        return kernel_pct >= _FULL_LOAD_PCT and _FULL_LOAD_PCT <= self._point_sample <= 100

    def _end_interval(self, mean: float) -> None:
        self._mean = mean
        self._mean_at = time.monotonic()
        self._sum = 0
        self._count = 0

    def _fetch(self, handle: object) -> list[DriverSample]:
        """The new samples, oldest first."""
        # Asking from a time that a step of the clock has left in the future would find nothing.
        return fetch_samples(handle, UTILIZATION_PCT, since_us=min(self._newest_us, _wall_clock_us()))


def _seconds_since_work(samples: list[DriverSample]) -> float | None:
    working = [sample for sample in samples if _WORKING_PCT <= sample.value <= 100]
    gaps_s = [(later.time_us - earlier.time_us) / 1e6 for earlier, later in pairwise(working)]
    keeps_coming_back = sum(gap_s >= _BETWEEN_BURSTS_S for gap_s in gaps_s) >= _MIN_BURSTS - 1
    if len(working) < _MIN_WORKING_SAMPLES and not keeps_coming_back:
        return None
    return (samples[-1].time_us - working[-1].time_us) / 1e6


def _wall_clock_us() -> int:
    return time.time_ns() // 1000
