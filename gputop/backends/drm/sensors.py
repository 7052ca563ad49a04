"""Reads the files that AMD and Intel cards have alike. Most of them wake a card, so they are for one that is awake."""

import re

from gputop.backends.drm import DrmCard, entries
from gputop.backends.drm.files import Files, text
from gputop.backends.readings import Readings
from gputop.model import Unknown

# hwmon counts in thousandths of a degree, and in millionths of a watt or joule.
MILLI = 1000
MICRO = 1e6

IDLE_PCT = 1.0
"""A load below this counts as none."""

# The labels of temperature sensors, best first. A sensor without a label goes by its file's name.
_CHIP_LABELS = ("edge", "pkg", "junction", "temp1", "temp2")
_MEMORY_LABELS = ("mem", "vram")
_FULL_DUTY = 255
_GENERATION_BY_GT_PER_S = {2.5: 1, 5.0: 2, 8.0: 3, 16.0: 4, 32.0: 5, 64.0: 6}
_NO_LINK_WIDTHS = (0, 255)


class Sensors:
    """Temperatures and the fan. Each vendor's subclass adds the rest."""

    is_unified: bool
    """Whether the GPU is integrated, and so works in the host's memory."""

    def __init__(self, card: DrmCard, files: Files) -> None:
        self._card = card
        self._files = files
        self._hwmon = _find_hwmon(card)
        sensors = _temperature_sensors(self._hwmon)
        self._chip_sensor = self._first_sensor(sensors, _CHIP_LABELS)
        self._memory_sensor = self._first_sensor(sensors, _MEMORY_LABELS)
        self._constants: dict[str, float | Unknown] = {}
        """By the file's path."""

    def read(self, readings: Readings) -> None:
        for path, sensor in (("temperature.gpu_c", self._chip_sensor), ("temperature.memory_c", self._memory_sensor)):
            readings.set(path, never_zero(self._files.number(f"{sensor}_input", per=MILLI, digits=1)))
        readings.set("temperature.slowdown_c", never_zero(self._constant(f"{self._chip_sensor}_crit", per=MILLI)))
        readings.set("fan_pct", self._fan_pct())

    def joules(self) -> float | Unknown:
        """The running total of energy."""
        return Unknown.UNSUPPORTED

    def _first_sensor(self, sensors: dict[str, str], labels: tuple[str, ...]) -> str:
        """Without one, a path that doesn't exist, and so reads as unsupported."""
        for label in labels:
            if label in sensors:
                return sensors[label]
        return f"{self._hwmon}/none"

    def _is_settled(self, path: str) -> bool:
        """Whether a constant has been read, or has failed for good."""
        return path in self._constants and self._constants[path] not in (Unknown.ERROR, Unknown.TIMEOUT)

    def _constant(self, path: str, per: float = 1) -> float | Unknown:
        if not self._is_settled(path):
            self._constants[path] = self._files.number(path, per=per)
        return self._constants[path]

    def _fan_pct(self) -> float | Unknown:
        """How hard it is driven. Where the firmware drives it that reads 0, and its speed has to tell."""
        duty = self._files.number(f"{self._hwmon}/pwm1")
        if not isinstance(duty, Unknown) and duty != 0:
            return round(duty / _FULL_DUTY * 100) if duty <= _FULL_DUTY else Unknown.INVALID
        rpm = self._files.number(f"{self._hwmon}/fan1_input")
        max_rpm = self._constant(f"{self._hwmon}/fan1_max")
        if isinstance(rpm, Unknown):
            return rpm
        if max_rpm == 0:  # a card without a fan may still have a fan's files
            return Unknown.UNSUPPORTED
        if isinstance(max_rpm, Unknown):
            return 0 if rpm == 0 else Unknown.UNSUPPORTED
        return round(rpm / max_rpm * 100)

    def _read_link(self, pci_device: str, readings: Readings) -> None:
        readings.set("pcie.generation", pcie_generation(self._files.read(f"{pci_device}/current_link_speed")))
        width = self._files.number(f"{pci_device}/current_link_width")
        readings.set("pcie.width", Unknown.UNSUPPORTED if width in _NO_LINK_WIDTHS else width)


def never_zero(value: float | Unknown) -> float | Unknown:
    """For what can't be 0 on a card that is awake. Drivers give 0 where the firmware has no such figure."""
    return Unknown.UNSUPPORTED if value == 0 else value


def pcie_generation(speed: bytes | Unknown) -> int | Unknown:
    """From a link's speed, such as `16.0 GT/s PCIe` or `Unknown`."""
    if isinstance(speed, Unknown):
        return speed
    match = re.match(rb"\d+(\.\d+)?", speed)
    if not match:
        return Unknown.UNSUPPORTED
    return _GENERATION_BY_GT_PER_S.get(float(match[0]), Unknown.INVALID)


def _find_hwmon(card: DrmCard) -> str:
    """Without one, a path that doesn't exist."""
    parent = f"{card.device}/hwmon"
    for name in sorted(entries(parent)):
        if text(f"{parent}/{name}/name") in (card.driver, ""):  # i915 has more of them, named i915_gt0 and so on
            return f"{parent}/{name}"
    return f"{parent}/none"


def _temperature_sensors(hwmon: str) -> dict[str, str]:
    """By label, what the paths of a sensor's files start with."""
    names = [file.removesuffix("_input") for file in entries(hwmon) if re.fullmatch(r"temp\d+_input", file)]
    sensors = {}
    for name in sorted(names):
        label = text(f"{hwmon}/{name}_label") or name
        sensors[label] = f"{hwmon}/{name}"
    return sensors
