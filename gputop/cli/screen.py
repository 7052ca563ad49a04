"""Runs the screen, and says afterwards what could not be said while it had the terminal."""

import argparse
import gc
import logging
import sys
from collections import deque

from gputop import debug
from gputop.cli import options
from gputop.sources.source import Source


class _HeldLog(logging.Handler):
    """Keeps the end of the debug log until the screen has given the terminal back."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: deque[str] = deque(maxlen=2000)

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(self.format(record))


def _open_demo() -> Source:
    from gputop.sources.replay import open_demo

    return open_demo()


def run(args: argparse.Namespace, source: Source) -> int:
    held_log = _HeldLog()
    if args.debug and sys.stderr.isatty():
        debug.log_to(held_log)
    with source:
        gc.disable()  # importing makes no garbage worth the search
        from gputop.tui import opening
        from gputop.tui.feed import Feed
        from gputop.tui.paint import Painter
        from gputop.tui.state import State

        chosen = {name: value for name in ("layout", "sort", "graph", "span") if (value := getattr(args, name))}
        state = State(source, options.filter_of(args), args.readonly, local=not args.ssh, **chosen)
        if args.only_mine:
            from gputop.host.relatives import own_user

            state.only_user = own_user()
        feed, painter = Feed(state), Painter(options.wants_ascii(args), options.wants_color(args))
        try:
            opening.load_app(feed, painter)
            from gputop.tui.app import Monitor

            app = Monitor(feed, painter, _open_demo)
            gc.freeze()
            gc.enable()
            app.run(mouse=args.mouse)
        finally:
            opening.leave()
        app.state.source.close()  # it may be the demo by now
    for line in held_log.lines:
        print(line, file=sys.stderr)
    if app.failure:
        raise app.failure
    return app.return_code or 0
