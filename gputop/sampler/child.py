"""The sampler's process: one snapshot at the start, then one for each byte on stdin, until stdin closes."""

import gc
import logging
import os
import sys
import threading
from queue import Empty, SimpleQueue
from types import SimpleNamespace

from gputop import debug
from gputop.sampler.config import SamplerConfig

TICK, TICK_WITH_ENERGY = b"t", b"e"


def main(*settings: float) -> None:
    config = SamplerConfig(*settings)  # type: ignore[arg-type]
    if config.debug:
        debug.log_to(logging.StreamHandler(), "%(message)s")  # the parent adds the time
    if sys.platform != "win32":
        os.setpgid(0, 0)  # Ctrl-C and Ctrl-Z are the parent's business
    output = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a driver prints stays out of the stream
    requests: SimpleQueue[bytes] = SimpleQueue()
    gc.disable()  # start-up makes no garbage worth the search

    # On Windows a library that looks at stdin as it loads would wait behind the pending read, so stdin is moved away.
    threading.Thread(target=_listen, args=[os.dup(0), requests], daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    from gputop.backends.nvml import head_start

    head_start.take(config.counters)
    _skip_unused_imports()

    from gputop.model import encode
    from gputop.sampler.sampler import COLLECT_EVERY_S, Sampler

    sampler = Sampler(config)
    gc.freeze()
    gc.enable()
    request = TICK_WITH_ENERGY if config.energy else TICK
    while True:
        snapshot = sampler.sample(energy=request == TICK_WITH_ENERGY)
        output.write(encode(snapshot) + b"\n")
        output.flush()
        if not snapshot.gpus:
            os._exit(0)  # only a new process can load a driver anew
        while True:
            try:
                request = requests.get(timeout=COLLECT_EVERY_S)
                break
            except Empty:
                sampler.collect()


def _skip_unused_imports() -> None:
    """msgspec and pynvml would each spend 15 ms on a module that nothing here needs."""
    sys.modules["typing_extensions"] = None  # type: ignore[assignment]
    if sys.platform == "linux":
        sys.modules["ctypes.util"] = SimpleNamespace(find_library=lambda name: None)  # type: ignore[assignment]


def _listen(pipe: int, requests: SimpleQueue[bytes]) -> None:
    try:
        while request := os.read(pipe, 1):
            requests.put(request)
    finally:
        os._exit(0)  # without the usual clean-up, which could wait for a hung driver
