"""The kernel table, and the lines under it."""

from gputop.cuda.occupancy.calculator import limit_words
from gputop.cuda.occupancy.report import count, share, shared_size
from gputop.cuda.trace.summary import Copy, Kernel, Overlap, Trace
from gputop.text import columns, crop, labelled_lines, printable, width
from gputop.units import UNKNOWN, precise_duration, size

ROWS = 12
_HEADS = ("TIME", "LAUNCHES", "GRID", "BLOCK", "THREADS", "REGS", "SHARED", "STREAMS", "OCCUPANCY", "FILLS SMs/WARPS")
_DIRECTIONS = {
    "to_gpu": "to the GPU",
    "to_host": "to the host",
    "within_gpu": "within the GPU",
    "between_gpus": "between GPUs",
    "within_host": "within the host",
}


def render(trace: Trace, cells: int) -> list[str]:
    lines, below = [], []
    if trace.kernels:
        shown, rest = trace.kernels[:ROWS], trace.kernels[ROWS:]
        figures = columns([(*_HEADS, "|"), *((*_figures(kernel), "|") for kernel in shown)], right=range(8))
        names = ["KERNEL", *(printable(kernel.name) for kernel in shown)]
        room = max(32, cells - width(figures[0]))
        lines = [row[:-1] + crop(name, room) for row, name in zip(figures, names, strict=True)]
        if rest:
            time_pct = share(sum(kernel.time_pct for kernel in rest))
            lines.append(f"and {len(rest):,} more with {time_pct} of the time; --report FILE lists them all")
        lines.append("")
    if overlap := trace.overlap:
        launches = f"{trace.launches:,} launch{'es' * (trace.launches > 1)}"
        running = f"running for {precise_duration(overlap.busy_s)} "
        running += f"of the {precise_duration(overlap.span_s)} from the first to the last"
        below += [("Kernels", f"{launches}, {running}"), ("Streams", _streams(overlap))]
    if trace.copies:
        hidden = f", {precise_duration(trace.copy_hidden_s)} of it beside kernels" if trace.copy_hidden_s else ""
        below.append(("Copies", f"{precise_duration(trace.copy_s)}{hidden}: {', '.join(map(_copy, trace.copies))}"))
    elif trace.kernels:
        below.append(("Copies", "none"))
    return lines + labelled_lines(
        [*below, ("Finding", trace.finding.text), *(("Note", note) for note in trace.notes)], cells
    )


def _figures(kernel: Kernel) -> list[str]:
    shape, reach = [UNKNOWN] * 5, [UNKNOWN] * 2
    if kernel.grid and kernel.block:
        shape = [_extent(kernel.grid), _extent(kernel.block), f"{kernel.threads:,}", str(kernel.registers)]
        shape.append(shared_size(kernel.shared_bytes or 0))
    if kernel.ceiling and kernel.occupancy_pct and kernel.limited_by:
        limit = limit_words(kernel.limited_by[:1]).replace("shared memory", "shared").replace("registers", "regs")
        reach = [
            f"{share(kernel.occupancy_pct):>4} {limit}",
            f"{share(kernel.ceiling.sm_pct):>4} / {share(kernel.ceiling.occupancy_pct)}",
        ]
    return [share(kernel.time_pct), f"{kernel.launches:,}", *shape, str(kernel.streams), *reach]


def _extent(sizes: tuple[int, int, int]) -> str:
    return "x".join(map(str, sizes)).removesuffix("x1").removesuffix("x1")


def _streams(overlap: Overlap) -> str:
    if overlap.streams == 1:
        return "serial: every kernel ran on 1 stream, one after another"
    together = f"kernels ran side by side for {share(overlap.overlapped_pct)} of their time"
    if overlap.code == "serial":
        return f"serial: {count(overlap.streams, 'stream')}, but {together}"
    at_once = f"{overlap.mean_kernels:.1f} at once on average and {overlap.peak_kernels} at most"
    return f"overlapping: on {count(overlap.streams, 'stream')}, {together}, {at_once}"


def _copy(copy: Copy) -> str:
    return f"{size(copy.bytes)} {_DIRECTIONS.get(copy.direction, 'elsewhere')} in {precise_duration(copy.time_s)}"
