"""Time as snapshots tell it, in a stream that may have gaps and whose wall clock may be set."""

from collections.abc import Iterable
from typing import NamedTuple

from gputop.analysis import thresholds
from gputop.model import Event, Snapshot

SAME_READING_S = 0.06  # ages are rounded, so the time of one reading can seem to move by this much
_GAP_INTERVALS = 3  # a tick or two may be late on a busy machine
_GAP_SLACK_S = 1.0  # with a short interval, a slow tick is no gap


def steady_time(snapshot: Snapshot) -> float:
    """When it was taken, by the best clock that it has. Only differences within one boot mean anything."""
    monotonic_s = snapshot.host.monotonic_s
    return snapshot.timestamp if monotonic_s is None else monotonic_s


def seconds_between(earlier: Snapshot, later: Snapshot) -> float:
    """By the monotonic clock if they share one. Else by the wall clock, whose step back counts as one interval."""
    before, after = earlier.host, later.host
    is_one_clock = before.name == after.name and before.boot_id == after.boot_id
    wall_s, interval_s = later.timestamp - earlier.timestamp, later.interval_s
    # After one interval the wall clock was not set. It counts then, since another program may have rewritten `time`.
    is_as_usual = abs(wall_s - interval_s) <= interval_s * thresholds.TICK_JITTER
    if not is_as_usual and is_one_clock and before.monotonic_s is not None and after.monotonic_s is not None:
        step_s = after.monotonic_s - before.monotonic_s
        if step_s > 0:  # else the machine has rebooted, or snapshots were copied or joined
            return step_s
    return wall_s if wall_s >= 0 else interval_s


class Moment(NamedTuple):
    timestamp: float
    """By the wall clock, so it is only for showing."""
    elapsed_s: float
    """Since the first snapshot. It never goes back, and it includes the gaps."""
    covered_s: float
    """The time that this snapshot's readings stand for."""
    gap_s: float
    """The time before those in which nobody watched."""


class Timeline:
    """Follows one host."""

    def __init__(self) -> None:
        self._last: Snapshot | None = None
        self._elapsed_s = 0.0

    def advance(self, snapshot: Snapshot) -> Moment:
        last, self._last = self._last, snapshot
        interval_s = snapshot.interval_s
        if last is None:
            return Moment(snapshot.timestamp, elapsed_s=0.0, covered_s=interval_s, gap_s=0.0)
        step_s = seconds_between(last, snapshot)
        self._elapsed_s += step_s
        covered_s = interval_s if step_s > _GAP_INTERVALS * interval_s + _GAP_SLACK_S else step_s
        return Moment(snapshot.timestamp, self._elapsed_s, covered_s, step_s - covered_s)


class EventAges:
    """Remembers when each event of one GPU was first seen, since its own time is the wall clock's."""

    def __init__(self) -> None:
        self._seen_at: dict[Event, float] = {}

    def update(self, events: Iterable[Event], moment: Moment) -> dict[Event, float]:
        """Their ages in seconds. Any other event is forgotten."""
        self._seen_at = {event: self._seen_at.get(event, moment.elapsed_s) for event in events}
        return {event: moment.elapsed_s - seen_at for event, seen_at in self._seen_at.items()}
