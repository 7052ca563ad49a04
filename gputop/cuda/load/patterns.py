"""Loads of known size for a given chip, and what follows from their arithmetic. Nothing here runs on a GPU."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from gputop import units
from gputop.cuda.driver import Attribute, CudaDevice
from gputop.cuda.kernels import MAX_THREADS, WARP

PERIOD_S = 0.02  # many to each of the driver's samples, so that a duty reads as steady
WAVE_S = 20.0
TOUR_S = 90
SMALL_BLOCK_THREADS = 256
TO_GPU = "to-gpu"
FROM_GPU = "from-gpu"
VERDICTS_WITHOUT_COUNTERS = ("idle", "holding", "waiting")

# A load promises a verdict only within these bounds, which keep clear of the thresholds between two verdicts.
_LONGEST_STEADY_PERIOD_S = 1
_FULL_MIN_DUTY = 0.9
_WAITING_MIN_DUTY = 0.1
_WAITING_MAX_DUTY = 0.6
_UNDERFILLED_MAX_SM_PCT = 62
_UNDERFILLED_MAX_WARP_SHARE = 0.085  # of the warps that the SMs with work could hold
_BUSY_MIN_SM_PCT = 90
_BUSY_MIN_OCCUPANCY_PCT = 45
_BUSY_MIN_THREADS = 512  # only a block's first warp spins, but many small blocks add up to a loaded integer pipe


class Chip(NamedTuple):
    """A GPU as CUDA describes it."""

    capability: tuple[int, int]
    sm_count: int
    warps_per_sm: int
    blocks_per_sm: int
    cache_bytes: int
    dram_bytes_per_s: int

    @classmethod
    def of(cls, device: CudaDevice) -> Chip:
        transfers_per_s = 2 * 1000 * device.attribute(Attribute.MEMORY_CLOCK_KHZ)  # double data rate
        return cls(
            capability=device.capability,
            sm_count=device.sm_count,
            warps_per_sm=device.attribute(Attribute.MAX_THREADS_PER_SM) // WARP,
            blocks_per_sm=device.attribute(Attribute.MAX_BLOCKS_PER_SM),
            cache_bytes=device.attribute(Attribute.L2_BYTES),
            dram_bytes_per_s=transfers_per_s * device.attribute(Attribute.MEMORY_BUS_BITS) // 8,
        )

    @property
    def has_tensor_cores(self) -> bool:
        return self.capability >= (7, 0)  # they came with Volta

    @property
    def reaches_its_tensor_peak(self) -> bool:
        """Chips after Hopper keep their full rate for instructions that the shipped kernels don't use."""
        return self.capability <= (9, 0)

    @property
    def has_gpm(self) -> bool:
        return self.capability >= (9, 0)  # it came with Hopper

    @property
    def fp32_flop_per_sm_cycle(self) -> int:
        """For chips that have counters. An SM has had 128 FP32 lanes since GA10x, and had 64 before."""
        return 256 if self.capability > (8, 0) else 128

    def resident_blocks(self, threads: int) -> int:
        """How many blocks of the spin kernel run at once. It needs too few registers for those to matter."""
        warps_per_block = math.ceil(threads / WARP)
        return self.sm_count * min(self.blocks_per_sm, self.warps_per_sm // warps_per_block)


@dataclass(frozen=True)
class Load:
    """What to run on a GPU. With neither kernels nor copies, nothing runs."""

    title: str
    full_verdict: str | None
    """The verdict at full duty, where the load leaves no doubt about it."""
    kernels: tuple[str, ...] = ()
    """They take turns: spin, tensor, fp32 or dram."""
    copies: tuple[str, ...] = ()
    """The directions in which to copy, each on a stream of its own."""
    blocks: int = 1
    """With `threads`, the spin kernel's grid on each stream. The other kernels fill the GPU."""
    threads: int = 1
    streams: int = 1
    duty: float = 1.0
    """The share of each period in which the work runs."""
    period_s: float = PERIOD_S
    wave_s: float | None = None
    """If given, the duty rises from 0 to 1 and falls back in this time."""
    memory_bytes: int = 0
    """It stays held until the end of the run."""

    @property
    def runs(self) -> bool:
        return bool(self.kernels or self.copies)

    @property
    def verdict(self) -> str | None:
        """None near a border between two verdicts, and where the load changes within the seconds that one covers."""
        has_slow_bursts = self.duty < 1 and self.period_s > _LONGEST_STEADY_PERIOD_S
        if self.wave_s or has_slow_bursts:
            return None
        if self.duty >= _FULL_MIN_DUTY:
            return self.full_verdict
        if _WAITING_MIN_DUTY <= self.duty <= _WAITING_MAX_DUTY:
            return "waiting"
        return None

    def duty_at(self, seconds: float) -> float:
        if self.wave_s:
            return (1 - math.cos(math.tau * seconds / self.wave_s)) / 2
        return self.duty

    def paced(self, duty: float, period_s: float = PERIOD_S) -> Load:
        """The same work, for only a share of each period."""
        if duty == 1:
            return self
        title = f"{self.title}, {duty * period_s * 1000:g} ms in every {period_s * 1000:g}"
        return replace(self, title=title, duty=duty, period_s=period_s)

    def turns(self, chip: Chip) -> int:
        """A grid larger than the GPU runs a part at a time, in so many turns."""
        return math.ceil(self.blocks * self.streams / chip.resident_blocks(self.threads))

    def sm_pct(self, chip: Chip) -> float:
        """Every turn but the last gives work to all the SMs."""
        turns = self.turns(chip)
        full_turns = turns - 1
        last_blocks = self.blocks * self.streams - full_turns * chip.resident_blocks(self.threads)
        last_share = min(1, last_blocks / chip.sm_count)
        return 100 * self.duty * (full_turns + last_share) / turns

    def occupancy_pct(self, chip: Chip) -> float:
        warps = self.blocks * self.streams * math.ceil(self.threads / WARP)
        room = self.turns(chip) * chip.sm_count * chip.warps_per_sm
        return 100 * self.duty * warps / room


class TimedLoad(NamedTuple):
    load: Load
    seconds: float


IDLE = Load("nothing", "idle")
FP32 = Load("FP32 arithmetic", "compute_bound", kernels=("fp32",))
DRAM = Load("reads from DRAM", "bandwidth_bound", kernels=("dram",))


def hold(memory_bytes: int) -> Load:
    return Load(f"{units.size(memory_bytes)} held", "holding", memory_bytes=memory_bytes)


def grid(chip: Chip, blocks: int, threads: int, streams: int = 1) -> Load:
    title = f"{units.plural(blocks, 'block')} of {units.plural(threads, 'thread')}"
    if streams > 1:
        title += f" on {streams} streams"
    load = Load(title, None, kernels=("spin",), blocks=blocks, threads=threads, streams=streams)
    return replace(load, full_verdict=_verdict_of_grid(load, chip))


def _verdict_of_grid(load: Load, chip: Chip) -> str | None:
    sm_pct = load.sm_pct(chip)
    occupancy_pct = load.occupancy_pct(chip)
    if sm_pct <= _UNDERFILLED_MAX_SM_PCT or occupancy_pct / sm_pct <= _UNDERFILLED_MAX_WARP_SHARE:
        return "underfilled"
    if sm_pct >= _BUSY_MIN_SM_PCT and occupancy_pct >= _BUSY_MIN_OCCUPANCY_PCT and load.threads >= _BUSY_MIN_THREADS:
        return "busy"
    return None


def steady(chip: Chip) -> Load:
    threads = 512  # divides every architecture's threads per SM
    load = grid(chip, chip.resident_blocks(threads), threads)
    return replace(load, title="every SM full")


def sm_share(chip: Chip, share: float) -> Load:
    blocks = max(1, round(share * chip.sm_count))  # the GPU gives every SM one block before any gets a second
    load = grid(chip, blocks, MAX_THREADS)
    return replace(load, title=f"{blocks} of {chip.sm_count} SMs")


def small_grid_blocks(chip: Chip) -> int:
    """Blocks for about 15% of the SMs, so that six streams fit side by side."""
    return max(1, round(0.15 * chip.sm_count))


def small_grid(chip: Chip, streams: int = 1) -> Load:
    return grid(chip, small_grid_blocks(chip), SMALL_BLOCK_THREADS, streams)


def tensor(chip: Chip) -> Load:
    verdict = "compute_bound" if chip.reaches_its_tensor_peak else None
    return Load("tensor products", verdict, kernels=("tensor",))


def mixed(chip: Chip) -> Load:
    if chip.has_tensor_cores:
        return Load("tensor, DRAM and FP32 in turn", "busy", kernels=("tensor", "dram", "fp32"))
    return Load("DRAM and FP32 in turn", "busy", kernels=("dram", "fp32"))


def copy(*directions: str) -> Load:
    ways = " and ".join("from" if direction == TO_GPU else "to" for direction in directions)
    return Load(f"copies {ways} the host", "copying", copies=directions)


def wave(chip: Chip, wave_s: float = WAVE_S) -> Load:
    return replace(steady(chip), title=f"a wave every {wave_s:g} s", wave_s=wave_s)


def tour(chip: Chip, memory_bytes: int, seconds: float) -> list[TimedLoad]:
    """Every pattern, with its share of the time. Holding comes before any work, or it would pass for a job's pause."""
    scale = seconds / TOUR_S  # the times below add up to TOUR_S
    wave_s = 12 * scale
    return [
        TimedLoad(IDLE, 4 * scale),
        TimedLoad(hold(memory_bytes), 7 * scale),
        TimedLoad(steady(chip).paced(0.25), 7 * scale),
        TimedLoad(copy(TO_GPU, FROM_GPU), 7 * scale),
        TimedLoad(grid(chip, blocks=1, threads=1), 7 * scale),
        # These three are shorter: their verdict is that of the stage before, so there is no need to wait for it.
        TimedLoad(sm_share(chip, 0.5), 5 * scale),
        TimedLoad(small_grid(chip), 5 * scale),
        TimedLoad(small_grid(chip, streams=4), 5 * scale),
        TimedLoad(mixed(chip), 8 * scale),
        TimedLoad(tensor(chip), 8 * scale),
        TimedLoad(FP32, 6 * scale),
        TimedLoad(DRAM, 9 * scale),
        TimedLoad(wave(chip, wave_s), wave_s),
    ]
