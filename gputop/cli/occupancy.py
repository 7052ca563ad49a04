"""`gputop occupancy`: how many warps of a kernel an SM holds, and what limits that."""

from __future__ import annotations

import argparse
import re
import sys
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from gputop.cli import complain, options
from gputop.cuda.kernels import MAX_BLOCK_SIDES, MAX_GRID_SIDES
from gputop.errors import GputopError, UsageError

# The work is imported where it is used, so that --help and completion stay quick.
if TYPE_CHECKING:
    from gputop.cuda.occupancy.answers import AnsweredKernel
    from gputop.cuda.occupancy.architectures import Arch

_EXAMPLES = """examples:
  gputop occupancy --arch sm_90 --threads 64 --registers 13 --shared 2KiB
  gputop occupancy --threads 256 --registers 32 --grid 20
  gputop occupancy kernels.cubin --threads 256
  nvcc -Xptxas -v -c kernels.cu 2>&1 | gputop occupancy --threads 256"""


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("occupancy", "Work out a kernel's occupancy and what limits it.", _EXAMPLES)
    block_size = partial(_extent, MAX_BLOCK_SIDES)
    grid_size = partial(_extent, MAX_GRID_SIDES)
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="compiled code, or the output of ptxas -v; - or a pipe for stdin")
    add("--arch", metavar="sm_90", help="compute capability (default: the file's, else the local GPU's)")
    add("--threads", type=block_size, metavar="N", help="threads in a block, as 256 or 16x16")
    add("--registers", type=options.whole(0), metavar="N", help="registers for each thread")
    add("--shared", type=options.size, default=0, metavar="BYTES", help="shared memory of a block; adds to a file's")
    add("--grid", type=grid_size, metavar="N", help="blocks in the launch, as 20 or 5x4: shows its ceiling")
    add("--sms", type=options.whole(1, 100_000), metavar="N", help="SMs of the GPU (default: the local GPU's)")
    add("--gpu", metavar="INDEX|UUID", help="the local GPU to take (default: CUDA's first)")
    add("--json", action="store_true", help="print JSON")
    return parser


def _extent(max_sides: tuple[int | None, ...], text: str) -> int:
    """The product of up to three sides: 256 for `16x16`."""
    if not re.fullmatch(r"[1-9]\d{0,9}([x,][1-9]\d{0,4}){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more, such as 256 or 16x16")
    sides = [int(side) for side in re.split("[x,]", text)]
    for axis, side, most in zip("xyz", sides, max_sides, strict=False):
        if most and side > most:
            raise argparse.ArgumentTypeError(f"{text} can't be launched: CUDA allows at most {most:,} along {axis}")
    return prod(sides)


def run(args: argparse.Namespace) -> int:
    if args.registers is None:
        return _run_for_file(args)
    if args.file is not None:
        raise UsageError("a file gives each kernel's registers: leave out --registers")
    return _run_for_one_launch(args)


def _run_for_one_launch(args: argparse.Namespace) -> int:
    from gputop.cuda.occupancy import report
    from gputop.cuda.occupancy.answers import answer_launch
    from gputop.cuda.occupancy.architectures import parse_arch
    from gputop.cuda.occupancy.calculator import Block
    from gputop.cuda.occupancy.local_gpu import local_arch

    if not args.threads:
        raise UsageError("give the threads in a block with --threads")
    arch = parse_arch(args.arch) if args.arch else local_arch(args.gpu)
    sms = _sm_counts(args, {arch}).get(arch)
    answer = answer_launch(arch, Block(args.threads, args.registers, args.shared), args.grid, sms)
    if args.json:
        _print_json(answer.as_json())
    else:
        print("\n".join(report.describe(answer)))
    return 0


def _run_for_file(args: argparse.Namespace) -> int:
    from gputop.cuda.occupancy.answers import (
        AnsweredKernel,
        Launch,
        RefusedKernel,
        answer_kernels,
        assign_archs,
        unknown_archs,
    )
    from gputop.cuda.occupancy.architectures import parse_arch, unknown_architecture
    from gputop.cuda.occupancy.reader import is_binary, read_kernels

    wanted = parse_arch(args.arch) if args.arch else None
    path = None if args.file == "-" else args.file
    data = _read_input(path)
    errors: list[str] = []
    compiled = read_kernels(data, path or "the input", errors.append, wanted.capability if wanted else None)
    for error in errors:
        complain(error)
    kernels = assign_archs(compiled, wanted)
    left_out = [] if wanted else unknown_archs(compiled)
    if not kernels:
        refusal = unknown_architecture(", ".join(left_out))
        raise GputopError(str(refusal)) if errors else refusal  # a failed build exits with 1, whatever its targets
    if left_out:
        complain(f"the kernels for {', '.join(left_out)} are left out: gputop doesn't know the limits of such a GPU")
    sm_counts = _sm_counts(args, {kernel.arch for kernel in kernels})
    launch = Launch(threads=args.threads, dynamic_shared_bytes=args.shared, grid_blocks=args.grid)
    results = answer_kernels(kernels, launch, sm_counts)

    answered = [result for result in results if isinstance(result, AnsweredKernel)]
    refused = [result for result in results if isinstance(result, RefusedKernel)]
    for kernel in refused:
        complain(f"{kernel.name}: {kernel.reason}")
    if args.json:
        _print_json({"kernels": [result.as_json() for result in results], "unknown_archs": left_out, "errors": errors})
    elif answered:
        _print_table(answered, threads_given=bool(args.threads), from_cubin=is_binary(data))
    return 1 if refused or errors else 0


def _read_input(path: str | None) -> bytes:
    """The file, or without a path what is piped in."""
    from gputop.cuda.occupancy.reader import read_within_limit

    if path is None:
        data = b"" if sys.stdin.isatty() else read_within_limit(sys.stdin.buffer, "the input")
        if not data:
            raise UsageError("give --threads and --registers, or a cubin, or pipe `nvcc -Xptxas -v ... 2>&1`")
        return data
    try:
        with open(path, "rb") as file:
            return read_within_limit(file, path)
    except OSError as error:
        raise GputopError(f"can't read {path}: {error.strerror}") from None


def _sm_counts(args: argparse.Namespace, archs: set[Arch]) -> dict[Arch, int]:
    """From --sms, or else from the local GPU. Only --grid needs them."""
    if args.sms:
        return dict.fromkeys(archs, args.sms)
    if not args.grid:
        return {}
    from gputop.cuda.occupancy.local_gpu import local_sm_counts

    counts = local_sm_counts(args.gpu, archs)
    missing = sorted(arch.name for arch in archs if arch not in counts)
    if missing:
        complain(f"the grid's ceiling needs an SM count, and no local {', '.join(missing)} GPU was found: give --sms")
    return counts


def _print_table(kernels: list[AnsweredKernel], threads_given: bool, from_cubin: bool) -> None:
    from gputop.cuda.occupancy import report

    print("\n".join(report.table(kernels)))
    if not threads_given:
        print("THREADS is the block size that a kernel requires, or else its best. Give yours with --threads.")
    if not from_cubin:
        print("ptxas doesn't print a kernel's launch bounds: give its cubin to have them respected.")


def _print_json(document: dict[str, object]) -> None:
    from gputop.codec import encode

    print(encode(document).decode())
