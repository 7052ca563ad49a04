"""What every output reads from."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from gputop.model import Snapshot

_Self = TypeVar("_Self", bound="Source")


class Source(ABC):
    """A stream of snapshots. Trouble that may pass arrives as snapshots with `errors`; the rest is a GputopError."""

    hosts_count = 1
    """How many snapshots make one tick: one for each host."""

    @abstractmethod
    def __iter__(self) -> Iterator[Snapshot]:
        """Block until each snapshot is due."""

    @abstractmethod
    def close(self) -> None:
        """End the iteration and let go of everything, without blocking. Any thread may call this, twice too."""

    def set_paused(self, paused: bool) -> None:  # noqa: B027 - a source that can't rest just goes on
        """Nobody is looking: rest if possible."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
