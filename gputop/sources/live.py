"""This machine, through a sampler in a child process: a driver that hangs or crashes takes only that child along.

The parent keeps the clock and asks for each snapshot, so a slow or stopped reader gets a fresh one, never a backlog.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from gputop.errors import GputopError
from gputop.sampler.child import TICK, TICK_WITH_ENERGY
from gputop.sampler.config import STARTUP_TIMEOUT_S, SamplerConfig
from gputop.sources.pipe import LinePipe
from gputop.sources.source import Source

if TYPE_CHECKING:
    from gputop.model import Snapshot

_GRACE_S = 2.0  # on top of the child's own deadline, for naming processes on a crowded machine
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 30.0
_HEALTHY_S = 60.0
_ALL_LOST_S = 15.0
_MAX_UNKILLABLE = 2


def python_command(module: str, *arguments: object) -> list[str]:
    """Calls a module's `main`. `python -m` would import from the working directory, so it gets our path without it."""
    home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    launch_folders = (os.path.realpath(os.path.dirname(sys.argv[0])), os.path.realpath(".")) if _has_cwd() else ()
    path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    if path[:1] == sys.path[:1] and os.path.realpath(path[0]) in launch_folders:
        del path[0]
    path = path if home in path else [home, *path]
    code = f"import sys; sys.path[:] = {path!a}; from {module} import main; main{arguments}"
    return [sys.executable, "-S", "-c", code]


def _has_cwd() -> bool:
    try:
        return bool(os.getcwd() and sys.argv)
    except OSError:  # it was deleted
        return False


class _Child:
    def __init__(self, config: SamplerConfig) -> None:
        self.inbox: SimpleQueue[bytes | int | None] = SimpleQueue()
        self.started_at, self.answered = time.monotonic(), False
        flags = {"creationflags": 0x08000200} if sys.platform == "win32" else {}  # no window, own process group
        try:
            command = python_command("gputop.sampler.child", *config)
            self.pipe = LinePipe(command, self.inbox.put, self.inbox.put, **flags)
        except OSError as error:
            raise GputopError(f"The sampler could not be started: {error}.", "sampler_failed") from None

    def receive(self, seconds: float) -> bytes | None:
        """A line, or None once stopped."""
        try:
            try:
                message = self.inbox.get(timeout=seconds)
            except Empty:  # perhaps both were suspended meanwhile
                message = self.inbox.get(timeout=0.3)
        except Empty:
            raise GputopError(f"The sampler gave no answer for {seconds:.0f} s.", "sampler_hung") from None
        if isinstance(message, int):
            raise GputopError(_crash_message(message, self.pipe.last_words), "sampler_crashed")
        self.answered = True
        return message

    def stop(self) -> None:
        self.inbox.put(None)
        self.pipe.kill()


def _crash_message(status: int, last_words: str) -> str:
    import signal

    name = next((each.name for each in signal.Signals if each == -status), None)
    how = name or (f"status {status:#x}" if status > 255 else f"status {status}")
    blame = ", most likely inside the driver's library" if name in ("SIGSEGV", "SIGBUS") or status > 255 else ""
    return f"The sampler crashed ({how}){blame}" + (f": {last_words}" if last_words and not name else ".")


class Live(Source):
    def __init__(self, config: SamplerConfig) -> None:
        """Starts the child at once, so that it gets going while the caller is still importing."""
        self._config = config
        self._lock, self._wake = threading.Lock(), threading.Event()
        self._closed = self._paused = self._hurry = False
        self._stopped: list[LinePipe] = []
        self._child: _Child | None = _Child(config)
        self._retry_at, self._retry_s = 0.0, _FIRST_RETRY_S

    def __iter__(self) -> Iterator[Snapshot]:
        from gputop.sources.outage import Outage

        outage = Outage(self._config.interval_s)
        due: float | None = None
        while not self._closed:
            if self._paused:
                self._sleep(3600)
                continue
            try:
                snapshot = self._fetch()
            except GputopError as error:
                self._give_up_child()
                outage.begin(error)
                snapshot = None
            if self._closed or self._paused:
                continue
            snapshot = outage.cover() if snapshot is None else outage.remember(snapshot)
            if snapshot is None:
                self._sleep(0 if self._child else 0.1)
                continue
            now = time.monotonic()
            due = now if due is None or now - due > self._config.interval_s else due  # no ticks to catch up
            yield snapshot
            due += self._config.interval_s
            if self._sleep(due - time.monotonic()) or time.monotonic() - due > self._config.interval_s / 2:
                due = time.monotonic()

    def _sleep(self, seconds: float) -> bool:
        woken = self._wake.wait(max(seconds, 0))
        self._wake.clear()
        return woken

    def _fetch(self) -> Snapshot | None:
        from gputop.model import decode

        config, child = self._config, self._child
        if child is None and (child := self._restart()) is None:
            return None
        if child.answered:
            hurry, self._hurry = self._hurry, False
            child.pipe.send(TICK_WITH_ENERGY if hurry and config.energy else TICK)
            line = child.receive(config.timeout_s + _GRACE_S)
        else:
            patience_s = STARTUP_TIMEOUT_S + config.first_window_s + 2 * config.timeout_s + _GRACE_S
            left_s = child.started_at + patience_s - time.monotonic()
            # After a failure the ticks go on, saying so, while the new child starts.
            if self._retry_at and left_s > 0 and not self._arrives(child, min(config.interval_s, 1.0)):
                return None
            line = child.receive(max(left_s, 0))
        if line is None:
            return None
        snapshot = decode(line)
        nvidia = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia"]
        if not snapshot.gpus:
            self._give_up_child()
        elif nvidia and all(gpu.status == "lost" and gpu.age_s > _ALL_LOST_S for gpu in nvidia):
            self._stop_child()  # a driver that was reloaded answers only a new process
            self._retry_at = time.monotonic()
        return snapshot

    @staticmethod
    def _arrives(child: _Child, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while child.inbox.empty() and time.monotonic() < deadline:
            time.sleep(0.02)
        return not child.inbox.empty()

    def _restart(self) -> _Child | None:
        with self._lock:
            self._stopped = [pipe for pipe in self._stopped if pipe.alive]
            blocked = self._closed or self._paused or len(self._stopped) >= _MAX_UNKILLABLE
            if not blocked and time.monotonic() >= self._retry_at:
                self._child = _Child(self._config._replace(first_window_s=0.0))
            return self._child

    def _stop_child(self) -> _Child | None:
        with self._lock:
            child, self._child = self._child, None
            if child:
                child.stop()
                self._stopped.append(child.pipe)
            return child

    def _give_up_child(self) -> None:
        child, now = self._stop_child(), time.monotonic()
        if child and child.answered and now - child.started_at > _HEALTHY_S:
            self._retry_s = _FIRST_RETRY_S
        self._retry_at, self._retry_s = now + self._retry_s, min(self._retry_s * 2, _LAST_RETRY_S)

    def sample_now(self) -> None:
        """Have the next snapshot taken at once."""
        self._hurry = True
        self._wake.set()

    def set_paused(self, paused: bool) -> None:
        """An open driver keeps a laptop's GPU awake and blocks a reset, so a pause ends the child."""
        self._paused, self._retry_at = paused, 0.0
        if paused:
            self._stop_child()
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._stop_child()
        self._wake.set()
