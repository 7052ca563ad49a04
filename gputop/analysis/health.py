"""Warnings about one GPU: slowdowns, faults, and a job that may hang."""

from collections import deque

from gputop import units
from gputop.analysis import thresholds as limit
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
        self._slowed_ago_s: dict[str, float] = {}
        self._spinning_s = 0.0
        self._usual_watts: float | None = None

    def update(self, gpu: Gpu, reading: Reading, timestamp: float) -> list[GpuWarning]:
        warnings = self._slowdowns(gpu, reading.seconds, timestamp)
        if hang := self._hang(reading):
            warnings.append(hang)
        if errors := gpu.ecc.uncorrected_errors:
            text = f"Its memory had {errors} uncorrected ECC error{'s' * (errors > 1)}: results may be wrong."
            warnings.append(GpuWarning("ecc_errors", text))
        return warnings

    def interrupt(self) -> None:
        self._spinning_s = 0.0

    def _slowdowns(self, gpu: Gpu, seconds: float, timestamp: float) -> list[GpuWarning]:
        causes = [cause for cause in SLOWDOWNS if cause in (gpu.clocks.limited_by or ())]
        if len(causes) > 1 and "hardware_slowdown" in causes:
            causes.remove("hardware_slowdown")  # the others say which kind it is
        for cause in self._slowed_ago_s:
            self._slowed_ago_s[cause] += seconds
        for cause in causes:
            if cause not in self._slowed_ago_s:
                self.events.append(Event(format_time(timestamp), "throttle", f"Slowed down by {CLOCK_LIMITS[cause]}."))
            self._slowed_ago_s[cause] = 0.0
        for cause in [cause for cause, ago in self._slowed_ago_s.items() if ago > limit.WARNING_LINGER_S]:
            del self._slowed_ago_s[cause]
            self.events.append(Event(format_time(timestamp), "throttle", f"The {cause.replace('_', ' ')} limit ended."))
        clock, celsius = gpu.clocks.sm_mhz, gpu.temperature.gpu_c
        state = (f" to {clock} MHz" if clock else "") + (f" at {celsius:.0f}°C" if celsius else "")
        return [GpuWarning(cause, f"Slowed down{state} by {CLOCK_LIMITS[cause]}.") for cause in self._slowed_ago_s]

    def _hang(self, now: Reading) -> GpuWarning | None:
        memory = now.memory_controller if now.dram is None else now.dram
        usual = self._usual_watts or now.watts
        spinning = (
            (now.util or 0) >= limit.HUNG_UTIL_PCT
            and memory is not None
            and max(memory, now.tensor or 0, now.video or 0) <= limit.HUNG_UNIT_PCT
            and max(now.pcie or 0, now.nvlink or 0) <= limit.HUNG_BYTES_PER_S
            and (not usual or now.watts is None or abs(now.watts / usual - 1) <= limit.HUNG_POWER_SWING)
        )
        self._spinning_s = self._spinning_s + now.seconds if spinning else 0.0
        # The usual draw follows slowly, so that warming up is no swing.
        self._usual_watts = usual * 0.9 + now.watts * 0.1 if spinning and usual and now.watts else now.watts
        if self._spinning_s < limit.HUNG_S:
            return None
        quiet = {"tensor": now.tensor, "memory": memory, "NVLink": now.nvlink, "PCIe": now.pcie}
        names = [name for name, value in quiet.items() if value is not None]
        listed = " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
        power = "" if now.watts is None else f" at a flat {now.watts:.0f} W"
        text = f"Possibly hung: busy for {units.duration(self._spinning_s)}{power}, with almost no {listed} traffic."
        return GpuWarning("possibly_hung", text)


def xid_warning(gpu: Gpu, timestamp: float) -> list[GpuWarning]:
    recent = gpu.events and timestamp - parse_time(gpu.events[-1].time) < limit.XID_WARNING_S
    return [GpuWarning("xid", gpu.events[-1].text)] if recent else []
