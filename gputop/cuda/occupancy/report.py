"""What `gputop occupancy` prints."""

from typing import NamedTuple

from msgspec.structs import asdict, replace

from gputop.cuda.occupancy.calculator import (
    MAX_THREADS,
    SHARED_WITHOUT_OPT_IN,
    Arch,
    Block,
    CannotLaunch,
    Ceiling,
    Change,
    Occupancy,
    best_threads,
    ceiling,
    improvements,
    limit_words,
    occupancy,
)
from gputop.cuda.occupancy.compiled import CompiledKernel
from gputop.text import columns, crop, printable
from gputop.units import KIB

_CHANGE_WORDS = {
    "threads": "{} threads a block",
    "registers": "at most {} registers",
    "shared_bytes": "at most {:,} bytes of shared memory",
    "barriers": "at most {} barriers",
}


class Answer(NamedTuple):
    arch: Arch
    block: Block
    occupancy: Occupancy
    changes: list[Change]
    grid: Ceiling | None

    def as_json(self) -> dict[str, object]:
        launch = {"arch": self.arch.name, **asdict(self.block)}
        return {**launch, **asdict(self.occupancy), "changes": self.changes, "grid": self.grid}


def answer(arch: Arch, block: Block, grid: int | None, sms: int | None, max_threads: int = MAX_THREADS) -> Answer:
    result = occupancy(arch, block)
    most = ceiling(result, grid, sms) if grid and sms else None
    return Answer(arch, block, result, improvements(arch, block, max_threads), most)


def answer_compiled(
    arch: Arch, kernel: CompiledKernel, threads: int | None, dynamic_bytes: int, grid: int | None, sms: int | None
) -> Answer:
    block = Block(1, kernel.registers, kernel.shared_bytes + dynamic_bytes, kernel.barriers)
    required, bound = kernel.required_threads, min(kernel.max_threads or MAX_THREADS, MAX_THREADS)
    threads = threads or required or best_threads(arch, block, bound)
    if required and threads != required:
        raise CannotLaunch(f"it was compiled for exactly {required} threads a block, not {threads}")
    if kernel.max_threads and threads > bound:
        raise CannotLaunch(f"its launch bounds allow {bound} threads a block, not {threads}")
    return answer(arch, replace(block, threads=threads), grid, sms, 0 if required else bound)


def share(percent: float) -> str:
    """Small shares matter here, so they keep a decimal and never round to 0."""
    if 0 < percent < 0.05:
        return "<0.1%"
    return f"{percent:.1f}%" if 0 < percent < 9.95 else f"{percent:.0f}%"


def shared_size(amount: int) -> str:
    return f"{amount} B" if amount < KIB else f"{round(amount / KIB, 1):g} KiB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(found: Answer) -> list[str]:
    block, result = found.block, found.occupancy
    allowed = ", ".join(f"{limit_words([resource])} {limit}" for resource, limit in result.block_limits.items())
    rows = [
        (
            "Kernel",
            f"{count(block.threads, 'thread')} a block, {count(block.registers, 'register')}, "
            f"{shared_size(block.shared_bytes)} of shared memory, on {found.arch.name}",
        ),
        (
            "Occupancy",
            f"{share(result.occupancy_pct)}: {count(result.blocks_per_sm, 'block')} and "
            f"{result.warps_per_sm} of {result.max_warps_per_sm} warps on each SM",
        ),
        ("Limited by", f"{limit_words(result.limited_by)} (blocks that each limit allows: {allowed})"),
    ]
    rows += [("or" if i else "To raise it", _change(change)) for i, change in enumerate(found.changes)]
    if block.shared_bytes > SHARED_WITHOUT_OPT_IN:
        rows.append(("Note", "shared memory above 48 KiB must be dynamic, and asked for with cudaFuncSetAttribute"))
    if grid := found.grid:
        reach = f"at best {share(grid.sm_pct)} of the SMs have work, and occupancy is {share(grid.occupancy_pct)}"
        rows.append(("Grid", f"{count(grid.blocks, 'block')} on {count(grid.sms, 'SM')}: {reach}"))
        if grid.too_small:
            rows.append(("", f"The grid is too small for this GPU, which holds {grid.blocks_to_fill:,} such blocks."))
        else:
            rows.append(("", f"That is {grid.waves:,.2f} waves of {grid.blocks_to_fill:,} blocks."))
    return columns(rows)


def table(kernels: list[tuple[str, Answer]]) -> list[str]:
    with_grid = any(found.grid for _, found in kernels)
    heads = ["KERNEL", "ARCH", "THREADS", "REGS", "SHARED", "BLOCKS/SM", "WARPS/SM", "OCCUPANCY"]
    rows = [[*heads, *["THIS GRID"] * with_grid, "LIMITED BY", "TO RAISE IT"]]
    for name, (arch, block, result, changes, grid) in kernels:
        asked = [arch.name, str(block.threads), str(block.registers), shared_size(block.shared_bytes)]
        held = [str(result.blocks_per_sm), str(result.warps_per_sm), share(result.occupancy_pct)]
        held += [share(grid.occupancy_pct) if grid else "-"] * with_grid
        advice = [limit_words(result.limited_by), _change(changes[0]) if changes else ""]
        rows.append([crop(printable(name), 48, "..."), *asked, *held, *advice])
    return columns(rows, right=range(2, len(heads) + with_grid))


def _change(change: Change) -> str:
    what = " and ".join(_CHANGE_WORDS[field].format(value) for field, value in change.to.items())
    return f"{share(change.occupancy_pct)} with {what}"
