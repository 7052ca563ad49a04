"""Finds the GPUs of this machine. Each backend is imported only when its turn comes, to keep start-up short."""

import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from gputop.backends.device import Device, WantedCounters
from gputop.call_thread import CallThread
from gputop.errors import SYSTEM_LOG, GputopError

_NO_GPU = (
    "There is no AMD or Intel GPU with a driver, and NVIDIA's driver library (NVML) was not found. Install the driver "
    "for your GPU; in a container, start it with GPUs (docker run --gpus all)."
)


class Discovery(NamedTuple):
    devices: list[Device]
    failures: list[GputopError]


class NvidiaTimeouts(NamedTuple):
    """For how long NVIDIA's driver may hold things up."""

    start_s: float
    """Its start-up may rightly be slow."""
    start_beside_others_s: float
    """Where other vendors' GPUs are waiting to be shown."""
    listing_s: float


def discover(counters: WantedCounters, timeouts: NvidiaTimeouts, on_nvidia_done: Callable[[], None]) -> Discovery:
    """All devices, NVIDIA's first and under nvidia-smi's indexes, and what went wrong on the way."""
    if sys.platform == "win32":
        from gputop.backends.windows import device as windows
        from gputop.backends.windows.counters import CounterReader

        reader = CounterReader()  # its counters open while NVML starts
        nvidia = _discover_nvidia(counters, timeouts, windows.has_other_vendors_gpus)
        on_nvidia_done()
        devices = windows.discover(reader, nvidia.devices)
        failures = [windows.with_windows_remedy(failure) for failure in nvidia.failures]
        has_nvidia_card = any(device.identity.vendor == "nvidia" for device in devices)
    else:
        from gputop.backends import drm

        cards = drm.cards()
        nvidia = _discover_nvidia(counters, timeouts, lambda: any(map(drm.is_supported_gpu, cards)))
        on_nvidia_done()
        devices = nvidia.devices + drm.discover(cards, first_index=len(nvidia.devices))
        failures = nvidia.failures
        has_nvidia_card = any(card.driver == "nvidia" for card in cards)

    lacks_nvml = any(failure.code == "library_missing" for failure in failures)
    if has_nvidia_card or not lacks_nvml:
        return Discovery(devices, failures)
    if devices:  # other vendors' GPUs don't need NVML
        return Discovery(devices, [])
    return Discovery([], [GputopError(_NO_GPU, "library_missing")])


def _discover_nvidia(
    counters: WantedCounters, timeouts: NvidiaTimeouts, has_other_gpus: Callable[[], bool]
) -> Discovery:
    started = threading.Event()
    thread = CallThread()
    listing = thread.submit(lambda: _list_nvidia(counters, started.set))
    thread.submit(started.set)  # in case the listing fails before it gets that far
    thread.retire()
    waited_s = min(timeouts.start_beside_others_s, timeouts.start_s)
    if not started.wait(waited_s) and not has_other_gpus():
        started.wait(timeouts.start_s - waited_s)
        waited_s = timeouts.start_s
    if not started.is_set():
        return Discovery([], [timed_out("The NVIDIA driver", f"did not start within {waited_s:g} s")])
    if not listing.wait(timeouts.listing_s):
        problem = f"started, but did not list its GPUs within {timeouts.listing_s:g} s"
        return Discovery([], [timed_out("The NVIDIA driver", problem)])
    return listing.result()


def timed_out(driver: str, problem: str) -> GputopError:
    remedy = f"If it is only slow, raise --driver-timeout. Else see {SYSTEM_LOG}; a reboot may be needed."
    return GputopError(f"{driver} {problem}. {remedy}", "driver_timeout")


def _list_nvidia(counters: WantedCounters, on_started: Callable[[], None]) -> Discovery:
    from gputop.backends.nvml import device

    try:
        return Discovery(device.discover(counters, on_started), [])
    except GputopError as error:
        return Discovery([], [error])
