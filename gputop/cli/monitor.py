"""`gputop` itself: the screen, or snapshots on stdout."""

from __future__ import annotations

import argparse
import sys
from contextlib import suppress

from gputop import __version__, settings, terminal
from gputop.cli import COMMANDS, HELP_SUMMARY, complain, options
from gputop.errors import GputopError, UsageError
from gputop.sampler.config import PROFILER_WAIT_S, SHORT_PROFILER_WAIT_S
from gputop.sources.source import Source

# How long the first output waits for every host. A stream brings late ones soon enough, and the screen doesn't wait.
_HOSTS_WAIT_S = 15.0
_HOSTS_WAIT_IN_A_STREAM_S = 5.0


def build_parser() -> argparse.ArgumentParser:
    summaries = COMMANDS | {"help": HELP_SUMMARY}
    commands = "\n".join(f"  gputop {name:<11} {summary}" for name, summary in summaries.items())
    about = "Shows whether each GPU is really working, and why not. Without a command,\nit opens the screen."
    parser = options.new_parser("", f"{about}\n\ncommands:\n{commands}")
    parser.usage = "%(prog)s [options]\n       %(prog)s COMMAND [options]"
    parser.add_argument("--version", action="version", version=f"gputop {__version__}")

    output = parser.add_argument_group("output, instead of the screen")
    output.add_argument("--once", action="store_true", help="one snapshot")
    output.add_argument("--count", type=options.whole(1), metavar="N", help="N snapshots")
    output.add_argument("--stream", action="store_true", help="a snapshot each interval, until stopped")
    form = output.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="as JSON, a line a snapshot")
    form.add_argument("--csv", action="store_true", help="as CSV, a row a GPU")
    form.add_argument("--line", action="store_true", help="as one short line, for a status bar")
    output.add_argument(
        "--query", type=options.comma_list, action="extend", metavar="FIELD,...", help="these as CSV; 'help' lists all"
    )
    output.add_argument("--no-header", action="store_true", help="CSV without its first row")
    output.add_argument("--check", action="store_true", help="exit with 1 if any GPU is silent or broken")

    options.add_selection(parser)

    sources = parser.add_argument_group("recordings and other machines")
    sources.add_argument("--record", metavar="FILE", help="also save every snapshot to a new file, gzipped for .gz")
    options.add_history(sources)
    origin = sources.add_mutually_exclusive_group()
    origin.add_argument("--demo", action="store_true", help="play a recording from a real GPU")
    origin.add_argument("--replay", metavar="FILE", help="play a recording, or any saved JSON output")
    options.add_other_hosts(sources, origin, "watch")

    alerts = parser.add_argument_group("when a job starts or ends, or a warning or an outage begins")
    alerts.add_argument("--notify", metavar="COMMAND", help="run this in a shell, with the event as JSON on its stdin")
    alerts.add_argument("--bell", action="store_true", help="ring the terminal's bell")
    alerts.add_argument(
        "--fail-on",
        type=options.comma_list,
        action="extend",
        metavar="CODE,...",
        help="exit with 1 at such a warning, verdict, cause or event",
    )

    options.add_sampling(parser)
    options.add_style(parser)
    parser.add_argument("--mouse", action="store_true", help="click and scroll, instead of selecting text")
    parser.add_argument("--readonly", action="store_true", help="never offer to signal a process")
    parser.set_defaults(only_mine=False, layout=None, sort=None, graph=None, span=None)  # only settings give these
    parser.set_defaults(one_shot=False)
    return parser


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    if args.query == ["help"]:
        from gputop.outputs import query

        print(query.listing(with_meanings=terminal.is_there()))
        return 0
    with options.connections_of(args) as args.connections:
        return _watch(args)


def _watch(args: argparse.Namespace) -> int:
    typed_interval_s = args.interval or 0.0
    has_a_flag_for_counters = bool(args.counters)
    fill_in_settings(args)

    prints = any((args.once, args.stream, args.count, args.json, args.csv, args.line, args.query, args.check))
    # Seeking on the screen would jumble a copy of a recording, or a check of it.
    runs_through = (args.replay and args.record) or ((args.replay or args.demo) and args.fail_on)
    on_screen = not prints and not runs_through and terminal.is_there() and not terminal.is_a_notebooks_cell()
    if on_screen:
        from gputop.cli import screen

        return screen.run(args, _open_source(args, on_screen))

    gives_notices = (args.notify or args.bell) and not (args.replay or args.demo)
    only_watches = bool(args.record or gives_notices) and not prints
    # An interval on the command line lengthens a one-shot's window. One from the settings would only slow it down.
    is_one_shot_by_default = not (args.stream or args.count or only_watches)
    first_window_s = typed_interval_s if is_one_shot_by_default else 0.0
    args.one_shot = is_one_shot_by_default or args.once or args.count == 1
    if args.one_shot and args.counters == "profiler" and not has_a_flag_for_counters:
        args.counters = "auto"  # a setting must not have a status bar take the counters every few seconds
    hosts_wait_s = _HOSTS_WAIT_IN_A_STREAM_S if args.stream or only_watches else _HOSTS_WAIT_S
    with _open_source(args, on_screen, first_window_s, hosts_wait_s) as source:
        from gputop.cli import headless  # imported while the sampler starts

        if only_watches and args.record and not args.replay:
            complain(f"recording to {args.record} until stopped")
        elif only_watches and gives_notices:
            complain("watching until stopped")
        if only_watches and options.keeps_history(args):
            return headless.watch_and_save(args, source)
        return headless.run(args, source, only_watches)


