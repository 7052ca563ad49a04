"""Loads of known size, and what follows from their arithmetic. Nothing here touches a GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gputop import units
from gputop.cuda.driver import Attribute, Device

WARP = 32
PERIOD_S = 0.02  # many to each of the driver's samples, so that a duty reads as steady
WAVE_S = 20.0
SMALL_BLOCK = 256
TO_GPU, FROM_GPU = "to-gpu", "from-gpu"
PLAIN_VERDICTS = ("idle", "holding", "waiting")  # these need no counters


class Chip(NamedTuple):
    """A GPU as CUDA describes it."""

    capability: tuple[int, int]
    sm_count: int
    warps_per_sm: int
    blocks_per_sm: int
    cache_bytes: int
    dram_bytes_per_s: int

    @classmethod
    def of(cls, device: Device) -> Chip:
        ask = device.attribute
        transfers_per_s = 2 * 1000 * ask(Attribute.MEMORY_CLOCK_KHZ)  # double data rate
        return cls(
            device.capability,
            device.sm_count,
            ask(Attribute.MAX_THREADS_PER_SM) // WARP,
            ask(Attribute.MAX_BLOCKS_PER_SM),
            ask(Attribute.L2_BYTES),
            transfers_per_s * ask(Attribute.MEMORY_BUS_BITS) // 8,
        )

    def resident_blocks(self, threads: int) -> int:
        """How many blocks of the spin kernel run at once. It needs too few registers for those to matter."""
        return self.sm_count * min(self.blocks_per_sm, self.warps_per_sm // math.ceil(threads / WARP))


@dataclass(frozen=True)
class Load:
    """`kernels` take turns, for `duty` of each period; `copies` are directions. With neither, nothing runs.

    The grid is the spin kernel's, on each stream; the other kernels fill the GPU. `full_verdict` is the verdict at full
    duty, where the load leaves no doubt about it. `memory_bytes` stays held until the end of the run.
    """

    title: str
    full_verdict: str | None
    kernels: tuple[str, ...] = ()
    copies: tuple[str, ...] = ()
    blocks: int = 1
    threads: int = 1
    streams: int = 1
    duty: float = 1.0
    period_s: float = PERIOD_S
    wave_s: float | None = None
    memory_bytes: int = 0

    @property
    def runs(self) -> bool:
        return bool(self.kernels or self.copies)

    @property
    def verdict(self) -> str | None:
        """None near a border between two verdicts, and where the load changes within the seconds that one covers."""
        if self.wave_s or (self.duty < 1 and self.period_s > 1):
            return None
        if self.duty >= 0.9:
            return self.full_verdict
        return "waiting" if 0.1 <= self.duty <= 0.6 else None

    def duty_at(self, seconds: float) -> float:
        return (1 - math.cos(math.tau * seconds / self.wave_s)) / 2 if self.wave_s else self.duty

    def paced(self, duty: float, period_s: float = PERIOD_S) -> Load:
        if duty == 1:
            return self
        title = f"{self.title}, {duty * period_s * 1000:g} ms in every {period_s * 1000:g}"
        return replace(self, title=title, duty=duty, period_s=period_s)

    def turns(self, chip: Chip) -> int:
        """A grid larger than the GPU runs a part at a time."""
        return math.ceil(self.blocks * self.streams / chip.resident_blocks(self.threads))

    def sm_pct(self, chip: Chip) -> float:
        full_turns = self.turns(chip) - 1
        last_blocks = self.blocks * self.streams - full_turns * chip.resident_blocks(self.threads)
        return 100 * self.duty * (full_turns + min(1, last_blocks / chip.sm_count)) / (full_turns + 1)

    def occupancy_pct(self, chip: Chip) -> float:
        warps = self.blocks * self.streams * math.ceil(self.threads / WARP)
        return 100 * self.duty * warps / (self.turns(chip) * chip.sm_count * chip.warps_per_sm)


IDLE = Load("nothing", "idle")
FP32 = Load("FP32 arithmetic", "compute_bound", ("fp32",))
DRAM = Load("reads from DRAM", "bandwidth_bound", ("dram",))


def hold(memory_bytes: int) -> Load:
    return Load(f"{units.size(memory_bytes)} held", "holding", memory_bytes=memory_bytes)


def grid(chip: Chip, blocks: int, threads: int, streams: int = 1) -> Load:
    title = f"{_count(blocks, 'block')} of {_count(threads, 'thread')}"
    title += f" on {streams} streams" if streams > 1 else ""
    load = Load(title, None, ("spin",), blocks=blocks, threads=threads, streams=streams)
    sm_pct, occupancy_pct = load.sm_pct(chip), load.occupancy_pct(chip)
    if sm_pct <= 62 or occupancy_pct / sm_pct <= 0.085:
        return replace(load, full_verdict="underfilled")
    # Only a block's first warp spins, but many small blocks add up to a loaded integer pipe.
    return replace(load, full_verdict="busy") if sm_pct >= 90 and occupancy_pct >= 45 and threads >= 512 else load


def steady(chip: Chip) -> Load:
    threads = 512  # divides every architecture's threads per SM
    return replace(grid(chip, chip.resident_blocks(threads), threads), title="every SM full")


def sm_share(chip: Chip, share: float) -> Load:
    blocks = max(1, round(share * chip.sm_count))  # the GPU gives every SM one block before any gets a second
    return replace(grid(chip, blocks, 1024), title=f"{blocks} of {chip.sm_count} SMs")


def small_grid(chip: Chip) -> int:
    """Blocks for about 15% of the SMs, so that six streams fit side by side."""
    return max(1, round(0.15 * chip.sm_count))


def has_tensor_cores(chip: Chip) -> bool:
    return chip.capability >= (7, 0)


def tensor(chip: Chip) -> Load:
    # Later chips keep their full rate for instructions that the shipped kernels don't use.
    return Load("tensor products", "compute_bound" if chip.capability <= (9, 0) else None, ("tensor",))


def mixed(chip: Chip) -> Load:
    if has_tensor_cores(chip):
        return Load("tensor, DRAM and FP32 in turn", "busy", ("tensor", "dram", "fp32"))
    return Load("DRAM and FP32 in turn", "busy", ("dram", "fp32"))


def copy(*directions: str) -> Load:
    way = " and ".join("from" if direction == TO_GPU else "to" for direction in directions)
    return Load(f"copies {way} the host", "copying", copies=directions)


def wave(chip: Chip, wave_s: float = WAVE_S) -> Load:
    return replace(steady(chip), title=f"a wave every {wave_s:g} s", wave_s=wave_s)


def tour(chip: Chip, memory_bytes: int, seconds: float) -> list[tuple[Load, float]]:
    """Every pattern, with its share of the time. Holding comes before any work, or it would pass for a job's pause."""
    few = small_grid(chip)
    stages = [
        (IDLE, 4),
        (hold(memory_bytes), 7),
        (steady(chip).paced(0.25), 7),
        (copy(TO_GPU, FROM_GPU), 7),
        (grid(chip, 1, 1), 7),
        (sm_share(chip, 0.5), 5),  # the same verdict as the stage before: no need to wait for it
        (grid(chip, few, SMALL_BLOCK), 5),
        (grid(chip, few, SMALL_BLOCK, 4), 5),
        (mixed(chip), 8),
        (tensor(chip), 8),
        (FP32, 6),
        (DRAM, 9),
    ]
    unit_s = seconds / 90
    return [*((load, share * unit_s) for load, share in stages), (wave(chip, 12 * unit_s), 12 * unit_s)]


