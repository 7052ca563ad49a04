"""Theoretical occupancy: how many blocks of a kernel an SM holds at once. Arithmetic only; it needs no GPU."""

import re
from collections.abc import Iterable

from msgspec import Struct
from msgspec.structs import replace

from gputop.errors import GputopError, UsageError
from gputop.units import KIB

WARP = 32
MAX_THREADS = 1024
MAX_REGISTERS = 255
SHARED_WITHOUT_OPT_IN = 48 * KIB
_REGISTER_FILE = 65536
_REGISTER_STEP = 8  # a thread's registers are handed out in eights


class Arch(Struct, frozen=True):
    """The limits of one SM. `capability` is 86 for 8.6."""

    capability: int
    warps: int
    blocks: int
    shared_kib: int
    barriers: int | None = None  # a pool that can run out only from 9.0 on
    registers_per_block: int = _REGISTER_FILE

    @property
    def name(self) -> str:
        return f"sm_{self.capability}"

    @property
    def reserved_shared(self) -> int:
        """What the driver takes from shared memory for each block."""
        return KIB if self.capability >= 80 else 0

    @property
    def shared_per_block(self) -> int:
        return SHARED_WITHOUT_OPT_IN if self.capability < 70 else self.shared_kib * KIB - self.reserved_shared


ARCHS = {
    arch.capability: arch
    for arch in (
        Arch(60, 64, 32, 64),
        Arch(61, 64, 32, 96),
        Arch(62, 64, 32, 64, registers_per_block=32768),
        Arch(70, 64, 32, 96),
        Arch(72, 64, 32, 96),
        Arch(75, 32, 16, 64),
        Arch(80, 64, 32, 164),
        Arch(86, 48, 16, 100),
        Arch(87, 48, 16, 164),
        Arch(88, 48, 16, 100),
        Arch(89, 48, 24, 100),
        Arch(90, 64, 32, 228, barriers=64),
        Arch(100, 64, 32, 228, barriers=64),
        Arch(101, 48, 24, 228, barriers=24),
        Arch(103, 64, 32, 228, barriers=32),
        Arch(107, 32, 16, 228, barriers=16),
        Arch(110, 48, 24, 228, barriers=24),
        Arch(120, 48, 24, 100, barriers=24),
        Arch(121, 48, 24, 100, barriers=24),
    )
}


def parse_arch(text: str) -> Arch:
    """`sm_90`, `sm_90a`, `compute_90`, `90` or `9.0`."""
    match = re.fullmatch(r"(?:sm_?|compute_)?(\d{1,2})\.?(\d)[af]?", text.lower())
    if not match or int(match[1] + match[2]) not in ARCHS:
        raise UsageError(f"unknown architecture {text!r}: gputop knows {', '.join(a.name for a in ARCHS.values())}")
    return ARCHS[int(match[1] + match[2])]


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


class Change(Struct, frozen=True):
    """Setting the fields of a `Block` to the values in `to` gives this occupancy."""

    to: dict[str, int]
    occupancy_pct: float


class CannotLaunch(GputopError):
    pass


