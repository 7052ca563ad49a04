"""Sums the records of all of a job's processes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from gputop.cuda.names import MAX_SYMBOL_LENGTH
from gputop.cuda.trace import records
from gputop.text import storable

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


class KernelKey(NamedTuple):
    """Launches are summed where all of this is the same: the kernel, its shape and the kind of GPU."""

    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    capability: int | None
    sms: int | None


@dataclass
class KernelTotal:
    launches: int = 0
    ns: int = 0
    most_streams: int = 0


class Totals:
    """`most_streams`, here and for each kernel, is the most that one process used on one GPU."""

    def __init__(self) -> None:
        self.processes: list[records.Process] = []
        self.devices: list[records.Device] = []
        self.copies: defaultdict[str, list[records.Copies]] = defaultdict(list)
        self.kernels: defaultdict[KernelKey, KernelTotal] = defaultdict(KernelTotal)
        self.most_streams = 0

    def add_process(self, lines: list[records.Line]) -> None:
        devices = {line.id: line for line in lines if isinstance(line, records.Device)}
        self.devices += devices.values()
        stream_masks = dict.fromkeys(devices, 0)
        for line in lines:
            if isinstance(line, records.Process):
                self.processes.append(line)
            elif isinstance(line, records.Copies):
                self.copies[_DIRECTIONS.get(line.direction, "other")].append(line)
            elif isinstance(line, records.Kernel):
                self._add_kernel(line, devices[line.device])
                stream_masks[line.device] |= line.stream_mask
        for mask in stream_masks.values():
            self.most_streams = max(self.most_streams, mask.bit_count())

    def _add_kernel(self, line: records.Kernel, device: records.Device) -> None:
        key = KernelKey(
            symbol=storable(line.symbol.encode("latin-1"), MAX_SYMBOL_LENGTH),  # the tracer escapes byte by byte
            grid=line.grid,
            block=line.block,
            registers=line.registers,
            shared_bytes=line.shared_bytes,
            capability=device.capability,
            sms=device.sms,
        )
        total = self.kernels[key]
        total.launches += line.launches
        total.ns += line.ns
        total.most_streams = max(total.most_streams, line.stream_mask.bit_count())

    @property
    def launches(self) -> int:
        return sum(total.launches for total in self.kernels.values())

    @property
    def kernel_ns(self) -> int:
        """Kernels that ran side by side each count in full."""
        return sum(total.ns for total in self.kernels.values())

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
