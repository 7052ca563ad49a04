"""Makes snapshots of this machine. It runs in the child process, and its own thread never calls a driver."""

import os
import threading
import time

from msgspec.structs import replace

from gputop.analysis.analyst import Analyst
from gputop.analysis.silence import errors_of
from gputop.analysis.usage import usage_of
from gputop.analysis.visibility import cuda_view
from gputop.backends.device import Device
from gputop.backends.discovery import discover
from gputop.call_thread import CallThread
from gputop.errors import SYSTEM_LOG, GputopError
from gputop.host.machine import HostReader
from gputop.host.processes import ProcessTable
from gputop.model import SCHEMA, Error, Gpu, Snapshot, format_time
from gputop.sampler.config import STARTUP_TIMEOUT_S, SamplerConfig
from gputop.sampler.redaction import redacted
from gputop.sampler.watcher import Watcher

MIN_FIRST_WINDOW_S = 0.045  # for rates and CPU use; the counters see to their own, longer one
COLLECT_EVERY_S = 8.0  # NVML remembers about 14 s
_PREPARE_PATIENCE_S = 0.5
# Quick devices are read in turn, since threads that all run at once fight over the interpreter lock.
_HEAD_START_S, _ALL_HEAD_STARTS_S = 0.004, 0.1


def _find_devices(config: SamplerConfig) -> tuple[list[Device], list[GputopError]]:
    started, thread = threading.Event(), CallThread()
    finding = thread.submit(lambda: discover(config.counters, started.set))
    thread.submit(started.set)
    thread.retire()
    if not started.wait(STARTUP_TIMEOUT_S):
        problem = f"did not start within {STARTUP_TIMEOUT_S:.0f} s"
    elif not finding.wait(config.timeout_s):
        problem = f"started, but did not list its GPUs within {config.timeout_s:g} s"
    else:
        return finding.result()
    return [], [GputopError(f"The GPU driver {problem}. See {SYSTEM_LOG}; a reboot may be needed.", "driver_timeout")]


class Sampler:
    def __init__(self, config: SamplerConfig) -> None:
        self._config = config
        self._host = HostReader()
        devices, failures = _find_devices(config)
        self._errors = tuple(Error(failure.code, str(failure)) for failure in failures)
        self._watchers = [Watcher(device, config.timeout_s) for device in devices]
        self._analyst = Analyst(config.first_window_s)
        began = time.monotonic()
        for watcher in self._watchers:
            watcher.preparing.wait(began + _PREPARE_PATIENCE_S - time.monotonic())
        self._processes, primed_at = ProcessTable(), time.monotonic()
        self._processes.refresh((pid for watcher in self._watchers for pid in watcher.pids()), budget_s=1.0)
        ready_at = max(began + config.first_window_s, primed_at + MIN_FIRST_WINDOW_S) * bool(devices)
        while (left := ready_at - time.monotonic()) > 0:
            if left > COLLECT_EVERY_S:
                self.collect()
            time.sleep(min(left, COLLECT_EVERY_S))

    def collect(self) -> None:
        for watcher in self._watchers:
            watcher.collect()

    def _read_gpus(self, energy: bool) -> list[Gpu]:
        head_start_s = min(_HEAD_START_S, _ALL_HEAD_STARTS_S / max(len(self._watchers), 1))
        for watcher in self._watchers:
            watcher.ask(energy, head_start_s)
        for watcher in self._watchers:
            watcher.wait(max(self._config.interval_s / 2, 0.5))
        return [watcher.latest() for watcher in self._watchers]

    def sample(self, energy: bool = False) -> Snapshot:
        gpus = self._read_gpus(energy)
        now, timestamp = time.monotonic(), time.time()
        self._processes.refresh((process.pid for gpu in gpus for process in gpu.processes or ()), budget_s=0.4)
        view = cuda_view(gpus, os.environ)
        for position, gpu in enumerate(gpus):
            visible, cuda_index = view.get(gpu.uuid, (None, None))
            processes = gpu.processes and tuple(map(self._processes.complete, gpu.processes))
            gpus[position] = replace(gpu, processes=processes, cuda_visible=visible, cuda_index=cuda_index)
        rested_s = {watcher.device.identity.index: watcher.device.rested_s for watcher in self._watchers}
        gpus = self._analyst.annotate(gpus, now, timestamp, rested_s)
        snapshot = Snapshot(
            schema=SCHEMA,
            time=format_time(timestamp),
            interval_s=self._config.interval_s,
            host=self._host.read(),
            gpus=tuple(gpus),
            usage=usage_of(gpus),
            errors=(*self._errors, *errors_of(gpus)),
        )
        return redacted(snapshot) if self._config.redact else snapshot
