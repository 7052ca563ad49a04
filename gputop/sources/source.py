"""The interface through which every output gets its snapshots."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from gputop.model import Snapshot

_Self = TypeVar("_Self", bound="Source")


class Source(ABC):
    """A stream of snapshots. Trouble that may pass arrives as snapshots with `errors`; the rest is a GputopError."""

    hosts_count = 1
    """How many snapshots make one tick: one for each host."""

    can_rest = False
    """Whether a pause lets go of the GPUs."""

    @abstractmethod
    def __iter__(self) -> Iterator[Snapshot]:
        """Block until each snapshot is due."""

    @abstractmethod
    def close(self) -> None:
        """End the iteration and let go of everything, without blocking. Any thread may call this, twice too."""

    def finish(self) -> None:  # noqa: B027 - most sources owe nobody anything
        """The process is about to end, perhaps without leaving `with`. It may take a few seconds for what is due."""

    def set_paused(self, paused: bool) -> None:  # noqa: B027 - a source that can't rest just goes on
        """Nobody is looking: rest if possible."""

    def set_power_samples(self, wanted: bool) -> None:  # noqa: B027 - only this machine's driver has them
        """From the next tick on, deliver a `SnapshotWithPower` if possible, or no longer. Any thread may call this."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Playback(Source):
    """A source whose time can be steered.

    All times are on a clock of its own, which runs in the order of the snapshots whatever their `time` says. The
    `steady_time` of each snapshot that it delivers is on that clock.
    """

    speed = 1.0
    start = 0.0
    end = 0.0
    """The last time that can be sought. It grows until `indexed`."""
    indexed = False
    finished = False
    """Whether it stands at the end, waiting for a seek."""

    @abstractmethod
    def seek(self, at: float, onward: bool = False) -> None:
        """Go on from the last tick at or before this time, and deliver it at once, also when paused.

        With `onward` it is the first tick at or after the time, so that a step forward crosses a gap.
        """

    @abstractmethod
    def index(self, on_snapshot: Callable[[Snapshot, float], None]) -> None:
        """Start reading it all on another thread, where `on_snapshot` gets each snapshot and its time, in order."""
