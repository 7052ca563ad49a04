"""Starts py-spy, and is the process that does so for `gputop run --why` where Yama asks that the job name its reader.

The permission extends to all of the reader's descendants. Were gputop itself named, those would include the whole job,
whose processes could then read each other. This process's only children are py-spy.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from gputop.ipc import parent
from gputop.ipc.child import python_command


class PySpyExit(NamedTuple):
    status: int
    errors: str


def start_py_spy(
    command: list[str], seconds: float, on_exit: Callable[[PySpyExit], None], **options: Any
) -> subprocess.Popen[bytes]:
    """Interrupts it once it has sampled for so long, whereupon it writes what it has. Raises OSError.

    Its own `--duration` counts samples, and so overruns where the stacks are many or deep.
    """
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, **options)

    def follow() -> None:
        assert process.stdout
        process.stdout.readline()  # it has found the interpreter; until then, the signal would kill it
        try:
            _, errors = process.communicate(timeout=None if sys.platform == "win32" else seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate()
        on_exit(PySpyExit(process.returncode, errors.decode(errors="replace")))

    threading.Thread(target=follow, daemon=True).start()
    return process


class YamaReader:
    """gputop's end of it."""

    def __init__(self) -> None:
        """Raises OSError."""
        self._process = subprocess.Popen(
            python_command(__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # signals for the job's process group are not for it
        )
        self.pid = self._process.pid
        self._numbers = count()
        self._on_exit: dict[int, Callable[[PySpyExit], None]] = {}
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def start(self, command: list[str], seconds: float, on_exit: Callable[[PySpyExit], None]) -> "YamaChild":
        """As `start_py_spy` does."""
        number = next(self._numbers)
        self._on_exit[number] = on_exit
        self.send(number, command, seconds)
        return YamaChild(self, number)

    def send(self, number: int, command: list[str] | None, seconds: float = 0) -> None:
        """Without a command, it kills the child of that number."""
        assert self._process.stdin
        with self._sending:
            os.write(self._process.stdin.fileno(), json.dumps([number, command, seconds]).encode() + b"\n")

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            for line in answers:
                number, status, errors = json.loads(line)
                self._on_exit.pop(number)(PySpyExit(status, errors))

    def close(self) -> None:
        """The job's permission ends with it."""
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()


class YamaChild(NamedTuple):
    reader: YamaReader
    number: int

    def kill(self) -> None:
        with suppress(ValueError):  # the reader is closed, and has killed it
            self.reader.send(self.number, None)


def main() -> None:
    """The reader's own end. It runs until stdin closes."""
    parent.ignore_signals()
    children: dict[int, subprocess.Popen[bytes]] = {}
    lock = threading.RLock()

    def answer(number: int, ending: PySpyExit) -> None:
        with lock:
            children.pop(number, None)
            print(json.dumps([number, *ending]), flush=True)

    for number, command, seconds in map(json.loads, sys.stdin):
        with lock:
            try:
                if command:
                    children[number] = start_py_spy(command, seconds, partial(answer, number))
                elif number in children:
                    children[number].kill()
            except OSError as error:
                answer(number, PySpyExit(1, str(error)))
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # with every py-spy that still runs
