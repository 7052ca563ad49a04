"""Runs the screen, and says afterwards what could not be said while it had the terminal."""

import argparse
import gc
import sys
from collections import deque

from gputop import debug
from gputop.cli import options
from gputop.sources.source import Source


def _open_demo() -> Source:
    from gputop.sources.replay import open_demo

    return open_demo()


def run(args: argparse.Namespace, source: Source) -> int:
    log: deque[str] = deque(maxlen=2000)
    if args.debug and sys.stderr.isatty():
        debug.sink = log.append
    elif args.debug:
        stream = sys.stderr  # Textual replaces it while it runs
        debug.sink = lambda line: print(line, file=stream, flush=True)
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
    for line in log:
        print(line, file=sys.stderr)
    if app.failure:
        raise app.failure
    return app.return_code or 0
