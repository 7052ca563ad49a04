"""`gputop load`: put a load of known size on GPUs."""

from __future__ import annotations

import argparse
import math
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING

from gputop import units
from gputop.cli import options
from gputop.errors import UsageError
from gputop.sampler.config import SamplerConfig

if TYPE_CHECKING:
    from gputop.cuda.load.generator import Generator, Tally
    from gputop.cuda.load.patterns import Chip, Load

_PACE = ("duty", "period")
PATTERNS = {
    "steady": ("every SM full of waiting warps (the default)", _PACE),
    "sms": ("a share of the SMs", ("share", *_PACE)),
    "grid": ("a chosen grid; one thread by default", ("blocks", "threads", "streams", *_PACE)),
    "streams": ("a small grid on each of several streams", ("blocks", "threads", "streams", *_PACE)),
    "tensor": ("FP16 products on the tensor cores", _PACE),
    "fp32": ("FP32 arithmetic", _PACE),
    "dram": ("reads at the full bandwidth of the GPU's memory", _PACE),
    "mixed": ("tensor, dram and fp32 in turn, as in a training step", _PACE),
    "copy": ("copies to and from the host", ("direction",)),
    "hold": ("memory held, and nothing running", ()),
    "wave": ("utilization that rises and falls", ("period",)),
    "tour": ("all of these in turn, to watch in a second pane", ()),
}
_PATTERN_FLAGS = sorted({flag for _, flags in PATTERNS.values() for flag in flags})
_MOST_HELD_BYTES = 8 * units.GIB  # unless asked for more
_LOG_EVERY_S = 10


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser(
        "load",
        "Put a load of known size on NVIDIA GPUs, and say what a monitor should show.\n\npatterns:\n"
        + "\n".join(f"  {name:<9} {text}" for name, (text, _) in PATTERNS.items()),
        "examples:\n  gputop load tour\n  gputop load --duty 25 --period 0.28\n"
        "  gputop load streams --blocks 20 --streams 4\n  gputop load hold --memory 20GiB --gpu all",
    )
    add, percent = parser.add_argument, options.number(1, 100)
    add("pattern", nargs="?", default="steady", choices=PATTERNS, metavar="PATTERN", help="one of the above")
    options.add_gpu(parser, "these GPUs, by index or UUID, or all (default: the first)")
    add("--seconds", type=options.number(0, 1e9), help="how long (default 30, the tour 90); 0 is until Ctrl-C")
    add("--force", action="store_true", help="run even if others are using the GPU")
    add("--memory", type=options.memory_size, metavar="SIZE", help="hold this much memory too, such as 4GiB")
    add = parser.add_argument_group("shaping a pattern").add_argument
    add("--duty", type=percent, metavar="PERCENT", help="share of the time that kernels run (default 100)")
    period = options.number(0.005, 3600)
    add("--period", type=period, metavar="SECONDS", help="one burst and its pause (default 0.02), or one wave (20)")
    add("--share", type=percent, metavar="PERCENT", help="sms: share of the SMs (default 50)")
    add("--blocks", type=options.whole(1, 2**31 - 1), metavar="N", help="grid, streams: blocks on each stream")
    add("--threads", type=options.whole(1, 1024), metavar="N", help="grid, streams: threads in a block")
    add("--streams", type=options.whole(1, 8), metavar="N", help="grid, streams: how many (default 1, and 4)")
    add("--direction", choices=("to-gpu", "from-gpu", "both"), help="copy: which way (default both)")
    return parser


def run(args: argparse.Namespace) -> int:
    _check_usage(args)

    from gputop.cuda.load.generator import Generator
    from gputop.cuda.load.patterns import describe
    from gputop.cuda.load.targets import find_targets

    targets = find_targets(args.gpu, args.force, SamplerConfig(counters=False))
    with ExitStack() as stack:
        generators = [stack.enter_context(closing(Generator(target.device))) for target in targets]
        plans = [
            _plan(args, generator.chip, target.gpu.memory.free_bytes)
            for target, generator in zip(targets, generators, strict=True)
        ]
        for number, stage in enumerate(zip(*plans, strict=True), 1):
            loads, seconds = [load for load, _ in stage], stage[0][1]
            place = f"[{number}/{len(plans[0])}] " if len(plans[0]) > 1 else ""
            span = f"for {seconds:.4g} s" if seconds < math.inf else "until Ctrl-C"
            running = []
            for target, generator, load in zip(targets, generators, loads, strict=True):
                if _prepare(generator, load, f"{place}{target.label}", optional=args.pattern == "tour"):
                    running.append((target, generator, load))
            for target, generator, load in running:
                generator.start()
                print(f"{place}{target.label}: {load.title}, {span}")
                print(f"  expect {describe(load, generator.chip)}", flush=True)
            _wait(generators, seconds if running else 0)
            for target, generator, load in running:
                if achieved := _achieved(load, generator.stop()):
                    print(f"  GPU {target.gpu.index} reached {achieved}", flush=True)
    return 0


