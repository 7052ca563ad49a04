"""One device on its own thread, under a deadline."""

import logging
import time
from collections.abc import Iterable
from functools import partial

from msgspec.structs import replace

from gputop.backends.device import Device, blank
from gputop.call_thread import Call, CallThread
from gputop.model import Gpu, GpuWarning, Unknown

logger = logging.getLogger(__name__)


class Watcher:
    """A device that hangs keeps its one thread and gets no more calls, so stuck threads can't pile up."""

    def __init__(self, device: Device, timeout_s: float) -> None:
        self.device = device
        self._timeout_s = timeout_s
        self._thread = CallThread()
        self.preparing: Call[Iterable[int]] = self._thread.submit(device.prepare)
        self._chore = self._thread.submit(device.settle)
        self._reading: Call[Gpu] | None = None
        self._last: Gpu | None = None
        self._asked_at = self._answered_at = self._tick_at = time.monotonic()

    def pids(self) -> Iterable[int]:
        try:
            return self.preparing.result() if self.preparing.ended_at else ()
        except Exception as error:
            logger.debug("preparing GPU %s: %r", self.device.identity.index, error)
            return ()

    def collect(self) -> None:
        if self._chore.ended_at and not self._reading:
            self._chore = self._thread.submit(self.device.collect)

    def _read(self, energy: bool) -> Gpu:
        gpu = self.device.read()
        if energy and gpu.status == "ok" and (joules := self.device.read_energy()) is not None:
            missing = {path: why for path, why in gpu.missing.items() if path != "power.energy_j"}
            return replace(gpu, power=replace(gpu.power, energy_j=joules), missing=missing)
        return gpu

    def ask(self, energy: bool, head_start_s: float) -> None:
        """Start a reading, unless the last is still under way."""
        self._take()
        self._tick_at = time.monotonic()
        if self._reading is None:
            self._reading = self._thread.submit(partial(self._read, energy))
            self._asked_at = self._tick_at if self._chore.ended_at else self._chore.asked_at
            self._reading.wait(head_start_s)

    def _take(self) -> None:
        call = self._reading
        if call is None or call.ended_at is None:
            return
        self._reading = None
        if call.ended_at - self._asked_at > self._timeout_s:
            self._last = None  # part of it was read before the hang
            return
        try:
            self._last = call.result()
        except Exception as error:
            logger.debug("reading GPU %s: %r", self.device.identity.index, error)
            warning = GpuWarning("gpu_lost", f"Reading this GPU failed: {ascii(error)[:200]}.")
            self._last = replace(blank(self.device.identity, "lost", Unknown.ERROR), warnings=(warning,))
        if self._last.status != "lost":
            self._answered_at = call.ended_at

    def wait(self, patience_s: float) -> None:
        """With an earlier reading to show, wait only a little; without one, up to the deadline."""
        if self._reading and self._reading.asked_at >= self._tick_at:
            deadline = self._asked_at + self._timeout_s
            self._reading.wait(min(deadline, self._tick_at + patience_s if self._last else deadline) - time.monotonic())

    def latest(self) -> Gpu:
        self._take()
        now = time.monotonic()
        age_s = 0.0 if self._answered_at >= self._tick_at else round(now - self._answered_at, 2)
        if self._last is None or (self._reading and now - self._asked_at >= self._timeout_s):
            known = replace(self.device.identity, events=self._last.events if self._last else ())
            return blank(known, "unresponsive", Unknown.TIMEOUT, age_s)
        return replace(self._last, age_s=age_s) if age_s else self._last