def describe(load: Load, chip: Chip) -> str:
    """What a monitor should show under this load."""
    util = 100 * load.duty if load.runs else 0
    parts = ["utilization swinging from 0 to 100%" if load.wave_s else f"utilization {util:.0f}%"]
    if load.kernels == ("spin",) and not load.wave_s:
        parts += [f"SMs {load.sm_pct(chip):.1f}%", f"occupancy {load.occupancy_pct(chip):.1f}%"]
    elif load.copies:
        parts += ["SMs 0%", "PCIe near the link's limit"]
    elif load.kernels and not load.wave_s:
        names = "/".join(kernel if kernel == "tensor" else kernel.upper() for kernel in load.kernels)
        parts += [f"SMs {util:.0f}%", f"{names} activity approaching {util / len(load.kernels):.0f}%"]
    if load.memory_bytes:
        parts.append(f"{units.size(load.memory_bytes)} of memory on top of the CUDA context")
    if load.verdict:
        estimated = chip.capability < (9, 0) and load.verdict not in PLAIN_VERDICTS  # counters came with Hopper
        parts.append(f"verdict {load.verdict}{' (given counters, which this GPU lacks)' * estimated}")
    return ", ".join(parts)


def _count(amount: int, noun: str) -> str:
    return f"{amount} {noun}{'s' * (amount != 1)}"
