"""The Textual app: it owns the terminal, feeds snapshots and keys to the state, and shows the frames."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.app import App, ComposeResult
from textual.driver import Driver
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from gputop.sources.filters import Filter
from gputop.sources.source import Source
from gputop.tui import keys, opening
from gputop.tui.cells import Line, blank
from gputop.tui.feed import Feed
from gputop.tui.frame import frame
from gputop.tui.paint import Painter
from gputop.tui.state import State

_KEY_FRAME_S = 0.02  # keys that come faster share a frame, so that a held one never queues up
_MIN_FRAME_S = 0.09
_BUSY_FRAME_S = 0.3  # many hosts report out of step, and one frame serves several


class Canvas(Widget):
    DEFAULT_CSS = "Canvas { width: 1fr; height: 1fr; }"

    def __init__(self, painter: Painter) -> None:
        super().__init__()
        self.lines: list[Line] = []
        self._painter = painter
        self._rich = {code: Style.parse(words) if words else Style.null() for code, words in painter.styles.items()}

    def render_lines(self, crop: Region) -> list[Strip]:
        strips = []
        for y in crop.line_range:
            shown = self.lines[y] if y < len(self.lines) else blank(crop.right)
            segments = [Segment(text, self._rich[style]) for text, style in self._painter.runs(shown)]
            strips.append(Strip(segments).crop_extend(crop.x, crop.right, None))
        return strips


class Monitor(App[None], inherit_bindings=False):
    ENABLE_COMMAND_PALETTE = False
    ALLOW_SELECT = False
    CSS = "Screen { overflow: hidden; }"

    def __init__(self, feed: Feed, painter: Painter, open_demo: Callable[[], Source]) -> None:
        self._feed = feed
        self.failure: Exception | None = None
        self._painter, self._open_demo = painter, open_demo
        self._next_draw: asyncio.TimerHandle | None = None
        self._drawn_at = 0.0
        super().__init__(ansi_color=True)
        self.canvas = Canvas(painter)

    @property
    def state(self) -> State:
        return self._feed.state

    def get_driver_class(self) -> type[Driver]:
        if sys.platform != "win32":
            from gputop.tui.driver import TerminalDriver

            TerminalDriver.on_hangup = self._abandon
            return TerminalDriver
        return super().get_driver_class()

    def _abandon(self) -> None:
        """There is no terminal left to restore, and writing to it could block."""
        self.state.source.close()
        os._exit(129)

    def _end_if_in_background(self, *_: object) -> None:
        """`kill %1` after Ctrl-Z: restoring the terminal from there would only stop it again."""
        with suppress(OSError):
            if sys.platform != "win32" and os.tcgetpgrp(1) != os.getpgrp():
                self._abandon()

    def compose(self) -> ComposeResult:
        yield self.canvas

    def on_mount(self) -> None:
        self._events = asyncio.get_running_loop()
        if sys.platform != "win32" and not self.is_headless:
            for number in opening.ending_signals():
                self._events.add_signal_handler(number, self.exit)
            signal.signal(signal.SIGTERM, self._end_if_in_background)  # the loop still hears of it
        self._feed.wake = self._wake
        self.draw(repaint=True)
        gc.freeze()  # Textual's own objects are here to stay, so collections needn't search them

    def _wake(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._events.call_soon_threadsafe(self._draw_soon)

    def _fail(self, error: Exception) -> None:
        """The caller reports it, once the terminal is restored."""
        self.failure = self.failure or error
        self.exit()

    def _draw_soon(self) -> None:
        pause = _BUSY_FRAME_S if self.state.several_hosts else _MIN_FRAME_S
        if (wait := self._drawn_at + pause - self._events.time()) > 0 and self.state.shown:
            self._draw_in(wait)
        else:
            self.draw()

    def _draw_in(self, seconds: float) -> None:
        if self._next_draw:
            self._next_draw.cancel()
        self._next_draw = self._events.call_later(seconds, self.draw)

    def draw(self, repaint: bool = False) -> None:
        if self.return_code is not None:  # a late frame would land on the shell's screen
            return
        try:
            self._feed.deliver()
            old, (width, height) = self.canvas.lines, self.size
            new = self.canvas.lines = frame(self.state, max(width, 1), max(height, 1))
            resized = len(old) != len(new) or len(old[0][0]) != len(new[0][0])
            if repaint or resized or self.is_headless or not self._driver:
                self.canvas.refresh()
            elif changes := self._painter.changes(old, new):
                self._driver.write(changes)
                self._driver.flush()
        except Exception as error:
            self._fail(error)
        self._drawn_at = self._events.time()
        # With nothing arriving, ages and outcomes still have to move.
        self._draw_in(0.5 if self.state.ending or self.state.notice or not self.state.shown else 1.5)

    def on_resize(self) -> None:
        self.call_later(self.draw, repaint=True)

    def on_key(self, event: events.Key) -> None:
        event.prevent_default()
        if event.key == "ctrl+z":
            self.action_suspend_process()
        self._press(event.key, event.character, repaint=event.key in ("ctrl+l", "ctrl+z"))

    def on_paste(self, event: events.Paste) -> None:
        """Pasted text is never taken for keys."""
        if self.state.searching:
            for character in event.text[:100]:
                self._press("pasted", character)

    def on_mouse_scroll_down(self) -> None:
        self._press("down")

    def on_mouse_scroll_up(self) -> None:
        self._press("up")

    def _press(self, key: str, character: str | None = None, repaint: bool = False) -> None:
        try:
            request = keys.press(self.state, key, character)
            if request == "quit":
                self.exit()
            elif request == "demo":
                self.state.source.close()
                self._feed = Feed(replace(self.state, source=self._open_demo(), wanted=Filter()))
                self._feed.wake = self._wake
        except Exception as error:
            self._fail(error)
        if repaint or (wait := self._drawn_at + _KEY_FRAME_S - self._events.time()) <= 0:
            self.draw(repaint)
        else:
            self._draw_in(wait)
