"""A job's kernel trace, merged and explained. These structs are the `trace` of `--report`."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import asdict, replace

from gputop.cuda.kernels import percent_of
from gputop.cuda.occupancy.calculator import Ceiling


class LaunchShape(Struct, frozen=True):
    """A kernel's launches in one shape. `streams` is the most that one process used for them on one GPU."""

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


class Kernel(LaunchShape, frozen=True, kw_only=True):
    """The launches, time and streams are those of all its `shapes`. The rest is of the shape that took longest."""

    name: str
    symbol: str
    shapes: list[LaunchShape] = []

    @classmethod
    def of(cls, name: str, symbol: str, shapes: Iterable[LaunchShape], streams: int, all_s: float) -> "Kernel":
        """`all_s` is the time of all the job's kernels."""
        ranked = sorted(shapes, key=lambda shape: shape.time_s, reverse=True)
        main_shape = next((shape for shape in ranked if shape.grid), ranked[0])
        time_s = round(sum(shape.time_s for shape in ranked), 9)
        launches = sum(shape.launches for shape in ranked)
        time_pct = percent_of(time_s, all_s)
        whole = replace(main_shape, launches=launches, time_s=time_s, time_pct=time_pct, streams=streams)
        return cls(**asdict(whole), name=name, symbol=symbol, shapes=ranked)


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


class TraceFinding(Struct, frozen=True):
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
    finding: TraceFinding
    dropped_records: int
    unflushed_processes: int
    notes: list[str]
