"""Advisory locks among all users of a machine. The system frees one however its holder ends, and no file is left."""

import errno
import sys
from contextlib import AbstractContextManager, ExitStack

from gputop.errors import GputopError


def claim(name: str) -> AbstractContextManager[object] | None:
    """Held from now until the result is exited; None if somebody else has it."""
    held = ExitStack()
    try:
        if _take(f"gputop-pick-{name}", held):
            return held
    except OSError as error:
        raise GputopError(f"can't lock {name}: {error.strerror}", "lock_failed") from None
    held.close()
    return None


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _ACCESS_DENIED, _ALREADY_EXISTS = 5, 183

    def _take(name: str, held: ExitStack) -> bool:
        kernel = ctypes.WinDLL("kernel32", use_last_error=True)
        kernel.CreateMutexW.restype = wintypes.HANDLE
        ctypes.set_last_error(0)
        handle, error = kernel.CreateMutexW(None, False, f"Global\\{name}"), ctypes.get_last_error()
        if handle:
            held.callback(kernel.CloseHandle, wintypes.HANDLE(handle))
        elif error != _ACCESS_DENIED:  # which is what another user's gives
            raise ctypes.WinError(error)
        return bool(handle) and error != _ALREADY_EXISTS

else:
    import socket

    def _take(name: str, held: ExitStack) -> bool:
        try:
            held.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0{name}")  # an abstract address has one owner
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
            return False
        return True
