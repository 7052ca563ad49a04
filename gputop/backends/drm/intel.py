"""Reads the files that only Intel's cards have, and takes from the clients what those files don't tell."""

import os
import time
from typing import NamedTuple

from gputop.backends.drm import DrmCard
from gputop.backends.drm.clients import Client, MemoryHeld, total_memory
from gputop.backends.drm.files import Files
from gputop.backends.drm.sensors import IDLE_PCT, MICRO, Sensors, never_zero
from gputop.backends.readings import Readings
from gputop.model import GpuWarning, Unknown

_INTEGRATED_ADDRESS = "0000:00:02.0"
_ALL_IDLE_MS = 985  # of a second: the counter has whole milliseconds, and a window may be as short as 100
_POWER_LIMIT_FILES = ("power1_max", "power1_cap", "power2_max", "power2_cap")
_THROTTLE_REASONS = {
    "power_cap": ("pl1", "pl2", "pl4", "vr_tdc"),
    "thermal": ("thermal", "ratl", "vr_thermalert"),
    "hardware_slowdown": ("prochot",),
}
_UNEXPLAINED_AWAKE_PCT = 50.0  # awake for this long with idle clients, it works for a process that can't be seen
_WARN_OF_ESTIMATE_PCT = 25.0
_ESTIMATED = GpuWarning(
    "util_estimated",
    "No visible process explains its load, so that is the time it was awake: an upper bound.",
)


class _Paths(NamedTuple):
    """The files that xe and i915 keep in different places."""

    clock: str
    max_clock: str
    idle_ms: str
    is_throttled: str
    throttle_reason_prefix: str


def _paths_of(card: DrmCard) -> _Paths:
    if card.driver == "xe":
        gt = f"{card.device}/tile0/gt0"
        return _Paths(
            clock=f"{gt}/freq0/act_freq",
            max_clock=f"{gt}/freq0/rp0_freq",
            idle_ms=f"{gt}/gtidle/idle_residency_ms",
            is_throttled=f"{gt}/freq0/throttle/status",
            throttle_reason_prefix=f"{gt}/freq0/throttle/reason_",
        )
    gt = f"{card.path}/gt/gt0"
    idle_folder = gt if os.path.isdir(gt) else f"{card.path}/power"
    return _Paths(
        clock=f"{card.path}/gt_act_freq_mhz",
        max_clock=f"{card.path}/gt_RP0_freq_mhz",
        idle_ms=f"{idle_folder}/rc6_residency_ms",
        is_throttled=f"{gt}/throttle_reason_status",
        throttle_reason_prefix=f"{gt}/throttle_reason_",
    )


class _Rate:
    """How fast a running total grows, per second."""

    def __init__(self) -> None:
        self._total: float | Unknown = Unknown.WARMING_UP
        self._read_at = 0.0

    def update(self, total: float | Unknown) -> float | Unknown:
        now = time.monotonic()
        before = self._total
        seconds = now - self._read_at
        self._total = total
        self._read_at = now
        if isinstance(total, Unknown):
            return total
        if isinstance(before, Unknown) or seconds <= 0:
            return Unknown.WARMING_UP
        if total < before:
            return Unknown.INVALID
        return (total - before) / seconds


