"""Theoretical occupancy: how many blocks of a kernel an SM holds at once. Arithmetic only; it needs no GPU."""

from msgspec import Struct

from gputop.cuda.kernels import MAX_REGISTERS, MAX_THREADS, WARP, percent_of
from gputop.cuda.occupancy.architectures import REGISTERS_PER_SM, Arch
from gputop.errors import GputopError
from gputop.units import KIB

REGISTER_STEP = 8  # a thread's registers are handed out in eights
_LAUNCH_WARP_STEP = 4  # a launch is checked as if its warps filled four schedulers evenly

# A grid is too small if it leaves a third of the SMs without work, or if its occupancy is low for lack of blocks.
_ENOUGH_SM_PCT = 67
_LOW_OCCUPANCY_PCT = 10


class Block(Struct, frozen=True):
    """What one block asks for. `registers` is for each thread; `shared_bytes` is static plus dynamic."""

    threads: int
    registers: int
    shared_bytes: int = 0
    barriers: int = 1


class Occupancy(Struct, frozen=True):
    """`block_limits` has the blocks that each resource would allow by itself, and `limited_by` names the lowest."""

    blocks_per_sm: int
    warps_per_sm: int
    max_warps_per_sm: int
    occupancy_pct: float
    limited_by: tuple[str, ...]
    block_limits: dict[str, int]


class Ceiling(Struct, frozen=True):
    """The most that one launch can make of a GPU. A wave is as many blocks as the GPU holds at once."""

    blocks: int
    sms: int
    blocks_to_fill: int
    waves: float
    sm_pct: float
    occupancy_pct: float
    too_small: bool


class CannotLaunch(GputopError):
    """CUDA would refuse this launch."""


def occupancy(arch: Arch, block: Block) -> Occupancy:
    if reason := why_refused(arch, block):
        raise CannotLaunch(f"this launch can't run on {arch.name}: {reason}", "cannot_launch")
    limits = _block_limits(arch, block)
    blocks = min(limits.values())
    warps = blocks * _warps_in(block)
    return Occupancy(
        blocks_per_sm=blocks,
        warps_per_sm=warps,
        max_warps_per_sm=arch.warps,
        occupancy_pct=percent_of(warps, arch.warps),
        limited_by=tuple(resource for resource, limit in limits.items() if limit == blocks),
        block_limits=limits,
    )


def _block_limits(arch: Arch, block: Block) -> dict[str, int]:
    """How many blocks each resource would allow on an SM. One that the block doesn't use is left out."""
    warps = _warps_in(block)
    limits = {"warps": arch.warps // warps, "blocks": arch.blocks}
    if block.registers:
        # Each warp scheduler has its own part of the register file, and a warp can't straddle two.
        registers_per_scheduler = REGISTERS_PER_SM // arch.warp_schedulers
        warps_per_scheduler = registers_per_scheduler // _registers_per_warp(block)
        limits["registers"] = warps_per_scheduler * arch.warp_schedulers // warps
    if block.shared_bytes:
        taken_bytes = _round_up(block.shared_bytes + arch.reserved_shared, arch.shared_step)
        limits["shared_memory"] = arch.shared_kib * KIB // taken_bytes
    if arch.barriers and block.barriers > 1:
        limits["barriers"] = arch.barriers // block.barriers
    return limits


def why_refused(arch: Arch, block: Block) -> str | None:
    """Why CUDA would refuse to launch this block. None if it can run."""
    if not 1 <= block.threads <= MAX_THREADS:
        return f"a block has 1 to {MAX_THREADS} threads, not {block.threads}"
    if block.registers > MAX_REGISTERS:
        return f"a thread has at most {MAX_REGISTERS} registers, not {block.registers}"
    if block.shared_bytes > arch.shared_per_block:
        return f"a block has at most {arch.shared_per_block:,} bytes of shared memory, not {block.shared_bytes:,}"
    warps = _round_up(_warps_in(block), _LAUNCH_WARP_STEP)
    needed = warps * _registers_per_warp(block)
    available = arch.registers_per_block
    if needed > available:
        most_registers = _round_down(available // (warps * WARP), REGISTER_STEP)
        most_warps = _round_down(available // _registers_per_warp(block), _LAUNCH_WARP_STEP)
        return (
            f"{block.threads} threads of {block.registers} registers take {needed:,} registers, and a block has "
            f"{available:,}; use at most {most_warps * WARP} threads, or {most_registers} registers"
        )
    return None


def ceiling(result: Occupancy, blocks: int, sms: int) -> Ceiling:
    blocks_to_fill = result.blocks_per_sm * sms
    resident_warps = min(blocks, blocks_to_fill) * result.warps_per_sm // result.blocks_per_sm
    sm_pct = percent_of(min(blocks, sms), sms)
    occupancy_pct = percent_of(resident_warps, result.max_warps_per_sm * sms)
    # Low occupancy alone is no fault: the fastest matrix kernels put one large block on (nearly) every SM.
    lacks_blocks = occupancy_pct < _LOW_OCCUPANCY_PCT and blocks < blocks_to_fill / 2
    return Ceiling(
        blocks=blocks,
        sms=sms,
        blocks_to_fill=blocks_to_fill,
        waves=round(blocks / blocks_to_fill, 4),
        sm_pct=sm_pct,
        occupancy_pct=occupancy_pct,
        too_small=sm_pct < _ENOUGH_SM_PCT or lacks_blocks,
    )


def _warps_in(block: Block) -> int:
    return _round_up(block.threads, WARP) // WARP


def _registers_per_warp(block: Block) -> int:
    return _round_up(block.registers, REGISTER_STEP) * WARP


def _round_down(amount: int, step: int) -> int:
    return amount // step * step


def _round_up(amount: int, step: int) -> int:
    return _round_down(amount + step - 1, step)
