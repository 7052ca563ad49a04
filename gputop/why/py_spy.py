"""Runs py-spy on one process for a short stretch. It never stops that process, and never reads its variables."""

import logging
import math
import os
import re
import shutil
import sys
import sysconfig
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import msgspec
import psutil

from gputop.host.clock import boot_clock
from gputop.text import storable
from gputop.why.reader import PySpyExit, PySpyRequest, ask_reader, start_py_spy
from gputop.why.stacks import StackSpan, read_spans

logger = logging.getLogger(__name__)

INSTALL_PY_SPY = "Run `pip install py-spy` beside gputop, or set GPUTOP_PY_SPY to the path of a copy."
_GRACE_S = 4.0  # for finding the interpreter in a large process
_STACKS_PER_S = 2500  # that py-spy can read, with time to spare
_ASLEEP_CPU_SHARE = 0.02
_DENIED = re.compile(r"permission denied|operation not permitted|access is denied", re.IGNORECASE)


class Refusal(NamedTuple):
    code: str
    """denied, not_python or unavailable."""
    detail: str = ""
    may_pass: bool = False
    """Whether another stretch may succeed."""
    by_reader: bool = False
    """Whether py-spy was started by the reader of the job's `gputop run --why`."""


def find_py_spy() -> str | None:
    """Pip puts it beside gputop, in a folder that need not be on the PATH: under pipx or sudo, it isn't."""
    if chosen := os.environ.get("GPUTOP_PY_SPY"):
        return shutil.which(chosen)
    schemes = (sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user"))
    beside_gputop = os.pathsep.join(sysconfig.get_path("scripts", scheme) for scheme in schemes)
    return shutil.which("py-spy", path=beside_gputop) or shutil.which("py-spy")


class PySpyRun:
    def __init__(self, py_spy: str, pid: int, seconds: int, rate: int, run_pids: list[int]) -> None:
        """Starts at once, as a child of the reader if one of `run_pids` has one. Raises OSError."""
        self._exit: SimpleQueue[PySpyExit] = SimpleQueue()
        self._pid = pid
        threads, self._main_cpu_s = _threads_and_main_cpu_s(pid)
        self.main_has_slept = False
        """Whether the process's main thread has used next to no CPU meanwhile. It is known after `finish`."""
        if sys.platform == "win32":  # where py-spy can't be interrupted, so it has to keep up
            rate = min(rate, _STACKS_PER_S // threads + 1)
        request = PySpyRequest(pid, seconds, rate)
        self._in_reader = ask_reader(run_pids, request, self._exit.put)
        # Signals for the job's process group are not for it.
        self._process = self._in_reader or start_py_spy(py_spy, request, self._exit.put, in_new_session=True)
        self._started_at = boot_clock()
        self._deadline = time.monotonic() + seconds + _GRACE_S

    def cancel(self) -> None:
        with suppress(OSError):
            self._process.kill()

    def finish(self) -> list[list[StackSpan]] | Refusal:
        """Waits for its end. Returns the spans of each thread, of which there is at least one."""
        try:
            status, errors, trace = self._exit.get(timeout=max(self._deadline - time.monotonic(), 0.1))
        except Empty:
            self.cancel()
            with suppress(Empty):  # it may be stuck in the kernel, behind the job
                self._exit.get(timeout=1)
            return Refusal("unavailable", "it gave no answer in time", may_pass=True)
        if status:
            return _refusal(errors, status)._replace(by_reader=self._in_reader is not None)
        main_cpu_s = _threads_and_main_cpu_s(self._pid)[1] - self._main_cpu_s
        self.main_has_slept = main_cpu_s < (boot_clock() - self._started_at) * _ASLEEP_CPU_SHARE
        try:
            threads = read_spans(trace, self._started_at)
        except msgspec.DecodeError as error:
            return Refusal("unavailable", f"its output can't be read ({error})", may_pass=True)
        return threads or Refusal("unavailable", "it found no stack that it could read", may_pass=True)


def _threads_and_main_cpu_s(pid: int) -> tuple[int, float]:
    """On Linux the main thread has the process's number, and on Windows it comes first."""
    with suppress(psutil.Error, OSError, ValueError):
        threads = psutil.Process(pid).threads()
        main = max(threads, key=lambda thread: thread.id == pid)
        return len(threads), main.user_time + main.system_time
    return 1, math.nan


def _refusal(errors: str, status: int) -> Refusal:
    logger.debug("py-spy ended with %s: %s", status, errors)
    if _DENIED.search(errors):
        return Refusal("denied")
    first_line = storable(errors.strip().partition("\n")[0].removeprefix("Error: ").strip().rstrip("."))
    if "Failed to find python version" in errors:
        return Refusal("not_python", first_line)
    return Refusal("unavailable", first_line or f"it ended with status {status}", may_pass="Unsupported" not in errors)
