"""Watches this machine through a sampler in a child process: a driver that hangs or crashes takes only the child along.

The parent keeps the clock and asks for each snapshot, so a slow or stopped reader gets a fresh one, never a backlog.
The model is imported inside the functions, so that the child is already starting while msgspec loads.
"""

from __future__ import annotations

import json
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from gputop.errors import AT_THE_PROCESS_LIMIT, NO_NEW_THREAD, GputopError
from gputop.host.exit_status import fatal_signal
from gputop.ipc.child import BACKGROUND_FLAGS, ChildEndedError, ChildHungError, ChildProcess, python_command
from gputop.ipc.supervisor import Supervisor
from gputop.sampler.config import STARTUP_TIMEOUT_S, WITH_ENERGY, WITH_POWER_SAMPLES, SamplerConfig
from gputop.sources.source import Source

if TYPE_CHECKING:
    from gputop.model import Gpu, Snapshot
    from gputop.sources.known_gpus import KnownGpus

_GRACE_S = 2.0  # on top of the child's own deadline, for naming processes on a crowded machine
_ALL_LOST_S = 15.0
_LONGEST_RESTART_WAIT_S = 1.0
_LONGEST_DRIVER_RETRY_S = 120.0  # each try starts Python, and a laptop may keep its NVIDIA driver unloaded for good
_RESTART_POLL_S = 0.1
_POWER_SAMPLES_INTERVAL_S = 1.0  # at most, since the driver keeps only the last two seconds or so
_PAUSED_SLEEP_S = 3600.0
_MAX_EXIT_CODE = 255  # a higher status is the code of a Windows exception, such as an access violation


class Live(Source):
    pause_frees_gpus = True

    def __init__(self, config: SamplerConfig) -> None:
        """Starts the child at once, so that it gets going while the caller is still importing."""
        self._config = config._replace(first_window_s=0.0)  # for later children
        self._first_timeout_s = _first_snapshot_timeout_s(config)
        self._wake = threading.Event()
        self._closed = False
        self._paused = False
        self._sample_now_requested = False
        self._recovering = False
        """Whether a child has had to be replaced, other than for a pause."""
        self._sampler = Supervisor(most_unkillable=2)
        self._standby = Supervisor()
        """A second sampler, which tries a driver that the first could not start."""
        self._sampler.start_if_due(lambda: _start_sampler(config))

    def __iter__(self) -> Iterator[Snapshot]:
        from gputop.analysis.usage import Peaks
        from gputop.analysis.warnings.stage import WarningStage
        from gputop.sources.filters import redacted
        from gputop.sources.known_gpus import KnownGpus

        known_gpus = KnownGpus(self._config.interval_s)
        peaks, stage = Peaks(), WarningStage()  # here, so that they outlast a pause or a crash of the child
        due: float | None = None
        while (snapshot := self._next_snapshot(known_gpus)) is not None:
            # After a suspend or a slow reader the clock starts anew, so that no ticks are caught up.
            now, interval_s = time.monotonic(), self._interval_s
            if due is None or now - due > interval_s:
                due = now
            snapshot = stage.apply(peaks.apply(snapshot))
            yield redacted(snapshot) if self._config.redact else snapshot
            due += interval_s
            woken = self._sleep(due - time.monotonic())
            if woken or time.monotonic() - due > interval_s / 2:
                due = time.monotonic()

    @property
    def _interval_s(self) -> float:
        config = self._config
        return min(config.interval_s, _POWER_SAMPLES_INTERVAL_S) if config.power_samples else config.interval_s

    def sample_now(self) -> None:
        """Have the next snapshot taken at once."""
        self._sample_now_requested = True
        self._wake.set()

    def set_power_samples(self, wanted: bool) -> None:
        self._config = self._config._replace(power_samples=wanted)
        if self._interval_s < self._config.interval_s:
            self._wake.set()

    def set_paused(self, paused: bool) -> None:
        """An open driver keeps a laptop's GPU awake and blocks a reset, so a pause ends the child."""
        self._paused = paused
        self._recovering = False
        self._sampler.skip_wait()
        self._sampler.set_paused(paused)
        self._standby.set_paused(paused)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._sampler.close()
        self._standby.close()
        self._wake.set()

    def _sleep(self, seconds: float) -> bool:
        """Returns whether another thread cut it short."""
        woken = self._wake.wait(max(seconds, 0))
        self._wake.clear()
        return woken

    def _next_snapshot(self, known_gpus: KnownGpus) -> Snapshot | None:
        """The child's snapshot, or one that says why there is none. It waits out a pause, and is None once closed."""
        while not self._closed:
            if self._paused:
                self._sleep(_PAUSED_SLEEP_S)
                continue
            try:
                snapshot = self._fetch()
            except GputopError as error:
                self._restart_later()
                known_gpus.record_failure(error)
                snapshot = None
            if self._closed or self._paused:
                continue
            if snapshot is not None:
                return known_gpus.complete(snapshot)
            if failure := known_gpus.failure_snapshot():
                return failure
            self._sleep(0 if self._sampler.child else _RESTART_POLL_S)
        return None

    def _fetch(self) -> Snapshot | None:
        """None while there is no child, or while a new one is still starting."""
        from gputop.codec import decode
        from gputop.model import Snapshot, SnapshotWithPower

        child = self._sampler.start_if_due(lambda: _start_sampler(self._config))
        if child is None:
            return None
        is_first = not child.has_answered
        line = self._first_line(child) if is_first else self._request_line(child)
        if line is None:
            return None
        self._sampler.record_success()
        snapshot = decode(line, SnapshotWithPower if self._config.power_samples else Snapshot)
        if not snapshot.gpus:
            self._restart_later()
        elif _has_lost_every_nvidia_gpu(snapshot):
            self._restart_now()  # a driver that was reloaded answers only a new process
        elif _has_a_failed_driver(snapshot) and not is_first:  # a one-shot wants no second try
            self._retry_failed_driver()
        return snapshot

    def _first_line(self, child: ChildProcess) -> bytes | None:
        """It comes unasked. After a failure the ticks go on, saying so, while the new child starts."""
        wait_s = min(self._config.interval_s, _LONGEST_RESTART_WAIT_S) if self._recovering else math.inf
        return _receive(child, self._first_timeout_s, wait_s)

    def _request_line(self, child: ChildProcess) -> bytes | None:
        request = WITH_POWER_SAMPLES if self._config.power_samples else 0
        if self._sample_now_requested and self._config.energy:
            request |= WITH_ENERGY
        self._sample_now_requested = False
        child.send(bytes([request]))
        return _receive(child, self._config.timeout_s + _GRACE_S)

    def _restart_now(self) -> None:
        self._sampler.stop_child()
        self._standby.stop_child()
        self._recovering = True

    def _restart_later(self) -> None:
        self._restart_now()
        self._sampler.record_failure()

    def _retry_failed_driver(self) -> None:
        """Only a new process can load a driver anew. It takes over once all of its drivers have started."""
        from gputop.codec import decode

        with suppress(GputopError):  # the sampler in charge already reports that the driver fails
            child = self._standby.start_if_due(lambda: _start_sampler(self._config._replace(waits_for_nvidia=True)))
            line = _receive(child, self._first_timeout_s, wait_s=0) if child else None
            if line is None:
                return
            if not _has_a_failed_driver(decode(line)):
                self._sampler.take_over(self._standby)
                return
        self._standby.record_failure(longest_wait_s=_LONGEST_DRIVER_RETRY_S)


