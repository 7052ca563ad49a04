"""Warnings about one GPU: slowdowns, faults, and a job that may hang."""

from collections import deque

from gputop.analysis import thresholds as limit
from gputop.analysis.hang import HangTracker
from gputop.analysis.reading import Reading
from gputop.model import Event, Gpu, GpuWarning, format_time, parse_time

CLOCK_LIMITS = {
    "power_cap": "the power limit, which is normal under full load",
    "thermal": "heat (check the airflow)",
    "hardware_slowdown": "the hardware's protection against heat or a power fault",
    "power_brake": "the power supply's brake",
    "clock_setting": "a clock setting",
    "sync_boost": "keeping step with other GPUs",
}
SLOWDOWNS = ("thermal", "power_brake", "hardware_slowdown")
_EVENTS_KEPT = 10


class HealthTracker:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self._slowed: dict[str, tuple[float, GpuWarning]] = {}
        """By cause: how long ago it was last seen, and the warning with the readings of that moment."""
        self._hang = HangTracker()

    def update(self, gpu: Gpu, reading: Reading, timestamp: float) -> list[GpuWarning]:
        warnings = self._slowdowns(gpu, reading.seconds, timestamp)
        if hang := self._hang.update(reading):
            warnings.append(hang)
        if errors := gpu.ecc.uncorrected_errors:
            text = f"Its memory had {errors} uncorrected ECC error{'s' * (errors > 1)}: results may be wrong."
            warnings.append(GpuWarning("ecc_errors", text))
        return warnings

    def interrupt(self) -> None:
        self._hang = HangTracker()

    def _slowdowns(self, gpu: Gpu, seconds: float, timestamp: float) -> list[GpuWarning]:
        causes = [cause for cause in SLOWDOWNS if cause in (gpu.clocks.limited_by or ())]
        if len(causes) > 1 and "hardware_slowdown" in causes:
            causes.remove("hardware_slowdown")  # the others say which kind it is
        clock, celsius = gpu.clocks.sm_mhz, gpu.temperature.gpu_c
        state = (f" to {clock} MHz" if clock else "") + (f" at {celsius:.0f}°C" if celsius else "")
        for cause, (ago_s, warning) in list(self._slowed.items()):
            self._slowed[cause] = (ago_s + seconds, warning)
            if ago_s + seconds > limit.WARNING_LINGER_S and cause not in causes:
                del self._slowed[cause]
                self._log(timestamp, f"The {cause.replace('_', ' ')} limit ended.")
        for cause in causes:
            if cause not in self._slowed:
                self._log(timestamp, f"Slowed down by {CLOCK_LIMITS[cause]}.")
            self._slowed[cause] = (0.0, GpuWarning(cause, f"Slowed down{state} by {CLOCK_LIMITS[cause]}."))
        return [warning for _, warning in self._slowed.values()]

    def _log(self, timestamp: float, text: str) -> None:
        self.events.append(Event(format_time(timestamp), "throttle", text))


def xid_warning(gpu: Gpu, timestamp: float) -> list[GpuWarning]:
    recent = gpu.events and timestamp - parse_time(gpu.events[-1].time) < limit.XID_WARNING_S
    return [GpuWarning("xid", gpu.events[-1].text)] if recent else []
