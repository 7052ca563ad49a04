"""A process that starts py-spy for `gputop run --why`, where Yama asks that the job name its reader.

The permission extends to all of the reader's descendants. Were gputop itself named, those would include the whole job,
whose processes could then read each other. This process's only children are py-spy.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from typing import Any

from gputop.ipc import parent
from gputop.ipc.child import python_command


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
        self._children: dict[int, YamaChild] = {}
        self._sending = threading.Lock()
        threading.Thread(target=self._listen, daemon=True).start()

    def start(self, command: list[str]) -> "YamaChild":
        """Raises OSError."""
        number = next(self._numbers)
        child = self._children[number] = YamaChild(self, number)
        self.send(number, command)
        return child

    def send(self, number: int, command: list[str] | None) -> None:
        """Without a command, it kills the child of that number."""
        assert self._process.stdin
        with self._sending:
            os.write(self._process.stdin.fileno(), json.dumps([number, command]).encode() + b"\n")

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as answers:
            for line in answers:
                number, status, errors = json.loads(line)
                self._children.pop(number).ended.put((status, errors.encode()))

    def close(self) -> None:
        """The job's permission ends with it."""
        assert self._process.stdin
        self._process.stdin.close()
        self._process.wait()


class YamaChild:
    """It has what a `PySpyRun` needs of a Popen."""

    def __init__(self, reader: YamaReader, number: int) -> None:
        self.ended: SimpleQueue[tuple[int, bytes]] = SimpleQueue()
        self.returncode = 0
        self._reader = reader
        self._number = number

    def communicate(self, *, timeout: float) -> tuple[None, bytes]:
        try:
            self.returncode, errors = self.ended.get(timeout=timeout)
        except Empty:
            raise subprocess.TimeoutExpired("py-spy", timeout) from None
        return None, errors

    def kill(self) -> None:
        with suppress(ValueError):  # the reader is closed, and has killed it
            self._reader.send(self._number, None)


def main() -> None:
    """The reader's own end. It runs until stdin closes."""
    parent.ignore_signals()
    children: dict[int, subprocess.Popen[bytes]] = {}
    answering = threading.Lock()

    def answer(*fields: Any) -> None:
        with answering:
            print(json.dumps(fields), flush=True)

    def wait_for(number: int) -> None:
        _, errors = children[number].communicate()
        answer(number, children.pop(number).returncode, errors.decode(errors="replace"))

    for number, command in map(json.loads, sys.stdin):
        if command is None:
            with suppress(KeyError):  # it has ended
                children[number].kill()
            continue
        try:
            children[number] = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            )
        except OSError as error:
            answer(number, 1, str(error))
        else:
            threading.Thread(target=wait_for, args=[number], daemon=True).start()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # with every py-spy that still runs
