"""`gputop load`: put a load of known size on GPUs."""

import argparse
from typing import NamedTuple

from gputop.cli import options
from gputop.cuda.kernels import MAX_GRID_X, MAX_THREADS
from gputop.errors import UsageError
from gputop.sampler.config import SamplerConfig


class Pattern(NamedTuple):
    summary: str
    flags: tuple[str, ...] = ()
    """Those of the shaping flags that apply to it."""


_PACE_FLAGS = ("duty", "period")
_GRID_FLAGS = ("blocks", "threads", "streams", *_PACE_FLAGS)
PATTERNS = {
    "steady": Pattern("every SM full of waiting warps (the default)", _PACE_FLAGS),
    "sms": Pattern("a share of the SMs", ("share", *_PACE_FLAGS)),
    "grid": Pattern("a chosen grid; one thread by default", _GRID_FLAGS),
    "streams": Pattern("a small grid on each of several streams", _GRID_FLAGS),
    "tensor": Pattern("FP16 products on the tensor cores", _PACE_FLAGS),
    "fp32": Pattern("FP32 arithmetic", _PACE_FLAGS),
    "dram": Pattern("reads at the full bandwidth of the GPU's memory", _PACE_FLAGS),
    "mixed": Pattern("tensor, dram and fp32 in turn, as in a training step", _PACE_FLAGS),
    "copy": Pattern("copies to and from the host", ("direction",)),
    "hold": Pattern("memory held, and nothing running"),
    "wave": Pattern("utilization that rises and falls", ("period",)),
    "tour": Pattern("all of these in turn, to watch in a second pane"),
}
_EXAMPLES = """examples:
  gputop load tour
  gputop load --duty 25 --period 0.28
  gputop load streams --blocks 20 --streams 4
  gputop load hold --memory 20GiB --gpu all"""


def build_parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<9} {pattern.summary}" for name, pattern in PATTERNS.items())
    about = "Put a load of known size on NVIDIA GPUs, and say what a monitor should show."
    parser = options.new_parser("load", f"{about}\n\npatterns:\n{listing}", _EXAMPLES)
    add = parser.add_argument
    add("pattern", nargs="?", default="steady", choices=PATTERNS, metavar="PATTERN", help="one of the above")
    options.add_gpu(parser, "these GPUs, by index or UUID, or all (default: the first)")
    add("--seconds", type=options.number(0, 1e9), help="how long (default 30, the tour 90); 0 is until Ctrl-C")
    add("--force", action="store_true", help="run even if others are using the GPU")
    add("--memory", type=options.memory_size, metavar="SIZE", help="hold this much memory too, such as 4GiB")
    _add_shaping_flags(parser)
    return parser


def _add_shaping_flags(parser: argparse.ArgumentParser) -> None:
    percent = options.number(1, 100)
    period = options.number(0.005, 3600)
    add = parser.add_argument_group("shaping a pattern").add_argument
    add("--duty", type=percent, metavar="PERCENT", help="share of the time that kernels run (default 100)")
    add("--period", type=period, metavar="SECONDS", help="one burst and its pause (default 0.02), or one wave (20)")
    add("--share", type=percent, metavar="PERCENT", help="sms: share of the SMs (default 50)")
    add("--blocks", type=options.whole(1, MAX_GRID_X), metavar="N", help="grid, streams: blocks on each stream")
    add("--threads", type=options.whole(1, MAX_THREADS), metavar="N", help="grid, streams: threads in a block")
    add("--streams", type=options.whole(1, 8), metavar="N", help="grid, streams: how many (default 1, and 4)")
    add("--direction", choices=("to-gpu", "from-gpu", "both"), help="copy: which way (default both)")


def run(args: argparse.Namespace) -> int:
    _check_usage(args)

    # These are imported here, so that --help and completion stay quick.
    from gputop.cuda.load.runner import LoadRequest, run_loads
    from gputop.cuda.load.targets import find_targets

    request = LoadRequest(
        args.pattern,
        seconds=args.seconds,
        memory_bytes=args.memory,
        duty_pct=args.duty,
        period_s=args.period,
        sm_pct=args.share,
        blocks=args.blocks,
        threads=args.threads,
        streams=args.streams,
        direction=args.direction,
    )
    targets = find_targets(args.gpu, args.force, SamplerConfig(counters="off"))
    run_loads(request, targets)
    return 0


def _check_usage(args: argparse.Namespace) -> None:
    shaping_flags = {flag for pattern in PATTERNS.values() for flag in pattern.flags}
    for flag in sorted(shaping_flags):
        if getattr(args, flag) is not None and flag not in PATTERNS[args.pattern].flags:
            names = ", ".join(name for name, pattern in PATTERNS.items() if flag in pattern.flags)
            raise UsageError(f"--{flag} does not apply to the pattern {args.pattern}, only to: {names}")
    if args.pattern == "tour" and args.seconds == 0:
        raise UsageError("the tour has an end: give --seconds a length above 0")
    if args.memory == 0:
        raise UsageError("--memory needs a size above 0")
