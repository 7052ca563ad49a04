"""What a card's own files say. Reading most of them wakes it, so they are for a card that is awake."""

import os
import re
import time

from gputop.backends.base import Readings
from gputop.backends.drm import Card, entries
from gputop.backends.drm.files import Files, text

_GENERATIONS = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_LEVEL = re.compile(rb"^\s*(\w+):\s*(\d{1,9})\s*mhz *(\*?)", re.IGNORECASE | re.MULTILINE)
_LINK_LEVEL = re.compile(rb"(\d+\.\d)GT/s, x(\d+).*\*")
_ALL_IDLE_MS = 985  # of a second: the counter has whole milliseconds, and a window may be as short as 100
_THROTTLES = {"power_cap": ("pl1", "pl2", "pl4", "vr_tdc"), "thermal": ("thermal", "ratl", "vr_thermalert"),
              "hardware_slowdown": ("prochot",)}  # fmt: skip


class Rate:
    """How fast a running total grows, per second."""

    def __init__(self) -> None:
        self._last: tuple[float, float] | None = None

    def of(self, total: float | str) -> float | str:
        now, before = time.monotonic(), self._last
        self._last = None if isinstance(total, str) else (total, now)
        if isinstance(total, str):
            return total
        if before is None or now <= before[1]:
            return "warming_up"
        return (total - before[0]) / (now - before[1]) if total >= before[0] else "invalid"


class Sensors:
    """What hwmon offers alike for all vendors."""

    def __init__(self, card: Card, files: Files) -> None:
        self._card, self._files, self._number = card, files, files.number
        folders = [f"{card.device}/hwmon/{name}" for name in sorted(entries(f"{card.device}/hwmon"))]
        # i915 has more of them, named i915_gt0 and so on.
        named = (folder for folder in folders if text(f"{folder}/name") in (card.driver, ""))
        self._hwmon = hwmon = next(named, f"{card.device}/hwmon/none")
        inputs = sorted(name[:-6] for name in entries(hwmon) if re.fullmatch(r"temp\d+_input", name))
        labels = {text(f"{hwmon}/{name}_label") or name: f"{hwmon}/{name}" for name in inputs}
        self._core, self._memory = (
            next((labels[label] for label in wanted if label in labels), f"{hwmon}/none")
            for wanted in (("edge", "pkg", "junction", "temp1", "temp2"), ("mem", "vram"))
        )
        self._constants: dict[str, float | str] = {}

    def _constant(self, path: str, per: float = 1) -> float | str:
        if self._constants.get(path, "error") in ("error", "timeout"):
            self._constants[path] = self._number(path, per=per)
        return self._constants[path]

    def read(self, readings: Readings) -> None:
        readings.set("temperature.gpu_c", self._number(f"{self._core}_input", per=1000, digits=1))
        readings.set("temperature.memory_c", self._number(f"{self._memory}_input", per=1000, digits=1))
        readings.set("temperature.slowdown_c", self._constant(f"{self._core}_crit", per=1000))
        readings.set("fan_pct", self._fan())

    def _fan(self) -> float | str:
        """How hard it is driven. Where the firmware drives it that reads 0, and its speed has to tell."""
        duty = self._number(f"{self._hwmon}/pwm1")
        if not isinstance(duty, str) and duty:
            return round(duty / 2.55) if duty <= 255 else "invalid"
        speed, top = self._number(f"{self._hwmon}/fan1_input"), self._constant(f"{self._hwmon}/fan1_max")
        if isinstance(speed, str):
            return speed if isinstance(duty, str) else duty
        return round(speed / top * 100) if not isinstance(top, str) and top else "unsupported" if speed else 0

    def _link(self, port: str, readings: Readings) -> None:
        speed = self._files.read(f"{port}/current_link_speed")
        readings.set("pcie.generation", speed if isinstance(speed, str) else _generation(speed))
        width = self._number(f"{port}/current_link_width")
        readings.set("pcie.width", "unsupported" if width in (0, 255) else width)


def _generation(speed: bytes) -> int | str:
    found = re.match(rb"\d+(\.\d+)?", speed)  # or "Unknown"
    return _GENERATIONS.get(float(found[0]), "invalid") if found else "unsupported"


