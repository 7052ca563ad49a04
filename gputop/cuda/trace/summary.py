"""Makes one `Trace` from the records of all of a job's processes."""

from collections.abc import Iterable
from math import prod
from uuid import UUID

from msgspec.structs import replace

from gputop.cuda.figures import percent_of
from gputop.cuda.names import readable_names
from gputop.cuda.occupancy.architectures import ARCHS
from gputop.cuda.occupancy.calculator import Block, CannotLaunch, ceiling, occupancy
from gputop.cuda.trace import records
from gputop.cuda.trace.finding import main_finding
from gputop.cuda.trace.model import Copy, Kernel, Overlap, Trace
from gputop.cuda.trace.notes import notes_on
from gputop.cuda.trace.totals import KernelKey, Totals

_SERIAL_BELOW_PCT = 5  # kernels that follow each other closely may touch


def summarize(processes: Iterable[list[records.Line]], driver_busy_s: float = 0) -> Trace:
    """`driver_busy_s` is how long the GPUs that the job had to itself were busy, by their utilization."""
    totals = Totals()
    for lines in processes:
        totals.add_process(lines)
    kernels = _kernels(totals)
    overlap = _overlap(totals)
    uuids = {f"GPU-{UUID(device.uuid)}" for device in totals.devices if device.uuid}
    return Trace(
        processes=len(totals.processes),
        gpus=tuple(sorted(uuids)),
        launches=totals.launches,
        kernel_s=totals.kernel_ns / 1e9,
        kernels=kernels,
        overlap=overlap,
        copies=_copies(totals),
        copy_s=totals.copy_s,
        copy_hidden_s=totals.copy_hidden_s,
        finding=main_finding(kernels, overlap, totals.copy_s - totals.copy_hidden_s, len(totals.processes)),
        dropped_records=totals.dropped_records,
        unflushed_processes=totals.unflushed_processes,
        notes=notes_on(totals, kernels, driver_busy_s),
    )


def _kernels(totals: Totals) -> list[Kernel]:
    """The one that took the most time comes first."""
    names = readable_names(key.symbol for key in totals.kernels)
    all_ns = totals.kernel_ns
    kernels = []
    for key in sorted(totals.kernels, key=lambda key: totals.kernels[key].ns, reverse=True):
        total = totals.kernels[key]
        kernel = Kernel(
            name=names[key.symbol] or "(other kernels)",
            symbol=key.symbol,
            launches=total.launches,
            time_s=total.ns / 1e9,
            time_pct=percent_of(total.ns, all_ns),
            streams=total.most_streams,
        )
        if all(key.grid):  # it is zeros where the tracer had no room for the shape
            kernel = _with_shape(kernel, key)
            kernel = _with_occupancy(kernel, key)
        kernels.append(kernel)
    return kernels


def _with_shape(kernel: Kernel, key: KernelKey) -> Kernel:
    return replace(
        kernel,
        grid=key.grid,
        block=key.block,
        threads=prod(key.grid) * prod(key.block),
        registers=key.registers,
        shared_bytes=key.shared_bytes,
    )


def _with_occupancy(kernel: Kernel, key: KernelKey) -> Kernel:
    if key.capability not in ARCHS or not key.sms:
        return kernel
    try:
        result = occupancy(ARCHS[key.capability], Block(prod(key.block), key.registers, key.shared_bytes))
    except CannotLaunch:  # it did run, so by rules that gputop doesn't know: leave its occupancy unknown
        return kernel
    return replace(
        kernel,
        occupancy_pct=result.occupancy_pct,
        limited_by=result.limited_by,
        ceiling=ceiling(result, prod(key.grid), key.sms),
    )


def _overlap(totals: Totals) -> Overlap | None:
    busy_s = totals.busy_s
    if not busy_s:
        return None
    overlapped_pct = percent_of(totals.overlapped_s, busy_s)
    overlaps = totals.most_streams > 1 and overlapped_pct >= _SERIAL_BELOW_PCT
    return Overlap(
        code="overlapping" if overlaps else "serial",
        streams=totals.most_streams,
        overlapped_pct=overlapped_pct,
        mean_kernels=round(totals.kernel_ns / 1e9 / busy_s, 2),
        peak_kernels=max(device.peak for device in totals.devices),
        busy_s=busy_s,
        span_s=totals.span_s,
    )


def _copies(totals: Totals) -> list[Copy]:
    """The direction that took the most time comes first."""
    copies = []
    for direction, lines in totals.copies.items():
        copy = Copy(
            direction,
            count=sum(line.count for line in lines),
            bytes=sum(line.bytes for line in lines),
            time_s=sum(line.ns for line in lines) / 1e9,
        )
        copies.append(copy)
    return sorted(copies, key=lambda copy: copy.time_s, reverse=True)
