"""Reads one device on its own thread, under a deadline."""

import logging
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from gputop.backends.device import Device, blank
from gputop.call_thread import Call, CallThread
from gputop.model import Gpu, GpuWarning, PowerSample, Unknown

logger = logging.getLogger(__name__)

_MAX_ERROR_TEXT = 200


class DevicePoller:
    """A device that hangs keeps its one thread and gets no more calls, so stuck threads can't pile up.

    A tick is `start_reading`, `wait_for_reading` and `latest`. All times are on the monotonic clock.
    """

    def __init__(self, device: Device, timeout_s: float) -> None:
        self.device = device
        self._timeout_s = timeout_s
        self._thread = CallThread()
        self._preparation: Call[Iterable[int]] = self._thread.submit(device.prepare)
        self._upkeep: Call[Any] = self._thread.submit(device.settle)  # the latest call between readings
        self._pending: Call[Gpu] | None = None  # the reading that is under way
        self._last: Gpu | None = None
        now = time.monotonic()
        self._tick_at = now
        self._busy_since = now  # the deadline counts from here
        self._answered_at = now

    def wait_until_prepared(self, deadline: float) -> None:
        self._preparation.wait(deadline - time.monotonic())

    def first_pids(self) -> Iterable[int]:
        """The processes that the device listed as it was prepared, if it has got that far."""
        if self._preparation.ended_at is None:
            return ()
        try:
            return self._preparation.result()
        except Exception as error:
            logger.debug("preparing GPU %s: %r", self.device.identity.index, error)
            return ()

    def collect(self) -> None:
        if self._upkeep.ended_at is not None and self._pending is None:
            self._upkeep = self._thread.submit(self.device.collect)

    def power_samples(self, wait_s: float) -> Sequence[PowerSample]:
        """Empty unless the device has just answered, and does so again in time."""
        is_free = self._upkeep.ended_at is not None and self._pending is None
        if not is_free or wait_s <= 0 or self._last is None or self._last.status != "ok":
            return ()
        self._upkeep = call = self._thread.submit(self.device.read_power_samples)
        return call.result() if call.wait(wait_s) else ()

    def start_reading(self, energy: bool, wait_s: float) -> None:
        """Start a reading and give it `wait_s` to end, unless the last one is still under way."""
        self._take_result()
        self._tick_at = time.monotonic()
        if self._pending is not None:
            return
        self._pending = self._thread.submit(partial(self._read, energy))
        if self._upkeep.ended_at is None:
            self._busy_since = self._upkeep.asked_at  # the reading queues behind a call that may have hung
        else:
            self._busy_since = self._tick_at
        self._pending.wait(wait_s)

    def wait_for_reading(self, wait_s: float) -> None:
        """With an earlier reading to show, wait for `wait_s` at most; without one, up to the deadline."""
        if self._pending is None or self._pending.asked_at < self._tick_at:
            return  # a reading that is left over from an earlier tick doesn't hold up this one too
        deadline = self._busy_since + self._timeout_s
        if self._last is not None:
            deadline = min(deadline, self._tick_at + wait_s)
        self._pending.wait(deadline - time.monotonic())

    def latest(self) -> Gpu:
        """This tick's reading, or an earlier one with its age. Past the deadline, the GPU is unresponsive."""
        self._take_result()
        now = time.monotonic()
        age_s = 0.0 if self._answered_at >= self._tick_at else round(now - self._answered_at, 2)
        overdue = self._pending is not None and now - self._busy_since >= self._timeout_s
        if self._last is None or overdue:
            events = self._last.events if self._last else ()
            return blank(replace(self.device.identity, events=events), "unresponsive", Unknown.TIMEOUT, age_s)
        return replace(self._last, age_s=age_s) if age_s else self._last

    def _read(self, energy: bool) -> Gpu:
        gpu = self.device.read()
        if not energy or gpu.status != "ok":
            return gpu
        joules = self.device.read_energy()
        if joules is None:
            return gpu
        missing = {path: why for path, why in gpu.missing.items() if path != "power.energy_j"}
        return replace(gpu, power=replace(gpu.power, energy_j=joules), missing=missing)

    def _take_result(self) -> None:
        """If the pending reading has ended, it becomes the last one."""
        call = self._pending
        if call is None or call.ended_at is None:
            return
        self._pending = None
        if call.ended_at - self._busy_since > self._timeout_s:
            self._last = None  # part of it was read before the hang, and would pass for fresh
            return
        try:
            self._last = call.result()
        except Exception as error:
            logger.debug("reading GPU %s: %r", self.device.identity.index, error)
            warning = GpuWarning("gpu_lost", f"Reading this GPU failed: {ascii(error)[:_MAX_ERROR_TEXT]}.")
            self._last = replace(blank(self.device.identity, "lost", Unknown.ERROR), warnings=(warning,))
        if self._last.status != "lost":
            self._answered_at = call.ended_at
