"""Counters from CUPTI's PM sampling, which Turing and newer have. A process of its own reads them, for each GPU."""

import logging
import sys

import msgspec

from gputop.backends.nvml.calls import Caller
from gputop.backends.nvml.counters import protocol
from gputop.backends.nvml.counters.protocol import CounterWindow, Failure, ProfilerOptions
from gputop.backends.nvml.counters.source import CounterSource, CounterTarget, as_percent
from gputop.backends.nvml.library import nv
from gputop.backends.nvml.sensors import read_capability, read_virtualization
from gputop.backends.readings import Readings
from gputop.catalog.chips import has_pm_sampling
from gputop.catalog.codes import PROFILER_ERRORS
from gputop.host.exit_status import fatal_signal
from gputop.ipc.child import ChildEndedError, ChildHungError, ChildProcess, python_command
from gputop.ipc.supervisor import Supervisor
from gputop.model import Error, Unknown
from gputop.text import MAX_MESSAGE, storable

logger = logging.getLogger(__name__)

_SAMPLES_IN_AN_INTERVAL = 8
_SHORTEST_PERIOD_S = 0.025
_LONGEST_PERIOD_S = 0.125
_LONGEST_RETRY_S = 120.0  # each try costs half a second of a core
_LASTING_RETRY_S = 30.0
_START_TIMEOUT_S = 60.0
_ANSWER_TIMEOUT_S = 10.0
_ANSWER_WAIT_S = protocol.LONGEST_WAIT_FOR_A_SAMPLE_S + 0.1  # within the half second for which a tick waits for a GPU
_SLOW_START_S = 10.0  # less than a first snapshot waits, so that one which has waited in vain says why
_SLOW_START_REMEDY = "If it never does, install the CUPTI of the CUDA version that `nvidia-smi` shows."
_SLOW_START = Failure("profiler_hung", f"The profiler is slow to start. {protocol.remedy(_SLOW_START_REMEDY)}")
_REMEDY = protocol.remedy("If this recurs, install the CUPTI of the CUDA version that `nvidia-smi` shows.")
_DECODER = msgspec.json.Decoder(CounterWindow | Failure)


