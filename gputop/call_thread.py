"""Calls that may never return, made on a thread where they can't hold anyone up.

concurrent.futures won't do: it joins its threads at exit, and these may be stuck in the kernel.
"""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Call(Generic[T]):
    """One call, which is waiting, running or over. Its times are on the monotonic clock."""

    def __init__(self, function: Callable[[], T]) -> None:
        self.asked_at = time.monotonic()
        self.ended_at: float | None = None
        self._function = function
        self._error: Exception | None = None
        self._running = threading.Lock()
        self._running.acquire()

    def run(self) -> None:
        try:
            self._value = self._function()
        except Exception as error:
            self._error = error
        self.ended_at = time.monotonic()
        self._running.release()

    def wait(self, seconds: float) -> bool:
        """Whether it has ended. Only one thread at a time may wait."""
        return self.ended_at is not None or self._running.acquire(timeout=max(seconds, 0))

    def result(self) -> T:
        """What the function returned or raised, once the call has ended."""
        if self._error:
            raise self._error
        return self._value


class CallThread:
    """One thread that makes calls in turn."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Call[Any] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while call := self._calls.get():
            call.run()

    def submit(self, function: Callable[[], T]) -> Call[T]:
        call = Call(function)
        self._calls.put(call)
        return call

    def retire(self) -> None:
        """End the thread after the calls that it already has."""
        self._calls.put(None)
