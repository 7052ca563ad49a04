"""Every use of Textual's private parts. CI runs this on the oldest allowed version of Textual and on the newest."""

import asyncio
import codecs
import logging
import os
import select
import signal
import sys
from collections.abc import Callable
from typing import Any

from textual._xterm_parser import XTermParser
from textual.app import App
from textual.driver import Driver
from textual.geometry import Region
from textual.screen import Screen
from textual.timer import Timer
from textual.widget import Widget

logger = logging.getLogger(__name__)

_STDOUT = 1
_ESCAPE_TICK_MS = 30
_ESCAPE_TICKS = 20
_STOP_REPORTING_MOVES = "\x1b[?1003l"
_REPORT_CLICKS = "\x1b[?1000h"


# --- For the painter


def can_write(app: App[Any]) -> bool:
    """Whether the app has a whole terminal, on which it is showing its screen now."""
    return app._driver is not None and not (app.is_headless or app.is_inline or app._batch_count)


def write(app: App[Any], text: str) -> None:
    assert app._driver is not None
    app._driver.write(text)
    app._driver.flush()


def visible_widgets(screen: Screen[Any]) -> dict[Widget, tuple[Region, Region]]:
    """Each with its region and the region that clips it, the topmost first. It is a new dict after every layout."""
    return screen._compositor.visible_widgets


def forget_rendered_lines(widget: Widget) -> None:
    """Textual will ask the widget for them again, when it next has a reason of its own to paint them."""
    widget._styles_cache.clear()


# --- Timers


def never_skip(timer: Timer) -> Timer:
    """Textual skips a timer that is overdue as it starts, as on a busy machine. Call this just after setting it."""
    timer._skip = False
    return timer


# --- The driver


def driver_class(chosen: type[Driver], on_hangup: Callable[[], None]) -> type[Driver]:
    """Textual's choice, which `TEXTUAL_DRIVER` may have made. Only its driver for POSIX terminals is replaced."""
    if sys.platform != "win32" and chosen is LinuxDriver:
        TerminalDriver.on_hangup = on_hangup
        return TerminalDriver
    return chosen


if sys.platform != "win32":
    from textual.drivers.linux_driver import LinuxDriver

    class TerminalDriver(LinuxDriver):
        """Textual's driver, made to survive odd input and to notice when the terminal has gone."""

        on_hangup: Callable[[], None]

        def __init__(
            self, app: App[Any], *, debug: bool = False, mouse: bool = True, size: tuple[int, int] | None = None
        ) -> None:
            # Textual would believe these over the terminal, also after a resize.
            for name in ("COLUMNS", "LINES"):
                os.environ.pop(name, None)
            super().__init__(app, debug=debug, mouse=mouse, size=size or self._get_terminal_size())
            self._file = sys.__stdout__  # not stderr, which may be a log
            self._reports_clicks = mouse
            self._wake_in, self._wake_out = os.pipe()
            loop = asyncio.get_running_loop()
            # As plain handlers, these could interrupt a write, and then wait for ever for the lock that it holds.
            loop.add_signal_handler(signal.SIGTSTP, self._sigtstp_application)
            loop.add_signal_handler(signal.SIGCONT, self._sigcont_application)

        @property
        def _is_reading(self) -> bool:
            return self._key_thread is not None and self._key_thread.is_alive()

        def _enable_mouse_support(self) -> None:
            """Only clicks and the wheel: a report of every move of the pointer would take a fifth of a core."""
            super()._enable_mouse_support()
            if self._reports_clicks:
                self.write(_STOP_REPORTING_MOVES + _REPORT_CLICKS)

        def disable_input(self) -> None:
            if self._is_reading:
                os.write(self._wake_out, b"x")
            super().disable_input()

        def resume_application_mode(self) -> None:
            if self._is_reading:  # SIGSTOP can't be caught, so nothing was put away
                self.suspend_application_mode()
            self._must_signal_resume = True  # so that the app repaints, whatever had stopped it
            super().resume_application_mode()

        def run_input_thread(self) -> None:
            """Unlike the original, it sleeps until there is input, and takes any byte."""
            poller = select.poll()
            poller.register(self._wake_in, select.POLLIN)
            poller.register(_STDOUT, 0)  # a hang-up is reported unasked, also where no SIGHUP comes
            if self.input_tty:
                poller.register(self.fileno, select.POLLIN)
            parser = XTermParser(False)
            decoder = codecs.getincrementaldecoder("utf-8")("ignore")
            ticks_left = 0  # only time tells a lone Escape from the start of a sequence
            while True:
                ready = dict(poller.poll(_ESCAPE_TICK_MS if ticks_left else None))
                if any(flags & (select.POLLHUP | select.POLLERR | select.POLLNVAL) for flags in ready.values()):
                    self.on_hangup()
                    return
                if self._wake_in in ready:
                    os.read(self._wake_in, 1)
                    return
                ticks_left = _ESCAPE_TICKS if ready else ticks_left - 1
                text = decoder.decode(self._read()) if ready else ""
                try:
                    messages = [*parser.tick(), *(parser.feed(text) if text else ())]
                except Exception as error:  # such as a key code beyond Unicode
                    logger.debug("terminal input: %r", error)
                    messages, ticks_left = [], 0
                if not ticks_left:
                    parser = XTermParser(False)  # or a paste whose end got lost would swallow every later key
                for message in messages:
                    self.process_message(message)

        def _read(self) -> bytes:
            try:
                return os.read(self.fileno, 4096)
            except OSError:  # the hang-up shows in the next poll
                return b""