class AmdSensors(Sensors):
    def read(self, readings: Readings) -> None:
        super().read(readings)
        number, device, hwmon = self._number, self._card.device, self._hwmon
        readings.set("util_pct", number(f"{device}/gpu_busy_percent"))
        readings.set("memory_controller_pct", number(f"{device}/mem_busy_percent"))
        video = number(f"{device}/vcn_busy_percent")  # one engine does both
        readings.set("encoder_pct", video)
        readings.set("decoder_pct", video)
        used, total = number(f"{device}/mem_info_vram_used"), self._constant(f"{device}/mem_info_vram_total")
        readings.set("memory.used_bytes", used)
        readings.set("memory.total_bytes", total)
        free = used if isinstance(used, str) else total if isinstance(total, str) else total - used
        readings.set("memory.free_bytes", free)
        readings.set("memory.shared_bytes", number(f"{device}/mem_info_gtt_used"))
        readings.set("power.draw_w", number(f"{hwmon}/power1_average", f"{hwmon}/power1_input", per=1e6, digits=1))
        readings.set("power.limit_w", number(f"{hwmon}/power1_cap", per=1e6, digits=1) or "unsupported")
        self._clock("sm", f"{hwmon}/freq1_input", f"{device}/pp_dpm_sclk", readings)
        self._clock("memory", f"{hwmon}/freq2_input", f"{device}/pp_dpm_mclk", readings)
        # Since Vega the chip sits behind a switch on the card, so its own link is not the slot's.
        levels = self._files.read(f"{device}/pp_dpm_pcie")
        if isinstance(levels, bytes) and (level := _LINK_LEVEL.search(levels)):
            readings.set("pcie.generation", _generation(level[1]))
            readings.set("pcie.width", int(level[2]))
        else:
            self._link(device, readings)

    def _clock(self, name: str, sensor: str, table: str, readings: Readings) -> None:
        now = self._number(sensor, per=1e6)
        if isinstance(now, str) or self._constants.get(table, "error") in ("error", "timeout"):
            content = self._files.read(table)
            levels = [] if isinstance(content, str) else _LEVEL.findall(content)  # in no order
            reason = content if isinstance(content, str) else "invalid"
            self._constants[table] = max((int(mhz) for _, mhz, _ in levels), default=reason)
            if isinstance(now, str):
                now = next((int(mhz) for _, mhz, current in levels if current), now)
        readings.set(f"clocks.{name}_mhz", now)
        readings.set(f"clocks.{name}_max_mhz", self._constants[table])


class IntelSensors(Sensors):
    def __init__(self, card: Card, files: Files) -> None:
        super().__init__(card, files)
        self._joules, self._idle_ms = Rate(), Rate()
        if card.driver == "xe":
            gt = f"{card.device}/tile0/gt0"
            self._actual, self._top = f"{gt}/freq0/act_freq", f"{gt}/freq0/rp0_freq"
            self._idle, self._throttled = f"{gt}/gtidle/idle_residency_ms", f"{gt}/freq0/throttle/status"
            self._throttle = f"{gt}/freq0/throttle/reason_"
        else:
            gt = f"{card.path}/gt/gt0"
            self._actual, self._top = f"{card.path}/gt_act_freq_mhz", f"{card.path}/gt_RP0_freq_mhz"
            self._idle = f"{gt if os.path.isdir(gt) else card.path + '/power'}/rc6_residency_ms"
            self._throttle, self._throttled = f"{gt}/throttle_reason_", f"{gt}/throttle_reason_status"
        # An Arc's own link always reads 2.5 GT/s x1. The slot's is that of the card's switch, two levels up.
        self._port = os.path.dirname(os.path.dirname(os.path.realpath(card.device)))

    def read(self, readings: Readings) -> None:
        super().read(readings)
        number, hwmon = self._number, self._hwmon
        actual, top = number(self._actual), self._constant(self._top)
        readings.set("clocks.sm_mhz", actual)
        readings.set("clocks.sm_max_mhz", top)
        readings.set("clocks.limited_by", self._limits())
        watts = self._joules.of(self.energy())
        readings.set("power.draw_w", watts if isinstance(watts, str) else round(watts, 1) or "invalid")
        limits = (number(f"{hwmon}/power{n}_{kind}", per=1e6, digits=1) for n in "12" for kind in ("max", "cap"))
        readings.set("power.limit_w", next((each for each in limits if each not in (0, "unsupported")), "unsupported"))
        self._link(self._port, readings)
        # The time out of its idle state is more than the time at work. Some cards never enter that state, so a
        # counter that stands still means work only at a working clock.
        idle = self._idle_ms.of(number(self._idle))
        fast = not isinstance(actual, str) and not isinstance(top, str) and actual > top / 2
        if isinstance(idle, str):
            readings.set("util_pct", idle)
        elif idle or fast:
            readings.set("util_pct", 0.0 if idle > _ALL_IDLE_MS else round(100 - idle / 10, 1))

    def energy(self) -> float | str:
        """Joules, of the whole card where it tells, and else of the chip."""
        card = self._number(f"{self._hwmon}/energy1_input")
        total = card if card not in (0, "unsupported") else self._number(f"{self._hwmon}/energy2_input")
        return total if isinstance(total, str) else total / 1e6

    def _limits(self) -> tuple[str, ...] | str:
        if isinstance(throttled := self._number(self._throttled), str):
            return throttled
        causes = _THROTTLES.items() if throttled else ()
        return tuple(code for code, names in causes if any(self._number(self._throttle + each) == 1 for each in names))
