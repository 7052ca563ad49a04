"""What slows a GPU down: heat or a power fault, a stuck clock, a slow PCIe link, and a very low power limit."""

import math
from collections import defaultdict, deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gputop.analysis import thresholds
from gputop.analysis.holders import Holder
from gputop.analysis.levels import clock_crawls, lasts
from gputop.analysis.timeline import EventAges, Moment
from gputop.analysis.verdicts.evidence import Evidence
from gputop.analysis.warnings.detector import Detector, GpuTick, HostTick, Warnings
from gputop.analysis.warnings.links import degraded_pcie
from gputop.catalog.codes import CLOCK_LIMITS
from gputop.model import Event, Gpu, GpuWarning, format_time

SLOWDOWNS = ("thermal", "power_brake", "hardware_slowdown")
"""The values of `clocks.limited_by` that are faults. Each is also the code of its warning."""
_EVENTS_KEPT = 10


# --- The driver gives the reason


class SlowdownDetector(Detector):
    """It also adds each start and end to the GPU's events."""

    backfills = False

    def __init__(self) -> None:
        self._logs: defaultdict[int, _SlowdownLog] = defaultdict(_SlowdownLog)

    def update(self, tick: HostTick) -> Warnings:
        for gpu in tick.gpus:
            log = self._logs[gpu.index]
            if gpu.status == "ok":
                yield from ((gpu, warning) for warning in log.update(gpu, tick.moment))
            if events := (*gpu.events, *log.events):
                ages_s = log.ages.update(events, tick.moment)
                tick.amend(replace(gpu, events=tuple(sorted(events, key=ages_s.__getitem__, reverse=True))))


class _Slowdown(NamedTuple):
    """As of the moment when it was last seen."""

    warning: GpuWarning
    elapsed_s: float


class _SlowdownLog:
    def __init__(self) -> None:
        self.events: deque[Event] = deque(maxlen=_EVENTS_KEPT)
        self.ages = EventAges()
        self._slowdowns: dict[str, _Slowdown] = {}

    def update(self, gpu: Gpu, moment: Moment) -> list[GpuWarning]:
        causes = _causes(gpu)
        for cause, slowdown in list(self._slowdowns.items()):
            if cause not in causes and moment.elapsed_s - slowdown.elapsed_s > thresholds.WARNING_LINGER_S:
                del self._slowdowns[cause]
                self._log(moment, f"The {cause.replace('_', ' ')} limit ended.")
        for cause in causes:
            if cause not in self._slowdowns:
                self._log(moment, f"Slowed down by {CLOCK_LIMITS[cause]}.")
            self._slowdowns[cause] = _Slowdown(_warning(gpu, cause), moment.elapsed_s)
        return [slowdown.warning for slowdown in self._slowdowns.values()]

    def _log(self, moment: Moment, text: str) -> None:
        self.events.append(Event(format_time(moment.timestamp), "throttle", text))


def _causes(gpu: Gpu) -> list[str]:
    causes = [cause for cause in SLOWDOWNS if cause in (gpu.clocks.limited_by or ())]
    if len(causes) > 1 and "hardware_slowdown" in causes:
        causes.remove("hardware_slowdown")  # the others say which kind of hardware slowdown it is
    return causes


def _warning(gpu: Gpu, cause: str) -> GpuWarning:
    text = "Slowed down"
    if gpu.clocks.sm_mhz:
        text += f" to {gpu.clocks.sm_mhz} MHz"
    if gpu.temperature.gpu_c:
        text += f" at {gpu.temperature.gpu_c:.0f}°C"
    return GpuWarning(cause, f"{text} by {CLOCK_LIMITS[cause]}.")


# --- It shows only while the GPU works


