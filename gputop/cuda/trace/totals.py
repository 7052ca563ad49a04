"""Sums the records of a whole job as they come, in memory that does not grow with the job's length."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

from gputop.cuda.trace.records import (
    CopyRecord,
    DeviceRecord,
    DroppedRecord,
    EndRecord,
    KernelRecord,
    ProblemRecord,
    Record,
    ShapeRecord,
)

_MOST_SHAPES = 16384
_MOST_SHAPES_AND_NAMES = 24576
_MOST_STREAMS = 512
_MOST_UNSETTLED = 2**17  # kernels, or copies
_NO_SIDES = (0, 0, 0)
# The edges of the time line, as the change in running kernels and in running copies.
_KERNEL_STARTS, _KERNEL_ENDS, _COPY_STARTS, _COPY_ENDS = (1, 0), (-1, 0), (0, 1), (0, -1)


@dataclass
class WorkTimes:
    """The time with any kernel running, with several, with any copy, and with both."""

    busy_ns: int = 0
    overlapped_ns: int = 0
    copying_ns: int = 0
    hidden_ns: int = 0
    span_ns: int = 0
    """From the first kernel on."""
    peak_kernels: int = 0
    late_records: int = 0
    """Those that came too late to be wholly placed."""

    def add(self, other: "WorkTimes") -> None:
        self.busy_ns += other.busy_ns
        self.overlapped_ns += other.overlapped_ns
        self.copying_ns += other.copying_ns
        self.hidden_ns += other.hidden_ns
        self.span_ns += other.span_ns
        self.peak_kernels = max(self.peak_kernels, other.peak_kernels)
        self.late_records += other.late_records


class WorkTimeline:
    """Finds the `WorkTimes` of one process on one GPU."""

    def __init__(self) -> None:
        self.times = WorkTimes()
        self._now = self._kernels = self._copies = 0
        self._unsettled = {edge: array("Q") for edge in (_KERNEL_STARTS, _KERNEL_ENDS, _COPY_STARTS, _COPY_ENDS)}

    def add(self, start: int, end: int, is_copy: bool = False) -> None:
        if start < self._now:
            self.times.late_records += 1
            start = self._now
        if end <= start:
            return
        starts = self._unsettled[_COPY_STARTS if is_copy else _KERNEL_STARTS]
        starts.append(start)
        self._unsettled[_COPY_ENDS if is_copy else _KERNEL_ENDS].append(end)
        if len(starts) >= _MOST_UNSETTLED:  # records come out of order, so the newer half waits for stragglers
            self.settle(until=sorted(starts)[len(starts) // 2])

    def settle(self, until: float = float("inf")) -> None:
        edges: list[tuple[int, tuple[int, int]]] = []
        for edge, unsorted in self._unsettled.items():
            moments = sorted(unsorted)
            settled = bisect_right(moments, until)
            edges += zip(moments[:settled], repeat(edge))
            self._unsettled[edge] = array("Q", moments[settled:])
        edges.sort(key=itemgetter(0))

        times, now, kernels, copies = self.times, self._now, self._kernels, self._copies  # this loop is hot
        for moment, (more_kernels, more_copies) in edges:
            ns = moment - now
            if kernels and ns:
                times.busy_ns += ns
                if kernels > 1:
                    times.overlapped_ns += ns
                if kernels > times.peak_kernels:
                    times.peak_kernels = kernels
                if copies:
                    times.hidden_ns += ns
            if copies:
                times.copying_ns += ns
            if times.busy_ns:
                times.span_ns += ns
            now = moment
            kernels += more_kernels
            copies += more_copies
        self._now, self._kernels, self._copies = now, kernels, copies


class ShapeKey(NamedTuple):
    """Launches are summed where all of this is the same. Grid and block are zeros where there were too many shapes."""

    symbol: str
    grid: tuple[int, int, int] = _NO_SIDES
    block: tuple[int, int, int] = _NO_SIDES
    registers: int = 0
    shared_bytes: int = 0
    capability: int | None = None
    sms: int | None = None


@dataclass
class _Launches:
    count: int = 0
    ns: int = 0
    streams: set[int] = field(default_factory=set)


@dataclass
class ShapeTotal:
    launches: int = 0
    ns: int = 0
    most_streams: int = 0


@dataclass
class CopyTotal:
    count: int = 0
    bytes: int = 0
    ns: int = 0

    def add(self, count: int, size: int, ns: int) -> None:
        self.count += count
        self.bytes += size
        self.ns += ns


class ProcessTotals:
    """The dicts are by the process's own numbers of its GPUs."""

    def __init__(self) -> None:
        self.has_finished = False
        self.problem: ProblemRecord | None = None
        self.dropped = 0
        self.devices: dict[int, DeviceRecord] = {}
        self.timelines: defaultdict[int, WorkTimeline] = defaultdict(WorkTimeline)
        self.launches: defaultdict[int, dict[ShapeKey, _Launches]] = defaultdict(dict)
        self.copies: defaultdict[str, CopyTotal] = defaultdict(CopyTotal)
        """By direction."""
        self._by_shape_id: dict[int, tuple[_Launches, WorkTimeline]] = {}

    def add(self, records: Iterable[Record]) -> None:
        for record in records:
            if isinstance(record, KernelRecord) and record.has_ended:
                launches, timeline = self._by_shape_id[record.shape]
                launches.count += 1
                launches.ns += record.end - record.start
                timeline.add(record.start, record.end)
            elif isinstance(record, CopyRecord) and record.has_ended:
                self.copies[record.direction].add(1, record.bytes, record.end - record.start)
                self.timelines[record.device].add(record.start, record.end, is_copy=True)
            elif isinstance(record, KernelRecord | CopyRecord):
                self.dropped += 1
            elif isinstance(record, ShapeRecord):
                self._define(record)
            elif isinstance(record, DeviceRecord):
                self.devices[record.id] = record
            elif isinstance(record, DroppedRecord):
                self.dropped += record.count
            elif isinstance(record, ProblemRecord):
                self.problem = record
            elif isinstance(record, EndRecord):
                self.has_finished = True

    def _define(self, shape: ShapeRecord) -> None:
        """As the table fills up, new launches lose first their shape and then their name, but they still count."""
        table = self.launches[shape.device]
        key = ShapeKey(shape.symbol, shape.grid, shape.block, shape.registers, shape.shared_bytes)
        if key not in table and len(table) >= _MOST_SHAPES:
            key = ShapeKey(key.symbol)
        if key not in table and len(table) >= _MOST_SHAPES_AND_NAMES:
            key = ShapeKey("")
        launches = table.setdefault(key, _Launches())
        if len(launches.streams) < _MOST_STREAMS:
            launches.streams.add(shape.stream)
        self._by_shape_id[shape.id] = (launches, self.timelines[shape.device])


