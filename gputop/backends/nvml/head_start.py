"""Starts NVML and opens the counters' first window before anything heavy is imported.

The window must last 100 ms, about as long as the imports take, so a one-shot gets one of the two for free.
"""

import ctypes
import os
import sys
import threading
import time

WSL_LIBRARY = "/usr/lib/wsl/lib/libnvidia-ml.so.1"
_PATIENCE_S = 0.03

_outcome: list[tuple[ctypes.CDLL, int]] = []
_starting = threading.Lock()
count = ctypes.c_uint()
"""Once known. A first sample that hangs may block the whole driver, so that nobody could count after it."""
baselines: dict[int, tuple[ctypes.c_void_p, float]] = {}
"""By GPU index: a sample of the counters, and when it was taken."""


def take(counters: bool) -> None:
    if sys.platform == "linux" and _starting.acquire(blocking=False):
        thread = threading.Thread(target=_run, args=[counters], daemon=True)
        thread.start()
        thread.join(_PATIENCE_S)


def outcome() -> tuple[ctypes.CDLL, int] | None:
    """The library and what its start-up returned; None where the binding has to start it."""
    with _starting:
        return _outcome[0] if _outcome else None


def load() -> ctypes.CDLL:
    # A Linux driver package inside WSL2 would shadow the only copy that works.
    return ctypes.CDLL(WSL_LIBRARY if os.path.exists(WSL_LIBRARY) else "libnvidia-ml.so.1")


def _run(counters: bool) -> None:
    try:
        try:
            library = load()
            _outcome.append((library, library.nvmlInitWithFlags(0)))
        finally:
            _starting.release()
        if counters and not _outcome[0][1] and not library.nvmlDeviceGetCount_v2(ctypes.byref(count)):
            for index in range(min(count.value, 64)):
                _sample(library, index)
    except (OSError, AttributeError):
        pass  # the usual way meets the same trouble, and reports it


def _sample(library: ctypes.CDLL, index: int) -> None:
    handle, sample = ctypes.c_void_p(), ctypes.c_void_p()
    if library.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)):
        return
    if not library.nvmlGpmSampleAlloc(ctypes.byref(sample)) and not library.nvmlGpmSampleGet(handle, sample):
        baselines[index] = (sample, time.monotonic())
