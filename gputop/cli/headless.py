"""Snapshots on stdout."""

import argparse
from collections.abc import Callable

from gputop.cli import options
from gputop.errors import GputopError
from gputop.model import Snapshot, encode
from gputop.sampling.filters import Filter
from gputop.sampling.source import Source
from gputop.text import to_ascii


def filter_of(args: argparse.Namespace) -> Filter:
    return Filter(args.gpu or (), args.user or (), args.pid or (), args.redact)


def _formatter(args: argparse.Namespace) -> Callable[[Snapshot], str]:
    if args.json:
        return lambda snapshot: encode(snapshot).decode()
    from gputop.outputs import table

    plain = to_ascii if options.wants_ascii(args) else str
    return lambda snapshot: plain(table.render(snapshot)) + "\n" * bool(args.stream or args.count)


def run(args: argparse.Namespace, source: Source) -> int:
    wanted, render = filter_of(args), _formatter(args)
    count = args.count or (None if args.stream else 1)
    anything_read, cause = False, "no GPU answered"
    for number, whole in enumerate(source, 1):
        if number == 1:
            if not whole.gpus:
                raise GputopError(" ".join(error.message for error in whole.errors))
            wanted.check(whole)
        snapshot = wanted.apply(whole)
        print(render(snapshot), flush=True)
        anything_read |= any(gpu.status in ("ok", "asleep") for gpu in snapshot.gpus)
        cause = snapshot.errors[0].message if snapshot.errors else cause
        if number == count:
            break
    if not anything_read:
        raise GputopError(cause)
    return 0