class IntelSensors(Sensors):
    def __init__(self, card: DrmCard, files: Files) -> None:
        super().__init__(card, files)
        self.is_unified = card.address == _INTEGRATED_ADDRESS
        self._paths = _paths_of(card)
        self._watts = _Rate()
        self._idle_ms_per_s = _Rate()
        # An Arc's own link always reads 2.5 GT/s x1. The slot's is that of the card's switch, two levels up.
        self._switch = os.path.dirname(os.path.dirname(os.path.realpath(card.device)))

    def read(self, readings: Readings) -> None:
        """As `util_pct` it sets the time awake, which `set_utilization` then improves on."""
        super().read(readings)
        mhz = self._files.number(self._paths.clock)
        max_mhz = never_zero(self._constant(self._paths.max_clock))
        readings.set("clocks.sm_mhz", mhz)
        readings.set("clocks.sm_max_mhz", max_mhz)
        readings.set("clocks.limited_by", self._clock_limits())
        readings.set("power.draw_w", self._power_draw())
        readings.set("power.limit_w", self._power_limit())
        self._read_link(self._switch, readings)
        readings.set("util_pct", self._awake_pct(mhz, max_mhz))

    def joules(self) -> float | Unknown:
        """Of the whole card where it tells, and else of the chip."""
        microjoules = self._files.number(f"{self._hwmon}/energy1_input")
        if microjoules in (0, Unknown.UNSUPPORTED):
            microjoules = never_zero(self._files.number(f"{self._hwmon}/energy2_input"))
        return microjoules if isinstance(microjoules, Unknown) else microjoules / MICRO

    def _power_draw(self) -> float | Unknown:
        watts = self._watts.update(self.joules())
        if isinstance(watts, Unknown):
            return watts
        watts = round(watts, 1)
        return Unknown.INVALID if watts == 0 else watts  # a counter that stands still is not 0 W

    def _power_limit(self) -> float | Unknown:
        for name in _POWER_LIMIT_FILES:
            watts = self._files.number(f"{self._hwmon}/{name}", per=MICRO, digits=1)
            if watts not in (0, Unknown.UNSUPPORTED):
                return watts
        return Unknown.UNSUPPORTED

    def _clock_limits(self) -> tuple[str, ...] | Unknown:
        is_throttled = self._files.number(self._paths.is_throttled)
        if isinstance(is_throttled, Unknown):
            return is_throttled
        if not is_throttled:
            return ()
        return tuple(code for code, reasons in _THROTTLE_REASONS.items() if self._is_any_set(reasons))

    def _is_any_set(self, reasons: tuple[str, ...]) -> bool:
        return any(self._files.number(self._paths.throttle_reason_prefix + reason) == 1 for reason in reasons)

    def _awake_pct(self, mhz: float | Unknown, max_mhz: float | Unknown) -> float | Unknown:
        """The time out of its idle state, which is more than the time at work."""
        idle_ms = self._idle_ms_per_s.update(self._files.number(self._paths.idle_ms))
        if isinstance(idle_ms, Unknown):
            return idle_ms
        # Some cards never enter that state, so a counter that stands still means work only at a working clock.
        if idle_ms == 0 and not _is_working_clock(mhz, max_mhz):
            return Unknown.UNSUPPORTED
        if idle_ms > _ALL_IDLE_MS:
            return 0.0
        idle_pct = idle_ms / 10
        return round(100 - idle_pct, 1)


def _is_working_clock(mhz: float | Unknown, max_mhz: float | Unknown) -> bool:
    if isinstance(mhz, Unknown) or isinstance(max_mhz, Unknown):
        return False
    return mhz > max_mhz / 2


def set_utilization(readings: Readings, clients_pct: float | Unknown, some_hidden: bool) -> tuple[GpuWarning, ...]:
    """Replace the time awake with the clients' load, unless the work is evidently that of a hidden process.

    Returns a warning where the time awake has to stand, and is high enough to mislead.
    """
    awake_pct = readings.values.get("util_pct")
    if awake_pct is None:
        readings.set("util_pct", _without_time_awake(readings, clients_pct, some_hidden))
        return ()
    if not isinstance(clients_pct, Unknown):
        is_hidden_work = some_hidden and clients_pct < IDLE_PCT and awake_pct >= _UNEXPLAINED_AWAKE_PCT
        if not is_hidden_work:
            readings.set("util_pct", clients_pct)
            return ()
    return (_ESTIMATED,) if awake_pct >= _WARN_OF_ESTIMATE_PCT else ()


def _without_time_awake(readings: Readings, clients_pct: float | Unknown, some_hidden: bool) -> float | Unknown:
    """The clients' load, or else the reason that says most."""
    if clients_pct is not Unknown.UNSUPPORTED:
        return clients_pct
    if readings.reasons.get("util_pct") is Unknown.WARMING_UP:
        return Unknown.WARMING_UP
    return Unknown.DENIED if some_hidden else Unknown.UNSUPPORTED


def set_memory(readings: Readings, clients: list[Client], some_hidden: bool, unified: bool) -> None:
    """The driver has no figure for the whole GPU. The sum over its clients is one only where all can be seen."""
    if some_hidden:
        memory = MemoryHeld(Unknown.DENIED, Unknown.DENIED)
    else:
        memory = total_memory(clients, otherwise=Unknown.UNSUPPORTED)
    readings.set("memory.shared_bytes", memory.host_bytes)
    if not unified:
        readings.set("memory.used_bytes", memory.own_bytes)
    readings.set("memory.unattributed_bytes", Unknown.UNSUPPORTED)
