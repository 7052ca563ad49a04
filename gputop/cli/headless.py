"""Snapshots on stdout."""

import argparse
import select
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from gputop.cli import complain, options
from gputop.errors import GputopError, UsageError
from gputop.model import Snapshot, encode
from gputop.sources.filters import Filter
from gputop.sources.source import Source
from gputop.text import to_ascii

Tick = Sequence[Snapshot]
_OF_FILES = ("record_failed", "replay_skipped")


def _formatter(args: argparse.Namespace, hosts_count: int) -> Callable[[Tick], str]:
    if args.only_record:
        return lambda tick: ""
    if args.json:
        return lambda tick: "".join(encode(snapshot).decode() + "\n" for snapshot in tick)
    if args.csv or args.query:
        from gputop.outputs import fields

        names = args.query or fields.DEFAULT
        unnamed = hosts_count > 1 and not {"host", "host.name"} & set(names)
        return fields.Csv(["host", *names] if unnamed else names, not args.no_header).render
    ascii_only = options.wants_ascii(args)
    plain = to_ascii if ascii_only else str
    if args.line:
        from gputop.outputs import line

        return lambda tick: plain(line.render(tick, ascii_only)) + "\n"
    from gputop.outputs import table

    return lambda tick: plain("\n\n".join(map(table.render, tick))) + ("\n\n" if args.stream or args.count else "\n")


def _ticks(source: Source) -> Iterator[Tick]:
    snapshots = iter(source)
    while tick := list(islice(snapshots, source.hosts_count)):
        yield tick


def _check_filter(wanted: Filter, tick: Tick) -> None:
    """A `--gpu` that fits one of the hosts is no mistake."""
    hosts, mistakes = [snapshot for snapshot in tick if snapshot.gpus], []
    for snapshot in hosts:
        try:
            wanted.check(snapshot)
        except UsageError as mistake:
            mistakes.append(mistake)
    if mistakes and len(mistakes) == len(hosts):
        raise mistakes[0]


def _notes(args: argparse.Namespace, tick: Tick) -> Iterator[tuple[object, str]]:
    """What the output itself may not show, each under a key that stays the same while it lasts."""
    for snapshot in tick:
        where = f"{snapshot.host.name}: " if len(tick) > 1 or args.ssh else ""
        for error in snapshot.errors:
            if error.code in _OF_FILES:
                yield error.message, error.message
            elif error.gpu is None:
                yield (where, error.code), where + error.message
        if args.query and snapshot.source != "live":
            yield "source", f"{snapshot.source.upper()}: these values are recorded, not live"
        if any(name.startswith("processes.") for name in args.query or ()):
            for gpu in snapshot.gpus:
                if gpu.processes is None:
                    yield (where, gpu.index), f"{where}the processes of GPU {gpu.index} can't be listed"


def _faults(tick: Tick) -> Iterator[str]:
    """A driver that failed may have left no GPU to be marked, so its error counts too."""
    for snapshot in tick:
        where = f"{snapshot.host.name}: " if len(tick) > 1 else ""
        yield from (f"{where}GPU {gpu.index} is {gpu.status}" for gpu in snapshot.gpus if gpu.status != "ok")
        yield from (where + each.code for each in snapshot.errors if each.gpu is None and each.code not in _OF_FILES)


def _close_when_nobody_reads(source: Source) -> None:
    """Without this, a stream with a long interval would linger until its next write."""
    if sys.platform == "win32":
        return
    poller = select.poll()
    poller.register(1, 0)  # a closed pipe and a hang-up are reported unasked
    threading.Thread(target=lambda: (poller.poll(), source.close()), daemon=True).start()


def run(args: argparse.Namespace, source: Source) -> int:
    wanted, render = options.filter_of(args), _formatter(args, source.hosts_count)
    count = args.count or (None if args.stream or args.only_record else 1)
    if count != 1 and not args.only_record:
        _close_when_nobody_reads(source)
    anything_read, cause, failure = False, "no GPU answered", ""
    told: dict[object, str] = {}
    number = 0
    for number, whole in enumerate(_ticks(source), 1):
        if number == 1:
            if not whole[0].gpus and not (args.ssh or args.replay):
                raise GputopError(" ".join(error.message for error in whole[0].errors))
            _check_filter(wanted, whole)
        tick = [wanted.apply(snapshot) for snapshot in whole]
        print(render(tick), end="", flush=True)
        notes = dict(_notes(args, tick))
        for key, note in notes.items():
            if key not in told:
                complain(note)
        told = notes
        anything_read |= any(gpu.status in ("ok", "asleep") for snapshot in tick for gpu in snapshot.gpus)
        cause = next((error.message for each in tick for error in each.errors if error.gpu is not None), cause)
        failure = failure or (", ".join(_faults(tick)) if args.check else "")
        if number == count or (failure and count is None):
            break
    if failure:
        raise GputopError(f"check failed: {failure}")
    if number and not anything_read:
        raise GputopError(cause)
    if args.replay and count == 1 and not (args.once or args.count):
        complain("that was the recording's first moment; --stream gives all of it")
    return 0
