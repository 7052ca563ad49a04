"""The text that `gputop occupancy` prints: a description of one launch, or a table of kernels."""

from collections.abc import Sequence

from gputop.cuda.kernels import count, resource_names, share, shared_size
from gputop.cuda.occupancy.advice import Change
from gputop.cuda.occupancy.answers import Answer, AnsweredKernel
from gputop.cuda.occupancy.architectures import SHARED_WITHOUT_OPT_IN
from gputop.cuda.occupancy.calculator import Ceiling, Occupancy
from gputop.cuda.occupancy.compiled import LocalMemory
from gputop.text import crop, printable
from gputop.text.tables import columns

_NAME_CELLS = 48
_UNKNOWN = "-"
_TEXT_HEADINGS = ("KERNEL", "ARCH", "LIMITED BY", "TO RAISE IT")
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
    rows = [_cells_by_heading(kernel) for kernel in kernels]
    has_something_to_say = {
        "SPILL ST/LD": any(kernel.local_memory.spill_store_bytes is not None for kernel in kernels),
        "STACK": any(kernel.local_memory.stack_frame_bytes for kernel in kernels),
        "THIS GRID": any(kernel.answer.grid for kernel in kernels),
    }
    headings = [heading for heading in rows[0] if has_something_to_say.get(heading, True)]
    figures = [number for number, heading in enumerate(headings) if heading not in _TEXT_HEADINGS]
    return columns([headings, *([row[heading] for heading in headings] for row in rows)], right=figures)


def _cells_by_heading(kernel: AnsweredKernel) -> dict[str, str]:
    answer = kernel.answer
    frame_bytes = kernel.local_memory.stack_frame_bytes
    return {
        "KERNEL": crop(printable(kernel.name), _NAME_CELLS, "..."),
        "ARCH": answer.arch.name,
        "THREADS": str(answer.block.threads),
        "REGS": str(answer.block.registers),
        "SPILL ST/LD": _spills_text(kernel.local_memory),
        "STACK": _UNKNOWN if frame_bytes is None else f"{frame_bytes} B",
        "SHARED": shared_size(answer.block.shared_bytes),
        "BLOCKS/SM": str(answer.occupancy.blocks_per_sm),
        "WARPS/SM": str(answer.occupancy.warps_per_sm),
        "OCCUPANCY": share(answer.occupancy.occupancy_pct),
        "THIS GRID": share(answer.grid.occupancy_pct) if answer.grid else _UNKNOWN,
        "LIMITED BY": resource_names(answer.occupancy.limited_by),
        "TO RAISE IT": _change_text(answer.changes[0]) if answer.changes else "",
    }


def _spills_text(memory: LocalMemory) -> str:
    if memory.spill_store_bytes is None:
        return _UNKNOWN
    return f"{memory.spill_store_bytes}/{memory.spill_load_bytes} B"
