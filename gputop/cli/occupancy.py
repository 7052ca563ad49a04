"""`gputop occupancy`: how many warps of a kernel an SM holds, and what limits that."""

from __future__ import annotations

import argparse
import re
import sys
from functools import partial
from math import prod
from typing import TYPE_CHECKING

from gputop.cli import complain, options
from gputop.errors import GputopError, UsageError

if TYPE_CHECKING:
    from gputop.cuda.driver import Device
    from gputop.cuda.occupancy.calculator import Arch

_MAX_INPUT_BYTES = 2**28
_EXAMPLES = """examples:
  gputop occupancy --arch sm_90 --threads 64 --registers 13 --shared 2KiB
  gputop occupancy --threads 256 --registers 32 --grid 20
  gputop occupancy kernels.cubin --threads 256
  nvcc -Xptxas -v -c kernels.cu 2>&1 | gputop occupancy --threads 256"""


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("occupancy", "Work out a kernel's occupancy and what limits it.", _EXAMPLES)
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="a cubin, or the output of ptxas -v; - or a pipe for stdin")
    add("--arch", metavar="sm_90", help="compute capability (default: the file's, else the local GPU's)")
    add("--threads", type=partial(_extent, (None, None, 64)), metavar="N", help="threads in a block, as 256 or 16x16")
    add("--registers", type=options.whole(0), metavar="N", help="registers for each thread")
    add("--shared", type=options.size, default=0, metavar="BYTES", help="shared memory of a block; adds to a file's")
    add(
        "--grid",
        type=partial(_extent, (2**31 - 1, 65535, 65535)),
        metavar="N",
        help="blocks in the launch, as 20 or 5x4: shows its ceiling",
    )
    add("--sms", type=options.whole(1, 100_000), metavar="N", help="SMs of the GPU (default: the local GPU's)")
    add("--gpu", metavar="INDEX|UUID", help="the local GPU to take (default: CUDA's first)")
    add("--json", action="store_true", help="print JSON")
    return parser


def _extent(limits: tuple[int | None, ...], text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,9}([x,][1-9]\d{0,4}){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a count of 1 or more, such as 256 or 16x16")
    sides = list(map(int, re.split("[x,]", text)))
    for axis, side, most in zip("xyz", sides, limits, strict=False):
        if most and side > most:
            raise argparse.ArgumentTypeError(f"{text} can't be launched: CUDA allows at most {most:,} along {axis}")
    return prod(sides)


def run(args: argparse.Namespace) -> int:
    if args.file is None and args.registers is not None:
        return _one_launch(args)
    if args.registers is not None:
        raise UsageError("a file gives each kernel's registers: leave out --registers")
    return _compiled_kernels(args)


def _one_launch(args: argparse.Namespace) -> int:
    from gputop.cuda.occupancy import report
    from gputop.cuda.occupancy.calculator import Block, parse_arch
    from gputop.model import encode

    if not args.threads:
        raise UsageError("give the threads in a block with --threads")
    device = None if args.arch else _local_gpu(args.gpu)
    arch = parse_arch("{}.{}".format(*device.capability) if device else args.arch)
    sms = _sm_counts(args, {arch}).get(arch)
    answer = report.answer(arch, Block(args.threads, args.registers, args.shared), args.grid, sms)
    print(encode(answer.as_json()).decode() if args.json else "\n".join(report.describe(answer)))
    return 0


def _compiled_kernels(args: argparse.Namespace) -> int:
    from gputop.cuda.names import readable_names
    from gputop.cuda.occupancy import report
    from gputop.cuda.occupancy.calculator import CannotLaunch, parse_arch
    from gputop.cuda.occupancy.compiled import read_kernels
    from gputop.model import encode

    data, source = _read(args.file)
    if len(data) > _MAX_INPUT_BYTES:
        raise GputopError(
            f"{source} is over {_MAX_INPUT_BYTES >> 20} MiB, too large for a cubin or a compiler's output"
        )
    kernels = read_kernels(data, source)
    if args.arch:
        # Registers differ from one target to the next, so take those compiled for this one where there are any.
        kernels = [k for k in kernels if k.capability == parse_arch(args.arch).capability] or kernels
    archs = [parse_arch(args.arch or f"sm_{kernel.capability}") for kernel in kernels]
    sms = _sm_counts(args, set(archs))
    names = readable_names(kernel.symbol for kernel in kernels)
    documents: list[dict[str, object]] = []
    rows, refused = [], False
    for kernel, arch in zip(kernels, archs, strict=True):
        name = names[kernel.symbol]
        try:
            answer = report.answer_compiled(arch, kernel, args.threads, args.shared, args.grid, sms.get(arch))
        except CannotLaunch as error:
            complain(f"{name}: {error}")
            documents.append({"name": name, "symbol": kernel.symbol, "arch": arch.name, "error": str(error)})
            refused = True
        else:
            rows.append((name, answer))
            documents.append({"name": name, "symbol": kernel.symbol, **answer.as_json()})
    if args.json:
        print(encode({"kernels": documents}).decode())
    elif rows:
        print("\n".join(report.table(rows)))
        if not args.threads:
            print("THREADS is the block size that a kernel requires, or else its best. Give yours with --threads.")
        if not data.startswith(b"\x7fELF"):
            print("ptxas doesn't print a kernel's launch bounds: give its cubin to have them respected.")
    return int(refused)


def _read(path: str | None) -> tuple[bytes, str]:
    if path in (None, "-"):
        data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
        if not data:
            raise UsageError("give --threads and --registers, or a cubin, or pipe `nvcc -Xptxas -v ... 2>&1`")
        return data, "the input"
    try:
        with open(str(path), "rb") as file:
            return file.read(_MAX_INPUT_BYTES + 1), str(path)
    except OSError as error:
        raise GputopError(f"can't read {path}: {error.strerror}") from None


def _sm_counts(args: argparse.Namespace, archs: set[Arch]) -> dict[Arch, int]:
    if args.sms or not args.grid:
        return dict.fromkeys(archs, args.sms) if args.sms else {}
    try:
        device = _local_gpu(args.gpu)
        counts = {arch: device.sm_count for arch in archs if divmod(arch.capability, 10) == device.capability}
    except UsageError:
        if args.gpu:
            raise
        counts = {}
    if others := sorted(arch.name for arch in archs - counts.keys()):
        complain(f"the grid's ceiling needs an SM count, and no local {', '.join(others)} GPU was found: give --sms")
    return counts


def _local_gpu(wanted: str | None) -> Device:
    from gputop.cuda.driver import Driver

    try:
        devices = Driver().devices()
    except GputopError as error:
        raise UsageError(f"give --arch, such as sm_90, since no local GPU answers: {error}") from None
    if wanted and devices:
        uuids = _uuids(wanted)
        devices = [device for device in devices if device.uuid in uuids]
    if not devices:
        raise UsageError(f"CUDA doesn't see GPU {wanted or 0}: check CUDA_VISIBLE_DEVICES, or give --arch")
    return devices[0]


def _uuids(wanted: str) -> set[str]:
    """An index means what it means on the screen, which is not CUDA's order."""
    import gputop
    from gputop.sources.filters import choose_gpus

    return {gpu.uuid for gpu in choose_gpus(gputop.snapshot().gpus, [wanted])}
