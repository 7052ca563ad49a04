"""The most GPU memory that a job held, by the best measure that the driver allowed."""

from collections import Counter
from enum import Enum, auto
from typing import NamedTuple

from gputop.run.ownership import Belongs


class Measure(Enum):
    JOBS_PROCESSES = auto()
    UNCERTAIN_PROCESSES = auto()
    GROWTH = auto()
    """How much more of the GPU's memory is in use than before the job."""


Held = Counter[Measure]
"""Bytes at one moment. A measure that could not be taken is absent."""


class Peak(NamedTuple):
    size_bytes: int | None = None
    basis: str | None = None


class PeakTracker:
    def __init__(self) -> None:
        self._most: dict[Measure, int] = {}

    def add(self, held: Held) -> None:
        for measure, size_bytes in held.items():
            self._most[measure] = max(size_bytes, self._most.get(measure, 0))

    def peak(self, ours: Belongs) -> Peak:
        """`ours` says which processes count as the job's."""
        if ours is Belongs.TO_THE_JOB and Measure.JOBS_PROCESSES in self._most:
            return Peak(self._most[Measure.JOBS_PROCESSES], "processes")
        if ours is Belongs.UNCERTAIN and Measure.UNCERTAIN_PROCESSES in self._most:
            return Peak(self._most[Measure.UNCERTAIN_PROCESSES], "estimate")
        if Measure.GROWTH in self._most:
            return Peak(self._most[Measure.GROWTH], "estimate")
        return Peak()