class LoadFaultDetector(Detector):
    backfills = False

    def __init__(self) -> None:
        self._faults: dict[int, list[_LoadFault]] = {}

    def update(self, tick: HostTick) -> Warnings:
        for each in tick.answering:
            if each.is_first:
                self._faults[each.gpu.index] = [
                    _LoadFault("clock_stuck", _stuck_clock, _needs_its_clock, thresholds.STUCK_CLOCK_S),
                    _LoadFault("pcie_degraded", degraded_pcie, _needs_its_link, thresholds.SLOW_LINK_S, adds_up=True),
                    _LoadFault("power_limit_low", _low_power_limit, _needs_more_power, after_s=0.0),
                ]
            for fault in self._faults[each.gpu.index]:
                if each.seconds:
                    fault.update(each)
                if fault.warning:
                    yield each.gpu, fault.warning


class _LoadFault:
    """Its warning begins once it has shown for `after_s`, and outlasts short pauses of the load."""

    def __init__(
        self,
        code: str,
        describe: Callable[[Gpu], str | None],
        is_loaded: Callable[[Gpu, Evidence], bool],
        after_s: float,
        adds_up: bool = False,
    ) -> None:
        """`describe` gives a sentence if the readings would be a fault under load.

        With `adds_up`, the time before a short pause counts too.
        """
        self.warning: GpuWarning | None = None
        self._code = code
        self._describe = describe
        self._is_loaded = is_loaded
        self._after_s = after_s
        self._adds_up = adds_up
        self._shown_s = math.inf  # a load that was there before gputop has had its time
        self._unloaded_s = 0.0

    def update(self, tick: GpuTick) -> None:
        text = self._describe(tick.gpu)
        if text is None:
            self._shown_s = 0.0
            self.warning = None
        elif self._is_loaded(tick.gpu, tick.evidence):
            self._shown_s += tick.seconds
            self._unloaded_s = 0.0
            if self.warning or not self._after_s or lasts(self._shown_s, max(self._after_s, 2 * tick.seconds)):
                self.warning = GpuWarning(self._code, text)
        else:
            self._unloaded_s += tick.seconds
            if not self._adds_up or self._shown_s == math.inf:
                self._shown_s = 0.0
            if self._unloaded_s > thresholds.WARNING_LINGER_S:
                self._shown_s = 0.0
                self.warning = None


def _needs_its_clock(_gpu: Gpu, evidence: Evidence) -> bool:
    return evidence.is_under_load


def _needs_more_power(gpu: Gpu, evidence: Evidence) -> bool:
    """Drivers give the power cap as a reason for cards at rest too."""
    return "power_cap" in (gpu.clocks.limited_by or ()) and not evidence.is_at_rest


def _needs_its_link(gpu: Gpu, evidence: Evidence) -> bool:
    """The link saves power in the same states as the clocks do."""
    memory_mhz, most_mhz = gpu.clocks.memory_mhz, gpu.clocks.memory_max_mhz
    memory_rests = memory_mhz and most_mhz and memory_mhz < most_mhz * thresholds.WORKING_MEMORY_CLOCK_SHARE
    if memory_rests or evidence.levels.clock_crawls:
        return False
    is_a_job = evidence.workload.holder is not Holder.DESKTOP
    return evidence.is_under_load or (is_a_job and (evidence.levels.util_pct or 0) >= thresholds.LINK_LOAD_PCT)


def _stuck_clock(gpu: Gpu) -> str | None:
    if not clock_crawls(gpu.clocks.sm_mhz, gpu.clocks.sm_max_mhz) or gpu.clocks.limited_by:
        return None
    if any(warning.code == "util_estimated" for warning in gpu.warnings):
        return None  # so the load is only a guess
    clock = f"{gpu.clocks.sm_mhz} of {gpu.clocks.sm_max_mhz} MHz"
    return f"Its clock stays at {clock} under load, and the driver gives no reason."


def _low_power_limit(gpu: Gpu) -> str | None:
    """A laptop lowers its limit on battery."""
    limit_w, default_w = gpu.power.limit_w, gpu.power.default_limit_w
    if not limit_w or not default_w or limit_w / default_w > thresholds.LOW_LIMIT_SHARE or gpu.power.on_battery:
        return None
    return f"Its power limit of {limit_w:.0f} W, against a default of {default_w:.0f} W, holds its clocks down."
