"""Which of a GPU's processes are the job's."""

from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

from gputop.model import Process

Owns = Callable[[int], bool | None]
"""Says whether a PID belongs to the job, or gives None if it can't tell."""


class Belongs(Enum):
    TO_THE_JOB = auto()
    TO_ANOTHER = auto()
    UNCERTAIN = auto()
    """It appeared while the job ran, but can't be identified, as in a container."""


class _Answer(NamedTuple):
    start_id: int | None
    belongs: Belongs


class Ownership:
    """Remembers the answers from one snapshot to the next, since a process that is ending can't be looked up."""

    def __init__(self, owns: Owns) -> None:
        self._owns = owns
        self._previous: dict[int, _Answer] = {}
        self._current: dict[int, _Answer] = {}

    def next_snapshot(self) -> None:
        self._previous = self._current
        self._current = {}

    def of(self, process: Process, predates_the_job: bool) -> Belongs:
        answer = self._previous.get(process.pid)
        if answer is None or not _still_holds(answer, process):
            belongs = Belongs.TO_ANOTHER if predates_the_job else self._look_up(process)
            answer = _Answer(process.start_id, belongs)
        self._current[process.pid] = answer
        return answer.belongs

    def latest(self, pid: int) -> Belongs | None:
        """The answer that was given in this snapshot."""
        return self._current[pid].belongs if pid in self._current else None

    def _look_up(self, process: Process) -> Belongs:
        if process.unidentified == "other_namespace":
            return Belongs.UNCERTAIN
        owned = self._owns(process.pid)
        if owned is None:
            return Belongs.UNCERTAIN
        return Belongs.TO_THE_JOB if owned else Belongs.TO_ANOTHER


def _still_holds(answer: _Answer, process: Process) -> bool:
    is_same_process = process.start_id in (None, answer.start_id)  # one that is ending has no start_id
    return is_same_process and answer.belongs is not Belongs.UNCERTAIN
