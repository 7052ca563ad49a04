"""The one thing that a trace says about where a job's time goes."""

from collections.abc import Iterable

from gputop.cuda.figures import count, percent_of, resource_names, share
from gputop.cuda.trace.model import Finding, Kernel, LaunchShape, Overlap
from gputop.text import crop

_MAJORITY_PCT = 50  # of kernel time
_NAME_CELLS = 60


def main_finding(kernels: list[Kernel], overlap: Overlap | None, exposed_copy_s: float, processes: int) -> Finding:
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
        return Finding("too_small", text)
    if mostly_idle:
        return Finding("waiting", f"The time goes to the host, or to launching: {gaps}.")
    return _leading_kernel(kernels, small_kernels)


def _without_kernels(copy_s: float, processes: int) -> Finding:
    if copy_s > 0:
        return _copying(copy_s, busy_s=0)
    if processes:
        return Finding("no_kernels", "No kernel was recorded.")
    return Finding("no_kernels", "No process of the job started CUDA with the tracer in it.")


def _copying(exposed_copy_s: float, busy_s: float) -> Finding:
    part = share(percent_of(exposed_copy_s, exposed_copy_s + busy_s))
    return Finding("copying", f"Copies take {part} of the GPU's working time: copy less, or beside the kernels.")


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


def _leading_kernel(kernels: list[Kernel], small_kernels: list[Kernel]) -> Finding:
    """With no plain waste, name the kernel that took the most time."""
    top = kernels[0]
    text = f"{_short_name(top)} leads with {share(top.time_pct)} of kernel time"
    if _is_nccl(top):
        return Finding("waiting", f"{text}: the GPUs exchange data, or wait for the slowest rank.")
    if top.occupancy_pct is not None and top.limited_by:
        text += f", at {share(top.occupancy_pct)} occupancy (limited by {resource_names(top.limited_by)})"
    with_known_ceiling = [shape for kernel in kernels for shape in kernel.shapes if shape.ceiling]
    large_enough_pct = _time_pct(with_known_ceiling) - _time_pct(small_kernels)
    if large_enough_pct < _MAJORITY_PCT:
        return Finding("unknown", f"{text}.")
    return Finding("fills_gpu", f"Most kernel time goes to grids large enough for this GPU; {text}.")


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
