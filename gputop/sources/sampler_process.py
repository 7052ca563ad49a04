"""The parent's end of one sampler process: it starts the child, asks for snapshots, and says how the child failed."""

import json
import time
from queue import Empty, SimpleQueue

from gputop.errors import AT_THE_PROCESS_LIMIT, NO_NEW_THREAD, GputopError
from gputop.host.exit_status import fatal_signal
from gputop.ipc.child import BACKGROUND_FLAGS, LinePipe, python_command
from gputop.sampler.config import WITH_ENERGY, WITH_POWER_SAMPLES, SamplerConfig

_SECOND_CHANCE_S = 0.3
_POLL_S = 0.02
_MAX_EXIT_CODE = 255  # a higher status is the code of a Windows exception, such as an access violation


class _Exited:
    """The child has ended."""

    def __init__(self, status: int) -> None:
        self.status = status


class _Stopped:
    """The child was stopped on purpose, and nobody should wait for it any longer."""


class SamplerProcess:
    def __init__(self, config: SamplerConfig) -> None:
        self.started_at = time.monotonic()
        self.has_answered = False
        self.has_been_asked = False
        """For a second snapshot, which a one-shot never wants."""
        self._inbox: SimpleQueue[bytes | _Exited | _Stopped] = SimpleQueue()
        try:
            command = python_command("gputop.sampler.child", json.dumps(config._asdict()))
            self._pipe = LinePipe(
                command, self._inbox.put, self._on_exit, config.detached, creationflags=BACKGROUND_FLAGS
            )
        except OSError as error:
            cause = AT_THE_PROCESS_LIMIT if isinstance(error, BlockingIOError) else error
            raise GputopError(f"The sampler could not be started: {cause}.", "sampler_failed") from None

    def _on_exit(self, status: int) -> None:
        self._inbox.put(_Exited(status))

    @property
    def alive(self) -> bool:
        return self._pipe.alive

    def request(self, energy: bool, power_samples: bool) -> None:
        """Ask for a snapshot. The first one comes unasked."""
        self.has_been_asked = True
        self._pipe.send(bytes([(WITH_ENERGY if energy else 0) | (WITH_POWER_SAMPLES if power_samples else 0)]))

    def has_news_within(self, seconds: float) -> bool:
        """Whether `receive` would return at once, after waiting this long at most."""
        deadline = time.monotonic() + seconds
        while self._inbox.empty() and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return not self._inbox.empty()

    def receive(self, seconds: float) -> bytes | None:
        """A snapshot's line, or None once stopped. Raises GputopError if the child has hung or crashed."""
        try:
            try:
                message = self._inbox.get(timeout=seconds)
            except Empty:  # perhaps both processes were suspended meanwhile, and the child has yet to run
                message = self._inbox.get(timeout=_SECOND_CHANCE_S)
        except Empty:
            raise GputopError(f"The sampler gave no answer for {seconds:.0f} s.", "sampler_hung") from None
        if isinstance(message, _Exited):
            raise GputopError(_crash_message(message.status, self._pipe.last_stderr_line), "sampler_crashed")
        if isinstance(message, _Stopped):
            return None
        self.has_answered = True
        return message

    def stop(self) -> None:
        """Any thread may call this. It doesn't wait: a child that is stuck in the driver may never end."""
        self._inbox.put(_Stopped())
        self._pipe.kill()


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
