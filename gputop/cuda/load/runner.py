"""Runs the stages of `gputop load` on all of its GPUs at once."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import NamedTuple, Protocol

from gputop.cuda.load.context import Unavailable
from gputop.cuda.load.descriptions import expectation, rate_reached
from gputop.cuda.load.generator import Generator
from gputop.cuda.load.patterns import Load
from gputop.cuda.load.plan import Request, make_plan
from gputop.cuda.load.targets import Target

_CHECK_EVERY_S = 0.1


class Display(Protocol):
    """Where a run says what it is doing."""

    def say(self, line: str) -> None: ...

    def show_progress(self, elapsed_s: float, total_s: float) -> None: ...

    def end_progress(self) -> None: ...


class _GpuStage(NamedTuple):
    """One GPU's part in a stage. GPUs differ in size, so each has a load of its own."""

    label: str
    gpu_index: int
    generator: Generator
    load: Load
    seconds: float


def run_loads(request: Request, targets: Sequence[Target], display: Display) -> None:
    with ExitStack() as stack:
        plans = []
        for target in targets:
            generator = stack.enter_context(closing(Generator(target.device)))
            plans.append(_stages_of(request, target, generator))
        for parts in zip(*plans, strict=True):
            ready = _prepare(parts, display, may_skip=request.pattern == "tour")
            if ready:
                _run_stage(ready, display)


def _stages_of(request: Request, target: Target, generator: Generator) -> list[_GpuStage]:
    plan = make_plan(request, generator.chip, target.gpu.memory.free_bytes)
    stages = []
    for number, (load, seconds) in enumerate(plan, 1):
        label = target.label
        if len(plan) > 1:
            label = f"[{number}/{len(plan)}] {label}"
        stages.append(_GpuStage(label, target.gpu.index, generator, load=load, seconds=seconds))
    return stages


def _prepare(parts: Sequence[_GpuStage], display: Display, may_skip: bool) -> list[_GpuStage]:
    """Gives the parts whose GPU can run its load."""
    ready = []
    for part in parts:
        try:
            part.generator.prepare(part.load)
        except Unavailable as error:
            if not may_skip:
                raise Unavailable(f"{part.label}: {error}") from None
            display.say(f"{part.label}: skipped, as {error}")
        else:
            ready.append(part)
    return ready


def _run_stage(parts: Sequence[_GpuStage], display: Display) -> None:
    seconds = parts[0].seconds  # the same on every GPU
    length = "until Ctrl-C" if seconds == math.inf else f"for {seconds:.4g} s"
    for part in parts:
        part.generator.start()
        display.say(f"{part.label}: {part.load.title}, {length}")
        display.say(f"  expect {expectation(part.load, part.generator.chip)}")
    _wait(parts, seconds, display)
    for part in parts:
        tally = part.generator.stop()
        if rate := rate_reached(part.load, tally):
            display.say(f"  GPU {part.gpu_index} reached {rate}")


def _wait(parts: Sequence[_GpuStage], seconds: float, display: Display) -> None:
    """Let the loads run for so long, unless one of them fails."""
    started = time.monotonic()
    try:
        while (elapsed_s := time.monotonic() - started) < seconds:
            for part in parts:
                part.generator.check()
            display.show_progress(elapsed_s, seconds)
            time.sleep(min(_CHECK_EVERY_S, seconds - elapsed_s))
    finally:
        display.end_progress()
