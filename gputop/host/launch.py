"""Run a job as the shell would have: the same files, environment and signals, and the same way of ending."""

from __future__ import annotations

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from gputop.errors import GputopError

_SIGNALS = [
    getattr(signal, f"SIG{name}")
    for name in ("HUP", "INT", "QUIT", "ABRT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "PWR", "BREAK")
    if hasattr(signal, f"SIG{name}")
]
if sys.platform == "linux":
    _SIGNALS += range(signal.SIGRTMIN, signal.SIGRTMAX + 1)


class NotStarted(GputopError):
    def __init__(self, program: str, error: OSError) -> None:
        missing = error.errno == errno.ENOENT or not program
        super().__init__(f"can't run {program}: {'not found' if missing else error.strerror}", "not_started")
        self.exit_code = 127 if missing else 126


class Launch:
    """Main thread only. From here on this process outlives the signals that would have ended it."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self._events: SimpleQueue[int | None] = SimpleQueue()
        if sys.platform != "win32":
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # were it ignored, the job's exit code would be lost
        self._witness = _start_witness()
        self._witnessed: set[int] = set()
        for number in _SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # under nohup, the job must inherit that
                signal.signal(number, lambda caught, _frame: self._events.put(caught))
        self.start_time, self._began = time.time(), time.monotonic()
        self.wall_s = 0.0
        try:
            self._process = _spawn(command, _given_environment() | variables)
        except OSError as error:
            self._dismiss_witness()
            raise NotStarted(command[0], error) from None
        self._created = float("inf")
        with suppress(psutil.Error, OSError):
            self._created = psutil.Process(self._process.pid).create_time()

    def wait(self) -> int:
        """The exit code, or minus the signal that killed the job."""

        def reap() -> None:
            self._process.wait()
            self.wall_s = time.monotonic() - self._began
            self._events.put(None)

        threading.Thread(target=reap, daemon=True).start()
        while True:
            with suppress(Empty, OSError):  # the timeout lets handlers run for signals that another thread took
                if (number := self._events.get(timeout=0.5)) is None:
                    break
                self._pass_on(number)
        self._dismiss_witness()
        return self._process.returncode

    def _pass_on(self, number: int) -> None:
        """Ctrl-C and `kill -- -GROUP` reach the job by themselves, and to many jobs a second signal means "now"."""
        if sys.platform == "win32":
            return  # the console tells every process
        if self._witness and number not in self._witnessed:
            with suppress(subprocess.TimeoutExpired):
                self._witnessed.add(abs(self._witness.wait(0.1)))  # may be another: handlers can run out of order
                self._dismiss_witness()
                self._witness = _start_witness()
        if number not in self._witnessed or os.getpgid(self._process.pid) != os.getpgrp():
            self._process.send_signal(number)
        self._witnessed.discard(number)

    def _dismiss_witness(self) -> None:
        if self._witness:
            with self._witness:
                self._witness.kill()

    def owns(self, pid: int) -> bool | None:
        """Whether a process is in the job's tree; None where it can't be seen."""
        if pid == self._process.pid:
            return True
        try:
            process = psutil.Process(pid)
            line = [process, *process.parents()]
            if any(ancestor.pid == self._process.pid for ancestor in line):
                return True
            if sys.platform == "win32":
                return False
            # An orphan has lost its ancestry, but it keeps our process group and is younger than the job.
            in_group = [ancestor for ancestor in line if os.getpgid(ancestor.pid) == os.getpgrp()]
            return bool(in_group) and in_group[-1].create_time() >= self._created
        except (psutil.Error, OSError):
            return None


def _start_witness() -> subprocess.Popen[bytes] | None:
    """An idle member of our process group. If a signal ends it too, that signal was sent to the whole group."""
    if sys.platform != "win32":
        with suppress(OSError):
            dumping = (signal.SIGQUIT, signal.SIGABRT, signal.SIGXCPU)
            traps = "".join(f"trap 'exit {n:d}' {n:d}; " for n in dumping)  # no core dumps
            words = ["/bin/sh", "-c", traps + "read _"]
            quiet = subprocess.DEVNULL
            return subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, env={})
    return None


def _spawn(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    if sys.platform == "win32":  # or the search would skip .bat files, and look beside our own Python first
        command = [shutil.which(command[0]) or command[0], *command[1:]]
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        if error.errno != errno.ENOEXEC or sys.platform == "win32":
            raise
        # A script without a #! line, as shells and execvp take it.
        script = shutil.which(command[0]) or command[0]
        return subprocess.Popen(["/bin/sh", script, *command[1:]], env=environment, close_fds=False)


def _given_environment() -> dict[str, str]:
    """Without the LC_CTYPE that Python sets for itself in the C locale."""
    environment = dict(os.environ)
    with suppress(psutil.Error, OSError):
        if environment.pop("LC_CTYPE", None) is not None and "LC_CTYPE" in (given := psutil.Process().environ()):
            environment["LC_CTYPE"] = given["LC_CTYPE"]
        return environment
    return dict(os.environ)


def end_as(status: int) -> int:
    """Die of the job's signal, so that a shell's loop stops on Ctrl-C; else give the code to exit with."""
    if sys.platform == "win32":
        return status - 2**32 if status >= 2**31 else status  # sys.exit takes a signed 32-bit number
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would overwrite the job's
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return 128 - status if status < 0 else status
