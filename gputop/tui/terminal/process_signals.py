"""How the screen ends when it is sent a signal, or when its terminal has gone."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

_STDOUT = 1
_HUNG_UP = 129  # as a shell reports SIGHUP


def end_on_signals(end: Callable[[], object], leave_at_once: Callable[[], None]) -> None:
    """`end` restores the terminal. A signal that is ignored, as SIGHUP is under nohup, stays so."""
    if sys.platform == "win32":
        return

    def leave_if_in_background(*_: object) -> None:
        """For `kill %1` after Ctrl-Z: restoring the terminal from there would only stop the process again."""
        with suppress(OSError):
            if os.tcgetpgrp(_STDOUT) != os.getpgrp():
                leave_at_once()

    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, end)
    signal.signal(signal.SIGTERM, leave_if_in_background)  # the event loop still hears of it


def exit_without_terminal() -> NoReturn:
    """There is no terminal left to restore, and writing to it could block."""
    os._exit(_HUNG_UP)
