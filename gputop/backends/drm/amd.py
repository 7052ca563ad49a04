"""Reads the files that only AMD's cards have."""

import re
from typing import NamedTuple

from gputop.backends.drm import DrmCard
from gputop.backends.drm.files import Files, text
from gputop.backends.drm.sensors import MICRO, Sensors, never_zero, pcie_generation
from gputop.backends.readings import Readings, sum_of
from gputop.model import Unknown

_HZ_PER_MHZ = 1e6
_SURELY_RUNNING_PCT = 50  # below this load, a look at the clock may well catch the core switched off
# A pp_dpm_* file has a line for each level, in no order, and a star on the current one.
_CLOCK_LEVEL = re.compile(rb"^\s*\w+:\s*(\d{1,9})\s*mhz *(\*?)", re.IGNORECASE | re.MULTILINE)
_CURRENT_LINK_LEVEL = re.compile(rb"(?P<speed>\d+\.\d)GT/s, x(?P<width>\d+).*\*")


class _ClockLevels(NamedTuple):
    highest_mhz: int | Unknown
    current_mhz: int | None


class AmdSensors(Sensors):
    def __init__(self, card: DrmCard, files: Files) -> None:
        super().__init__(card, files)
        # Only APUs have a northbridge's voltage. The MI300A lacks that too, but it has GTT and no VRAM at all.
        has_gtt = bool(text(f"{card.device}/mem_info_gtt_total"))
        self._has_only_gtt = has_gtt and files.number(f"{card.device}/mem_info_vram_total") in (0, Unknown.UNSUPPORTED)
        self.is_unified = self._has_only_gtt or text(f"{self._hwmon}/in1_label") == "vddnb"

    def read(self, readings: Readings) -> None:
        super().read(readings)
        self._read_loads(readings)
        self._read_memory(readings)
        self._read_power(readings)
        is_running = readings.values.get("util_pct", 0) >= _SURELY_RUNNING_PCT
        self._read_clock("sm", "freq1_input", "pp_dpm_sclk", readings, may_stop=not is_running)
        self._read_clock("memory", "freq2_input", "pp_dpm_mclk", readings, may_stop=False)
        self._read_slot_link(readings)

    def _read_loads(self, readings: Readings) -> None:
        device = self._card.device
        readings.set("util_pct", self._files.number(f"{device}/gpu_busy_percent"))
        readings.set("memory_controller_pct", self._files.number(f"{device}/mem_busy_percent"))
        video_pct = self._files.number(f"{device}/vcn_busy_percent")  # one engine does both
        readings.set("encoder_pct", video_pct)
        readings.set("decoder_pct", video_pct)

    def _read_memory(self, readings: Readings) -> None:
        device = self._card.device
        used = self._files.number(f"{device}/mem_info_vram_used")
        total = self._constant(f"{device}/mem_info_vram_total")
        gtt_used = self._files.number(f"{device}/mem_info_gtt_used")
        if self._has_only_gtt:
            used = total = 0
        if self.is_unified:  # its VRAM is a piece of system RAM, and the driver goes on in the GTT when that is full
            used = sum_of(used, gtt_used)
            total = sum_of(total, self._constant(f"{device}/mem_info_gtt_total"))
        readings.set_memory(used, total)
        readings.set("memory.shared_bytes", gtt_used)

    def _read_power(self, readings: Readings) -> None:
        average, now = f"{self._hwmon}/power1_average", f"{self._hwmon}/power1_input"
        draw = self._files.number(average, now, per=MICRO, digits=1)
        if draw == 0:
            draw = self._files.number(now, per=MICRO, digits=1)
        readings.set("power.draw_w", never_zero(draw))
        limit = self._files.number(f"{self._hwmon}/power1_cap", per=MICRO, digits=1)
        readings.set("power.limit_w", never_zero(limit))
        if not isinstance(highest_uw := self._constant(f"{self._hwmon}/power1_cap_max"), Unknown):
            readings.highest_power_limit_w = highest_uw / MICRO

    def _read_clock(self, name: str, sensor_file: str, table_file: str, readings: Readings, may_stop: bool) -> None:
        """The table of levels is read once for the maximum, and on every tick only where the sensor gives nothing."""
        table = f"{self._card.device}/{table_file}"
        mhz = self._files.number(f"{self._hwmon}/{sensor_file}", per=_HZ_PER_MHZ)
        if not may_stop:
            mhz = never_zero(mhz)
        if isinstance(mhz, Unknown) or not self._is_settled(table):
            levels = _parse_levels(self._files.read(table))
            self._constants[table] = never_zero(levels.highest_mhz)
            if isinstance(mhz, Unknown) and levels.current_mhz is not None:
                mhz = levels.current_mhz if may_stop else never_zero(levels.current_mhz)
        readings.set(f"clocks.{name}_mhz", mhz)
        readings.set(f"clocks.{name}_max_mhz", self._constants[table])

    def _read_slot_link(self, readings: Readings) -> None:
        """Since Vega the chip sits behind a switch on the card, so its own link is not the slot's."""
        table = self._files.read(f"{self._card.device}/pp_dpm_pcie")
        level = None if isinstance(table, Unknown) else _CURRENT_LINK_LEVEL.search(table)
        if level:
            readings.set("pcie.generation", pcie_generation(level["speed"]))
            readings.set("pcie.width", int(level["width"]))
        else:
            self._read_link(self._card.device, readings)


def _parse_levels(table: bytes | Unknown) -> _ClockLevels:
    if isinstance(table, Unknown):
        return _ClockLevels(table, None)
    levels = _CLOCK_LEVEL.findall(table)
    if not levels:
        return _ClockLevels(Unknown.INVALID, None)
    starred = (int(mhz) for mhz, star in levels if star)
    return _ClockLevels(highest_mhz=max(int(mhz) for mhz, _star in levels), current_mhz=next(starred, None))