def occupancy(arch: Arch, block: Block) -> Occupancy:
    if reason := _refusal(arch, block):
        raise CannotLaunch(f"this launch can't run on {arch.name}: {reason}", "cannot_launch")
    warps = _divide_up(block.threads, WARP)
    limits = {"warps": arch.warps // warps, "blocks": arch.blocks}
    if block.registers:
        # Each warp scheduler has its own part of the register file, and a warp can't straddle two.
        schedulers = 2 if arch.capability == 60 else 4
        limits["registers"] = _REGISTER_FILE // schedulers // _warp_registers(block) * schedulers // warps
    if block.shared_bytes:
        taken = _round_up(block.shared_bytes + arch.reserved_shared, 128 if arch.capability >= 80 else 256)
        limits["shared_memory"] = arch.shared_kib * KIB // taken
    if arch.barriers and block.barriers > 1:
        limits["barriers"] = arch.barriers // block.barriers
    blocks = min(limits.values())
    lowest = tuple(resource for resource, limit in limits.items() if limit == blocks)
    return Occupancy(blocks, blocks * warps, arch.warps, _percent(blocks * warps, arch.warps), lowest, limits)


def _refusal(arch: Arch, block: Block) -> str | None:
    if not 1 <= block.threads <= MAX_THREADS:
        return f"a block has 1 to {MAX_THREADS} threads, not {block.threads}"
    if block.registers > MAX_REGISTERS:
        return f"a thread has at most {MAX_REGISTERS} registers, not {block.registers}"
    if block.shared_bytes > arch.shared_per_block:
        return f"a block has at most {arch.shared_per_block:,} bytes of shared memory, not {block.shared_bytes:,}"
    warps = _round_up(_divide_up(block.threads, WARP), 4)  # the launch is checked as if it filled four schedulers
    if (needed := warps * _warp_registers(block)) > arch.registers_per_block:
        registers = arch.registers_per_block // (warps * WARP) // _REGISTER_STEP * _REGISTER_STEP
        threads = arch.registers_per_block // _warp_registers(block) // 4 * 4 * WARP
        return (
            f"{block.threads} threads of {block.registers} registers take {needed:,} registers, and a block has "
            f"{arch.registers_per_block:,}; use at most {threads} threads, or {registers} registers"
        )
    return None


def ceiling(result: Occupancy, blocks: int, sms: int) -> Ceiling:
    wave = result.blocks_per_sm * sms
    sm_pct = _percent(min(blocks, sms), sms)
    warps = min(blocks, wave) * result.warps_per_sm // result.blocks_per_sm
    occupancy_pct = _percent(warps, result.max_warps_per_sm * sms)
    # Low occupancy alone is no fault: the fastest matrix kernels put one large block on (nearly) every SM.
    too_small = sm_pct < 67 or (occupancy_pct < 10 and blocks < wave / 2)
    return Ceiling(blocks, sms, wave, round(blocks / wave, 4), sm_pct, occupancy_pct, too_small)


def improvements(arch: Arch, block: Block, max_threads: int = MAX_THREADS) -> list[Change]:
    """The smallest cut in what limits the kernel, and the nearest block size, that raise occupancy. Nearest first."""
    now = occupancy(arch, block)

    def first_better(candidates: Iterable[dict[str, int]]) -> Change | None:
        for values in candidates:
            changed = replace(block, **values)
            if not _refusal(arch, changed) and (then := occupancy(arch, changed)).warps_per_sm > now.warps_per_sm:
                return Change(values, then.occupancy_pct)
        return None

    def cut(resource: str, field: str, values: range) -> dict[str, int]:
        if resource in now.limited_by:
            for value in reversed(values):
                limits = occupancy(arch, replace(block, **{field: value})).block_limits
                if limits.get(resource, arch.blocks) > now.blocks_per_sm:
                    return {field: value}
        return {}

    # Resources that tie must all give way, or nothing changes.
    cuts = (
        cut("registers", "registers", range(_REGISTER_STEP, block.registers, _REGISTER_STEP))
        | cut("shared_memory", "shared_bytes", range(0, block.shared_bytes, 128))
        | cut("barriers", "barriers", range(1, block.barriers))
    )
    sizes = sorted(range(WARP, max_threads + 1, WARP), key=lambda threads: abs(threads - block.threads))
    changes = filter(None, (first_better([cuts]), first_better({"threads": threads} for threads in sizes)))
    return sorted(changes, key=lambda change: sum(abs(new / getattr(block, f) - 1) for f, new in change.to.items()))


def best_threads(arch: Arch, block: Block, max_threads: int = MAX_THREADS) -> int:
    """The block size with the highest occupancy; among equals, the nearest to the customary 256."""

    def rank(threads: int) -> tuple[int, int]:
        sized = replace(block, threads=threads)
        return 0 if _refusal(arch, sized) else occupancy(arch, sized).warps_per_sm, -abs(threads - 256)

    return max(range(WARP, max_threads + 1, WARP), key=rank, default=max_threads)


def limit_words(limited_by: Iterable[str]) -> str:
    return ", ".join(limited_by).replace("_", " ")


def _warp_registers(block: Block) -> int:
    return _round_up(block.registers, _REGISTER_STEP) * WARP


def _divide_up(amount: int, step: int) -> int:
    return -(-amount // step)


def _round_up(amount: int, step: int) -> int:
    return _divide_up(amount, step) * step


def _percent(part: int, whole: int) -> float:
    return round(100 * part / whole, 4)
