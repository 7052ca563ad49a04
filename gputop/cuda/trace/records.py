"""The files that tracer.c writes, and their sums. Each process has a file, with one JSON document a line."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from gputop.cuda.kernels import MAX_SYMBOL_LENGTH
from gputop.model import Count
from gputop.text import storable

_FILE_NAMES = "[0-9]*-??????"  # a PID, and six random characters

# From CUPTI's CUpti_ActivityMemcpyKind. Arrays count as device memory.
_DIRECTIONS = {
    1: "to_gpu",
    2: "to_host",
    3: "to_gpu",
    4: "to_host",
    5: "within_gpu",
    6: "within_gpu",
    7: "within_gpu",
    8: "within_gpu",
    9: "within_host",
    10: "between_gpus",
}


class ProcessRecord(Struct, frozen=True, tag="process"):
    """`late` counts records that came too late to be wholly placed on the time line."""

    finished: bool
    dropped: Count
    late: Count
    error: str


class DeviceRecord(Struct, frozen=True, tag="device"):
    """One process's time line on one GPU. `span_ns` starts at its first kernel; `hidden_ns` is copying under one."""

    id: Count
    span_ns: Count
    busy_ns: Count
    overlapped_ns: Count
    peak: Count
    copying_ns: Count
    hidden_ns: Count
    capability: Count | None = None
    sms: Count | None = None
    uuid: str | None = None


class CopyRecord(Struct, frozen=True, tag="copies"):
    """One process's copies in one direction, which is a CUpti_ActivityMemcpyKind."""

    direction: Count
    count: Count
    bytes: Count
    ns: Count


class KernelRecord(Struct, frozen=True, tag="kernel"):
    """`streams` is a bit mask in hex. Grid and block are zeros where the table had no room for another shape."""

    device: Count
    launches: Count
    ns: Count
    grid: tuple[Count, Count, Count]
    block: tuple[Count, Count, Count]
    registers: Count
    shared_bytes: Count
    streams: str
    symbol: str

    @property
    def decoded_symbol(self) -> str:
        return storable(self.symbol.encode("latin-1"), MAX_SYMBOL_LENGTH)  # the tracer escapes byte by byte

    @property
    def stream_mask(self) -> int:
        return int(self.streams, 16)


Record = ProcessRecord | DeviceRecord | CopyRecord | KernelRecord

_NOT_SAVED = ProcessRecord(
    finished=False, dropped=0, late=0, error="its totals could not be saved; is the temporary folder full?"
)


def read(folder: Path) -> Iterator[list[Record]]:
    """Each process's lines. A file that is empty or damaged stands for a process with an error."""
    decoder = msgspec.json.Decoder(Record)
    for path in sorted(folder.glob(_FILE_NAMES)):
        try:
            lines = decoder.decode_lines(path.read_bytes())
        except (OSError, msgspec.MsgspecError):
            lines = []
        yield lines or [_NOT_SAVED]


class ShapeKey(NamedTuple):
    """Launches are summed where all of this is the same: the kernel, its shape and the kind of GPU."""

    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    capability: int | None
    sms: int | None


@dataclass
class ShapeTotal:
    launches: int = 0
    ns: int = 0
    most_streams: int = 0


class TraceTotals:
    """Each count of streams is the most that one process used on one GPU."""

    def __init__(self) -> None:
        self.processes: list[ProcessRecord] = []
        self.devices: list[DeviceRecord] = []
        self.copies: defaultdict[str, list[CopyRecord]] = defaultdict(list)
        self.shapes: defaultdict[ShapeKey, ShapeTotal] = defaultdict(ShapeTotal)
        self.streams_by_symbol: defaultdict[str, int] = defaultdict(int)
        self.most_streams = 0

    def add_process(self, lines: list[Record]) -> None:
        devices = {line.id: line for line in lines if isinstance(line, DeviceRecord)}
        self.devices += devices.values()
        for line in lines:
            if isinstance(line, ProcessRecord):
                self.processes.append(line)
            elif isinstance(line, CopyRecord):
                self.copies[_DIRECTIONS.get(line.direction, "other")].append(line)
        launches = [line for line in lines if isinstance(line, KernelRecord)]
        for number, device in devices.items():
            self._add_launches([line for line in launches if line.device == number], device)

    def _add_launches(self, lines: list[KernelRecord], device: DeviceRecord) -> None:
        """Those of one process on one GPU."""
        stream_masks: defaultdict[str, int] = defaultdict(int)
        for line in lines:
            self._add_shape(line, device)
            stream_masks[line.decoded_symbol] |= line.stream_mask
        for symbol, mask in stream_masks.items():
            self.streams_by_symbol[symbol] = max(self.streams_by_symbol[symbol], mask.bit_count())
        self.most_streams = max(self.most_streams, reduce(or_, stream_masks.values(), 0).bit_count())

    def _add_shape(self, line: KernelRecord, device: DeviceRecord) -> None:
        key = ShapeKey(
            symbol=line.decoded_symbol,
            grid=line.grid,
            block=line.block,
            registers=line.registers,
            shared_bytes=line.shared_bytes,
            capability=device.capability,
            sms=device.sms,
        )
        total = self.shapes[key]
        total.launches += line.launches
        total.ns += line.ns
        total.most_streams = max(total.most_streams, line.stream_mask.bit_count())

    @property
    def launches(self) -> int:
        return sum(total.launches for total in self.shapes.values())

    @property
    def kernel_ns(self) -> int:
        """Kernels that ran side by side each count in full."""
        return sum(total.ns for total in self.shapes.values())

    @property
    def span_s(self) -> float:
        return sum(device.span_ns for device in self.devices) / 1e9

    @property
    def busy_s(self) -> float:
        return sum(device.busy_ns for device in self.devices) / 1e9

    @property
    def overlapped_s(self) -> float:
        return sum(device.overlapped_ns for device in self.devices) / 1e9

    @property
    def copy_s(self) -> float:
        return sum(device.copying_ns for device in self.devices) / 1e9

    @property
    def copy_hidden_s(self) -> float:
        return sum(device.hidden_ns for device in self.devices) / 1e9

    @property
    def dropped_records(self) -> int:
        return sum(process.dropped for process in self.processes)

    @property
    def late_records(self) -> int:
        return sum(process.late for process in self.processes)

    @property
    def unflushed_processes(self) -> int:
        """Those with an error are not among them."""
        return len([process for process in self.processes if not process.finished and not process.error])
