"""The flags `--notify`, `--bell` and `--fail-on`. What they need is imported only if one of them is given."""

import argparse
import sys
from contextlib import suppress

from gputop.cli import complain, options
from gputop.errors import UsageError
from gputop.sources.source import Source


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("when a job starts or ends, or a warning or an outage begins")
    group.add_argument("--notify", metavar="COMMAND", help="run this in a shell, with the event as JSON on its stdin")
    group.add_argument("--bell", action="store_true", help="ring the terminal's bell")
    group.add_argument(
        "--fail-on",
        type=options.comma_list,
        action="extend",
        metavar="CODE,...",
        help="exit with 1 at such a warning, verdict, cause or event",
    )


def check_usage(args: argparse.Namespace) -> None:
    if args.notify is not None and not args.notify.strip():
        raise UsageError("the command of --notify is empty")
    if args.fail_on:
        from gputop.events.notices import check_codes

        check_codes(args.fail_on)


def wrap(source: Source, args: argparse.Namespace) -> Source:
    """The source with the alerts that the flags ask for, if any."""
    is_recorded = args.replay or args.demo
    tells = args.notify or args.bell
    if tells and is_recorded:
        complain("a recording gives no notices, so --notify and --bell do nothing")
    if not args.fail_on and (is_recorded or not tells):
        return source
    from gputop.events.notices import Alerter, AlertOptions, takes_time

    if args.once_only and not is_recorded:
        for code in filter(takes_time, args.fail_on or ()):
            complain(f"one look can't show {code}: add --stream")
    wanted_alerts = AlertOptions(args.notify, args.bell, args.fail_on or ())
    alerter = Alerter(source, wanted_alerts, options.filter_of(args), _ring, complain)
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
