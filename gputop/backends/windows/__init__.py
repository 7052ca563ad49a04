"""Any vendor's GPU on Windows, through the system's own counters, and what they add to NVML's readings."""

import ctypes
import os
import sys


def system_library(name: str) -> ctypes.CDLL:
    """By its full path, as NVML is loaded, so that no folder on the search path can stand in. Raises OSError."""
    if sys.platform == "win32":
        return ctypes.WinDLL(os.path.join(os.environ.get("WINDIR", "C:\\Windows"), "System32", name))
    raise OSError(f"{name} is part of Windows")
