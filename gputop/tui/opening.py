"""Shows the first frames while Textual is still being imported, which takes longer than the first snapshot."""

import os
import signal
import sys
from importlib import import_module

from gputop.call_thread import CallThread
from gputop.tui.cells import blank
from gputop.tui.feed import Feed
from gputop.tui.frame import frame
from gputop.tui.paint import Painter

ENTER_SCREEN = "\x1b[?1049h"
_LEAVE_SCREEN = "\x1b[?1049l\x1b[?25h"
entered = False
"""Entering again would blank the screen, and lose the place that the cursor returns to."""


def ending_signals() -> list[int]:
    """Those after which the terminal is restored. One that is ignored, as under nohup, stays so."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGQUIT", "SIGHUP")]
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


def load_app(feed: Feed, painter: Painter) -> None:
    global entered
    width, height = os.get_terminal_size()
    if sys.platform == "win32" or not (width and height):  # there Textual has to set the console up first
        return
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)  # Textual would believe them over the terminal, also after a resize
    for number in ending_signals():
        signal.signal(number, lambda *_: sys.exit())
    lane = CallThread()
    loading = lane.submit(lambda: import_module("gputop.tui.app"))
    lane.retire()
    shown, opening = [blank(width)] * height, ENTER_SCREEN + "\x1b[?25l\x1b[2J"
    entered = True
    while not loading.wait(0 if opening else 0.01):
        if feed.deliver() or opening:
            before, shown = shown, frame(feed.state, width, height)
            print(opening + painter.changes(before, shown), end="", flush=True)
            opening = ""
    print(opening, end="", flush=True)


def leave() -> None:
    """For when Textual never took the screen over."""
    if entered:
        print(_LEAVE_SCREEN, end="", flush=True)
