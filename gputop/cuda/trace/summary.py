"""Makes one `Trace` from the totals of a job's processes: its figures, its finding, and notes on what it missed."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod
from uuid import UUID

from msgspec.structs import replace

from gputop.cuda.kernels import count, percent_of, readable_names, resource_names, share
from gputop.cuda.occupancy.architectures import ARCHS
from gputop.cuda.occupancy.calculator import Block, CannotLaunch, ceiling, occupancy
from gputop.cuda.trace.model import Copy, Kernel, LaunchShape, Overlap, Trace, TraceFinding
from gputop.cuda.trace.totals import ShapeKey, TraceTotals
from gputop.text import crop
from gputop.units import precise_duration

_SERIAL_BELOW_PCT = 5  # kernels that follow each other closely may touch
_MAJORITY_PCT = 50  # of kernel time
_NAME_CELLS = 60

# Utilization overstates tiny kernels, but not by more than this factor and this margin.
_MAX_OVERSTATEMENT = 4
_BUSY_MARGIN_S = 1


def summarize(totals: TraceTotals, driver_busy_s: float = 0) -> Trace:
    """`driver_busy_s` is how long the GPUs that the job had to itself were busy, by their utilization."""
    kernels = _kernels(totals)
    overlap = _overlap(totals)
    uuids = {f"GPU-{UUID(uuid)}" for uuid in totals.processes_with_kernels}
    copy_hidden_s = totals.times.hidden_ns / 1e9
    return Trace(
        processes=totals.processes,
        gpus=tuple(sorted(uuids)),
        launches=totals.launches,
        kernel_s=totals.kernel_ns / 1e9,
        kernels=kernels,
        overlap=overlap,
        copies=_copies(totals),
        copy_s=totals.copy_s,
        copy_hidden_s=copy_hidden_s,
        finding=_main_finding(kernels, overlap, totals.copy_s - copy_hidden_s, totals.processes),
        dropped_records=totals.dropped_records,
        unflushed_processes=totals.unflushed_processes,
        notes=_notes_on(totals, kernels, driver_busy_s),
    )


def _kernels(totals: TraceTotals) -> list[Kernel]:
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


def _overlap(totals: TraceTotals) -> Overlap | None:
    busy_s = totals.busy_s
    if not busy_s:
        return None
    overlapped_pct = percent_of(totals.times.overlapped_ns, totals.times.busy_ns)
    overlaps = totals.most_streams > 1 and overlapped_pct >= _SERIAL_BELOW_PCT
    return Overlap(
        code="overlapping" if overlaps else "serial",
        streams=totals.most_streams,
        overlapped_pct=overlapped_pct,
        mean_kernels=round(totals.kernel_ns / 1e9 / busy_s, 2),
        peak_kernels=totals.times.peak_kernels,
        busy_s=busy_s,
        span_s=totals.times.span_ns / 1e9,
    )


def _copies(totals: TraceTotals) -> list[Copy]:
    """The direction that took the most time comes first."""
    copies = [Copy(direction, total.count, total.bytes, total.ns / 1e9) for direction, total in totals.copies.items()]
    return sorted(copies, key=lambda copy: copy.time_s, reverse=True)


# --- The finding


def _main_finding(
    kernels: list[Kernel], overlap: Overlap | None, exposed_copy_s: float, processes: int
) -> TraceFinding:
    """Whatever wastes the most comes first. `exposed_copy_s` is the time of copies that no kernel ran beside."""
    if overlap is None:
        return _without_kernels(exposed_copy_s, processes)
    idle_s = overlap.span_s - overlap.busy_s - exposed_copy_s
    if exposed_copy_s > max(overlap.busy_s, idle_s):
        return _copying(exposed_copy_s, overlap.busy_s)

    mostly_idle = idle_s > overlap.span_s / 2
    idle_share = share(percent_of(idle_s, overlap.span_s))
    gaps = f"the GPU had nothing from the job for {idle_share} of the time after its first kernel"
    small_kernels = _in_small_grids(kernels)
    if _time_pct(small_kernels) >= _MAJORITY_PCT:
        text = _too_small_text(small_kernels, overlap)
        if mostly_idle:
            text += f" Also, {gaps}."
        return TraceFinding("too_small", text)
    if mostly_idle:
        return TraceFinding("waiting", f"The time goes to the host, or to launching: {gaps}.")
    return _leading_kernel(kernels, small_kernels)


def _without_kernels(copy_s: float, processes: int) -> TraceFinding:
    if copy_s > 0:
        return _copying(copy_s, busy_s=0)
    if processes:
        return TraceFinding("no_kernels", "No kernel was recorded.")
    return TraceFinding("no_kernels", "No process of the job started CUDA with the tracer in it.")


def _copying(exposed_copy_s: float, busy_s: float) -> TraceFinding:
    part = share(percent_of(exposed_copy_s, exposed_copy_s + busy_s))
    return TraceFinding("copying", f"Copies take {part} of the GPU's working time: copy less, or beside the kernels.")


def _too_small_text(small_kernels: list[Kernel], overlap: Overlap) -> str:
    first = small_kernels[0]
    if first.time_pct >= _MAJORITY_PCT:
        subject = f"{_short_name(first)} ({share(first.time_pct)} of kernel time) is too small for this GPU"
    else:
        small_share = share(_time_pct(small_kernels))
        subject = f"{small_share} of kernel time goes to grids too small for this GPU, led by {_short_name(first)}"
    grid = first.ceiling
    assert grid is not None  # its ceiling is what showed it to be too small
    reach = (
        f"a grid of {count(grid.blocks, 'block')} reaches at most {share(grid.sm_pct)} of its {grid.sms} SMs and "
        f"{share(grid.occupancy_pct)} occupancy"
    )
    if overlap.code == "overlapping":
        advice = f"overlapping streams make up for some of that, with {overlap.mean_kernels:.1f} kernels at once"
    else:
        advice = "give each launch more work, or run several at once on separate streams"
    return f"{subject}: {reach}; {advice}."


def _leading_kernel(kernels: list[Kernel], small_kernels: list[Kernel]) -> TraceFinding:
    """With no plain waste, name the kernel that took the most time."""
    top = kernels[0]
    text = f"{_short_name(top)} leads with {share(top.time_pct)} of kernel time"
    if _is_nccl(top):
        return TraceFinding("waiting", f"{text}: the GPUs exchange data, or wait for the slowest rank.")
    if top.occupancy_pct is not None and top.limited_by:
        text += f", at {share(top.occupancy_pct)} occupancy (limited by {resource_names(top.limited_by)})"
    with_known_ceiling = [shape for kernel in kernels for shape in kernel.shapes if shape.ceiling]
    large_enough_pct = _time_pct(with_known_ceiling) - _time_pct(small_kernels)
    if large_enough_pct < _MAJORITY_PCT:
        return TraceFinding("unknown", f"{text}.")
    return TraceFinding("fills_gpu", f"Most kernel time goes to grids large enough for this GPU; {text}.")


def _in_small_grids(kernels: list[Kernel]) -> list[Kernel]:
    """Each with only those of its shapes that are too small for the GPU, and ranked by them."""
    all_s = sum(kernel.time_s for kernel in kernels)
    parts = []
    for kernel in kernels:
        shapes = [shape for shape in kernel.shapes if shape.ceiling and shape.ceiling.too_small]
        if shapes and not _is_nccl(kernel):
            parts.append(Kernel.of(kernel.name, kernel.symbol, shapes, kernel.streams, all_s))
    return sorted(parts, key=lambda kernel: kernel.time_s, reverse=True)


def _is_nccl(kernel: Kernel) -> bool:
    """NCCL's kernels are small by design, and spend their time waiting for other ranks."""
    return kernel.name.startswith("nccl")


