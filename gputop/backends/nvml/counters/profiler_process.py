"""The sampler's end of one profiler process. Nothing here waits long, since that process may hang."""

import threading
import time
from queue import Empty, SimpleQueue

import msgspec

from gputop.backends.nvml.counters.protocol import FAILED, LONGEST_WAIT_FOR_A_SAMPLE_S, Failure, Order, Window, remedy
from gputop.host.exit_status import fatal_signal
from gputop.ipc.child import LinePipe, python_command
from gputop.model import Unknown
from gputop.text import MAX_MESSAGE, storable

_START_S = 60.0
_HUNG_S = 10.0
_ANSWER_S = LONGEST_WAIT_FOR_A_SAMPLE_S + 0.1  # within the half second for which a tick waits for a GPU
_REMEDY = remedy("If this recurs, install the CUPTI of the CUDA version that `nvidia-smi` shows.")
_DECODER = msgspec.json.Decoder(Window | Failure)


class ProfilerProcess:
    def __init__(self, order: Order) -> None:
        """Raises OSError."""
        self.has_spoken = threading.Event()
        """Set once it samples, or has failed to."""
        self._inbox: SimpleQueue[Window | Failure] = SimpleQueue()
        self._awaited_since: float | None = time.monotonic()
        command = python_command("gputop.cuda.profiler.child", msgspec.json.encode(order).decode())
        self._pipe = LinePipe(command, self._on_line, self._on_exit)

    @property
    def alive(self) -> bool:
        return self._pipe.alive

    @property
    def is_starting(self) -> bool:
        return not self.has_spoken.is_set()

    def next_window(self) -> Window | Failure | Unknown:
        is_starting = self.is_starting
        patience_s = _START_S if is_starting else _HUNG_S
        while not self._inbox.empty():  # a window that came too late for its tick would pass for this one's
            if isinstance(message := self._inbox.get(), Failure):
                return message
            self._awaited_since = None
        if self._awaited_since is not None:
            if time.monotonic() - self._awaited_since > patience_s:
                return Failure("profiler_hung", f"The profiler gave no answer for {patience_s:.0f} s. {_REMEDY}")
            return Unknown.WARMING_UP if is_starting else Unknown.TIMEOUT
        self._pipe.send(b"w")
        try:
            return self._inbox.get(timeout=_ANSWER_S)
        except Empty:
            self._awaited_since = time.monotonic()
            return Unknown.TIMEOUT

    def stop(self) -> None:
        self._pipe.kill()

    def _on_line(self, line: bytes) -> None:
        try:
            self._deliver(_DECODER.decode(line))
        except msgspec.MsgspecError as error:
            self._deliver(Failure(FAILED, f"The profiler's answer can't be read ({error}): install gputop again."))

    def _on_exit(self, status: int) -> None:
        cause = fatal_signal(status) or storable(self._pipe.last_stderr_line, MAX_MESSAGE) or f"status {status}"
        self._deliver(Failure("profiler_crashed", f"The profiler crashed ({cause}). {_REMEDY}"))

    def _deliver(self, message: Window | Failure) -> None:
        self._inbox.put(message)
        self.has_spoken.set()
