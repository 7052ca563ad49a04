"""Carries snapshots from a source's thread to the screen's."""

import threading
from collections import deque
from collections.abc import Callable

from gputop.model import Snapshot
from gputop.tui.state import State


class Feed:
    def __init__(self, state: State) -> None:
        self.state = state
        self.wake: Callable[[], object] = lambda: None
        """Called on the source's thread when there is something to deliver."""
        self._inbox: deque[Snapshot | Exception] = deque(maxlen=256)
        if state.playback:
            state.playback.index(state.remember)
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            for snapshot in self.state.source:
                self._inbox.append(snapshot)
                if len(self._inbox) == 1:
                    self.wake()
        except Exception as error:
            self._inbox.append(error)
            self.wake()

    def deliver(self) -> bool:
        """Hand what has come to the state, and say whether anything had. Raises what the source raised."""
        state, anything = self.state, bool(self._inbox)
        while self._inbox:
            arrival = self._inbox.popleft()
            if isinstance(arrival, Exception):
                raise arrival
            if not state.shown and not state.several_hosts:
                state.wanted.check(arrival)
            state.receive(arrival)
        return anything
