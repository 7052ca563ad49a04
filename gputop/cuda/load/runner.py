"""`gputop load`: turns a pattern and its options into loads, runs them on all GPUs at once, and says what to expect."""

import math
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from gputop import units
from gputop.catalog.readings import GPU_READINGS
from gputop.cuda.load import patterns
from gputop.cuda.load.context import Unavailable
from gputop.cuda.load.generator import Generator, Tally
from gputop.cuda.load.patterns import FROM_GPU, TO_GPU, VERDICTS_WITHOUT_COUNTERS, Chip, Load, TimedLoad
from gputop.cuda.load.targets import LoadTarget
from gputop.units import GIB, MIB

_CHECK_EVERY_S = 0.1
_LOG_EVERY_S = 10
_BAR_CELLS = 20
_DEFAULT_SECONDS = 30
_DEFAULT_SM_PCT = 50
_DEFAULT_STREAMS = 4  # of the pattern `streams`
_HELD_STEP_BYTES = 256 * MIB
_MOST_HELD_BYTES = 8 * GIB  # unless asked for more
_SMS = GPU_READINGS["activity.sm_pct"].label
_ACTIVITY_OF_KERNEL = {
    "tensor": "tensor",
    "fp32": GPU_READINGS["activity.fp32_pct"].label,
    "dram": GPU_READINGS["activity.dram_pct"].label,
}


@dataclass(frozen=True)
class LoadRequest:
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


class Progress:
    """Shows on stderr how far a load has got: as a bar on a terminal, else as a line now and then."""

    def __init__(self, total_s: float) -> None:
        self._total_s = total_s
        self._bar_on_screen = ""
        self._last_logged_s = 0.0

    def show(self, elapsed_s: float) -> None:
        line = self._line(elapsed_s)
        if sys.stderr.isatty():
            line = line[: shutil.get_terminal_size().columns - 1]
            if line != self._bar_on_screen:
                self._bar_on_screen = line
                print(f"\r{line}", end="", file=sys.stderr, flush=True)
        elif elapsed_s >= self._last_logged_s + _LOG_EVERY_S:
            self._last_logged_s = elapsed_s
            print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar_on_screen:
            blanks = " " * (len(self._bar_on_screen) + len("^C"))  # the terminal echoes Ctrl-C after the bar
            print(f"\r{blanks}\r", end="", file=sys.stderr, flush=True)

    def _line(self, elapsed_s: float) -> str:
        if self._total_s == math.inf:
            return f"  {int(elapsed_s)} s"
        filled = int(_BAR_CELLS * elapsed_s / self._total_s)
        bar = ("#" * filled).ljust(_BAR_CELLS, ".")
        return f"  [{bar}] {int(elapsed_s)} of {self._total_s:.4g} s"


class _GpuStage(NamedTuple):
    """One GPU's part in a stage. GPUs differ in size, so each has a load of its own."""

    label: str
    gpu_index: int
    generator: Generator
    load: Load
    seconds: float


def run_loads(request: LoadRequest, targets: Sequence[LoadTarget]) -> None:
    with ExitStack() as stack:
        plans = []
        for target in targets:
            generator = stack.enter_context(closing(Generator(target.device)))
            plans.append(_stages_of(request, target, generator))
        for parts in zip(*plans, strict=True):
            if ready := _prepare(parts, may_skip=request.pattern == "tour"):
                _run_stage(ready)


def _stages_of(request: LoadRequest, target: LoadTarget, generator: Generator) -> list[_GpuStage]:
    plan = _make_plan(request, generator.chip, target.gpu.memory.free_bytes)
    stages = []
    for number, (load, seconds) in enumerate(plan, 1):
        label = target.label
        if len(plan) > 1:
            label = f"[{number}/{len(plan)}] {label}"
        stages.append(_GpuStage(label, target.gpu.index, generator, load=load, seconds=seconds))
    return stages


def _prepare(parts: Sequence[_GpuStage], may_skip: bool) -> list[_GpuStage]:
    """Gives the parts whose GPU can run its load."""
    ready = []
    for part in parts:
        try:
            part.generator.prepare(part.load)
        except Unavailable as error:
            if not may_skip:
                raise Unavailable(f"{part.label}: {error}") from None
            print(f"{part.label}: skipped, as {error}", flush=True)
        else:
            ready.append(part)
    return ready


def _run_stage(parts: Sequence[_GpuStage]) -> None:
    seconds = parts[0].seconds  # the same on every GPU
    length = "until Ctrl-C" if seconds == math.inf else f"for {seconds:.4g} s"
    for part in parts:
        part.generator.start()
        print(f"{part.label}: {part.load.title}, {length}", flush=True)
        print(f"  expect {_expectation(part.load, part.generator.chip)}", flush=True)
    _wait(parts, seconds)
    for part in parts:
        tally = part.generator.stop()
        if rate := _rate_reached(part.load, tally):
            print(f"  GPU {part.gpu_index} reached {rate}", flush=True)


def _wait(parts: Sequence[_GpuStage], seconds: float) -> None:
    """Let the loads run for so long, unless one of them fails."""
    started = time.monotonic()
    with closing(Progress(seconds)) as progress:
        while (elapsed_s := time.monotonic() - started) < seconds:
            for part in parts:
                part.generator.check()
            progress.show(elapsed_s)
            time.sleep(min(_CHECK_EVERY_S, seconds - elapsed_s))


# --- From the request to the loads


def _make_plan(request: LoadRequest, chip: Chip, free_bytes: int | None) -> list[TimedLoad]:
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


def _seconds(request: LoadRequest) -> float:
    if request.seconds is None:
        return _DEFAULT_SECONDS
    if request.seconds == 0:
        return math.inf
    return request.seconds


def _load_at_full_duty(request: LoadRequest, chip: Chip, held_bytes: int) -> Load:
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


# --- A load in words


def _expectation(load: Load, chip: Chip) -> str:
    """What a monitor should show under this load."""
    parts = _expected_activity(load, chip)
    if load.memory_bytes:
        parts.append(f"{units.size(load.memory_bytes)} of memory on top of the CUDA context")
    if load.verdict:
        if chip.has_gpm or load.verdict in VERDICTS_WITHOUT_COUNTERS:
            parts.append(f"verdict {load.verdict}")
        else:
            parts.append(f"verdict {load.verdict} (given counters, which this GPU lacks by default)")
    return ", ".join(parts)


def _expected_activity(load: Load, chip: Chip) -> list[str]:
    if not load.runs:
        return ["utilization 0%"]
    if load.wave_s:
        return ["utilization swinging from 0 to 100%"]
    util_pct = 100 * load.duty
    utilization = f"utilization {util_pct:.0f}%"
    if load.copies:
        return [utilization, f"{_SMS} 0%", "PCIe near the link's limit"]
    if load.kernels == ("spin",):
        return [utilization, f"{_SMS} {load.sm_pct(chip):.1f}%", f"occupancy {load.occupancy_pct(chip):.1f}%"]
    names = "/".join(_ACTIVITY_OF_KERNEL[kernel] for kernel in load.kernels)
    pct_per_kernel = util_pct / len(load.kernels)
    return [utilization, f"{_SMS} {util_pct:.0f}%", f"{names} activity approaching {pct_per_kernel:.0f}%"]


def _rate_reached(load: Load, tally: Tally) -> str | None:
    """None where the load counts no work, or where its count mixes FLOP and bytes."""
    if not tally.work or len(load.kernels) > 1:
        return None
    if load.copies or load.kernels == ("dram",):
        return units.rate(tally.rate)
    return f"{tally.rate / 1e12:.1f} TFLOP/s"
