"""Turns a pattern and its options into the loads to run on one GPU."""

import math
from dataclasses import dataclass, replace

from gputop.cuda.load import patterns
from gputop.cuda.load.chip import Chip
from gputop.cuda.load.patterns import FROM_GPU, TO_GPU, Load, TimedLoad
from gputop.units import GIB, MIB

_DEFAULT_SECONDS = 30
_DEFAULT_SM_PCT = 50
_DEFAULT_STREAMS = 4  # of the pattern `streams`
_HELD_STEP_BYTES = 256 * MIB
_MOST_HELD_BYTES = 8 * GIB  # unless asked for more


@dataclass(frozen=True)
class Request:
    """What `gputop load` was asked for. None stands for the pattern's default."""

    pattern: str
    seconds: float | None = None
    """With 0, the load has no end."""
    memory_bytes: int | None = None
    duty_pct: float | None = None
    period_s: float | None = None
    sm_pct: float | None = None
    blocks: int | None = None
    threads: int | None = None
    streams: int | None = None
    direction: str | None = None


def make_plan(request: Request, chip: Chip, free_bytes: int | None) -> list[TimedLoad]:
    """One load for each stage. Only the tour has more than one."""
    held_bytes = request.memory_bytes or _default_held_bytes(free_bytes)
    if request.pattern == "tour":
        return patterns.tour(chip, held_bytes, request.seconds or patterns.TOUR_S)
    load = _load_at_full_duty(request, chip, held_bytes)
    if request.duty_pct:
        load = load.paced(request.duty_pct / 100, request.period_s or patterns.PERIOD_S)
    if request.memory_bytes:
        load = replace(load, memory_bytes=request.memory_bytes)
    return [TimedLoad(load, _seconds(request))]


def _default_held_bytes(free_bytes: int | None) -> int:
    """A quarter of the free memory, as a round figure."""
    quarter = (free_bytes or GIB) // 4
    steps = max(1, quarter // _HELD_STEP_BYTES)
    return min(steps * _HELD_STEP_BYTES, _MOST_HELD_BYTES)


def _seconds(request: Request) -> float:
    if request.seconds is None:
        return _DEFAULT_SECONDS
    if request.seconds == 0:
        return math.inf
    return request.seconds


def _load_at_full_duty(request: Request, chip: Chip, held_bytes: int) -> Load:
    match request.pattern:
        case "steady":
            return patterns.steady(chip)
        case "sms":
            return patterns.sm_share(chip, (request.sm_pct or _DEFAULT_SM_PCT) / 100)
        case "grid":
            return patterns.grid(chip, request.blocks or 1, request.threads or 1, request.streams or 1)
        case "streams":
            blocks = request.blocks or patterns.small_grid_blocks(chip)
            threads = request.threads or patterns.SMALL_BLOCK_THREADS
            return patterns.grid(chip, blocks, threads, request.streams or _DEFAULT_STREAMS)
        case "tensor":
            return patterns.tensor(chip)
        case "fp32":
            return patterns.FP32
        case "dram":
            return patterns.DRAM
        case "mixed":
            return patterns.mixed(chip)
        case "copy":
            if request.direction is None or request.direction == "both":
                return patterns.copy(TO_GPU, FROM_GPU)
            return patterns.copy(request.direction)
        case "hold":
            return patterns.hold(held_bytes)
        case "wave":
            return patterns.wave(chip, request.period_s or patterns.WAVE_S)
    raise ValueError(f"unknown pattern {request.pattern!r}")
