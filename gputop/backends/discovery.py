"""Which GPUs this machine has."""

import sys
from collections.abc import Callable

from gputop.backends.base import Device
from gputop.errors import GputopError

Found = tuple[list[Device], list[GputopError]]

_NO_GPU = (
    "There is no AMD or Intel GPU with a driver, and NVIDIA's driver library (NVML) was not found. Install the driver "
    "for your GPU; in a container, start it with GPUs (docker run --gpus all)."
)


def discover(counters: bool, on_started: Callable[[], None]) -> Found:
    """All devices, NVIDIA's first and under nvidia-smi's indexes, and what went wrong on the way.

    `on_started` is called once the drivers' own start-up, which may rightly be slow, is over.
    """
    if sys.platform == "win32":
        from gputop.backends.windows import device as windows
        from gputop.backends.windows.monitor import Monitor

        monitor = Monitor()  # its counters open while NVML starts
        nvidia, failures = _nvidia(counters, on_started)
        devices = windows.discover(monitor, nvidia)
        failures = [windows.reworded(failure) for failure in failures]
        needs_nvml = any(device.identity.vendor == "nvidia" for device in devices)
    else:
        from gputop.backends import drm

        nvidia, failures = _nvidia(counters, on_started)
        cards = drm.cards()
        devices = [*nvidia, *drm.discover(cards, first_index=len(nvidia))]
        needs_nvml = any(card.driver == "nvidia" for card in cards)
    if failures and failures[0].code == "library_missing" and not needs_nvml:
        failures = [] if devices else [GputopError(_NO_GPU, "library_missing")]
    return devices, failures


def _nvidia(counters: bool, on_started: Callable[[], None]) -> Found:
    from gputop.backends.nvml import device

    try:
        return list(device.discover(counters, on_started)), []
    except GputopError as error:
        on_started()
        return [], [error]
