"""Sums the records of a whole job as they come, in memory that does not grow with the job's length."""

from array import array
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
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


class WorkTimeline:
    """One process's time on one GPU with any kernel running, with several, with any copy, and with both."""

    def __init__(self) -> None:
        self.busy_ns = self.overlapped_ns = self.copying_ns = self.hidden_ns = 0
        self.peak = 0
        self.late = 0
        """The records that came too late to be wholly placed."""
        self._first_kernel_at: int | None = None
        self._now = self._kernels = self._copies = 0
        self._times = {edge: array("Q") for edge in (_KERNEL_STARTS, _KERNEL_ENDS, _COPY_STARTS, _COPY_ENDS)}

    @property
    def span_ns(self) -> int:
        """From the first kernel on."""
        return 0 if self._first_kernel_at is None else self._now - self._first_kernel_at

    def add(self, start: int, end: int, is_copy: bool = False) -> None:
        if start < self._now:
            self.late += 1
            start = self._now
        if end <= start:
            return
        starts = self._times[_COPY_STARTS if is_copy else _KERNEL_STARTS]
        starts.append(start)
        self._times[_COPY_ENDS if is_copy else _KERNEL_ENDS].append(end)
        if len(starts) >= _MOST_UNSETTLED:  # records come out of order, so the newer half waits for stragglers
            self.settle(until=sorted(starts)[len(starts) // 2])

    def settle(self, until: float = float("inf")) -> None:
        edges: list[tuple[int, tuple[int, int]]] = []
        for edge, unsorted in self._times.items():
            times = sorted(unsorted)
            settled = bisect_right(times, until)
            edges += [(time, edge) for time in times[:settled]]
            self._times[edge] = array("Q", times[settled:])
            if edge == _KERNEL_STARTS and settled and self._first_kernel_at is None:
                self._first_kernel_at = times[0]
        edges.sort()
        for time, (more_kernels, more_copies) in edges:
            self._pass(time - self._now)
            self._now = time
            self._kernels += more_kernels
            self._copies += more_copies

    def _pass(self, ns: int) -> None:
        if self._kernels:
            self.busy_ns += ns
        if self._kernels > 1:
            self.overlapped_ns += ns
        if self._kernels > self.peak and ns:
            self.peak = self._kernels
        if self._copies:
            self.copying_ns += ns
        if self._copies and self._kernels:
            self.hidden_ns += ns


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
            if isinstance(record, KernelRecord | CopyRecord) and not record.has_ended:
                self.dropped += 1
            elif isinstance(record, KernelRecord):
                launches, timeline = self._by_shape_id[record.shape]
                launches.count += 1
                launches.ns += record.end - record.start
                timeline.add(record.start, record.end)
            elif isinstance(record, CopyRecord):
                self.copies[record.direction].add(1, record.bytes, record.end - record.start)
                self.timelines[record.device].add(record.start, record.end, is_copy=True)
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
        self.problems: list[ProblemRecord] = []
        self.dropped_records = 0
        self.timelines: list[tuple[str | None, WorkTimeline]] = []
        """One for each process and GPU, with that GPU's UUID."""
        self.copies: defaultdict[str, CopyTotal] = defaultdict(CopyTotal)
        self.shapes: defaultdict[ShapeKey, ShapeTotal] = defaultdict(ShapeTotal)
        self.streams_by_symbol: defaultdict[str, int] = defaultdict(int)
        self.most_streams = 0

    def add_process(self, process: ProcessTotals) -> None:
        self.processes += 1
        self.dropped_records += process.dropped
        if process.problem:
            self.problems.append(process.problem)
        elif not process.has_finished:
            self.unflushed_processes += 1
        for direction, total in process.copies.items():
            self.copies[direction].add(total.count, total.bytes, total.ns)
        for number, timeline in process.timelines.items():
            device = process.devices.get(number)
            timeline.settle()
            self.timelines.append((device.uuid if device else None, timeline))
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
    def span_s(self) -> float:
        return sum(timeline.span_ns for _, timeline in self.timelines) / 1e9

    @property
    def busy_s(self) -> float:
        return sum(timeline.busy_ns for _, timeline in self.timelines) / 1e9

    @property
    def overlapped_s(self) -> float:
        return sum(timeline.overlapped_ns for _, timeline in self.timelines) / 1e9

    @property
    def copy_s(self) -> float:
        return sum(timeline.copying_ns for _, timeline in self.timelines) / 1e9

    @property
    def copy_hidden_s(self) -> float:
        return sum(timeline.hidden_ns for _, timeline in self.timelines) / 1e9

    @property
    def late_records(self) -> int:
        return sum(timeline.late for _, timeline in self.timelines)
