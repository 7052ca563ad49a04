"""`gputop pick`: name free GPUs, or run a command on them."""

from __future__ import annotations

import argparse
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from gputop import units
from gputop.cli import complain, options
from gputop.errors import GputopError, UsageError

if TYPE_CHECKING:
    from gputop.model import Gpu, Snapshot

_EXAMPLES = """examples:
  gpus=$(gputop pick 2) && CUDA_VISIBLE_DEVICES=$gpus python train.py
  gputop pick --free 20GiB --wait -- python train.py"""
_TURN_PATIENCE_S = 2.0


class _Parser(argparse.ArgumentParser):
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Left to itself, argparse would take the command's first word for N."""
        end = args.index("--") if "--" in args else len(args)
        parsed, rest = super().parse_known_args(args[:end], namespace)
        parsed.command = args[end + 1 :] if "--" in args else None
        return parsed, rest


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="gputop pick",
        usage="%(prog)s [N] [--free SIZE] [--wait] [options] [-- CMD...]",
        description="Print the UUIDs of N free GPUs, or run CMD on them.",
        epilog=_EXAMPLES,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("count", nargs="?", type=options.whole(1), default=1, metavar="N", help="how many (default 1)")
    parser.add_argument(
        "--free", type=options.memory_size, metavar="SIZE", help="take any with this much memory, idle or not"
    )
    parser.add_argument("--wait", action="store_true", help="wait until enough are free")
    options.add_gpu(parser, "choose among these GPUs, by index or UUID")
    options.add_sampling(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    if args.command == []:
        raise UsageError("give a command after --, as in: gputop pick -- python train.py")
    with ExitStack() as claims:
        uuids = ",".join(gpu.uuid for gpu in _wait_for_gpus(args, claims))
        if not args.command:
            claims.close()
            print(uuids)
            return 0
        from gputop.host.launch import Launch, NotStarted, end_as

        try:
            status = Launch(args.command, {"CUDA_VISIBLE_DEVICES": uuids}).wait()
        except NotStarted as error:
            complain(str(error))
            return error.exit_code
    return end_as(status)


def _wait_for_gpus(args: argparse.Namespace, claims: ExitStack) -> list[Gpu]:
    from gputop.sources.live import Live

    with Live(options.sampler_config(args)) as source:
        for number, snapshot in enumerate(source):
            try:
                allowed = _allowed(snapshot, args)
            except GputopError:
                if number == 0:
                    raise
                continue  # they were enough at first, so this is the driver's trouble, which may pass
            obstacles = {gpu.index: _obstacle(gpu, args.free) for gpu in allowed}
            free = [gpu for gpu in allowed if not obstacles[gpu.index]]
            # Sharing a GPU slows both jobs, so idle ones go first, and then those with the most room.
            free.sort(key=lambda gpu: (gpu.verdict.code != "idle", -(gpu.memory.free_bytes or 0) // units.GIB))
            if chosen := _claim(free, args.count, claims, obstacles):
                return sorted(chosen, key=lambda gpu: gpu.index)
            states = ", ".join(f"GPU {index} {obstacle or 'is free'}" for index, obstacle in obstacles.items())
            wanted = f"{args.count} free GPU{'s' * (args.count > 1)}"
            if not args.wait:
                raise GputopError(f"can't find {wanted}: {states}")
            if number == 0:
                complain(f"waiting for {wanted}: {states}")
    raise GputopError("the sampler ended")


def _allowed(snapshot: Snapshot, args: argparse.Namespace) -> list[Gpu]:
    """The GPUs that could ever be chosen. If they are too few, waiting is no use."""
    from gputop.sources.filters import choose_gpus

    if not snapshot.gpus:
        raise GputopError(" ".join(error.message for error in snapshot.errors))
    gpus = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia" and not gpu.mig]
    kind = "NVIDIA GPUs without MIG" if len(gpus) < len(snapshot.gpus) else "GPUs"
    if args.gpu:
        gpus, kind = [gpu for gpu in choose_gpus(snapshot.gpus, args.gpu) if gpu in gpus], f"{kind} in --gpu"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        if any(gpu.cuda_visible is None and gpu.status == "ok" for gpu in gpus):
            remedy = "give it UUIDs, each once, or set CUDA_DEVICE_ORDER=PCI_BUS_ID if all GPUs are whole and present"
            raise GputopError(f"can't tell which GPUs CUDA_VISIBLE_DEVICES means here: {remedy}")
        # One that is silent may turn out to be visible, and can't be chosen until it answers.
        gpus, kind = [gpu for gpu in gpus if gpu.cuda_visible is not False], f"{kind} within CUDA_VISIBLE_DEVICES"
    if args.free:
        gpus = [gpu for gpu in gpus if (gpu.memory.total_bytes or args.free) >= args.free]
        kind = f"{kind} of {units.size(args.free)} or more"
    if len(gpus) < args.count:
        raise GputopError(f"too few {kind}: {args.count} wanted, {len(gpus)} here")
    return gpus


def _obstacle(gpu: Gpu, free_bytes: int | None) -> str | None:
    if gpu.status != "ok":
        return f"is {gpu.status}"
    if free_bytes is None:
        return None if gpu.verdict.code == "idle" else f"is not idle ({gpu.verdict.code})"
    if gpu.memory.free_bytes is None:
        return "doesn't tell its free memory"
    return None if gpu.memory.free_bytes >= free_bytes else f"has {units.size(gpu.memory.free_bytes)} free"


def _claim(free: Sequence[Gpu], count: int, claims: ExitStack, obstacles: dict[int, str | None]) -> list[Gpu]:
    """All or none. Callers take turns, or each could hold a part of what the other needs."""
    from gputop.pick.claims import claim

    deadline = time.monotonic() + _TURN_PATIENCE_S  # the one whose turn it is may have been stopped
    while not (turn := claim("turn")) and time.monotonic() < deadline:
        time.sleep(0.01)
    chosen: list[Gpu] = []
    with turn or ExitStack(), ExitStack() as taken:
        for gpu in free:
            if held := claim(gpu.uuid):
                taken.enter_context(held)
                chosen.append(gpu)
            else:
                obstacles[gpu.index] = "is taken by another `gputop pick`"
            if len(chosen) == count:
                claims.enter_context(taken.pop_all())
                return chosen
    return []
