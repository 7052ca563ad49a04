"""Joins the tracer's records of one stretch: each piece of the GPU's work to its call, and each call to its line."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, pairwise
from math import prod
from typing import NamedTuple

from gputop.cuda.trace.kinds import KernelTraits, traits_of
from gputop.cuda.trace.records import (
    CallRecord,
    CopyRecord,
    DeviceRecord,
    EndRecord,
    FillRecord,
    KernelRecord,
    Record,
    ShapeRecord,
    StackRecord,
    StartRecord,
)
from gputop.why.stacks import CodePlace, Frame, frame_of, is_in_backward, is_on_a_python_thread, place_of

NO_PLACE = CodePlace(Frame("", 0, ""), is_own=False)

# By the beginning of the driver's name for them. The first that matches decides.
_CALL_KINDS = {
    "cuEventSynchronize": "event_sync",
    "cuCtxSynchronize": "sync",
    "cuStreamSynchronize": "sync",
    "cuMemcpy": "copy",
    "cuMemset": "launch",
    "cuLaunch": "launch",
    "cuGraphLaunch": "launch",
    "cuMemFree": "free",
    "cuMemRelease": "free",
    "cuMem": "allocation",
}
_LAUNCH_LATENCY_NS = 10_000
_FIRST_WITH_TENSOR_CORES = 70


class Origin(NamedTuple):
    """Where in the job's Python a call was made."""

    place: CodePlace = NO_PLACE
    frames: tuple[Frame, ...] = ()
    is_backward: bool = False


class DriverCall(NamedTuple):
    start: int
    end: int
    kind: str
    origin: Origin


class Work(NamedTuple):
    """A kernel, a copy or a fill. Its call is None if that came before the stretch."""

    start: int
    end: int
    traits: KernelTraits
    call: DriverCall | None
    copy: CopyRecord | None = None
    sm_share: float = 1.0
    """The share of the GPU's SMs that its grid can reach."""

    @property
    def ns(self) -> int:
        return self.end - self.start

    @property
    def queued_at(self) -> int:
        """From when it could have run. A wait after that, as for another process's turn, is not the host's fault."""
        return min(self.start, self.call.end + _LAUNCH_LATENCY_NS) if self.call else self.start

    @property
    def kind(self) -> str:
        return self.traits.kind

    @property
    def origin(self) -> Origin:
        return self.call.origin if self.call else Origin()


class BusyTime:
    """The time that any of some intervals cover."""

    def __init__(self, intervals: Iterable[tuple[int, int]]) -> None:
        self._starts: list[int] = []
        self._ends: list[int] = []
        for start, end in sorted(intervals):
            if self._ends and start <= self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
            else:
                self._starts.append(start)
                self._ends.append(end)
        self._ns_before = [0, *accumulate(end - start for start, end in zip(self._starts, self._ends, strict=True))]

    def ns_within(self, start: int, end: int) -> int:
        return self._ns_until(end) - self._ns_until(start)

    def _ns_until(self, time: int) -> int:
        begun = bisect_right(self._starts, time)
        return self._ns_before[begun] - max(self._ends[begun - 1] - time, 0) if begun else 0


class TracedStretch:
    """The calls and the work are each in the order of their starts.

    The GPU may have run unrecorded work as the stretch began, so only the time from `start` to `end` counts.
    """

    def __init__(self, records: Sequence[Record], backward: CodePlace | None = None) -> None:
        """`backward` is the line that calls it, if the job's stacks have shown that."""
        calls = _calls_by_correlation(records, backward)
        self.calls = sorted(calls.values(), key=lambda call: call.start)
        work = list(_work_of(records, calls))
        self.work = sorted((each for each in work if each.start), key=lambda each: each.start)
        began = next((record.time for record in records if isinstance(record, StartRecord)), 0)
        ended = next((record.time for record in reversed(records) if isinstance(record, EndRecord)), began)
        self.length_ns = ended - began
        """For how long the tracer recorded."""

        self.start = self.work[0].start if self.work else ended
        self.end = max((each.end for each in self.work), default=ended)
        if len(self.work) == len(work):  # nothing was left in the queue, so the GPU had nothing more until the end
            self.end = max(self.end, ended)
        self._busy = BusyTime((each.queued_at, each.end) for each in self.work)

    def idle_ns(self, start: int, end: int) -> int:
        """The time in which the GPU had nothing from this process, running or queued."""
        start, end = max(start, self.start), min(end, self.end)
        return end - start - self._busy.ns_within(start, end) if start < end else 0

    @cached_property
    def idle_after_calls(self) -> list[tuple[DriverCall, int, int]]:
        """Each call, with the time from its start to that of the next, and the part of that in which no work ran."""
        starts = [call.start for call in self.calls] + [self.end]
        return [
            (call, until - since, self.idle_ns(since, until))
            for call, (since, until) in zip(self.calls, pairwise(starts), strict=True)
        ]

    @cached_property
    def origins(self) -> list[Origin]:
        """Each once. Many calls share one, which is slow to compare, so they are told apart by identity."""
        return list({id(call.origin): call.origin for call in self.calls}.values())

    @cached_property
    def kernels(self) -> list[Work]:
        return [each for each in self.work if each.kind not in ("copy", "fill")]