def profile_only(config: SamplerConfig, choose: Callable[[Snapshot], Iterable[Gpu]]) -> SamplerConfig:
    """Keep the profiler to the GPUs of one job, since it would lock their neighbours' users out of Nsight.

    `choose` is shown a snapshot without counters. A choice that `--gpu` has made stands.
    """
    if config.counters != "profiler" or config.profiled_gpus:
        return config
    with Live(SamplerConfig(timeout_s=config.timeout_s, counters="off")) as live:
        snapshot = next(iter(live))
    if not snapshot.gpus:
        return config  # the driver may yet come back
    uuids = [gpu.uuid for gpu in choose(snapshot)]
    return config._replace(profiled_gpus=uuids) if uuids else config._replace(counters="off")


def _start_sampler(config: SamplerConfig) -> ChildProcess:
    try:
        command = python_command("gputop.sampler.child", json.dumps(config._asdict()))
        return ChildProcess(command, detaches=config.detached, creationflags=BACKGROUND_FLAGS)
    except OSError as error:
        cause = AT_THE_PROCESS_LIMIT if isinstance(error, BlockingIOError) else error
        raise GputopError(f"The sampler could not be started: {cause}.", "sampler_failed") from None


def _first_snapshot_timeout_s(config: SamplerConfig) -> float:
    # The child has a timeout each to list NVIDIA's GPUs, to list the others, and to read them.
    timeout_s = STARTUP_TIMEOUT_S + config.first_window_s + 3 * config.timeout_s + _GRACE_S
    return timeout_s + config.profiler_wait_s if config.counters == "profiler" else timeout_s


def _receive(child: ChildProcess, timeout_s: float, wait_s: float = math.inf) -> bytes | None:
    """As `ChildProcess.receive`, but a hang or a crash is a GputopError."""
    try:
        line = child.receive(timeout_s, wait_s)
    except ChildHungError:
        raise GputopError(f"The sampler gave no answer for {timeout_s:.0f} s.", "sampler_hung") from None
    except ChildEndedError as end:
        raise GputopError(_crash_message(end.status, end.last_stderr_line), "sampler_crashed") from None
    return line.text if line else None


def _crash_message(status: int, last_stderr_line: str) -> str:
    signal_name = fatal_signal(status)
    is_windows_exception = status > _MAX_EXIT_CODE
    if last_stderr_line.endswith(NO_NEW_THREAD):
        return f"The sampler could not go on: {AT_THE_PROCESS_LIMIT}."
    if signal_name:
        message = f"The sampler crashed ({signal_name})"
    elif is_windows_exception:
        message = f"The sampler crashed (status {status:#x})"
    elif status:
        message = f"The sampler crashed (status {status})"
    else:
        message = "The sampler crashed"
    if is_windows_exception or signal_name in ("SIGSEGV", "SIGBUS"):
        message += ", most likely inside the driver's library"
    if last_stderr_line and not signal_name:
        return f"{message}: {last_stderr_line}"
    return f"{message}."


def _has_a_failed_driver(snapshot: Snapshot) -> bool:
    return any(error.gpu is None for error in snapshot.errors)


def _has_lost_every_nvidia_gpu(snapshot: Snapshot) -> bool:
    nvidia = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia"]
    if not nvidia:
        return False
    return all(gpu.status == "lost" and gpu.age_s > _ALL_LOST_S for gpu in nvidia)
