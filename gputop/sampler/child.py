"""The sampler's process: it writes one snapshot at the start, then one for each byte on stdin, until stdin closes.

The counters need a window of 100 ms. It is opened first, and most imports stand inside the functions so that they run
while it is open.
"""

from __future__ import annotations

import gc
import json
import os
import sys
import threading
from queue import Empty, SimpleQueue

from gputop.backends.nvml import head_start

TYPE_CHECKING = False  # `typing` too can wait until the window is open
if TYPE_CHECKING:
    from typing import BinaryIO

    from gputop.sampler.config import SamplerConfig
    from gputop.sampler.sampler import Sampler

_STDIN = 0
_STDOUT = 1
_STDERR = 2


def main(config_json: str) -> None:
    """`config_json` is an object with the fields of a SamplerConfig."""
    gc.disable()  # start-up makes no garbage worth the search
    if sys.platform != "win32":
        os.setpgid(0, 0)  # Ctrl-C and Ctrl-Z are the parent's business
    output = _take_stdout()
    requests = _take_stdin()
    settings = json.loads(config_json)
    head_start.take(settings["counters"])

    from gputop.sampler.config import SamplerConfig
    from gputop.sampler.sampler import Sampler

    config = SamplerConfig(**settings)
    if config.debug:
        _log_to_stderr()
    sampler = Sampler(config)
    gc.freeze()
    gc.enable()
    _serve(sampler, config, requests, output)


def _take_stdout() -> BinaryIO:
    """The stream to the parent. Whatever a driver prints goes to stderr from now on, and stays out of it."""
    output = os.fdopen(os.dup(_STDOUT), "wb")
    os.dup2(_STDERR, _STDOUT)
    return output


def _take_stdin() -> SimpleQueue[bytes]:
    """The parent's requests, as they arrive."""
    requests: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_listen, args=[os.dup(_STDIN), requests], daemon=True).start()
    # On Windows a library that looks at stdin as it loads would wait behind the pending read, so stdin is moved away.
    os.dup2(os.open(os.devnull, os.O_RDONLY), _STDIN)
    return requests


def _listen(pipe: int, requests: SimpleQueue[bytes]) -> None:
    """The pipe closes however the parent ends, also when it is killed, and this process ends with it."""
    try:
        while request := os.read(pipe, 1):
            requests.put(request)
    finally:
        os._exit(0)  # without the usual clean-up, which could wait for a hung driver


def _log_to_stderr() -> None:
    import logging

    from gputop import debug

    debug.log_to(logging.StreamHandler(), "%(message)s")  # the parent adds the time


def _serve(sampler: Sampler, config: SamplerConfig, requests: SimpleQueue[bytes], output: BinaryIO) -> None:
    from gputop.model import encode
    from gputop.sampler.config import TICK_WITH_ENERGY
    from gputop.sampler.sampler import COLLECT_EVERY_S

    def next_request() -> bytes:
        while True:
            try:
                return requests.get(timeout=COLLECT_EVERY_S)
            except Empty:
                sampler.collect()

    energy = config.energy
    while True:
        snapshot = sampler.sample(energy)
        output.write(encode(snapshot) + b"\n")
        output.flush()
        if not snapshot.gpus:
            os._exit(0)  # only a new process can load a driver anew
        energy = next_request() == TICK_WITH_ENERGY