def _check_usage(args: argparse.Namespace) -> None:
    for flag in _PATTERN_FLAGS:
        if getattr(args, flag) is not None and flag not in PATTERNS[args.pattern][1]:
            takers = ", ".join(name for name, (_, flags) in PATTERNS.items() if flag in flags)
            raise UsageError(f"--{flag} does not apply to the pattern {args.pattern}, only to: {takers}")
    if args.pattern == "tour" and args.seconds == 0:
        raise UsageError("the tour has an end: give --seconds a length above 0")
    if args.memory == 0:
        raise UsageError("--memory needs a size above 0")


def _plan(args: argparse.Namespace, chip: Chip, free_bytes: int | None) -> list[tuple[Load, float]]:
    from gputop.cuda.load import patterns

    quarter = max(1, (free_bytes or units.GIB) // 4 // (256 * units.MIB)) * 256 * units.MIB
    held = args.memory or min(quarter, _MOST_HELD_BYTES)
    match args.pattern:
        case "tour":
            return patterns.tour(chip, held, args.seconds or 90)
        case "hold":
            load = patterns.hold(held)
        case "sms":
            load = patterns.sm_share(chip, (args.share or 50) / 100)
        case "grid":
            load = patterns.grid(chip, args.blocks or 1, args.threads or 1, args.streams or 1)
        case "streams":
            blocks = args.blocks or patterns.small_grid(chip)
            load = patterns.grid(chip, blocks, args.threads or patterns.SMALL_BLOCK, args.streams or 4)
        case "copy":
            both = args.direction in (None, "both")
            load = patterns.copy(patterns.TO_GPU, patterns.FROM_GPU) if both else patterns.copy(args.direction)
        case "wave":
            load = patterns.wave(chip, args.period or patterns.WAVE_S)
        case "fp32" | "dram":
            load = patterns.FP32 if args.pattern == "fp32" else patterns.DRAM
        case _:
            load = {"steady": patterns.steady, "tensor": patterns.tensor, "mixed": patterns.mixed}[args.pattern](chip)
    load = load.paced((args.duty or 100) / 100, args.period or patterns.PERIOD_S)
    seconds = 30 if args.seconds is None else args.seconds or math.inf
    return [(replace(load, memory_bytes=args.memory or load.memory_bytes), seconds)]


def _prepare(generator: Generator, load: Load, label: str, optional: bool) -> bool:
    from gputop.cuda.load.context import Unavailable

    try:
        generator.prepare(load)
    except Unavailable as error:
        if not optional:
            raise Unavailable(f"{label}: {error}") from None
        print(f"{label}: skipped, as {error}", flush=True)
        return False
    return True


def _wait(generators: Sequence[Generator], seconds: float) -> None:
    """Show progress on stderr: a bar on a terminal, else a line now and then."""
    begin, logged, shown = time.monotonic(), 0.0, ""
    try:
        while (elapsed := time.monotonic() - begin) < seconds:
            for generator in generators:
                generator.check()
            line = f"  {int(elapsed)} s"
            if seconds < math.inf:
                line = f"  [{'#' * int(20 * elapsed / seconds):.<20}] {int(elapsed)} of {seconds:.4g} s"
            if sys.stderr.isatty():
                if (line := line[: shutil.get_terminal_size().columns - 1]) != shown:
                    print(f"\r{(shown := line)}", end="", file=sys.stderr, flush=True)
            elif elapsed >= logged + _LOG_EVERY_S:
                logged = elapsed
                print(line, file=sys.stderr, flush=True)
            time.sleep(min(0.1, seconds - elapsed))
    finally:
        if shown:
            print(f"\r{' ' * (len(shown) + 2)}\r", end="", file=sys.stderr, flush=True)


def _achieved(load: Load, tally: Tally) -> str | None:
    if not tally.work or len(load.kernels) > 1:
        return None
    return units.rate(tally.rate) if load.copies or load.kernels == ("dram",) else f"{tally.rate / 1e12:.1f} TFLOP/s"
