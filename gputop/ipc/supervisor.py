"""Keeps one child process running: after a failure it starts another, each time after twice as long a wait."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from gputop.ipc.child import ChildProcess

FIRST_WAIT_S = 1.0
LONGEST_WAIT_S = 30.0


class Supervisor:
    """It has no thread and never waits. Its owner calls `start_if_due` on each tick, and says how the child did.

    Any thread may pause or close it.
    """

    def __init__(self, most_unkillable: float = 1, healthy_s: float = 60.0) -> None:
        """None is started while `most_unkillable` children have outlived their kill, as those stuck in a driver do.

        Once a child has worked for `healthy_s`, the next failure counts as the first.
        """
        self.child: ChildProcess | None = None
        self._most_unkillable = most_unkillable
        self._healthy_s = healthy_s
        self._lock = threading.RLock()
        self._killed: list[ChildProcess] = []
        self._paused = False
        self._closed = False
        self._wait_s = 0.0
        self._retry_at = 0.0

    @property
    def is_due(self) -> bool:
        """Whether there is no child, and one may be started now."""
        if self.child or self._paused or self._closed or time.monotonic() < self._retry_at:
            return False
        return sum(child.alive for child in self._killed) < self._most_unkillable

    def start_if_due(self, start: Callable[[], ChildProcess]) -> ChildProcess | None:
        """The child, new or not, if there is one. It raises whatever `start` does."""
        with self._lock:
            if self.is_due:
                self.child = start()
            return self.child

    def record_success(self) -> None:
        """The child has given a usable answer."""
        child = self.child
        if child and time.monotonic() - child.started_at >= self._healthy_s:
            self._wait_s = 0.0

    def record_failure(self, first_wait_s: float | None = None, longest_wait_s: float | None = None) -> None:
        """Stop the child, and put off the next. A failure that calls for other waits than the usual gives its own."""
        self.stop_child()
        self._wait_s = max(self._wait_s * 2, first_wait_s or FIRST_WAIT_S)
        self._wait_s = min(self._wait_s, longest_wait_s or LONGEST_WAIT_S)
        self._retry_at = time.monotonic() + self._wait_s

    def skip_wait(self) -> None:
        """The next start is due at once. Should it fail, the waits go on growing from where they were."""
        self._retry_at = 0.0

    def stop_child(self) -> None:
        """It counts as no failure, so the next may start at once."""
        with self._lock:
            child, self.child = self.child, None
            if child:
                child.stop()
                self._killed = [each for each in (*self._killed, child) if each.alive]

    def take_over(self, other: Supervisor) -> None:
        """Replace the child by that of another supervisor."""
        with self._lock, other._lock:
            if self.child and other.child:
                self.stop_child()
                self.child, other.child = other.child, None

    def set_paused(self, paused: bool) -> None:
        """There is no child during a pause."""
        self._paused = paused
        if paused:
            self.stop_child()

    def close(self) -> None:
        self._closed = True
        self.stop_child()
