"""Puts one AMD or Intel GPU's readings together from its sensors and its clients, without keeping it awake."""

import re
import time
from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from gputop.backends.device import ASLEEP_STATES, Device, blank, lost, made_up_uuid
from gputop.backends.drm import VENDORS, DrmCard, cards, entries, intel, proc_root, sysfs_root
from gputop.backends.drm.amd import AmdSensors
from gputop.backends.drm.clients import Client, Clients, Loads, busiest, total_loads
from gputop.backends.drm.files import Files, text
from gputop.backends.drm.open_files import OpenFiles
from gputop.backends.drm.processes import Rocm, processes_of
from gputop.backends.drm.sensors import IDLE_PCT, Sensors
from gputop.backends.readings import Readings
from gputop.model import Gpu, GpuWarning, Process, Unknown
from gputop.text import storable

_VIDEO_ENGINES = {
    "encoder_pct": ("enc", "enc_1", "video", "vcs"),
    "decoder_pct": ("dec", "jpeg", "video", "vcs"),
}
_FIRST_WINDOW_S = 0.1

_IDLE_BEFORE_PAUSE_S = 3.0
_PAUSE_MARGIN_S = 1.5
_BETWEEN_PAUSES_S = 60.0
_LONGEST_COUNTDOWN_MS = 15_000

AMDGPU_IDS = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
PCI_IDS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")
_AMD_VENDOR_ID = "1002"


class DrmGpu(Device):
    def __init__(self, index: int, card: DrmCard, open_files: OpenFiles) -> None:
        self.identity = _identify(index, card)
        self._open_files = open_files
        self._files = Files()
        self._is_intel = self.identity.vendor == "intel"
        self._last: Gpu | None = None
        self._last_read_at = 0.0
        self._ready_at = 0.0
        self._attach(card)

    def _attach(self, card: DrmCard) -> None:
        self._card = card
        self._autosuspend = _Autosuspend(card)
        self._rocm = Rocm(card)
        self._uevent = text(f"{card.device}/uevent")
        self._clients = Clients(card, self._files, self._open_files.proc_root)
        self._sensors: Sensors | None = None

    def prepare(self) -> Iterable[int]:
        pids = [process.pid for process in self.read().processes or ()]
        self._ready_at = time.monotonic() + _FIRST_WINDOW_S
        return pids

    def read(self) -> Gpu:
        # The first search for processes may have used up the sampler's window, so the rates get one of their own.
        too_early_s = self._ready_at - time.monotonic()
        if too_early_s > 0:
            time.sleep(too_early_s)
        if not self._find_card():
            return lost(self.identity, "This GPU was unplugged, or its driver let go of it; `dmesg` may say why.")
        if self._autosuspend.is_asleep():
            # The baselines of rates have to go, since they would span the sleep.
            self._sensors = None
            self._clients.forget()
            return blank(self.identity, "asleep", Unknown.UNSUPPORTED)
        if self._last and self._autosuspend.is_left_alone():
            return replace(self._last, age_s=round(time.monotonic() - self._last_read_at, 2))
        gpu = self._read_awake()
        self._last = gpu
        self._last_read_at = time.monotonic()
        self._autosuspend.note_reading(
            idle=max(gpu.util_pct or 0, gpu.encoder_pct or 0, gpu.decoder_pct or 0) < IDLE_PCT
        )
        return gpu

    def read_energy(self) -> float | None:
        if self._sensors is None:
            return None
        joules = self._sensors.joules()
        return None if isinstance(joules, Unknown) else joules

    def _find_card(self) -> bool:
        """Whether the card is there. One that comes back may do so under other numbers, and is attached anew."""
        if self._uevent and text(f"{self._card.device}/uevent") == self._uevent:
            return True
        self._uevent = ""
        for card in cards():
            if card.address == self._card.address and VENDORS.get(card.driver) == self.identity.vendor:
                self._attach(card)
        return bool(self._uevent)

    def _read_awake(self) -> Gpu:
        if self._sensors is None:
            sensors_class = intel.IntelSensors if self._is_intel else AmdSensors
            self._sensors = sensors_class(self._card, self._files)
        readings = Readings()
        self._sensors.read(readings)
        unified = self._sensors.is_unified
        clients, processes = self._read_clients(unified)
        loads = total_loads(clients)
        _set_video_loads(loads, readings)
        warnings: tuple[GpuWarning, ...] = ()
        if self._is_intel:
            some_hidden = self._open_files.some_hidden
            warnings = intel.set_utilization(readings, busiest(loads), some_hidden)
            intel.set_memory(readings, clients, some_hidden, unified)
        else:
            _fill_in_amd_utilization(loads, processes, readings)
        return readings.build(self.identity, processes, unified, warnings=warnings)

    def _read_clients(self, unified: bool) -> tuple[list[Client], list[Process] | Unknown]:
        """The GPU's clients, and its processes. Those of ROCm may be known even where no open files are."""
        found = self._open_files.find()
        open_nodes = {} if isinstance(found, Unknown) else found
        clients = self._clients.read(open_nodes)
        rocm_bytes = self._rocm.memory_by_pid(open_nodes, clients, unified)
        processes = processes_of(clients, rocm_bytes, self._clients.silent, unified)
        if isinstance(found, Unknown) and not processes:
            return clients, found
        return clients, processes


def _identify(index: int, card: DrmCard) -> Gpu:
    vendor = VENDORS[card.driver]
    address = storable(card.address)
    # A driver that is part of the kernel has no version of its own.
    version = text(f"{sysfs_root()}/module/{card.driver}/version") or text(f"{proc_root()}/sys/kernel/osrelease")
    return Gpu(
        index,
        made_up_uuid(vendor, address),
        name=_name_of(card),
        vendor=vendor,
        pci_bus_id=address,
        driver_version=storable(f"{card.driver} {version}".strip()),
    )