def _calls_by_correlation(records: Sequence[Record], backward: CodePlace | None) -> dict[int, DriverCall]:
    origins: dict[int, Origin] = {}
    made: list[tuple[CallRecord, Origin]] = []
    for record in records:
        if isinstance(record, StackRecord):
            origins[record.id] = _origin_of(record)
        elif isinstance(record, CallRecord):
            made.append((record, origins[record.stack]))
    return {
        record.correlation: DriverCall(record.start, record.end, _kind_of_call(record.function), origin)
        for record, origin in _with_backward_credited(made, backward)
    }


@cache
def _kind_of_call(function: str) -> str:
    return next((kind for name, kind in _CALL_KINDS.items() if function.startswith(name)), "other")


def _origin_of(stack: StackRecord) -> Origin:
    frames = tuple(frame_of(*frame) for frame in stack.frames if frame[1] > 0)  # the rest are the interpreter's own
    if not frames:
        return Origin()
    return Origin(place_of(frames), frames, is_in_backward(frames))


def _with_backward_credited(
    made: list[tuple[CallRecord, Origin]], backward: CodePlace | None
) -> Iterator[tuple[CallRecord, Origin]]:
    """PyTorch's backward pass runs on a thread that Python didn't start, so its calls go to the line that began it.

    That line shows in the stretch where it fills the first gradient, unless the pass is long or was given a gradient.
    """
    beginnings = (origin for _, origin in made if origin.is_backward and is_on_a_python_thread(origin.frames))
    began = next(beginnings, backward and Origin(backward))
    credited: dict[tuple[int, int], Origin] = {}
    for record, origin in made:
        if is_on_a_python_thread(origin.frames):
            began = origin if origin.is_backward else began
        elif began:
            key = (id(origin), id(began))
            if key not in credited:
                place = origin.place if origin.place.is_own else began.place._replace(inside=None)
                credited[key] = Origin(place, origin.frames, is_backward=True)
            origin = credited[key]
        yield record, origin


def _work_of(records: Sequence[Record], calls: dict[int, DriverCall]) -> Iterator[Work]:
    """What had not ended has no times."""
    devices = {record.id: record for record in records if isinstance(record, DeviceRecord)}
    shapes: dict[int, tuple[KernelTraits, float]] = {}
    for record in records:
        if isinstance(record, ShapeRecord):
            shapes[record.id] = _traits_and_sm_share(record, devices[record.device])
        elif isinstance(record, KernelRecord | CopyRecord | FillRecord):
            start, end = (record.start, record.end) if record.has_ended else (0, 0)
            call = calls.get(record.correlation)
            if isinstance(record, KernelRecord):
                traits, sm_share = shapes[record.shape]
                yield Work(start, end, traits, call, sm_share=sm_share)
            elif isinstance(record, CopyRecord):
                yield Work(start, end, KernelTraits("copy"), call, record)
            else:
                yield Work(start, end, KernelTraits("fill"), call)


def _traits_and_sm_share(shape: ShapeRecord, device: DeviceRecord) -> tuple[KernelTraits, float]:
    traits = traits_of(shape.escaped_symbol)
    if device.capability < _FIRST_WITH_TENSOR_CORES:
        traits = traits._replace(leaves_out_tensor_cores=False)
    return traits, min(prod(shape.grid) / device.sms, 1)
