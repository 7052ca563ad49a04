"""What a backend provides, and the one place where readings are judged plausible and become a Gpu."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from msgspec.structs import replace

from gputop.model import Activity, Clocks, Ecc, Gpu, Memory, NvLink, Pcie, Power, Process, Temperature

logger = logging.getLogger(__name__)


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


_GROUPS: dict[str, Any] = {
    "activity": Activity, "memory": Memory, "clocks": Clocks, "power": Power,
    "temperature": Temperature, "pcie": Pcie, "nvlink": NvLink, "ecc": Ecc,
}  # fmt: skip
_SINGLES = ("util_pct", "memory_controller_pct", "fan_pct", "encoder_pct", "decoder_pct")
_PATHS = {
    group: [(field, f"{group}.{field}") for field in kind.__struct_fields__ if field != "unified"]
    for group, kind in _GROUPS.items()
}

# By the end of a path; the first match counts. Drivers report SUCCESS with values far outside these.
_PLAUSIBLE = {
    "fan_pct": (0, 200),  # of the noise limit, which a fan may pass
    "_pct": (0, 100),
    "_c": (1, 150),  # 0 is what a missing sensor reads
    "limit_w": (1, 5000),
    "_w": (0, 5000),
    "_max_mhz": (1, 50_000),
    "_mhz": (0, 50_000),
    "total_bytes": (1, 2**48),
    "_bytes": (0, 2**48),
    "pcie.rx_bytes_per_s": (0, 10**12),
    "pcie.tx_bytes_per_s": (0, 10**12),
    "_bytes_per_s": (0, 10**13),
    "generation": (1, 12),
    "width": (1, 32),
    "links": (0, 64),
    "links_up": (0, 64),
    "sm_count": (1, 10_000),
    "": (0, 2**32 - 2),
}


@cache
def _range_of(path: str) -> tuple[float, float]:
    return next(bounds for ending, bounds in _PLAUSIBLE.items() if path.endswith(ending))


def plausible(path: str, value: float) -> bool:
    low, high = _range_of(path)
    return low <= value <= high  # false for NaN


class Readings:
    """Values by dotted path. What is never set comes out as null and `unsupported`."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.reasons: dict[str, str] = {}

    def set(self, path: str, value: Any) -> None:
        """Give a value, or as a string the reason why there is none. A whole group may be given a reason."""
        if isinstance(value, str):
            self.reasons[path] = value
        elif isinstance(value, tuple) or plausible(path, value):
            self.values[path] = value
        else:
            logger.debug("%s: dropped the implausible value %s", path, value)
            self.reasons[path] = "invalid"

    def group(self, name: str, missing: dict[str, str]) -> Any:
        """Build one group, and note in `missing` what it lacks."""
        found, lacking = {}, {}
        for field, path in _PATHS[name]:
            if path in self.values:
                found[field] = self.values[path]
            else:
                lacking[path] = self.reasons.get(path) or self.reasons.get(name, "unsupported")
        reasons = set(lacking.values())
        missing.update({name: reasons.pop()} if not found and len(reasons) == 1 else lacking)
        return _GROUPS[name](**found)

    def build(self, identity: Gpu, processes: Sequence[Process] | str, unified: bool = False, **extra: Any) -> Gpu:
        """`processes` is the list, or the reason why there is none. `extra` sets other fields of the Gpu."""
        self.balance_memory(processes)
        missing = dict(identity.missing)
        fields = {name: self.group(name, missing) for name in _GROUPS}
        if unified:
            fields["memory"] = replace(fields["memory"], unified=True)
        for path in _SINGLES:
            fields[path] = self.values.get(path)
            if fields[path] is None:
                missing[path] = self.reasons.get(path, "unsupported")
        if isinstance(processes, str):
            missing["processes"] = processes
        else:
            fields["processes"] = tuple(processes)
        return replace(identity, missing=missing, **fields, **extra)

    def balance_memory(self, processes: Sequence[Process] | str) -> None:
        """Drop the figures that pass the total, and work out what no process accounts for."""
        total = self.values.get("memory.total_bytes")
        for path in ("memory.used_bytes", "memory.free_bytes", "memory.reserved_bytes"):
            if total and self.values.get(path, 0) > total:
                del self.values[path]
                self.reasons[path] = "invalid"
        if any(self.reasons.get(f"memory.{part}_bytes") == "invalid" for part in ("used", "total", "reserved")):
            self.values.pop("memory.free_bytes", None)  # drivers derive it from the figure that was wrong
            self.reasons["memory.free_bytes"] = "invalid"
        used, path = self.values.get("memory.used_bytes"), "memory.unattributed_bytes"
        if path in self.reasons:
            return
        if used is None:
            self.set(path, self.reasons.get("memory.used_bytes") or self.reasons.get("memory", "unsupported"))
        elif isinstance(processes, str):
            self.set(path, processes)
        elif unknown := next((process for process in processes if process.memory_bytes is None), None):
            self.set(path, unknown.missing.get("memory_bytes", "unsupported"))
        else:  # processes that share memory each count it, so their sum may pass the GPU's figure
            self.set(path, max(used - sum(process.memory_bytes or 0 for process in processes), 0))


def blank(gpu: Gpu, status: str, reason: str, age_s: float = 0.0) -> Gpu:
    """The entry of a GPU that gave no readings: who it is, and nothing that could pass for fresh."""
    names = {field: getattr(gpu, field) for field in ("name", "pci_bus_id", "driver_version")}
    unknown = [*_GROUPS, *_SINGLES, "processes", *(field for field, value in names.items() if value is None)]
    return Gpu(gpu.index, gpu.uuid, vendor=gpu.vendor, status=status, age_s=round(age_s, 1), events=gpu.events,
               missing=dict.fromkeys(unknown, reason), **names)  # fmt: skip
