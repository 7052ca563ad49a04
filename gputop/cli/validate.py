"""`gputop validate`: hold the readings against known loads."""

from __future__ import annotations

import argparse
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, TextIO

from gputop.cli import options
from gputop.errors import GputopError, UsageError
from gputop.sampler.config import PROFILER_WAIT_S, SamplerConfig

# The work is imported where it is used, so that --help and completion stay quick.
if TYPE_CHECKING:
    from gputop.cuda.load.checks import Check
    from gputop.cuda.load.targets import LoadTarget


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser(
        "validate",
        "Run loads of known size on one NVIDIA GPU, and hold gputop's readings against them.\n"
        "It takes about a minute, and exits with 1 if any check fails.",
    )
    options.add_gpu(parser, "the GPU, by index or UUID (default: the first)")
    parser.add_argument("--json", action="store_true", help="print one JSON document; the table goes to stderr")
    parser.add_argument("--force", action="store_true", help="run even if others use the GPU; their work is read too")
    options.add_counters(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    from gputop.codec import encode
    from gputop.cuda.load import validation
    from gputop.cuda.load.targets import find_targets

    started = time.monotonic()
    counters = options.counter_source(args)
    # The profiler may take only the counters of the GPU that is validated, which is not known yet.
    target, *others = find_targets(
        args.gpu, args.force, SamplerConfig(counters="off" if counters == "profiler" else counters)
    )
    if others:
        raise UsageError("validate takes one GPU at a time: name one with --gpu")
    config = SamplerConfig(counters=counters, profiled_gpus=[target.gpu.uuid], profiler_wait_s=PROFILER_WAIT_S)

    table_stream = sys.stderr if args.json else sys.stdout
    print(validation.heading(target), file=table_stream, flush=True)
    checks = _run_and_print_checks(target, config, table_stream)
    totals = validation.count_results(checks)
    seconds = round(time.monotonic() - started, 1)
    print(validation.footer(totals, seconds), file=table_stream, flush=True)
    if args.json:
        print(encode(validation.as_json(target.gpu, checks, seconds)).decode())

    if not totals.passed and not totals.failed:
        raise GputopError("nothing could be checked on this GPU: run `gputop doctor`")
    return 1 if totals.failed else 0


def _run_and_print_checks(target: LoadTarget, config: SamplerConfig, stream: TextIO) -> list[Check]:
    from gputop.cuda.load import validation
    from gputop.cuda.load.generator import Generator

    checks: list[Check] = []
    with closing(Generator(target.device)) as generator:
        for check in validation.validate(generator, target.gpu, config):
            previous = checks[-1] if checks else None
            print(validation.row(check, previous), file=stream, flush=True)
            checks.append(check)
    return checks
