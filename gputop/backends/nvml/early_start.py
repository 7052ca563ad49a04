"""Starts NVML and opens GPM's first window before anything heavy is imported.

The window must last 100 ms, about as long as the imports take, so a one-shot gets one of the two for free.
That is why this module calls the library without the binding, and imports nothing of gputop.
"""

import ctypes
import os
import sys
import threading
import time
from typing import NamedTuple

WSL_LIBRARY = "/usr/lib/wsl/lib/libnvidia-ml.so.1"
_WAIT_S = 0.03
_SUCCESS = 0


class Startup(NamedTuple):
    library: ctypes.CDLL
    status: int
    """What NVML's initialization returned."""


class Baseline(NamedTuple):
    """A GPM sample, with which a window begins."""

    sample: ctypes.c_void_p
    taken_at: float


_startup: Startup | None = None
_starting = threading.Lock()

gpu_count = ctypes.c_uint()
"""0 until known. A first sample that hangs may block the whole driver, so that nobody could count after it."""
baselines: dict[int, Baseline] = {}
"""By GPU index."""


def begin(uses_gpm: bool) -> None:
    """Begin on another thread, and wait a moment for it. A driver that is slow or hangs goes on in the background."""
    if sys.platform == "linux" and _starting.acquire(blocking=False):
        thread = threading.Thread(target=_run, args=[uses_gpm], daemon=True)
        thread.start()
        thread.join(_WAIT_S)


def wait_for_startup() -> Startup | None:
    """None where there was no early start, so that the binding has to start the library."""
    with _starting:
        return _startup


def load() -> ctypes.CDLL:
    # A Linux driver package inside WSL2 would shadow the only copy that works.
    return ctypes.CDLL(WSL_LIBRARY if os.path.exists(WSL_LIBRARY) else "libnvidia-ml.so.1")


def _run(uses_gpm: bool) -> None:
    try:
        startup = _start_library()
        if uses_gpm and startup.status == _SUCCESS:
            _take_baselines(startup.library)
    except (OSError, AttributeError):
        pass  # the binding meets the same trouble later, and reports it


def _start_library() -> Startup:
    global _startup
    try:
        library = load()
        _startup = Startup(library, library.nvmlInitWithFlags(0))
        return _startup
    finally:
        _starting.release()


def _take_baselines(library: ctypes.CDLL) -> None:
    if library.nvmlDeviceGetCount_v2(ctypes.byref(gpu_count)) != _SUCCESS:
        return
    for index in range(gpu_count.value):
        handle = ctypes.c_void_p()
        sample = ctypes.c_void_p()
        if (
            library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == _SUCCESS
            and library.nvmlGpmSampleAlloc(ctypes.byref(sample)) == _SUCCESS
            and library.nvmlGpmSampleGet(handle, sample) == _SUCCESS
        ):
            baselines[index] = Baseline(sample, time.monotonic())
