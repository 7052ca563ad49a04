"""The sampler's process: it writes one snapshot at the start, then one for each byte on stdin, until stdin closes.

The counters need a window of 100 ms. It is opened first, and most imports stand inside the functions so that they run
while it is open.
"""

from __future__ import annotations

import gc
import json
import os
import sys
from queue import Empty, SimpleQueue

from gputop.backends.nvml import early_start
from gputop.ipc import parent

TYPE_CHECKING = False  # `typing` too can wait until the window is open
if TYPE_CHECKING:
    from typing import BinaryIO

    from gputop.sampler.config import SamplerConfig
    from gputop.sampler.sampler import Sampler


def main(config_json: str) -> None:
    """`config_json` is an object with the fields of a SamplerConfig."""
    gc.disable()  # start-up makes no garbage worth the search
    parent.ignore_signals()  # the profiler inherits that
    settings = json.loads(config_json)
    if sys.platform != "win32":
        os.setpgid(0, 0)  # Ctrl-Z is the parent's business too
        if settings["detached"] and os.fork():
            os._exit(0)
    output = parent.take_stdout()
    requests = parent.take_stdin()
    early_start.begin(uses_gpm=settings["counters"] in ("auto", "gpm"))

    from gputop.sampler.config import SamplerConfig
    from gputop.sampler.sampler import Sampler

    config = SamplerConfig(**settings)
    if config.debug:
        _log_to_stderr()
    sampler = Sampler(config)
    gc.freeze()
    gc.enable()
    _serve(sampler, config, requests, output)


def _log_to_stderr() -> None:
    import logging

    from gputop import debug

    debug.log_to(logging.StreamHandler(), "%(message)s")  # the parent adds the time


def _serve(sampler: Sampler, config: SamplerConfig, requests: SimpleQueue[bytes], output: BinaryIO) -> None:
    from gputop.codec import encode
    from gputop.sampler.config import WITH_ENERGY, WITH_POWER_SAMPLES
    from gputop.sampler.sampler import COLLECT_EVERY_S

    def next_request() -> bytes:
        while True:
            try:
                return requests.get(timeout=COLLECT_EVERY_S)
            except Empty:
                sampler.collect()

    energy, power_samples = config.energy, config.power_samples
    while True:
        snapshot = sampler.sample(energy, power_samples)
        output.write(encode(snapshot) + b"\n")
        output.flush()
        if not snapshot.gpus:
            os._exit(0)  # only a new process can load a driver anew
        (request,) = next_request()
        energy = bool(request & WITH_ENERGY)
        power_samples = bool(request & WITH_POWER_SAMPLES)
