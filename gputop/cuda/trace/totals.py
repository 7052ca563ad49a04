"""Sums the records of all of a job's processes."""

from collections import defaultdict
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

from gputop.cuda.trace import records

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


class Totals:
    """Each count of streams is the most that one process used on one GPU."""

    def __init__(self) -> None:
        self.processes: list[records.Process] = []
        self.devices: list[records.Device] = []
        self.copies: defaultdict[str, list[records.Copies]] = defaultdict(list)
        self.shapes: defaultdict[ShapeKey, ShapeTotal] = defaultdict(ShapeTotal)
        self.streams_by_symbol: defaultdict[str, int] = defaultdict(int)
        self.most_streams = 0

    def add_process(self, lines: list[records.Line]) -> None:
        devices = {line.id: line for line in lines if isinstance(line, records.Device)}
        self.devices += devices.values()
        for line in lines:
            if isinstance(line, records.Process):
                self.processes.append(line)
            elif isinstance(line, records.Copies):
                self.copies[_DIRECTIONS.get(line.direction, "other")].append(line)
        launches = [line for line in lines if isinstance(line, records.Kernel)]
        for number, device in devices.items():
            self._add_launches([line for line in launches if line.device == number], device)

    def _add_launches(self, lines: list[records.Kernel], device: records.Device) -> None:
        """Those of one process on one GPU."""
        stream_masks: defaultdict[str, int] = defaultdict(int)
        for line in lines:
            self._add_shape(line, device)
            stream_masks[line.decoded_symbol] |= line.stream_mask
        for symbol, mask in stream_masks.items():
            self.streams_by_symbol[symbol] = max(self.streams_by_symbol[symbol], mask.bit_count())
        self.most_streams = max(self.most_streams, reduce(or_, stream_masks.values(), 0).bit_count())

    def _add_shape(self, line: records.Kernel, device: records.Device) -> None:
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
