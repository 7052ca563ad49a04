"""What the jobs here share, whatever their framework: their command line, their start and their clock.

A job prints the monotonic time after each step. It ends after `--seconds`, or at the step that follows SIGWINCH.
With JOB_WAITS set, it imports its libraries, prints "ready" and its PID, and waits for its stdin to close before it
touches CUDA, so that several can get ready at once.
"""

import argparse
import importlib
import inspect
import os
import signal
import sys
import time

_seconds = 600.0
_first_step_at = None
_turns = None


def tick():
    global _first_step_at
    now = time.monotonic()
    os.write(1, b"%f\n" % now)
    _first_step_at = _first_step_at or now
    if now >= _first_step_at + _seconds:
        sys.exit()
    if _turns is not None:
        os.read(_turns, 1)


def _end_after(seconds):
    global _seconds
    _seconds = seconds


def _wait_for_start(imports):
    if os.environ.get("JOB_WAITS"):
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or a library that looks for a GPU would start CUDA
        for module in imports:
            importlib.import_module(module)
        os.write(1, b"ready %d\n" % os.getpid())
        sys.stdin.read()


def main(jobs, imports_of=lambda name: (), before=lambda: None):
    """Runs the function of `jobs` that the command line names."""
    global _turns
    parser = argparse.ArgumentParser(description=jobs["__doc__"])
    parser.add_argument("name")
    parser.add_argument("--mended", action="store_true", help="run the job as it is after the obvious advice")
    parser.add_argument("--seconds", type=float, default=_seconds, help="end this long after the first step")
    parser.add_argument("--turns", metavar="FIFO", help="wait for a byte from there after each step")
    args = parser.parse_args()
    job = jobs[args.name]
    can_be_mended = "mended" in inspect.signature(job).parameters
    if args.mended and not can_be_mended:
        parser.error(f"{args.name} has nothing to mend")
    _end_after(args.seconds)
    _turns = args.turns and os.open(args.turns, os.O_RDONLY)
    signal.signal(signal.SIGWINCH, lambda *_: _end_after(0))  # Triton's LLVM takes the usual signals for itself
    _wait_for_start(imports_of(args.name))
    before()
    job(args.mended) if can_be_mended else job()
