"""`gputop` itself: the screen, or snapshots on stdout."""

from __future__ import annotations

import argparse
import sys

from gputop import __version__, debug
from gputop.cli import COMMANDS, options, settings
from gputop.errors import UsageError
from gputop.sampling.source import Source


def _pids(text: str) -> list[int]:
    return [options.whole(1)(word) for word in options.comma_list(text)]


def build_parser() -> argparse.ArgumentParser:
    commands = "\n".join(f"  gputop {name:<11} {summary}" for name, summary in COMMANDS.items())
    parser = options.new_parser("", "Shows whether each GPU is really working, and why not.", f"commands:\n{commands}")
    parser.add_argument("--version", action="version", version=f"gputop {__version__}")

    output = parser.add_argument_group("output, instead of the screen")
    amount = output.add_mutually_exclusive_group()
    amount.add_argument("--once", action="store_true", help="one snapshot")
    amount.add_argument("--count", type=options.whole(1), metavar="N", help="N snapshots")
    output.add_argument("--stream", action="store_true", help="a snapshot each interval, until stopped")
    form = output.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="as JSON, a line a snapshot")

    selection = parser.add_argument_group("selection")
    options.add_gpu(selection)
    selection.add_argument("--user", type=options.comma_list, action="extend", help="only these users' processes")
    selection.add_argument("--pid", type=_pids, action="extend", help="only these processes")

    sources = parser.add_argument_group("sources, instead of this machine")
    origin = sources.add_mutually_exclusive_group()
    origin.add_argument("--demo", action="store_true", help="play a recording from a real GPU")
    origin.add_argument("--replay", metavar="FILE", help="play a recording, or any saved JSON output")
    origin.add_argument("--ssh", type=options.comma_list, action="extend", metavar="HOST,...", help="other machines")

    options.add_sampling(parser)
    options.add_style(parser)
    parser.add_argument(
        "--mouse", action="store_true", help="click and scroll on the screen, instead of selecting text"
    )
    parser.add_argument("--readonly", action="store_true", help="never offer to signal a process")
    return parser


def _wants_screen(args: argparse.Namespace) -> bool:
    return not (args.once or args.stream or args.count or args.json) and sys.stdout.isatty()


def _open_source(args: argparse.Namespace, first_window_s: float = 0.0) -> Source:
    if args.demo or args.replay is not None:
        from gputop.sampling.replay import Replay, open_demo

        return open_demo() if args.demo else Replay(args.replay, paced=_wants_screen(args))
    from gputop.sampling.live import Live

    return Live(options.sampler_config(args)._replace(first_window_s=first_window_s))


def run(args: argparse.Namespace) -> int:
    if args.once and args.stream:
        raise UsageError("--once and --stream exclude each other")
    first_window_s = args.interval or 0.0  # only an interval on the command line lengthens a one-shot
    settings.fill_in(args)
    debug.sink = debug.to_stderr if args.debug else None
    if _wants_screen(args):
        from gputop.cli import screen

        return screen.run(args, _open_source(args))
    with _open_source(args, 0.0 if args.stream or args.count else first_window_s) as source:
        from gputop.cli import headless  # imported while the sampler starts

        return headless.run(args, source)