class TraceTotals:
    """Of all the job's processes. Each count of streams is the most that one process used on one GPU."""

    def __init__(self) -> None:
        self.processes = 0
        self.unflushed_processes = 0
        """Those with a problem are not among them."""
        self.problems: Counter[ProblemRecord] = Counter()
        self.dropped_records = 0
        self.times = WorkTimes()
        self.processes_with_kernels: Counter[str] = Counter()
        """By the UUID of each GPU that had any work."""
        self.copies: defaultdict[str, CopyTotal] = defaultdict(CopyTotal)
        self.shapes: defaultdict[ShapeKey, ShapeTotal] = defaultdict(ShapeTotal)
        self.streams_by_symbol: defaultdict[str, int] = defaultdict(int)
        self.most_streams = 0

    def add_process(self, process: ProcessTotals) -> None:
        self.processes += 1
        self.dropped_records += process.dropped
        if process.problem:
            self.problems[process.problem] += 1
        elif not process.has_finished:
            self.unflushed_processes += 1
        for direction, total in process.copies.items():
            self.copies[direction].add(total.count, total.bytes, total.ns)
        for number, timeline in process.timelines.items():
            device = process.devices.get(number)
            timeline.settle()
            self.times.add(timeline.times)
            if device:
                self.processes_with_kernels[device.uuid] += timeline.times.busy_ns > 0
            self._add_launches(process.launches[number], device)

    def _add_launches(self, table: dict[ShapeKey, _Launches], device: DeviceRecord | None) -> None:
        streams: defaultdict[str, set[int]] = defaultdict(set)
        for key, launches in table.items():
            if not launches.count:
                continue
            total = self.shapes[key._replace(capability=device.capability, sms=device.sms) if device else key]
            total.launches += launches.count
            total.ns += launches.ns
            total.most_streams = max(total.most_streams, len(launches.streams))
            streams[key.symbol] |= launches.streams
        for symbol, used in streams.items():
            self.streams_by_symbol[symbol] = max(self.streams_by_symbol[symbol], len(used))
        self.most_streams = max(self.most_streams, len(set().union(*streams.values())))

    @property
    def launches(self) -> int:
        return sum(total.launches for total in self.shapes.values())

    @property
    def kernel_ns(self) -> int:
        """Kernels that ran side by side each count in full."""
        return sum(total.ns for total in self.shapes.values())

    @property
    def busy_s(self) -> float:
        return self.times.busy_ns / 1e9

    @property
    def copy_s(self) -> float:
        return self.times.copying_ns / 1e9
