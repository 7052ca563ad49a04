"""Asks the tracers in one job for stretches, and knows why there are none."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop.cuda.trace.client import NO_TRACER, StretchRequest
from gputop.cuda.trace.records import EndRecord, ProblemRecord, StartRecord
from gputop.host.clock import boot_clock
from gputop.why.evidence import TraceSums
from gputop.why.traced import TracedStretch

_PROCESSES_AT_ONCE = 2  # a job's ranks all do the same
_LONGEST_PERIOD_S = 60.0
_PERIOD_SHARE = 0.6  # of the time since the first stretch, so that a short job gets several and a long one few
_PASSING_PROBLEMS = ("starting", "exiting")


class Traces(NamedTuple):
    """One stretch of each of some processes, which stand for the job's time from `since` to `end`."""

    sums: list[TraceSums]
    since: float
    start: float
    end: float


class JobTracing:
    """For each stretch call `start`, `stop` and `finish`. Only `stop` is for any thread."""

    def __init__(self) -> None:
        self.has_traced = False
        self.reads_frames = True
        self.problem: ProblemRecord | None = None
        """Why the latest stretch was refused."""
        self._requests: list[StretchRequest] = []
        self._first_at = self._started_at = self._ended_at = self._due_at = 0.0

    @property
    def is_under_way(self) -> bool:
        return bool(self._requests)

    def start(self, pids: Sequence[int]) -> None:
        """If a stretch is due."""
        if boot_clock() >= self._due_at:
            self._requests = [StretchRequest(pid) for pid in pids[:_PROCESSES_AT_ONCE]]
            for request in self._requests:
                request.wait_until_recording()
            self._started_at = boot_clock()

    def stop(self) -> None:
        for request in self._requests:
            request.stop()

    def finish(self) -> Traces | None:
        end = boot_clock()
        sums = [each for each in map(self._sums_of, self._requests) if each]
        self._requests = []
        if not sums:
            return None
        if not self.has_traced:
            self.has_traced, self._first_at, self._ended_at = True, self._started_at, self._started_at
        since, self._ended_at = self._ended_at, end
        self._due_at = self._started_at + min((end - self._first_at) * _PERIOD_SHARE, _LONGEST_PERIOD_S)
        return Traces(sums, since, self._started_at, end)

    def _sums_of(self, request: StretchRequest) -> TraceSums | None:
        records = request.finish()
        last = records[-1]
        if isinstance(last, ProblemRecord) and last.code not in _PASSING_PROBLEMS:
            if not (self.has_traced and last == NO_TRACER):  # that process is ending
                self.problem = last
        elif any(isinstance(record, EndRecord) for record in records[-2:]):  # or else it ended while it was sending
            self.problem = None
            self.reads_frames = next(record for record in records if isinstance(record, StartRecord)).reads_frames
            return TraceSums.of(TracedStretch(records))
        return None