def fill_in_settings(args: argparse.Namespace) -> None:
    """The settings file gives what no flag has set."""
    has_a_flag_for_counters = bool(getattr(args, "counters", None))
    for name, value in settings.load().items():
        if not getattr(args, name, None):
            setattr(args, name, value)
    if getattr(args, "no_counters", False) and not has_a_flag_for_counters:
        args.counters = "off"


def _check_usage(args: argparse.Namespace) -> None:
    if args.query and (args.json or args.line):
        raise UsageError("--query gives CSV, so it excludes --json and --line")
    if args.no_header and not (args.csv or args.query):
        raise UsageError("--no-header goes with --csv or --query")
    if "" in (args.record, args.replay):
        raise UsageError("a file's name is empty")
    if args.query and args.query != ["help"]:
        from gputop.outputs import query

        query.check(args.query)
    if args.notify is not None and not args.notify.strip():
        raise UsageError("the command of --notify is empty")
    if args.fail_on:
        from gputop.events.notices import check_codes

        check_codes(args.fail_on)


def _open_source(
    args: argparse.Namespace, on_screen: bool, first_window_s: float = 0.0, hosts_wait_s: float = 0.0
) -> Source:
    source = _open_origin(args, on_screen, first_window_s, hosts_wait_s)
    try:
        if args.record:
            from gputop.recording.writer import RecordingWriter
            from gputop.sources.recorder import Recorder

            source = Recorder(source, RecordingWriter(args.record), args.redact)
        return _with_alerts(source, args)
    except BaseException:
        source.close()
        raise


def _open_origin(args: argparse.Namespace, on_screen: bool, first_window_s: float, hosts_wait_s: float) -> Source:
    """Only the source that was asked for is imported."""
    if args.demo or args.replay:
        from gputop.sources.replay import Replay, open_demo

        if args.demo:
            return open_demo(paced=on_screen or not args.fail_on)
        try:
            return Replay(args.replay, paced=on_screen)
        except GputopError:
            from gputop.run.report import read_saved

            if read_saved(args.replay):
                raise GputopError(f"{args.replay} is the report of a run: open it with `gputop report`") from None
            raise
    config = options.sampler_config(args)
    if args.connections:
        from gputop.sources.hosts import Hosts

        return Hosts(args.connections, config, hosts_wait_s, args.one_shot)
    from gputop.sources.live import Live

    profiler_wait_s = SHORT_PROFILER_WAIT_S if on_screen else PROFILER_WAIT_S
    return Live(config._replace(first_window_s=first_window_s, profiler_wait_s=profiler_wait_s))


def _with_alerts(source: Source, args: argparse.Namespace) -> Source:
    """What --notify, --bell and --fail-on need is imported only if one of them is given."""
    is_recorded = args.replay or args.demo
    tells = args.notify or args.bell
    if tells and is_recorded:
        complain("a recording gives no notices, so --notify and --bell do nothing")
    if not args.fail_on and (is_recorded or not tells):
        return source
    from gputop.events.notices import Alerter, takes_time

    if args.one_shot and not is_recorded:
        for code in filter(takes_time, args.fail_on or ()):
            complain(f"one look can't show {code}: add --stream")
    ring = _ring if args.bell else None
    alerter = Alerter(source, options.filter_of(args), args.notify, args.fail_on or (), ring, complain)
    if args.notify and sys.platform != "win32":
        _finish_before_dying(alerter)
    return alerter


def _finish_before_dying(source: Source) -> None:
    """The screen puts its own handlers in the place of these."""
    import signal

    def on_signal(number: int, _frame: object) -> None:
        source.finish()
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    for name in ("SIGTERM", "SIGHUP"):
        if signal.getsignal(signal.Signals[name]) == signal.SIG_DFL:  # under nohup, SIGHUP stays ignored
            signal.signal(signal.Signals[name], on_signal)


def _ring() -> None:
    with suppress(OSError):
        print("\a", end="", file=sys.stderr, flush=True)