class ProfilerCounters(CounterSource):
    def __init__(self, target: CounterTarget, caller: Caller, interval_s: float) -> None:
        self._target = target
        self._caller = caller
        self._period_s = min(max(interval_s / _SAMPLES_IN_AN_INTERVAL, _SHORTEST_PERIOD_S), _LONGEST_PERIOD_S)
        self._has_overflowed = False
        self._supervisor = Supervisor()

    def start(self, gpu_handle: object) -> None:
        if not self._supervisor.is_due:
            return
        if obstacle := self._obstacle(gpu_handle):
            self._give_up(obstacle)
            return
        try:
            self._supervisor.start_if_due(self._start_process)
        except OSError as error:
            self._give_up(Failure(protocol.FAILED, f"The profiler's process could not be started: {error}."))

    def wait_until_started(self, seconds: float) -> None:
        child = self._supervisor.child
        if child and not child.has_answered:
            child.wait(seconds)

    def read(self, gpu_handle: object, readings: Readings, has_nvlink: bool) -> None:
        self.start(gpu_handle)
        child = self._supervisor.child
        answer = _next_window(child) if child else Unknown.ERROR
        if isinstance(answer, Failure):
            self._give_up(answer)
        elif isinstance(answer, CounterWindow):
            self._supervisor.record_success()
        elif child and not child.has_answered and child.silent_s > _SLOW_START_S:
            self.error = self._error_of(_SLOW_START)
        if isinstance(answer, CounterWindow) and answer.seconds:
            self.error = None
            self.tensor_hz = answer.tensor_hz
            _set_readings(answer, readings)
        elif self.error:  # it stands until there are readings again
            readings.set("activity", PROFILER_ERRORS[self.error.code].reason)
        else:
            readings.set("activity", answer if isinstance(answer, Unknown) else Unknown.WARMING_UP)

    def let_go(self, in_mig_mode: bool = False) -> None:
        """Its process could keep a GPU awake, or block a reset."""
        self.close()
        self.error = self._error_of(protocol.MIG) if in_mig_mode else None

    def close(self) -> None:
        self._supervisor.stop_child()

    def _start_process(self) -> ChildProcess:
        options = ProfilerOptions(self._target.uuid, self._period_s, self._has_overflowed)
        return ChildProcess(python_command("gputop.cuda.profiler.child", msgspec.json.encode(options).decode()))

    def _obstacle(self, gpu_handle: object) -> Failure | None:
        """What rules the profiler out, and can be known without starting it."""
        if sys.platform != "linux":
            return Failure(protocol.UNSUPPORTED, "The profiler works on Linux only. Use --counters auto.")
        if self._caller.call("profiler mig mode", lambda: nv.nvmlDeviceGetMigMode(gpu_handle)[0]) == 1:
            return protocol.MIG
        if read_virtualization(self._caller, gpu_handle) == "vgpu":
            return protocol.VGPU
        capability = read_capability(self._caller, gpu_handle)
        if not isinstance(capability, Unknown) and not has_pm_sampling(capability):
            cause = f"The profiler needs Turing or newer, and this GPU has compute capability {capability}"
            return Failure(protocol.UNSUPPORTED, f"{cause}. Use --counters auto.")
        return None

    def _error_of(self, failure: Failure) -> Error:
        return Error(failure.code, failure.message, self._target.gpu_index)

    def _give_up(self, failure: Failure) -> None:
        logger.debug("%s %s: %s", self._caller.label, failure.code, failure.message)
        self.error = self._error_of(failure)
        self._has_overflowed |= failure.code == protocol.OVERFLOW
        first_wait_s = None if PROFILER_ERRORS[failure.code].may_pass else _LASTING_RETRY_S
        self._supervisor.record_failure(first_wait_s, _LONGEST_RETRY_S)


def _next_window(child: ChildProcess) -> CounterWindow | Failure | Unknown:
    """It never waits long, since the profiler may hang."""
    if child.is_answer_pending:
        overdue = _receive(child, wait_s=0)
        if not isinstance(overdue, CounterWindow):  # one that came too late for its tick would pass for this one's
            return overdue
    child.send(b"w")
    return _receive(child, _ANSWER_WAIT_S)


def _receive(child: ChildProcess, wait_s: float) -> CounterWindow | Failure | Unknown:
    timeout_s = _ANSWER_TIMEOUT_S if child.has_answered else _START_TIMEOUT_S
    try:
        line = child.receive(timeout_s, wait_s)
    except ChildHungError:
        return Failure("profiler_hung", f"The profiler gave no answer for {timeout_s:.0f} s. {_REMEDY}")
    except ChildEndedError as end:
        cause = fatal_signal(end.status) or storable(end.last_stderr_line, MAX_MESSAGE) or f"status {end.status}"
        return Failure("profiler_crashed", f"The profiler crashed ({cause}). {_REMEDY}")
    if line is None:
        return Unknown.TIMEOUT if child.has_answered else Unknown.WARMING_UP
    try:
        answer: CounterWindow | Failure = _DECODER.decode(line.text)
    except msgspec.MsgspecError as error:  # gputop was upgraded while it ran
        return Failure(protocol.FAILED, f"The profiler's answer can't be read ({error}): install gputop again.")
    return answer


def _set_readings(window: CounterWindow, readings: Readings) -> None:
    readings.set("activity.source", "profiler")
    readings.set("activity.window_s", round(window.seconds, 3))
    for path, value in window.means.items():
        if value is None:
            readings.set(path, Unknown.INVALID)
        else:
            readings.set(path, as_percent(value) if path.endswith("_pct") else round(value))
