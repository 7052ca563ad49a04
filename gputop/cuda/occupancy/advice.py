"""Searches for the changes to a kernel's block that would raise its occupancy."""

from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gputop.cuda.kernels import MAX_THREADS, WARP
from gputop.cuda.occupancy.architectures import Arch
from gputop.cuda.occupancy.calculator import REGISTER_STEP, Block, occupancy, why_refused

_CUSTOMARY_THREADS = 256
_SMALLEST_SHARED_STEP = 128  # of any architecture
_FIELD_OF_RESOURCE = {"registers": "registers", "shared_memory": "shared_bytes", "barriers": "barriers"}


class Change(Struct, frozen=True):
    """Setting the fields of a `Block` to the values in `to` gives this occupancy."""

    to: dict[str, int]
    occupancy_pct: float


def improvements(arch: Arch, block: Block, max_threads: int = MAX_THREADS) -> list[Change]:
    """The smallest cut in what limits the kernel, and the nearest block size, that raise occupancy. Nearest first."""
    sizes = sorted(_block_sizes(max_threads), key=lambda threads: abs(threads - block.threads))
    cut = _first_improvement(arch, block, [_smallest_cuts(arch, block)])
    resize = _first_improvement(arch, block, [{"threads": threads} for threads in sizes])
    changes = [change for change in (cut, resize) if change is not None]
    return sorted(changes, key=lambda change: _relative_size(change, block))


def best_threads(arch: Arch, block: Block, max_threads: int = MAX_THREADS) -> int:
    """The block size with the highest occupancy; among equals, the nearest to the customary 256."""
    sizes = sorted(_block_sizes(max_threads), key=lambda threads: abs(threads - _CUSTOMARY_THREADS))
    return max(sizes, key=lambda threads: _resident_warps(arch, replace(block, threads=threads)), default=max_threads)


def _block_sizes(max_threads: int) -> range:
    return range(WARP, max_threads + 1, WARP)


def _resident_warps(arch: Arch, block: Block) -> int:
    if why_refused(arch, block):
        return 0
    return occupancy(arch, block).warps_per_sm


def _first_improvement(arch: Arch, block: Block, candidates: Iterable[dict[str, int]]) -> Change | None:
    """Each candidate has new values for some of the block's fields."""
    warps_now = occupancy(arch, block).warps_per_sm
    for values in candidates:
        changed = replace(block, **values)
        if _resident_warps(arch, changed) > warps_now:
            return Change(values, occupancy(arch, changed).occupancy_pct)
    return None


def _smallest_cuts(arch: Arch, block: Block) -> dict[str, int]:
    """For each resource that limits the block, the most of it with which it would allow another block on an SM.

    Resources that tie must all give way, or nothing changes.
    """
    now = occupancy(arch, block)
    lower_values = {
        "registers": range(REGISTER_STEP, block.registers, REGISTER_STEP),
        "shared_bytes": range(0, block.shared_bytes, _SMALLEST_SHARED_STEP),
        "barriers": range(1, block.barriers),
    }
    cuts = {}
    for resource, field in _FIELD_OF_RESOURCE.items():
        if resource not in now.limited_by:
            continue
        for value in reversed(lower_values[field]):
            limits = occupancy(arch, replace(block, **{field: value})).block_limits
            if limits.get(resource, arch.blocks) > now.blocks_per_sm:
                cuts[field] = value
                break
    return cuts


def _relative_size(change: Change, block: Block) -> float:
    """How far a change moves the block: 0.5 for one that halves a field."""
    size = 0.0
    for field, new_value in change.to.items():
        size += abs(new_value / getattr(block, field) - 1)
    return size
