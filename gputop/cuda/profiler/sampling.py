"""Has the GPU take samples of its counters by itself, and adds them up."""

import ctypes
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from gputop.backends.nvml.counters.protocol import CounterWindow
from gputop.cuda.profiler import metrics
from gputop.cuda.profiler.library import Cupti, CuptiError, metric_members
from gputop.units import MIB

_BUFFER_BYTES = 4 * MIB  # it holds about 500 samples of an H100
_SAMPLES_AT_ONCE = 32
_IMAGE_IS_FULL = 1  # CUpti_PmSampling_DecodeStopReason
_USUAL_SYSCLK_HZ = 1.2e9
_WAIT_FOR_COUNTERS_S = 1.0  # a profiler that has just been ended takes a moment to let go
_POLL_S = 0.05
_TENSOR_HZ = "tensor_hz"


class Trigger(NamedTuple):
    mode: int
    """A CUpti_PmSampling_TriggerMode."""
    interval: int


def trigger_for(chip: str, period_s: float, wanted: str | None = None) -> Trigger:
    """Turing and GA100 have no timer. They count cycles of a clock that slows down when the GPU rests."""
    has_no_timer = chip.startswith("TU") or chip == "GA100"
    if wanted == "sysclk" or (has_no_timer and wanted != "time"):
        return Trigger(0, 2 ** round(math.log2(period_s * _USUAL_SYSCLK_HZ)))
    return Trigger(1, round(period_s * 1e9))


class Sampling:
    """It holds the GPU's counters until the process ends. Its methods raise CuptiError."""

    def __init__(
        self, cupti: Cupti, device: int, chip: str, recipes: Mapping[str, metrics.Recipe], trigger: Trigger
    ) -> None:
        self._cupti = cupti
        self._recipes = recipes
        names = metrics.metric_names(recipes)
        self._metrics = metric_members(names)
        self._configuration = metrics.configure(cupti, chip, names)
        self._sampler = _take_counters(cupti, device)
        image = self._configuration.image
        self._call(
            "PmSamplingSetConfig",
            config=ctypes.addressof(image),
            config_size=len(image),
            buffer_size=_BUFFER_BYTES,
            interval=trigger.interval,
            trigger=trigger.mode,
        )
        size = self._call("PmSamplingGetCounterDataSize", **self._metrics, most_samples=_SAMPLES_AT_ONCE).data_size
        self._data_image = ctypes.create_string_buffer(size)
        self._data = {"data": ctypes.addressof(self._data_image), "data_size": size}
        self._values = (ctypes.c_double * len(names))()
        self._sums: defaultdict[str, float] = defaultdict(float)
        """Of each reading times the length of its sample."""
        self.seconds = 0.0
        """How long the samples cover that have been added up."""
        self._call("PmSamplingStart")

    def collect(self) -> None:
        """Add up the samples that the GPU has completed."""
        more_to_come = True
        while more_to_come:
            self._call("PmSamplingCounterDataImageInitialize", **self._data)
            decoded = self._call("PmSamplingDecodeData", **self._data)
            if decoded.overflow:
                raise CuptiError("PmSamplingDecodeData", "OUT_OF_MEMORY")  # CUPTI has both ways of saying it
            for sample in range(self._cupti.call("PmSamplingGetCounterDataInfo", **self._data).completed):
                self._add(sample)
            more_to_come = decoded.stop_reason == _IMAGE_IS_FULL

    def end_window(self) -> CounterWindow:
        """The means of what has been added up since the last call."""
        if not self.seconds:
            return CounterWindow()
        means = {path: total / self.seconds for path, total in self._sums.items()}
        tensor_hz = means.pop(_TENSOR_HZ, None)
        window = CounterWindow(self.seconds, means, tensor_hz)
        self._sums.clear()
        self.seconds = 0.0
        return window

    def _add(self, sample: int) -> None:
        times = self._call("PmSamplingCounterDataGetSampleInfo", **self._data, sample=sample)
        seconds = (times.end_ns - times.start_ns) / 1e9
        if seconds <= 0:
            return
        self._cupti.call(
            "ProfilerHostEvaluateToGpuValues",
            host=self._configuration.host,
            **self._data,
            sample=sample,
            **self._metrics,
            values=ctypes.addressof(self._values),
        )
        readings = metrics.readings_from(self._recipes, self._values[:])
        sm_hz = readings.pop(metrics.SM_HZ, None)
        if sm_hz is not None and metrics.TENSOR in readings:  # sample by sample, since the clock moves with the work
            readings[_TENSOR_HZ] = sm_hz * readings[metrics.TENSOR] / 100
        for path, value in readings.items():
            self._sums[path] += value * seconds
        self.seconds += seconds

    def _call(self, function: str, **members: object) -> ctypes.Structure:
        struct: ctypes.Structure = self._cupti.call(function, sampler=self._sampler, **members)
        return struct


def _take_counters(cupti: Cupti, device: int) -> int:
    deadline = time.monotonic() + _WAIT_FOR_COUNTERS_S
    while True:
        try:
            return int(cupti.call("PmSamplingEnable", device=device).sampler)
        except CuptiError as error:
            if error.name != "HARDWARE_BUSY" or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_S)
