"""Runs the command of `--notify`, on threads that the monitor never waits for."""

import signal
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import IO

import psutil

from gputop import units
from gputop.codec import encode
from gputop.events.event import HostEvent
from gputop.host.exit_status import shell_exit_code
from gputop.ipc.child import BACKGROUND_FLAGS
from gputop.masking import masked_text
from gputop.outputs import phrases
from gputop.text import MAX_MESSAGE

TIME_LIMIT_S = 30.0
_TURN_S = 1.0  # notices keep their order, unless a command takes longer than this
_FAILURE_SHOWN_S = 30.0  # at least
_MOST_UNFINISHED = 1000
_TERMINATED = 128 + signal.SIGTERM
_STDERR_BYTES = 300


class Notifier:
    def __init__(self, command: str) -> None:
        self._command = command
        self._queue: SimpleQueue[HostEvent] = SimpleQueue()
        self._changed = threading.Condition()
        self._unfinished = 0
        self._turn_s = _TURN_S
        self._is_finishing = False
        self.failure: str | None = None
        """What went wrong last, until a notice that is half a minute later or more gets through."""
        self._failed_at = 0.0
        threading.Thread(target=self._dispatch, daemon=True).start()

    def send(self, event: HostEvent) -> None:
        with self._changed:
            if self._is_finishing:
                return  # what ends gputop may end its ssh too, and that is no outage
            if self._unfinished >= _MOST_UNFINISHED:
                self._fail(event, f"was not run, since {_MOST_UNFINISHED} notices are waiting")
                return
            self._unfinished += 1
        self._queue.put(event)

    def finish(self, seconds: float) -> str | None:
        """Wait this long at most for the last notices. Returns a sentence if some are not through."""
        with self._changed:
            self._is_finishing = True
            self._turn_s = min(self._turn_s, seconds / 2 / max(self._unfinished, 1))  # so that each gets started
            if self._changed.wait_for(lambda: self._unfinished == 0, seconds):
                return None
            return f"The --notify command had not finished for {units.plural(self._unfinished, 'event')}."

    def _dispatch(self) -> None:
        while True:
            delivery = threading.Thread(target=self._deliver, args=[self._queue.get()], daemon=True)
            delivery.start()
            delivery.join(self._turn_s)

    def _deliver(self, event: HostEvent) -> None:
        began_at = time.monotonic()
        try:
            problem = _run(self._command, encode(event) + b"\n")
        except OSError as error:
            problem = f"could not be started: {error}"
        with self._changed:
            if problem:
                self._fail(event, problem)
            elif began_at > self._failed_at + _FAILURE_SHOWN_S:
                self.failure = None
            self._unfinished -= 1
            self._changed.notify_all()

    def _fail(self, event: HostEvent, problem: str) -> None:
        about = f"{event.code} at {phrases.clock_time(event.time, with_date=False)}"
        self.failure = masked_text(f"For {about}, the --notify command {problem.rstrip('.')}.", MAX_MESSAGE)
        self._failed_at = time.monotonic()


def _run(command: str, line: bytes, may_repeat: bool = True) -> str | None:
    """Returns what went wrong. The command gets no terminal, and none of its output mixes with gputop's."""
    # With a pipe for stderr, anything that the command leaves in the background would be waited for too.
    with tempfile.TemporaryFile() as stderr:
        shell = subprocess.Popen(
            command,
            shell=True,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            start_new_session=True,
            creationflags=BACKGROUND_FLAGS,
        )
        try:
            shell.communicate(line, TIME_LIMIT_S)
        except subprocess.TimeoutExpired:
            _kill_with_children(shell)
            return f"was killed after {TIME_LIMIT_S:g} s"
        if shell.returncode == 0:
            return None
        if may_repeat and shell_exit_code(shell.returncode) == _TERMINATED:  # `scancel` signals every process
            return _run(command, line, may_repeat=False)
        return f"exited with {shell_exit_code(shell.returncode)}{_last_words(stderr)}"


def _kill_with_children(shell: subprocess.Popen[bytes]) -> None:
    children = []
    with suppress(psutil.Error):
        children = psutil.Process(shell.pid).children(recursive=True)
    shell.kill()
    for child in children:
        with suppress(psutil.Error):
            child.kill()
    shell.wait()


def _last_words(stderr: IO[bytes]) -> str:
    stderr.seek(max(stderr.seek(0, 2) - _STDERR_BYTES, 0))
    lines = stderr.read(_STDERR_BYTES).decode(errors="replace").strip().splitlines()
    return f": {lines[-1]}" if lines else ""
