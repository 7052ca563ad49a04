"""The totals of all of a job's processes, merged and explained. These structs are the `trace` of `--report`."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from math import prod
from typing import NamedTuple
from uuid import UUID

from msgspec import Struct

from gputop.cuda.names import readable_names
from gputop.cuda.occupancy.calculator import ARCHS, Block, CannotLaunch, Ceiling, ceiling, limit_words, occupancy
from gputop.cuda.occupancy.compiled import MAX_NAME
from gputop.cuda.occupancy.report import count, share
from gputop.cuda.trace import records
from gputop.text import crop, storable
from gputop.units import precise_duration

# CUPTI's CUpti_ActivityMemcpyKind; arrays count as device memory.
_DIRECTIONS = {1: "to_gpu", 3: "to_gpu", 2: "to_host", 4: "to_host", 9: "within_host", 10: "between_gpus"}
_DIRECTIONS |= dict.fromkeys((5, 6, 7, 8), "within_gpu")
_SERIAL_BELOW_PCT = 5  # kernels that follow each other closely may touch


class Kernel(Struct, frozen=True):
    """One kernel in one shape. `streams` is the most that one process used for it on one GPU."""

    name: str
    symbol: str
    launches: int
    time_s: float
    time_pct: float
    streams: int
    grid: tuple[int, int, int] | None = None
    block: tuple[int, int, int] | None = None
    threads: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    occupancy_pct: float | None = None
    limited_by: tuple[str, ...] | None = None
    ceiling: Ceiling | None = None


class Overlap(Struct, frozen=True):
    """Within each process and GPU. `busy_s` is time with any kernel running; `span_s` starts at the first kernel."""

    code: str  # serial or overlapping
    streams: int
    overlapped_pct: float
    mean_kernels: float
    peak_kernels: int
    busy_s: float
    span_s: float


class Copy(Struct, frozen=True):
    direction: str
    count: int
    bytes: int
    time_s: float


class Finding(Struct, frozen=True):
    code: str  # no_kernels, copying, too_small, waiting, fills_gpu or unknown
    text: str


class Trace(Struct, frozen=True):
    """`copy_s` is time with any copy running, and `copy_hidden_s` the part of it that a kernel ran beside."""

    processes: int
    gpus: tuple[str, ...]
    launches: int
    kernel_s: float
    kernels: list[Kernel]
    overlap: Overlap | None
    copies: list[Copy]
    copy_s: float
    copy_hidden_s: float
    finding: Finding
    dropped_records: int
    unflushed_processes: int
    notes: list[str]


class _Key(NamedTuple):
    symbol: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    capability: int | None
    sms: int | None


class _Totals:
    def __init__(self) -> None:
        self.processes: list[records.Process] = []
        self.devices: list[records.Device] = []
        self.copies: defaultdict[str, list[records.Copies]] = defaultdict(list)
        self.launches: Counter[_Key] = Counter()
        self.ns: Counter[_Key] = Counter()
        self.streams: Counter[_Key] = Counter()
        self.most_streams = 0

    def add(self, lines: list[records.Line]) -> None:
        devices = {line.id: line for line in lines if isinstance(line, records.Device)}
        self.devices += devices.values()
        masks: Counter[int] = Counter()
        for line in lines:
            if isinstance(line, records.Process):
                self.processes.append(line)
            elif isinstance(line, records.Copies):
                self.copies[_DIRECTIONS.get(line.direction, "other")].append(line)
            elif isinstance(line, records.Kernel):
                gpu, mask = devices[line.device], int(line.streams, 16)
                symbol = storable(line.symbol.encode("latin-1"), MAX_NAME)  # the tracer escapes byte by byte
                key = _Key(symbol, line.grid, line.block, line.registers, line.shared_bytes, gpu.capability, gpu.sms)
                self.launches[key] += line.launches
                self.ns[key] += line.ns
                self.streams[key] = max(self.streams[key], mask.bit_count())
                masks[line.device] |= mask
        self.most_streams = max([self.most_streams, *(mask.bit_count() for mask in masks.values())])

    def seconds(self, field: str) -> float:
        return sum(int(getattr(device, field)) for device in self.devices) / 1e9


def summarize(processes: Iterable[list[records.Line]], driver_busy_s: float = 0) -> Trace:
    """`driver_busy_s` is how long the GPUs that the job had to itself were busy, by their utilization."""
    totals = _Totals()
    for lines in processes:
        totals.add(lines)
    names = readable_names(key.symbol for key in totals.ns)
    all_ns = totals.ns.total()
    kernels = [_kernel(key, names[key.symbol], totals, all_ns) for key, _ in totals.ns.most_common()]
    overlap = _overlap(totals)
    copies = [
        Copy(direction, sum(c.count for c in parts), sum(c.bytes for c in parts), sum(c.ns for c in parts) / 1e9)
        for direction, parts in totals.copies.items()
    ]
    copy_s, hidden_s = totals.seconds("copying_ns"), totals.seconds("hidden_ns")
    dropped = sum(process.dropped for process in totals.processes)
    unflushed = sum(not process.finished and not process.error for process in totals.processes)
    return Trace(
        processes=len(totals.processes),
        gpus=tuple(sorted({f"GPU-{UUID(device.uuid)}" for device in totals.devices if device.uuid})),
        launches=totals.launches.total(),
        kernel_s=all_ns / 1e9,
        kernels=kernels,
        overlap=overlap,
        copies=sorted(copies, key=lambda copy: -copy.time_s),
        copy_s=copy_s,
        copy_hidden_s=hidden_s,
        finding=_finding(kernels, overlap, copy_s - hidden_s, len(totals.processes)),
        dropped_records=dropped,
        unflushed_processes=unflushed,
        notes=_notes(totals, kernels, dropped, unflushed, driver_busy_s),
    )


def _kernel(key: _Key, name: str, totals: _Totals, all_ns: int) -> Kernel:
    ns = totals.ns[key]
    known = name or "(other kernels)", key.symbol, totals.launches[key], ns / 1e9, _pct(ns, all_ns), totals.streams[key]
    blocks, threads = prod(key.grid), prod(key.block)
    if not blocks:
        return Kernel(*known)
    shape = key.grid, key.block, blocks * threads, key.registers, key.shared_bytes
    if key.capability in ARCHS and key.sms:
        with suppress(CannotLaunch):  # it did run, so by rules that gputop doesn't know: leave its occupancy unknown
            result = occupancy(ARCHS[key.capability], Block(threads, key.registers, key.shared_bytes))
            return Kernel(*known, *shape, result.occupancy_pct, result.limited_by, ceiling(result, blocks, key.sms))
    return Kernel(*known, *shape)


def _overlap(totals: _Totals) -> Overlap | None:
    if not (busy_s := totals.seconds("busy_ns")):
        return None
    overlapped = _pct(totals.seconds("overlapped_ns"), busy_s)
    code = "overlapping" if totals.most_streams > 1 and overlapped >= _SERIAL_BELOW_PCT else "serial"
    mean, peak = round(totals.ns.total() / 1e9 / busy_s, 2), max(device.peak for device in totals.devices)
    return Overlap(code, totals.most_streams, overlapped, mean, peak, busy_s, totals.seconds("span_ns"))


def _finding(kernels: list[Kernel], overlap: Overlap | None, exposed_copy_s: float, processes: int) -> Finding:
    """Whatever wastes the most comes first."""
    busy_s = overlap.busy_s if overlap else 0
    idle_s = overlap.span_s - busy_s - exposed_copy_s if overlap else 0
    if exposed_copy_s > max(busy_s, idle_s):
        part = share(_pct(exposed_copy_s, exposed_copy_s + busy_s))
        return Finding("copying", f"Copies take {part} of the GPU's working time: copy less, or beside the kernels.")
    if not overlap:
        cause = "No kernel was recorded." if processes else "No process of the job started CUDA with the tracer in it."
        return Finding("no_kernels", cause)
    # NCCL's kernels are small by design, and spend their time waiting for other ranks.
    small = [(k, k.ceiling) for k in kernels if k.ceiling and k.ceiling.too_small and not k.name.startswith("nccl")]
    gaps = (
        f"the GPU had nothing from the job for {share(_pct(idle_s, overlap.span_s))} of the time after its first kernel"
    )
    waits = idle_s > overlap.span_s / 2
    if (small_pct := sum(kernel.time_pct for kernel, _ in small)) >= 50:
        first, grid = small[0]
        subject = f"{_label(first)} ({share(first.time_pct)} of kernel time) is too small for this GPU"
        if first.time_pct < 50:
            subject = f"{share(small_pct)} of kernel time goes to grids too small for this GPU, led by {_label(first)}"
        reach = (
            f"a grid of {count(grid.blocks, 'block')} reaches at most {share(grid.sm_pct)} of its {grid.sms} SMs and "
            f"{share(grid.occupancy_pct)} occupancy"
        )
        advice = "give each launch more work, or run several at once on separate streams"
        if overlap.code == "overlapping":
            advice = f"overlapping streams make up for some of that, with {overlap.mean_kernels:.1f} kernels at once"
        return Finding("too_small", f"{subject}: {reach}; {advice}." + f" Also, {gaps}." * waits)
    if waits:
        return Finding("waiting", f"The time goes to the host, or to launching: {gaps}.")
    top = kernels[0]
    text = f"{_label(top)} leads with {share(top.time_pct)} of kernel time"
    if top.name.startswith("nccl"):
        return Finding("waiting", f"{text}: the GPUs exchange data, or wait for the slowest rank.")
    if top.occupancy_pct is not None and top.limited_by:
        text += f", at {share(top.occupancy_pct)} occupancy (limited by {limit_words(top.limited_by)})"
    if sum(kernel.time_pct for kernel in kernels if kernel.ceiling) - small_pct < 50:
        return Finding("unknown", f"{text}.")
    return Finding("fills_gpu", f"Most kernel time goes to grids large enough for this GPU; {text}.")


def _notes(totals: _Totals, kernels: list[Kernel], dropped: int, unflushed: int, driver_busy_s: float) -> list[str]:
    of_all = f"of {len(totals.processes)} CUDA process{'es' * (len(totals.processes) > 1)}"
    errors = Counter(storable(process.error) for process in totals.processes if process.error)
    notes = [
        f"The trace of {number} {of_all} is incomplete: {error}{_remedy(error)}" for error, number in errors.items()
    ]
    if unflushed:
        notes.append(
            f"{unflushed} {of_all} did not flush (killed, _exit, or still running): the last launches are missing."
        )
    if dropped:
        notes.append(f"Dropped, or unfinished at exit: {count(dropped, 'record')}. They are in none of these figures.")
    traced_s = totals.seconds("busy_ns") + totals.seconds("copying_ns")
    if driver_busy_s > 1 + 4 * traced_s:  # utilization overstates tiny kernels, but not by this much
        notes.append(
            f"The GPU was busy for {precise_duration(driver_busy_s)}, "
            f"but the trace holds {precise_duration(traced_s)}. It misses "
            "graphics, memory fills, and processes that run their own profiler or drop the job's environment."
        )
    if late := sum(process.late for process in totals.processes):
        notes.append(
            f"{count(late, 'record')} came too late for the time line: overlap and busy time are lower bounds."
        )
    if shapeless := sum(kernel.launches for kernel in kernels if not kernel.grid):
        notes.append(f"There were too many shapes to keep: {shapeless:,} launches are counted without theirs.")
    if any(n > 1 for n in Counter(device.uuid for device in totals.devices if device.busy_ns and device.uuid).values()):
        notes.append("Several processes used one GPU. Overlap is within each; times include waiting for the others.")
    return notes


def _remedy(error: str) -> str:
    if "MULTIPLE_SUBSCRIBERS" in error:
        return ". Run the job without its own profiler."
    if "PRIVILEGES" in error:
        return ". The driver keeps profiling for administrators (NVreg_RestrictProfilingToAdminUsers)."
    if "CUPTI_ERROR" in error or "libcupti" in error:
        return ". Set GPUTOP_CUPTI to a libcupti.so that suits this driver and GPU."
    return "." * (not error.endswith("?"))


def _label(kernel: Kernel) -> str:
    return crop(kernel.name.partition("<")[0] or kernel.name, 60, "...")


def _pct(part: float, whole: float) -> float:
    return round(100 * part / whole, 4) if whole else 0.0
