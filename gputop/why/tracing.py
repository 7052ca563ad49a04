"""Asks the tracers in one job for stretches, and knows why there are none."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from gputop.cuda.trace.client import NO_ANSWER, StretchRequest, ask_to_detach
from gputop.cuda.trace.records import (
    CallRecord,
    DroppedRecord,
    EndRecord,
    ProblemRecord,
    Record,
    StartRecord,
    TimedRecord,
)
from gputop.host.clock import boot_clock
from gputop.why import measures
from gputop.why.evidence import TraceSums
from gputop.why.stacks import CodePlace
from gputop.why.traced import TracedStretch

_PROCESSES_AT_ONCE = 2  # a job's ranks all do the same
_LONGEST_PERIOD_S = 60.0
_PERIOD_SHARE = 0.6  # of the time since the first stretch, so that a short job gets several and a long one few
_AFTER_NO_ANSWER_S = 10.0  # to wait for it again at once would leave little time for the stacks
_MANY_CALLS_PER_S = 10_000  # CUPTI adds about a microsecond to each, which is then 1% of the time
_HELD_BACK_SHARE = 0.1  # of the time: with fewer gaps, the GPU hides what CUPTI adds
_PASSING_PROBLEMS = ("starting", "exiting", "detached", "cut_short")


class Traces(NamedTuple):
    """One stretch of each of some processes, which stand for the job's time from `since` to `end`."""

    sums: list[TraceSums]
    since: float
    start: float
    end: float


class JobTracing:
    """For each stretch call `start` and `finish`. The other methods are for any thread."""

    def __init__(self) -> None:
        self.has_traced = False
        self.reads_frames = True
        self.problem: ProblemRecord | None = None
        """Why the latest stretch was refused."""
        self._requests: dict[int, StretchRequest] = {}
        self._first_at: float | None = None
        self._ended_at = self._due_at = 0.0

    @property
    def is_under_way(self) -> bool:
        return bool(self._requests)

    def come_often_again(self) -> None:
        """For a job that has just got going, whose earlier stretches no longer count."""
        self._first_at, self._due_at = None, 0.0

    def start(self, pids: Sequence[int], seconds: float) -> None:
        """If a stretch is due. It doesn't wait, since a tracer may be serving another asker."""
        if boot_clock() >= self._due_at:
            self._requests = {pid: StretchRequest(pid, seconds) for pid in pids[:_PROCESSES_AT_ONCE]}

    def stop(self) -> None:
        for request in self._requests.values():
            request.stop()

    def finish(
        self, still_runs: Callable[[int], bool], is_one_process: bool, backward: CodePlace | None = None
    ) -> Traces | None:
        """Waits for the stretches to end. `backward` is as for a `TracedStretch`."""
        sums, starts = [], []
        for pid, request in self._requests.items():
            records = request.wait()
            if problem := next((record for record in records if isinstance(record, ProblemRecord)), None):
                if problem.code not in _PASSING_PROBLEMS and still_runs(pid):
                    self._note(problem)
            elif own := _own_records(records):
                self.problem = None
                self.reads_frames = next(record for record in own if isinstance(record, StartRecord)).reads_frames
                sums.append(TraceSums.of(TracedStretch(own, backward)))
                starts.append(request.started_at)
                if is_one_process and _is_worth_detaching(own, sums[-1]):
                    ask_to_detach(pid)
        self._requests = {}
        return self._traces(sums, min(starts), boot_clock()) if sums else None

    def _note(self, problem: ProblemRecord) -> None:
        self.problem = problem
        if problem == NO_ANSWER:
            self._due_at = boot_clock() + _AFTER_NO_ANSWER_S

    def _traces(self, sums: list[TraceSums], start: float, end: float) -> Traces:
        if not self.has_traced:
            self.has_traced, self._ended_at = True, start
        first_at = self._first_at = self._first_at or start
        since, self._ended_at = self._ended_at, end
        self._due_at = max(self._due_at, start + min((end - first_at) * _PERIOD_SHARE, _LONGEST_PERIOD_S))
        return Traces(sums, since, start, end)


def _is_worth_detaching(records: list[Record], sums: TraceSums) -> bool:
    """Detaching waits for all of the GPU's work, which may wait for another rank, and it has had bugs with graphs.

    So it is only for a job that has neither, and that its launches hold back.
    """
    calls = [record.function for record in records if isinstance(record, CallRecord)]
    if "communication" in sums.seconds_by_kind or any(call.startswith("cuGraph") for call in calls):
        return False
    gaps_s = sum(sums.by_measure[measures.gaps].seconds_by_place.values())
    return len(calls) > _MANY_CALLS_PER_S * sums.length_s and gaps_s > _HELD_BACK_SHARE * sums.seconds


def _own_records(records: list[Record]) -> list[Record]:
    """Empty if some were dropped, which would look like gaps, or if the process ended before it had sent them all.

    Under --kernels, CUPTI also reports work that was queued before the stretch or after it. That has no call, so it
    would take a share from the lines, and its gaps would go to the stretch's last call.
    """
    end = next((record for record in reversed(records) if isinstance(record, EndRecord)), None)
    if end is None or any(isinstance(record, DroppedRecord) for record in records):
        return []
    calls = {record.correlation for record in records if isinstance(record, CallRecord)}
    first, last = min(calls, default=0), max(calls, default=0)  # CUPTI counts them up

    def is_own(work: TimedRecord) -> bool:
        is_of_an_open_call = work.correlation > last and work.has_ended and work.start <= end.time
        return first <= work.correlation <= last or is_of_an_open_call

    return [record for record in records if not isinstance(record, TimedRecord) or is_own(record)]
