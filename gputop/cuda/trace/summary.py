"""Makes one `Trace` from the records of all of a job's processes."""

from collections import defaultdict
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
from gputop.cuda.trace.model import Copy, Kernel, LaunchShape, Overlap, Trace
from gputop.cuda.trace.notes import notes_on
from gputop.cuda.trace.totals import ShapeKey, Totals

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
    shapes = defaultdict(list)
    all_ns = totals.kernel_ns
    for key, total in totals.shapes.items():
        shape = LaunchShape(total.launches, total.ns / 1e9, percent_of(total.ns, all_ns), total.most_streams)
        if all(key.grid):  # it is zeros where the tracer had no room for the shape
            shape = _with_occupancy(_with_dimensions(shape, key), key)
        shapes[key.symbol].append(shape)
    names = readable_names(shapes)
    kernels = []
    for symbol, streams in totals.streams_by_symbol.items():
        kernels.append(Kernel.of(names[symbol] or "(other kernels)", symbol, shapes[symbol], streams, all_ns / 1e9))
    return sorted(kernels, key=lambda kernel: kernel.time_s, reverse=True)


def _with_dimensions(shape: LaunchShape, key: ShapeKey) -> LaunchShape:
    return replace(
        shape,
        grid=key.grid,
        block=key.block,
        threads=prod(key.grid) * prod(key.block),
        registers=key.registers,
        shared_bytes=key.shared_bytes,
    )


def _with_occupancy(shape: LaunchShape, key: ShapeKey) -> LaunchShape:
    if key.capability not in ARCHS or not key.sms:
        return shape
    try:
        result = occupancy(ARCHS[key.capability], Block(prod(key.block), key.registers, key.shared_bytes))
    except CannotLaunch:  # it did run, so by rules that gputop doesn't know: leave its occupancy unknown
        return shape
    return replace(
        shape,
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
