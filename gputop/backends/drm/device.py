"""One AMD or Intel GPU."""

import time
from collections.abc import Iterable

from msgspec.structs import replace

from gputop.backends.base import Device, Readings, blank
from gputop.backends.drm import VENDORS, Card, cards, proc_root, sysfs_root
from gputop.backends.drm.clients import Client, Clients, busiest, engine_loads
from gputop.backends.drm.files import Files, text
from gputop.backends.drm.holders import KFD, Holders
from gputop.backends.drm.names import name_of
from gputop.backends.drm.processes import Rocm, processes_of
from gputop.backends.drm.sensors import AmdSensors, IntelSensors
from gputop.backends.drm.sleep import Sleep
from gputop.model import Gpu, GpuWarning, Process
from gputop.text import storable

_INTEGRATED_INTEL = "0000:00:02.0"
_VIDEO_ENGINES = {"encoder_pct": ("enc", "enc_1", "video", "vcs"), "decoder_pct": ("dec", "jpeg", "video", "vcs")}
_FIRST_WINDOW_S = 0.1
_STILL_PCT, _UNEXPLAINED_PCT = 1.0, 50.0
_LOST = GpuWarning("gpu_lost", "This GPU was unplugged, or its driver let go of it; `dmesg` may say why.")
_ESTIMATED = GpuWarning(
    "util_estimated",
    "No visible process explains its load, so that is the time it was awake: an upper bound.",
)


class DrmGpu(Device):
    def __init__(self, index: int, card: Card, holders: Holders) -> None:
        vendor = VENDORS[card.driver]
        version = text(f"{sysfs_root()}/module/{card.driver}/version") or text(f"{proc_root()}/sys/kernel/osrelease")
        driver, address = storable(f"{card.driver} {version}".strip()), storable(card.address)
        self.identity = Gpu(index, f"GPU-{vendor}-{address}", name_of(card), vendor, address, driver)
        self._holders, self._files = holders, Files()
        self._unified = vendor == "intel" and card.address == _INTEGRATED_INTEL
        self._last: tuple[Gpu, float] | None = None
        self._ready_at = 0.0
        self._attach(card)

    def _attach(self, card: Card) -> None:
        self._card, self._sleep, self._rocm = card, Sleep(card), Rocm(card.address)
        self._uevent = text(f"{card.device}/uevent")
        self._clients = Clients(card, self._files, self._holders.root)
        self._sensors: AmdSensors | IntelSensors | None = None

    def _present(self) -> bool:
        """A card that comes back may do so under other numbers."""
        if self._uevent and text(f"{self._card.device}/uevent") == self._uevent:
            return True
        self._uevent, old = "", self._card
        for card in cards():
            if card.address == old.address and VENDORS.get(card.driver) == self.identity.vendor:
                self._attach(card)
        return bool(self._uevent)

    def prepare(self) -> Iterable[int]:
        pids = [process.pid for process in self.read().processes or ()]
        self._ready_at = time.monotonic() + _FIRST_WINDOW_S
        return pids

    def read(self) -> Gpu:
        if (early_s := self._ready_at - time.monotonic()) > 0:  # the search for processes took the sampler's window
            time.sleep(early_s)
        if not self._present():
            return replace(blank(self.identity, "lost", "error"), warnings=(_LOST,))
        if self._sleep.asleep():
            self._sensors = None  # and with them the baselines of rates, which would span the sleep
            self._clients.forget()
            return blank(self.identity, "asleep", "unsupported")
        if self._last and self._sleep.resting():
            return replace(self._last[0], age_s=round(time.monotonic() - self._last[1], 2))
        gpu = self._read_awake()
        self._last = (gpu, time.monotonic())
        self._sleep.note(idle=max(gpu.util_pct or 0, gpu.encoder_pct or 0, gpu.decoder_pct or 0) < _STILL_PCT)
        return gpu

    def read_energy(self) -> float | None:
        joules = self._sensors.energy() if isinstance(self._sensors, IntelSensors) else "unsupported"
        return None if isinstance(joules, str) else joules

    def _read_awake(self) -> Gpu:
        readings, intel = Readings(), self.identity.vendor == "intel"
        self._sensors = self._sensors or (IntelSensors if intel else AmdSensors)(self._card, self._files)
        self._sensors.read(readings)
        clients, processes = self._processes()
        loads = engine_loads(clients)
        video = {path: busiest(loads, *engines) for path, engines in _VIDEO_ENGINES.items()}
        for path, value in video.items():
            if not isinstance(value, str) and (any(video.values()) or path not in readings.values):
                readings.set(path, value)
        warnings: tuple[GpuWarning, ...] = ()
        if intel:
            warnings = self._intel_load(busiest(loads), readings)
            self._intel_memory(clients, readings)
        elif readings.reasons.get("util_pct") == "unsupported":
            readings.set("util_pct", busiest(loads))
        return readings.build(self.identity, processes, self._unified, warnings=warnings)

    def _processes(self) -> tuple[list[Client], list[Process] | str]:
        found = self._holders.files()
        open_files = {} if isinstance(found, str) else found
        clients = self._clients.read(open_files)
        rocm = {pid: 0 for pid, files in open_files.items() if KFD in files.values() and self._card.driver == "amdgpu"}
        rocm |= self._rocm.memory(clients)
        processes = processes_of(clients, rocm, self._clients.silent, self._unified)
        return clients, found if isinstance(found, str) and not processes else processes

    def _intel_load(self, measured: float | str, readings: Readings) -> tuple[GpuWarning, ...]:
        """Its clients' engine time, unless the work is evidently that of a process which can't be seen."""
        awake, hidden = readings.values.get("util_pct"), self._holders.hidden
        if isinstance(measured, str):
            if awake is None and (measured == "warming_up" or readings.reasons.get("util_pct") != "warming_up"):
                readings.set("util_pct", "denied" if hidden and measured == "unsupported" else measured)
        elif not (hidden and measured < _STILL_PCT and (awake or 0) >= _UNEXPLAINED_PCT):
            readings.set("util_pct", measured)
            return ()
        return (_ESTIMATED,) if (awake or 0) >= _UNEXPLAINED_PCT / 2 else ()

    def _intel_memory(self, clients: list[Client], readings: Readings) -> None:
        """The driver has no total. The sum over its clients is one only where all of them can be seen."""
        sized = [client for client in clients if client.own_bytes is not None]
        unknown = "denied" if self._holders.hidden else None if sized else "unsupported"
        readings.set("memory.shared_bytes", unknown or sum(client.host_bytes or 0 for client in sized))
        if not self._unified:
            readings.set("memory.used_bytes", unknown or sum(client.own_bytes or 0 for client in sized))
        readings.set("memory.unattributed_bytes", "unsupported")
