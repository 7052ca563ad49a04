"""Carries snapshots from a source's thread to the app, as messages."""

import threading
from collections.abc import Callable

from textual.message import Message

from gputop.model import Snapshot
from gputop.sources.source import Source

_MOST_WAITING = 256


class Feed:
    """It never holds the source up, which may be recording: while the terminal is blocked, snapshots are dropped."""

    class Arrived(Message):
        def __init__(self, feed: "Feed", snapshot: Snapshot, at: float) -> None:
            super().__init__()
            self.feed = feed
            self.snapshot = snapshot
            self.at = at

    class Failed(Message):
        def __init__(self, error: Exception) -> None:
            super().__init__()
            self.error = error

    def __init__(self, source: Source, clock: Callable[[], float], post: Callable[[Message], object]) -> None:
        self._source = source
        self._clock = clock
        self._post = post
        self._room = threading.Semaphore(_MOST_WAITING)
        threading.Thread(target=self._listen, daemon=True).start()

    def acknowledge(self) -> None:
        """One of its snapshots has been dealt with."""
        self._room.release()

    def _listen(self) -> None:
        try:
            for snapshot in self._source:
                if self._room.acquire(blocking=False):
                    self._post(self.Arrived(self, snapshot, self._clock()))
        except Exception as error:
            self._post(self.Failed(error))
