"""Textual's POSIX driver, made to survive odd input and to notice when the terminal has gone."""

import codecs
import logging
import os
import select
import sys
from collections.abc import Callable
from typing import Any

from textual._xterm_parser import XTermParser

from gputop.tui import opening

assert sys.platform != "win32"
from textual.drivers.linux_driver import LinuxDriver  # noqa: E402

logger = logging.getLogger(__name__)

_ESCAPE_TICK_MS, _ESCAPE_TICKS = 30, 20


class TerminalDriver(LinuxDriver):
    on_hangup: Callable[[], None]

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._file = sys.__stdout__  # not stderr, which may be a log
        self._wake_in, self._wake_out = os.pipe()

    def write(self, data: str) -> None:
        if opening.entered and data == opening.ENTER_SCREEN:
            opening.entered = False
        else:
            super().write(data)

    def disable_input(self) -> None:
        if self._key_thread and self._key_thread.is_alive():
            os.write(self._wake_out, b"x")
        super().disable_input()

    def resume_application_mode(self) -> None:
        if self._key_thread and self._key_thread.is_alive():  # SIGSTOP can't be caught, so nothing was put away
            self.suspend_application_mode()
        super().resume_application_mode()

    def run_input_thread(self) -> None:
        """Unlike the original, it sleeps until there is input, and takes any byte."""
        poller, parser = select.poll(), XTermParser(False)
        decode = codecs.getincrementaldecoder("utf-8")("ignore").decode
        poller.register(self._wake_in, select.POLLIN)
        poller.register(1, 0)  # a hang-up is reported unasked, also where no SIGHUP comes
        if self.input_tty:
            poller.register(self.fileno, select.POLLIN)
        ticks = 0  # only time tells a lone Escape from the start of a sequence
        while True:
            ready = dict(poller.poll(_ESCAPE_TICK_MS if ticks else None))
            if any(flags & (select.POLLHUP | select.POLLERR | select.POLLNVAL) for flags in ready.values()):
                self.on_hangup()
                return
            if self._wake_in in ready:
                os.read(self._wake_in, 1)
                return
            ticks = _ESCAPE_TICKS if ready else ticks - 1
            try:
                messages = [*parser.tick(), *(parser.feed(text) if ready and (text := decode(self._read())) else ())]
            except Exception as error:  # such as a key code beyond Unicode
                logger.debug("terminal input: %r", error)
                messages, ticks = [], 0
            if not ticks:
                parser = XTermParser(False)  # or a paste whose end got lost would swallow every later key
            for message in messages:
                self.process_message(message)

    def _read(self) -> bytes:
        try:
            return os.read(self.fileno, 4096)
        except OSError:  # the hang-up shows in the next poll
            return b""
