"""Which GPUs this machine has."""

from collections.abc import Callable

from gputop.backends.base import Device
from gputop.errors import GputopError


def discover(counters: bool, on_started: Callable[[], None]) -> tuple[list[Device], list[GputopError]]:
    """All devices, NVIDIA's first and under nvidia-smi's indexes, and what went wrong on the way.

    `on_started` is called once the drivers' own start-up, which may rightly be slow, is over.
    """
    from gputop.backends.nvml import device

    try:
        return list(device.discover(counters, on_started)), []
    except GputopError as error:
        return [], [error]