def _time_pct(shapes: Iterable[LaunchShape]) -> float:
    return sum(shape.time_pct for shape in shapes)


def _short_name(kernel: Kernel) -> str:
    without_template, _, _ = kernel.name.partition("<")
    return crop(without_template or kernel.name, _NAME_CELLS, "...")


# --- The notes


def _notes_on(totals: TraceTotals, kernels: list[Kernel], driver_busy_s: float) -> list[str]:
    notes = _notes_on_processes(totals)
    if totals.dropped_records:
        dropped = count(totals.dropped_records, "record")
        notes.append(f"Dropped for coming too fast, or unfinished at exit: {dropped}. No figure here has them.")
    traced_s = totals.busy_s + totals.copy_s
    if driver_busy_s > _BUSY_MARGIN_S + _MAX_OVERSTATEMENT * traced_s:
        notes.append(
            f"The GPU was busy for {precise_duration(driver_busy_s)}, "
            f"but the trace holds {precise_duration(traced_s)}. It misses "
            "graphics, memory fills, and processes that run their own profiler or drop the job's environment."
        )
    if totals.times.late_records:
        late = count(totals.times.late_records, "record")
        notes.append(f"{late} came too late for the time line: overlap and busy time are lower bounds.")
    if shapeless := sum(shape.launches for kernel in kernels for shape in kernel.shapes if not shape.grid):
        notes.append(f"There were too many shapes to keep: {shapeless:,} launches are counted without theirs.")
    if any(processes > 1 for processes in totals.processes_with_kernels.values()):
        notes.append("Several processes used one GPU. Overlap is within each; times include waiting for the others.")
    return notes


def _notes_on_processes(totals: TraceTotals) -> list[str]:
    noun = "process" if totals.processes == 1 else "processes"
    of_all = f"of {totals.processes} CUDA {noun}"
    notes = []
    for problem, number in totals.problems.items():
        notes.append(f"The trace of {number} {of_all} is incomplete: {problem.explanation}")
    if unflushed := totals.unflushed_processes:
        notes.append(
            f"{unflushed} {of_all} did not flush (killed, _exit, or still running): the last launches are missing."
        )
    return notes
