"""The text that `gputop occupancy` prints: a description of one launch, or a table of kernels."""

from collections.abc import Sequence

from gputop.cuda.figures import count, resource_names, share, shared_size
from gputop.cuda.occupancy.advice import Change
from gputop.cuda.occupancy.answers import Answer, AnsweredKernel
from gputop.cuda.occupancy.architectures import SHARED_WITHOUT_OPT_IN
from gputop.cuda.occupancy.calculator import Ceiling, Occupancy
from gputop.text import columns, crop, printable

_NAME_CELLS = 48
_CHANGE_WORDS = {
    "threads": "{} threads a block",
    "registers": "at most {} registers",
    "shared_bytes": "at most {:,} bytes of shared memory",
    "barriers": "at most {} barriers",
}


def describe(answer: Answer) -> list[str]:
    rows = [
        ("Kernel", _kernel_text(answer)),
        ("Occupancy", _occupancy_text(answer.occupancy)),
        ("Limited by", _limits_text(answer.occupancy)),
    ]
    for number, change in enumerate(answer.changes):
        label = "To raise it" if number == 0 else "or"
        rows.append((label, _change_text(change)))
    if answer.block.shared_bytes > SHARED_WITHOUT_OPT_IN:
        rows.append(("Note", "shared memory above 48 KiB must be dynamic, and asked for with cudaFuncSetAttribute"))
    if answer.grid:
        rows.append(("Grid", _grid_text(answer.grid)))
        rows.append(("", _waves_text(answer.grid)))
    return columns(rows)


def _kernel_text(answer: Answer) -> str:
    block = answer.block
    return (
        f"{count(block.threads, 'thread')} a block, {count(block.registers, 'register')}, "
        f"{shared_size(block.shared_bytes)} of shared memory, on {answer.arch.name}"
    )


def _occupancy_text(result: Occupancy) -> str:
    return (
        f"{share(result.occupancy_pct)}: {count(result.blocks_per_sm, 'block')} and "
        f"{result.warps_per_sm} of {result.max_warps_per_sm} warps on each SM"
    )


def _limits_text(result: Occupancy) -> str:
    allowed = ", ".join(f"{resource_names([resource])} {blocks}" for resource, blocks in result.block_limits.items())
    return f"{resource_names(result.limited_by)} (blocks that each limit allows: {allowed})"


def _change_text(change: Change) -> str:
    new_values = " and ".join(_CHANGE_WORDS[field].format(value) for field, value in change.to.items())
    return f"{share(change.occupancy_pct)} with {new_values}"


def _grid_text(grid: Ceiling) -> str:
    return (
        f"{count(grid.blocks, 'block')} on {count(grid.sms, 'SM')}: "
        f"at best {share(grid.sm_pct)} of the SMs have work, and occupancy is {share(grid.occupancy_pct)}"
    )


def _waves_text(grid: Ceiling) -> str:
    if grid.too_small:
        return f"The grid is too small for this GPU, which holds {grid.blocks_to_fill:,} such blocks."
    return f"That is {grid.waves:,.2f} waves of {grid.blocks_to_fill:,} blocks."


def table(kernels: Sequence[AnsweredKernel]) -> list[str]:
    with_grid = any(kernel.answer.grid for kernel in kernels)
    figure_headings = ["THREADS", "REGS", "SHARED", "BLOCKS/SM", "WARPS/SM", "OCCUPANCY"]
    if with_grid:
        figure_headings.append("THIS GRID")
    headings = ["KERNEL", "ARCH", *figure_headings, "LIMITED BY", "TO RAISE IT"]
    rows = [_table_row(kernel, with_grid) for kernel in kernels]
    return columns([headings, *rows], right=[headings.index(heading) for heading in figure_headings])


def _table_row(kernel: AnsweredKernel, with_grid: bool) -> list[str]:
    answer = kernel.answer
    cells = [
        crop(printable(kernel.name), _NAME_CELLS, "..."),
        answer.arch.name,
        str(answer.block.threads),
        str(answer.block.registers),
        shared_size(answer.block.shared_bytes),
        str(answer.occupancy.blocks_per_sm),
        str(answer.occupancy.warps_per_sm),
        share(answer.occupancy.occupancy_pct),
    ]
    if with_grid:
        cells.append(share(answer.grid.occupancy_pct) if answer.grid else "-")
    cells.append(resource_names(answer.occupancy.limited_by))
    cells.append(_change_text(answer.changes[0]) if answer.changes else "")
    return cells