def _fill_in_amd_utilization(loads: Loads | Unknown, processes: list[Process] | Unknown, readings: Readings) -> None:
    """The clients stand in for a sensor that is absent, or that shows none of their work, as with copies."""
    sensor_pct = readings.get("util_pct")
    if sensor_pct is Unknown.UNSUPPORTED:
        clients_pct = busiest(loads)
        are_all_measured = not isinstance(processes, Unknown) and all(each.util_pct is not None for each in processes)
        if clients_pct != 0 or are_all_measured:
            readings.set("util_pct", clients_pct)
    elif sensor_pct == 0 and not isinstance(loads, Unknown):
        video_engines = set().union(*_VIDEO_ENGINES.values())  # they have readings of their own
        readings.set("util_pct", busiest(loads, tuple(loads.keys() - video_engines)))


def _set_video_loads(loads: Loads | Unknown, readings: Readings) -> None:
    """The clients tell encoding from decoding. Where they show neither, a figure from the card's own sensor stands."""
    if isinstance(loads, Unknown):
        return
    video = {path: busiest(loads, engines) for path, engines in _VIDEO_ENGINES.items()}
    clients_show_video = any(video.values())
    for path, percent in video.items():
        if clients_show_video or path not in readings.values:
            readings.set(path, percent)


class _Autosuspend:
    """Leaves a sleeping card asleep, and gives an idle one the chance to fall asleep.

    Every look at a card's sensors restarts its countdown to sleep. So an idle card that is known to sleep is left alone
    for one countdown. If it stays awake even so, something else is the cause, and it is watched again.
    """

    def __init__(self, card: DrmCard) -> None:
        self._card = card
        self._power = f"{card.device}/power"
        self._next_pause_at: float | None = None
        self._paused_until = 0.0
        self._memory_at_pause = ""

    def is_asleep(self) -> bool:
        if text(f"{self._power}/runtime_status") not in ASLEEP_STATES:
            return False
        self._next_pause_at = None
        self._paused_until = 0.0
        return True

    def is_left_alone(self) -> bool:
        """amdgpu tells its memory use without stirring, so there a new job ends the pause at once."""
        if time.monotonic() < self._paused_until and self._memory_used() == self._memory_at_pause:
            return True
        self._paused_until = 0.0
        return False

    def note_reading(self, idle: bool) -> None:
        now = time.monotonic()
        if not idle:
            self._next_pause_at = None
        elif self._next_pause_at is None:
            self._next_pause_at = now + _IDLE_BEFORE_PAUSE_S
        elif now >= self._next_pause_at:
            self._next_pause_at = now + _BETWEEN_PAUSES_S
            self._pause_if_useful(now)

    def _pause_if_useful(self, now: float) -> None:
        countdown_ms = text(f"{self._power}/autosuspend_delay_ms")
        if countdown_ms.isdecimal() and int(countdown_ms) <= _LONGEST_COUNTDOWN_MS and self._could_sleep():
            self._paused_until = now + int(countdown_ms) / 1000 + _PAUSE_MARGIN_S
            self._memory_at_pause = self._memory_used()

    def _could_sleep(self) -> bool:
        has_slept = text(f"{self._power}/runtime_suspended_time") not in ("", "0")
        connectors = [name for name in entries(self._card.path) if name.startswith("card")]
        drives_a_screen = any(text(f"{self._card.path}/{name}/enabled") == "enabled" for name in connectors)
        return has_slept and not drives_a_screen and text(f"{self._power}/control") == "auto"

    def _memory_used(self) -> str:
        return text(f"{self._card.device}/mem_info_vram_used")


def _name_of(card: DrmCard) -> str:
    maker = "AMD" if VENDORS[card.driver] == "amd" else "Intel"
    revision = text(f"{card.device}/revision").removeprefix("0x")
    name = text(f"{card.device}/product_name") or _listed(card.pci_id, revision) or f"GPU {card.pci_id}"
    return storable(name if name.startswith(maker) else f"{maker} {name}")


@cache
def _listed(pci_id: str, revision: str) -> str | None:
    vendor_id, _, device_id = pci_id.partition(":")
    if vendor_id == _AMD_VENDOR_ID and revision:
        name = _in_amdgpu_ids(device_id, revision)
        if name is not None:
            return name
    return _in_pci_ids(vendor_id, device_id)


def _in_amdgpu_ids(device_id: str, revision: str) -> str | None:
    """AMD's own list tells apart the models that share a device ID. A line is `744C, C8, AMD Radeon RX 7900 XTX`."""
    line = rb"^%b,\s*%b,\s*(.+)" % (_escaped(device_id), _escaped(revision))
    for path in AMDGPU_IDS:
        if match := re.search(line, _content(path), re.IGNORECASE | re.MULTILINE):
            return match[1].decode(errors="replace").strip()
    return None


def _in_pci_ids(vendor_id: str, device_id: str) -> str | None:
    """A vendor's devices are the indented lines after it. Of `Navi 21 [Radeon RX 6800]`, the product is bracketed."""
    line = rb"\n\t%b  (?:.*\[(?P<product>.+)\]|(?P<whole>.+))" % _escaped(device_id)
    for path in PCI_IDS:
        _, _, from_vendor_on = _content(path).partition(b"\n%b  " % vendor_id.encode())
        devices, *_ = re.split(rb"\n[^\t#]", from_vendor_on, maxsplit=1)
        if match := re.search(line, devices):
            return (match["product"] or match["whole"]).decode(errors="replace")
    return None


def _escaped(literal: str) -> bytes:
    return re.escape(literal).encode()


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
