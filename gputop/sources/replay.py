"""Playing saved snapshots back, in memory that hardly grows with the file."""

import os
import threading
import time
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator

from gputop.errors import GputopError
from gputop.model import Snapshot
from gputop.recording.archive import Archive, Place, Tick
from gputop.sources.source import Playback

DEMO_PATH = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "demo.jsonl.gz")
_GAP_INTERVALS = 3


class Replay(Playback):
    def __init__(self, path: str, *, paced: bool = True, demo: bool = False) -> None:
        """Unless `paced`, it runs through at full speed and ends. A paced demo starts over at its end."""
        self._archive = Archive(path, demo)
        self._paced, self._loops = paced, demo
        self._changed = threading.Condition()
        self._speed = 1.0
        self._closed = self._paused = self._onward = False
        self._sought: float | None = None
        self._times, self._positions, self._lines = array("d"), array("q"), array("q")
        first = next(self._archive.ticks())
        self.hosts_count = len(first.snapshots)
        self.start = self.end = first.time

    @property
    def speed(self) -> float:
        return self._speed

    @speed.setter
    def speed(self, speed: float) -> None:
        with self._changed:
            self._speed = speed
            self._changed.notify_all()

    def seek(self, timestamp: float, onward: bool = False) -> None:
        with self._changed:
            self._sought, self._onward, self.finished = timestamp, onward, False
            self._changed.notify_all()

    def set_paused(self, paused: bool) -> None:
        with self._changed:
            self._paused = paused
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._archive.close()

    def index(self, on_snapshot: Callable[[Snapshot], None]) -> None:
        threading.Thread(target=self._index, args=[on_snapshot], daemon=True).start()

    def _index(self, on_snapshot: Callable[[Snapshot], None]) -> None:
        for tick in self._archive.ticks():
            if self._closed:
                return
            self.end = max(self.end, tick.time)  # a clock may have been set back, but the index must stay sorted
            self._positions.append(tick.place.position)
            self._lines.append(tick.place.line)
            self._times.append(self.end)
            for snapshot in tick.snapshots:
                on_snapshot(snapshot)
        self.indexed = True

    def __iter__(self) -> Iterator[Snapshot]:
        if not self._paced:
            for tick in self._archive.ticks():
                if self._closed:
                    return
                yield from tick.snapshots
            return
        while not self._closed:
            with self._changed:
                target, self._sought = self._sought, None
            yield from self._play(target)
            with self._changed:
                self.finished = self._sought is None and not self._loops
                self._changed.wait_for(lambda: self._interrupted or self._loops)

    @property
    def _interrupted(self) -> bool:
        return self._closed or self._sought is not None

    def _play(self, target: float | None) -> Iterator[Snapshot]:
        """From the last tick at or before `target`, or the first of all, until the end or an interruption."""
        number = -1 if target is None else bisect_right(self._times, target) - 1
        ticks = self._archive.ticks(Place(self._positions[number], self._lines[number]) if number >= 0 else Place())
        tick, following = next(ticks, None), next(ticks, None)
        while target is not None and following and following.time <= target and not self._interrupted:
            tick, following = following, next(ticks, None)  # the index has not got this far yet
        if target is not None and self._onward and tick and following and tick.time < target:
            tick, following = following, next(ticks, None)
        shown_at = time.monotonic()
        while tick and not self._interrupted:
            yield from tick.snapshots
            if following or self._loops:
                shown_at = self._wait(_seconds_between(tick, following), shown_at)
            tick, following = following, next(ticks, None)

    def _wait(self, recorded_s: float, since: float) -> float:
        """Let recorded time pass. Returns when it was over, so that delays don't add up."""
        with self._changed:
            while not self._interrupted:
                speed = 0.0 if self._paused else self._speed
                if speed > 0 and (due := since + recorded_s / speed) <= time.monotonic():
                    return max(due, time.monotonic() - 0.1)
                self._changed.wait(min(due - time.monotonic(), 3600) if speed > 0 else None)
                now = time.monotonic()
                recorded_s, since = recorded_s - (now - since) * speed, now
        return since


def _seconds_between(tick: Tick, following: Tick | None) -> float:
    interval_s = max(tick.snapshots[0].interval_s, 0.1)
    step_s = following.time - tick.time if following else 0.0
    return step_s if 0 < step_s <= _GAP_INTERVALS * interval_s else interval_s


def open_demo() -> Replay:
    if not os.path.exists(DEMO_PATH):
        raise GputopError(f"the demo's recording, {DEMO_PATH}, is missing: install gputop again", "no_demo")
    return Replay(DEMO_PATH, demo=True)
