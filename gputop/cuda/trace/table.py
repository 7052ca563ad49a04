"""The kernel table, and the lines under it."""

from gputop.cuda.kernels import count, share, shared_size
from gputop.cuda.trace.model import Kernel, Overlap, Trace
from gputop.text.document import Block, Document, Fields, Table
from gputop.text.tables import Column
from gputop.units import UNKNOWN, precise_duration, size

_MAX_ROWS = 12
_MIN_NAME_CELLS = 32
_SHAPE_HEADINGS = ("GRID", "BLOCK", "THREADS", "REGS", "SHARED")
_OCCUPANCY_HEADINGS = ("OCCUPANCY", "FILLS SMs/WARPS")
_COLUMNS = (
    *map(Column, ("TIME", "LAUNCHES", *_SHAPE_HEADINGS, "STREAMS")),
    *(Column(heading, is_text=True) for heading in (*_OCCUPANCY_HEADINGS, "KERNEL")),
)
_SHORT_RESOURCE_NAMES = {"shared_memory": "shared", "registers": "regs"}
_DIRECTIONS = {
    "to_gpu": "to the GPU",
    "to_host": "to the host",
    "within_gpu": "within the GPU",
    "between_gpus": "between GPUs",
    "within_host": "within the host",
}


def document(trace: Trace) -> Document:
    blocks: list[Block] = []
    if trace.kernels:
        shown = trace.kernels[:_MAX_ROWS]
        blocks.append(Table(_COLUMNS, [_row(kernel) for kernel in shown], last_is_cropped_to=_MIN_NAME_CELLS))
        if rest := trace.kernels[_MAX_ROWS:]:
            time_share = share(sum(kernel.time_pct for kernel in rest))
            blocks.append(f"and {len(rest):,} more with {time_share} of the time; --report FILE lists them all")
        if any(len(kernel.shapes) > 1 for kernel in shown):
            blocks.append("* the main one of several shapes; TIME and LAUNCHES are for all of them")
        blocks.append("")
    return [*blocks, Fields(_rows_below(trace))]


def _row(kernel: Kernel) -> list[str]:
    return [
        share(kernel.time_pct),
        f"{kernel.launches:,}",
        *_shape_cells(kernel),
        str(kernel.streams),
        *_occupancy_cells(kernel),
        kernel.name,
    ]


def _shape_cells(kernel: Kernel) -> list[str]:
    if not (kernel.grid and kernel.block):
        return [UNKNOWN] * len(_SHAPE_HEADINGS)
    return [
        ("*" if len(kernel.shapes) > 1 else "") + _extent(kernel.grid),
        _extent(kernel.block),
        f"{kernel.threads:,}",
        str(kernel.registers),
        shared_size(kernel.shared_bytes or 0),
    ]


def _occupancy_cells(kernel: Kernel) -> list[str]:
    if not (kernel.ceiling and kernel.occupancy_pct and kernel.limited_by):
        return [UNKNOWN] * len(_OCCUPANCY_HEADINGS)
    resource = kernel.limited_by[0]
    return [
        f"{share(kernel.occupancy_pct):>4} {_SHORT_RESOURCE_NAMES.get(resource, resource)}",
        f"{share(kernel.ceiling.sm_pct):>4} / {share(kernel.ceiling.occupancy_pct)}",
    ]


def _extent(sides: tuple[int, int, int]) -> str:
    """`20` for (20, 1, 1), and `16x16` for (16, 16, 1)."""
    return "x".join(map(str, sides)).removesuffix("x1").removesuffix("x1")


def _rows_below(trace: Trace) -> list[tuple[str, str]]:
    """Labels and their texts."""
    rows = []
    if trace.overlap:
        rows.append(("Kernels", _kernels_text(trace.launches, trace.overlap)))
        rows.append(("Streams", _streams_text(trace.overlap)))
    if trace.copies:
        rows.append(("Copies", _copies_text(trace)))
    elif trace.kernels:
        rows.append(("Copies", "none"))
    rows.append(("Finding", trace.finding.text))
    for note in trace.notes:
        rows.append(("Note", note))
    return rows


def _kernels_text(launches: int, overlap: Overlap) -> str:
    noun = "launches" if launches > 1 else "launch"
    return (
        f"{launches:,} {noun}, running for {precise_duration(overlap.busy_s)} "
        f"of the {precise_duration(overlap.span_s)} from the first to the last"
    )


def _streams_text(overlap: Overlap) -> str:
    if overlap.streams == 1:
        return "serial: every kernel ran on 1 stream, one after another"
    streams = count(overlap.streams, "stream")
    together = f"kernels ran side by side for {share(overlap.overlapped_pct)} of their time"
    if overlap.code == "serial":
        return f"serial: {streams}, but {together}"
    at_once = f"{overlap.mean_kernels:.1f} at once on average and {overlap.peak_kernels} at most"
    return f"overlapping: on {streams}, {together}, {at_once}"


def _copies_text(trace: Trace) -> str:
    total = precise_duration(trace.copy_s)
    if trace.copy_hidden_s:
        total += f", {precise_duration(trace.copy_hidden_s)} of it beside kernels"
    parts = []
    for copy in trace.copies:
        direction = _DIRECTIONS.get(copy.direction, "elsewhere")
        parts.append(f"{size(copy.bytes)} {direction} in {precise_duration(copy.time_s)}")
    return f"{total}: {', '.join(parts)}"
