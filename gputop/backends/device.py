"""What a backend provides for each GPU, and the entry of a GPU that gave no readings."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputop.backends.readings import MEASURED_FIELDS
from gputop.model import Error, Gpu, GpuWarning, PowerSample, Unknown

ASLEEP_STATES = ("suspended", "suspending")
"""Of a PCI device's `power/runtime_status` on Linux."""


class WantedCounters(NamedTuple):
    source: str = "auto"
    """One of `COUNTER_SOURCES`."""
    interval_s: float = 1.0
    gpus: Sequence[str] = ()
    """The words of `--gpu`. The profiler leaves the other GPUs' counters to whoever wants them."""


class Device(ABC):
    """One GPU. Its methods may block for ever: the sampler calls them on the device's own thread, one at a time."""

    identity: Gpu
    """Index, UUID, name, vendor, address and driver, as far as they are known yet."""

    rested_s: float | None = None
    """How long before the first reading it last worked, where the driver remembers."""

    def prepare(self) -> Iterable[int]:
        """Take the baselines for rates, shortly before the first `read`. Returns the PIDs seen on the way."""
        return ()

    def settle(self) -> None:  # noqa: B027 - most devices have nothing slow to learn
        """Called after `prepare`, while the first window passes anyway: the time to ask for constants."""

    def collect(self) -> None:  # noqa: B027 - most devices have nothing that runs out
        """Called every few seconds of a long interval, to save what the driver would forget."""

    @abstractmethod
    def read(self) -> Gpu:
        """The readings since the last call. Processes carry what the driver knows; the sampler adds the rest."""

    def read_energy(self) -> float | None:
        """The running total in joules."""
        return None

    def read_power_samples(self) -> Sequence[PowerSample]:
        """The draw of the last few seconds, oldest first, where the driver samples it many times a second."""
        return ()

    # The sampler's own thread calls these two, so they never call a driver.

    def wait_for_counters(self, seconds: float) -> None:  # noqa: B027 - only the profiler is slow to start
        """Return once its counters run or have failed, or after this long."""

    def counters_error(self) -> Error | None:
        """Why it has no counters, if they were asked for and something can be done about it."""
        return None


def made_up_uuid(vendor: str, place: int | str = "") -> str:
    """For a GPU whose driver tells none. `place` is its PCI address, or else its index."""
    return f"GPU-{vendor}-{place}"


def blank(gpu: Gpu, status: str, reason: Unknown, age_s: float = 0.0) -> Gpu:
    """The entry of a GPU that gave no readings: which GPU it is, and nothing that could pass for fresh."""
    unknown_names = [field for field in ("name", "pci_bus_id", "driver_version") if getattr(gpu, field) is None]
    return Gpu(
        gpu.index,
        gpu.uuid,
        name=gpu.name,
        vendor=gpu.vendor,
        pci_bus_id=gpu.pci_bus_id,
        driver_version=gpu.driver_version,
        status=status,
        age_s=round(age_s, 1),
        events=gpu.events,
        missing=dict.fromkeys([*MEASURED_FIELDS, "processes", *unknown_names], reason.value),
    )


def lost(gpu: Gpu, explanation: str, reason: Unknown = Unknown.ERROR) -> Gpu:
    """The entry of a GPU that has stopped answering, or is no longer there."""
    return replace(blank(gpu, "lost", reason), warnings=(GpuWarning("gpu_lost", explanation),))
