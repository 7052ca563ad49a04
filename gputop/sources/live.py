"""Watches this machine through a sampler in a child process: a driver that hangs or crashes takes only the child along.

The parent keeps the clock and asks for each snapshot, so a slow or stopped reader gets a fresh one, never a backlog.
The model is imported inside the functions, so that the child is already starting while msgspec loads.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from gputop.backoff import Backoff
from gputop.errors import GputopError
from gputop.sampler.config import STARTUP_TIMEOUT_S, SamplerConfig
from gputop.sources.sampler_process import SamplerProcess
from gputop.sources.source import Source

if TYPE_CHECKING:
    from gputop.model import Snapshot
    from gputop.sources.outage import Outage
    from gputop.sources.understudy import Understudy

_GRACE_S = 2.0  # on top of the child's own deadline, for naming processes on a crowded machine
_HEALTHY_S = 60.0  # after a child has worked for this long, its failure starts the back-off anew
_ALL_LOST_S = 15.0
_MAX_UNKILLABLE = 2  # children that are stuck in the kernel must not pile up
_LONGEST_RESTART_WAIT_S = 1.0
_RESTART_POLL_S = 0.1
_PAUSED_SLEEP_S = 3600.0


class Live(Source):
    can_rest = True

    def __init__(self, config: SamplerConfig) -> None:
        """Starts the child at once, so that it gets going while the caller is still importing."""
        self._config = config
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._closed = False
        self._paused = False
        self._sample_now_requested = False
        self._recovering = False
        """Whether a child has had to be replaced, other than for a pause."""
        self._backoff = Backoff()
        self._stopped_children: list[SamplerProcess] = []
        self._understudy: Understudy | None = None
        self._child: SamplerProcess | None = SamplerProcess(config)

    def __iter__(self) -> Iterator[Snapshot]:
        from gputop.analysis.outlook import Outlook
        from gputop.analysis.peaks import Peaks
        from gputop.sampler.redaction import redacted
        from gputop.sources.outage import Outage

        interval_s = self._config.interval_s
        outage = Outage(interval_s)
        peaks, outlook = Peaks(), Outlook()  # kept here, so that they outlast a pause or a crash of the child
        due: float | None = None
        while (snapshot := self._next_snapshot(outage)) is not None:
            # After a suspend or a slow reader the clock starts anew, so that no ticks are caught up.
            now = time.monotonic()
            if due is None or now - due > interval_s:
                due = now
            snapshot = outlook.apply(peaks.apply(snapshot))
            yield redacted(snapshot) if self._config.redact else snapshot
            due += interval_s
            woken = self._sleep(due - time.monotonic())
            if woken or time.monotonic() - due > interval_s / 2:
                due = time.monotonic()

    def sample_now(self) -> None:
        """Have the next snapshot taken at once."""
        self._sample_now_requested = True
        self._wake.set()

    def set_power_samples(self, wanted: bool) -> None:
        self._config = self._config._replace(power_samples=wanted)

    def set_paused(self, paused: bool) -> None:
        """An open driver keeps a laptop's GPU awake and blocks a reset, so a pause ends the child."""
        self._paused = paused
        self._recovering = False
        self._backoff.skip_wait()
        if paused:
            self._stop_child()
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._stop_child()
        self._wake.set()

    def _sleep(self, seconds: float) -> bool:
        """Returns whether another thread cut it short."""
        woken = self._wake.wait(max(seconds, 0))
        self._wake.clear()
        return woken

    def _next_snapshot(self, outage: Outage) -> Snapshot | None:
        """The child's snapshot, or one that says why there is none. It waits out a pause, and is None once closed."""
        while not self._closed:
            if self._paused:
                self._sleep(_PAUSED_SLEEP_S)
                continue
            try:
                snapshot = self._fetch()
            except GputopError as error:
                self._give_up_child()
                outage.begin(error)
                snapshot = None
            if self._closed or self._paused:
                continue
            if snapshot is not None:
                return outage.remember(snapshot)
            if stand_in := outage.stand_in():
                return stand_in
            self._sleep(0 if self._child else _RESTART_POLL_S)
        return None

    def _fetch(self) -> Snapshot | None:
        """None while there is no child, or while a new one is still starting."""
        from gputop.codec import decode
        from gputop.model import Snapshot, SnapshotWithPower

        child = self._child or self._restart_child()
        if child is None:
            return None
        line = self._request_line(child) if child.has_answered else self._first_line(child)
        if line is None:
            return None
        snapshot = decode(line, SnapshotWithPower if self._config.power_samples else Snapshot)
        if not snapshot.gpus:
            self._give_up_child()
        elif _has_lost_every_nvidia_gpu(snapshot):
            self._stop_child()  # a driver that was reloaded answers only a new process
            self._recovering = True
            self._backoff.skip_wait()
        elif any(error.gpu is None for error in snapshot.errors) and child.has_been_asked:
            self._try_the_failed_driver_again()
        return snapshot

    def _try_the_failed_driver_again(self) -> None:
        from gputop.sources.understudy import Understudy

        with self._lock:
            if self._child is None:
                return
            self._understudy = self._understudy or Understudy(self._config)
            if successor := self._understudy.poll():
                self._child.stop()
                self._stopped_children.append(self._child)
                self._child = successor

    def _request_line(self, child: SamplerProcess) -> bytes | None:
        energy = self._sample_now_requested and self._config.energy
        self._sample_now_requested = False
        child.request(energy, self._config.power_samples)
        return child.receive(self._config.timeout_s + _GRACE_S)

    def _first_line(self, child: SamplerProcess) -> bytes | None:
        config = self._config
        # The child has a timeout each to list NVIDIA's GPUs, to list the others, and to read them.
        allowed_s = STARTUP_TIMEOUT_S + config.first_window_s + 3 * config.timeout_s + _GRACE_S
        if config.counters == "profiler":
            allowed_s += config.profiler_wait_s
        left_s = max(child.started_at + allowed_s - time.monotonic(), 0)
        if self._recovering and left_s > 0:
            # After a failure the ticks go on, saying so, while the new child starts.
            wait_s = min(config.interval_s, _LONGEST_RESTART_WAIT_S)
            if not child.has_news_within(wait_s):
                return None
        return child.receive(left_s)

    def _restart_child(self) -> SamplerProcess | None:
        with self._lock:
            self._stopped_children = [child for child in self._stopped_children if child.alive]
            blocked = self._closed or self._paused or len(self._stopped_children) >= _MAX_UNKILLABLE
            if not blocked and self._backoff.is_due:
                self._child = SamplerProcess(self._config._replace(first_window_s=0.0))
            return self._child

    def _stop_child(self) -> SamplerProcess | None:
        """Returns the child that it stopped, if there was one."""
        with self._lock:
            child = self._child
            self._child = None
            if self._understudy:
                self._understudy.stop()
            if child:
                child.stop()
                self._stopped_children.append(child)
            return child

    def _give_up_child(self) -> None:
        """Stop a child that has failed, and put off the start of the next."""
        child = self._stop_child()
        if child and child.has_answered and time.monotonic() - child.started_at > _HEALTHY_S:
            self._backoff.reset()
        self._backoff.postpone()
        self._recovering = True


def _has_lost_every_nvidia_gpu(snapshot: Snapshot) -> bool:
    nvidia = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia"]
    if not nvidia:
        return False
    return all(gpu.status == "lost" and gpu.age_s > _ALL_LOST_S for gpu in nvidia)
