"""`gputop validate`: hold the readings against known loads."""

from __future__ import annotations

import argparse
import sys
import time
from collections import Counter
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING

from gputop.cli import options
from gputop.errors import GputopError, UsageError
from gputop.sampler.config import SamplerConfig
from gputop.text import printable
from gputop.units import GIB, MIB

if TYPE_CHECKING:
    from gputop.cuda.load.validation import Check

_ROW = "{:<13}  {:<22}  {:>15}  {:>15}  {}"  # fixed, so that rows can be printed as they come


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser(
        "validate",
        "Run loads of known size on one NVIDIA GPU, and hold gputop's readings against them.\n"
        "It takes under a minute, and exits with 1 if any check fails.",
    )
    options.add_gpu(parser, "the GPU, by index or UUID (default: the first)")
    parser.add_argument("--json", action="store_true", help="print one JSON document; the table goes to stderr")
    parser.add_argument("--force", action="store_true", help="run even if others use the GPU; their work is read too")
    parser.add_argument("--no-counters", action="store_true", help="leave the GPU's hardware counters (GPM) alone")
    return parser


def run(args: argparse.Namespace) -> int:
    from gputop.cuda.load.generator import Generator
    from gputop.cuda.load.targets import find_targets
    from gputop.cuda.load.validation import validate
    from gputop.model import encode

    started = time.monotonic()
    config = SamplerConfig(counters=not args.no_counters)
    target, *others = find_targets(args.gpu, args.force, config)
    if others:
        raise UsageError("validate takes one GPU at a time: name one with --gpu")
    gpu = target.gpu
    show = partial(print, file=sys.stderr if args.json else sys.stdout, flush=True)
    show(f"Validating {target.label}, driver {printable(gpu.driver_version or 'unknown')}\n")
    show(_ROW.format("LOAD", "READING", "EXPECTED", "READ", "RESULT"))
    checks: list[Check] = []
    with closing(Generator(target.device)) as generator:
        for check in validate(generator, gpu, config):
            show(_row(check, first=not checks or checks[-1].load != check.load))
            checks.append(check)

    counts, seconds = Counter(check.result for check in checks), round(time.monotonic() - started, 1)
    totals = {"passed": counts["pass"], "failed": counts["fail"], "skipped": counts["skipped"]}
    show(f"\n{', '.join(f'{count} {word}' for word, count in totals.items())} in {seconds:.0f} s")
    if args.json:
        card = {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "driver_version": gpu.driver_version}
        print(encode({"schema": 1, "gpu": card, "duration_s": seconds, **totals, "checks": checks}).decode())
    if not counts["pass"] and not counts["fail"]:
        raise GputopError("nothing could be checked on this GPU: run `gputop doctor`")
    return 1 if counts["fail"] else 0


def _row(check: Check, first: bool) -> str:
    result = "FAIL" if check.result == "fail" else check.result
    if check.reason:
        result += f": {check.reason}"
    elif check.result == "fail" and check.tolerance:
        result += f": off by more than {_value(check.reading, check.tolerance).lstrip('+')}"
    values = (_value(check.reading, value) for value in (check.expected, check.read))
    return printable(_ROW.format(check.load if first else "", check.reading, *values, result))


def _value(reading: str, value: float | str | None) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    if reading.endswith("_pct"):
        return f"{value:.1f}%"
    if reading.endswith("_bytes"):
        return f"{value / MIB:+.1f} MiB"
    return f"{value / GIB:.2f} GiB/s" if reading.endswith("_per_s") else str(value)
