"""Facts about a process that take time to get. Each source reads on a thread of its own, and no tick waits for it."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cache
from typing import TYPE_CHECKING, ClassVar

from msgspec.structs import replace

from gputop.analysis import thresholds
from gputop.analysis.holders import is_job
from gputop.analysis.levels import lasts
from gputop.call_thread import Call, CallThread
from gputop.catalog.readings import PROCESS_READINGS
from gputop.host.activity.model import JobReading, activity_between
from gputop.model import Gpu, Process, Unknown

if TYPE_CHECKING:
    from gputop.host.activity.reader import JobReader

logger = logging.getLogger(__name__)

_LATE_S = 5.0  # a value whose next read takes longer is withdrawn, so that it doesn't pass for fresh


class FactSource(ABC):
    """Reads one field of `Process`. Each process has an instance of its own, for as long as the source applies to it.

    Import what is slow to load inside `read`, since every sampler loads this module.
    """

    field: ClassVar[str]
    every_s: ClassVar[float]

    @staticmethod
    def applies_to(process: Process) -> bool:
        """It is asked on every tick, so it goes by the process's fields alone."""
        return is_job(process)

    @abstractmethod
    def read(self, process: Process, gpu_pids: Collection[int]) -> object:
        """The value, an `Unknown`, or None if the process has no such thing. `gpu_pids` are those of all GPUs.

        It may block or raise. While it blocks, this source's other processes wait.
        """


FACT_SOURCES: list[type[FactSource]] = []


def fact_source(source: type[FactSource]) -> type[FactSource]:
    FACT_SOURCES.append(source)
    return source


# --- The sources


@fact_source
class WorkersCpu(FactSource):
    """Tells a job that has left its work to child processes, as some evaluations do, from one that has stalled."""

    field = "workers_cpu_pct"
    every_s = thresholds.LOOK_AT_WORKERS_EVERY_S

    def __init__(self) -> None:
        self._last: JobReading | None = None

    @staticmethod
    def applies_to(process: Process) -> bool:
        """One that was idle all along has not stalled."""
        is_long_idle = (process.idle_s or 0) >= thresholds.LOOK_AT_WORKERS_AFTER_S
        return is_long_idle and not process.idle_is_lower_bound and is_job(process)

    def read(self, process: Process, gpu_pids: Collection[int]) -> float | Unknown:
        earlier, self._last = self._last, _job_reader().read(process.pid, gpu_pids)
        if self._last is None or self._last.start_id != process.start_id:
            return Unknown.ERROR
        if earlier is None:
            return Unknown.WARMING_UP
        activity = activity_between(earlier, self._last)
        return round(sum(load.running_pct for load in activity.children.values()) + activity.ended_children_pct, 1)


@cache
def _job_reader() -> "JobReader":
    """One for all processes, so that they share its scan for children."""
    from gputop.host.activity.reader import JobReader

    return JobReader()


# --- Asking them


class FactReader:
    def __init__(self) -> None:
        self._pollers = [_FactPoller(source) for source in FACT_SOURCES]

    def complete(self, gpus: list[Gpu], now: float) -> list[Gpu]:
        """The GPUs, with what has been read of their processes so far. `now` is on a monotonic clock."""
        for poller in self._pollers:
            gpus = poller.complete(gpus, now)
        return gpus


class _Fact:
    """What one source knows of one process. The source's thread sets `value`, and then clears `due_since`."""

    def __init__(self, source: FactSource) -> None:
        self.source = source
        self.value: object = Unknown.WARMING_UP
        self.asked_at = -math.inf
        self.due_since: float | None = None

    def read(self, process: Process, gpu_pids: Collection[int]) -> None:
        try:
            value = self.source.read(process, gpu_pids)
            self.value = value if _is_plausible(_with_value(process, self.source.field, value)) else Unknown.INVALID
        except Exception as error:
            logger.debug("%s of PID %s: %r", self.source.field, process.pid, error)
            self.value = Unknown.DENIED if isinstance(error, PermissionError) else Unknown.ERROR
        self.due_since = None

    def added_to(self, process: Process, now: float) -> Process:
        due_since = self.due_since
        is_late = due_since is not None and now - due_since > _LATE_S
        return _with_value(process, self.source.field, Unknown.TIMEOUT if is_late else self.value)


class _FactPoller:
    """Asks one source about the processes that are due, in rounds of which only one runs at a time."""

    def __init__(self, source: type[FactSource]) -> None:
        self._source = source
        self._facts: dict[tuple[int, int | None], _Fact] = {}
        """By PID and start."""
        self._thread: CallThread | None = None
        self._round: Call[None] | None = None

    def complete(self, gpus: list[Gpu], now: float) -> list[Gpu]:
        listed = [process for gpu in gpus for process in gpu.processes or ()]
        wanted = {(process.pid, process.start_id): process for process in listed if self._applies_to(process)}
        self._facts = {key: self._facts.get(key) or _Fact(self._source()) for key in wanted}
        if not wanted:
            return gpus
        gpus = [self._completed(gpu, now) for gpu in gpus]
        due = [(fact, wanted[key]) for key, fact in self._facts.items() if self._note_if_due(fact, now)]
        if due and (self._round is None or self._round.ended_at is not None):
            self._start_round(due, {process.pid for process in listed}, now)
        return gpus

    def _applies_to(self, process: Process) -> bool:
        """The PID of a process without a `start_id` may be another process's here."""
        return process.start_id is not None and self._source.applies_to(process)

    def _completed(self, gpu: Gpu, now: float) -> Gpu:
        processes = gpu.processes and tuple(
            self._facts[each.pid, each.start_id].added_to(each, now) if self._applies_to(each) else each
            for each in gpu.processes
        )
        return replace(gpu, processes=processes)

    def _note_if_due(self, fact: _Fact, now: float) -> bool:
        is_due = lasts(now - fact.asked_at, self._source.every_s)
        if is_due and fact.due_since is None:
            fact.due_since = now
        return is_due

    def _start_round(self, due: Sequence[tuple[_Fact, Process]], gpu_pids: Collection[int], now: float) -> None:
        def read_all() -> None:
            for fact, process in due:
                fact.read(process, gpu_pids)

        for fact, _ in due:
            fact.asked_at = now
        self._thread = self._thread or CallThread()
        self._round = self._thread.submit(read_all)


def _with_value(process: Process, field: str, value: object) -> Process:
    if isinstance(value, Unknown):
        return replace(process, missing={**process.missing, field: value.value})
    return replace(process, **{field: value})


def _is_plausible(process: Process) -> bool:
    """A log or a server may say anything, and one value outside the model's bounds would cost the whole snapshot."""
    values = ((reading, reading.value(process)) for reading in PROCESS_READINGS.values())
    return all(value is None or reading.is_plausible(value) for reading, value in values)
