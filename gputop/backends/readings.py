"""Checks a driver's values against the catalog, and builds a Gpu, a MIG slice or a Process from them."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS, SLICE_READINGS
from gputop.model import Gpu, MigSlice, Process, Unknown

logger = logging.getLogger(__name__)

Number = TypeVar("Number", int, float)

_CATALOG = {path: reading for path, reading in (GPU_READINGS | SLICE_READINGS).items() if not reading.from_history}

# A card passes its highest power limit for moments, but never by this much. The limit in force may have been lowered.
_PEAK_OF_HIGHEST_LIMIT = 2
_PEAK_OF_LIMIT_IN_FORCE = 3
_WORKING_PCT = 20
_NEVER_0_AT_WORK = ("power.draw_w", "clocks.memory_mhz")
_OF_OWN_MEMORY = ("memory_controller_pct", "activity.dram_pct", "activity.dram_bytes_per_s")


class _Group(NamedTuple):
    """A struct of readings within a Gpu or a slice, such as `memory`."""

    name: str
    struct: type[Struct]
    path_by_field: dict[str, str]


def _groups_of(empty: Struct) -> list[_Group]:
    """A field is a group if its default value is a struct and the catalog has readings in it."""
    groups = []
    for name in empty.__struct_fields__:
        default = getattr(empty, name)
        if not isinstance(default, Struct):
            continue
        paths = {field: f"{name}.{field}" for field in default.__struct_fields__}
        cataloged = {field: path for field, path in paths.items() if path in _CATALOG}
        if cataloged:
            groups.append(_Group(name, type(default), cataloged))
    return groups


_GPU_GROUPS = _groups_of(Gpu(0, ""))
_GPU_UNGROUPED = [name for name in Gpu.__struct_fields__ if name in _CATALOG]
_SLICE_GROUPS = _groups_of(MigSlice(0, ""))
_SLICE_UNGROUPED = [name for name in MigSlice.__struct_fields__ if name in _CATALOG]

MEASURED_FIELDS = [group.name for group in _GPU_GROUPS] + _GPU_UNGROUPED
"""The fields of a Gpu that hold a reading or a group of readings."""


class Readings:
    """One tick's values of a GPU or a MIG slice, by dotted path. What is never set comes out as `unsupported`."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.reasons: dict[str, Unknown] = {}
        self.highest_power_limit_w: float | Unknown = Unknown.UNSUPPORTED
        """The most that the limit can be set to. It serves only to check the draw."""

    def set(self, path: str, value: object) -> None:
        """Give a value, or an Unknown, which may be for a whole group and never displaces an earlier value."""
        if isinstance(value, Unknown):
            self.reasons[path] = value
        elif _CATALOG[path].is_plausible(value):
            self.values[path] = value
        else:
            logger.debug("%s: dropped the implausible value %s", path, value)
            self.reasons[path] = Unknown.INVALID

    def get(self, path: str) -> Any:
        """The value that was set, or else the Unknown that says why there is none."""
        return self.values.get(path, self.reasons.get(path, Unknown.UNSUPPORTED))

    def set_memory(self, used_bytes: float | Unknown, total_bytes: float | Unknown) -> None:
        """For a driver that tells these two, and leaves the free memory to be worked out."""
        self.set("memory.used_bytes", used_bytes)
        self.set("memory.total_bytes", total_bytes)
        if isinstance(used_bytes, Unknown):
            self.set("memory.free_bytes", used_bytes)
        elif isinstance(total_bytes, Unknown):
            self.set("memory.free_bytes", total_bytes)
        else:
            self.set("memory.free_bytes", total_bytes - used_bytes)

    def build(self, identity: Gpu, processes: Sequence[Process] | Unknown, unified: bool = False, **extra: Any) -> Gpu:
        """`unified` says that the GPU has no memory of its own. `extra` sets other fields of the Gpu."""
        self._drop_impossible_power()
        self._drop_zeros_that_mean_nothing(unified)
        if not unified and not isinstance(processes, Unknown):
            processes = [_within_memory(process, self.values.get("memory.total_bytes")) for process in processes]
        self._balance_memory(processes)
        missing = dict(identity.missing)
        fields = self._build_groups(_GPU_GROUPS, missing) | self._build_ungrouped(_GPU_UNGROUPED, missing)
        if unified:
            fields["memory"] = replace(fields["memory"], unified=True)
        if isinstance(processes, Unknown):
            missing["processes"] = processes.value
        else:
            fields["processes"] = tuple(processes)
        return replace(identity, missing=missing, **fields, **extra)

    def build_slice(self, identity: MigSlice) -> MigSlice:
        self._balance_memory(Unknown.UNSUPPORTED)  # a slice's processes stand in its GPU's list
        missing = dict(identity.missing)
        fields = self._build_ungrouped(_SLICE_UNGROUPED, missing) | self._build_groups(_SLICE_GROUPS, missing)
        return replace(identity, missing=missing, **fields)

    def _build_ungrouped(self, names: list[str], missing: dict[str, str]) -> dict[str, Any]:
        """The values by field. The reasons for the others go into `missing`."""
        fields = {}
        for name in names:
            if name in self.values:
                fields[name] = self.values[name]
            else:
                missing[name] = self.reasons.get(name, Unknown.UNSUPPORTED).value
        return fields

    def _build_groups(self, groups: list[_Group], missing: dict[str, str]) -> dict[str, Any]:
        return {group.name: self._build_group(group, missing) for group in groups}

    def _build_group(self, group: _Group, missing: dict[str, str]) -> Struct:
        """The reasons for what it lacks go into `missing`: as one entry, if it lacks everything for one reason."""
        group_reason = self.reasons.get(group.name, Unknown.UNSUPPORTED)
        found = {}
        lacking = {}
        for field, path in group.path_by_field.items():
            if path in self.values:
                found[field] = self.values[path]
            else:
                lacking[path] = self.reasons.get(path, group_reason).value
        reasons = set(lacking.values())
        if not found and len(reasons) == 1:
            missing[group.name] = reasons.pop()
        else:
            missing.update(lacking)
        return group.struct(**found)

    def _drop_impossible_power(self) -> None:
        limit_w = self.values.get("power.limit_w", 0)
        if isinstance(self.highest_power_limit_w, Unknown) or self.highest_power_limit_w < 1:
            most_w = limit_w * _PEAK_OF_LIMIT_IN_FORCE
        else:
            most_w = self.highest_power_limit_w * _PEAK_OF_HIGHEST_LIMIT
        if 0 < most_w < self.values.get("power.draw_w", 0):
            self._drop("power.draw_w", Unknown.INVALID)

    def _drop_zeros_that_mean_nothing(self, unified: bool) -> None:
        """Some drivers answer 0 for a sensor that the GPU doesn't have."""
        doubtful = list(_OF_OWN_MEMORY) if unified else []
        if self.values.get("util_pct", 0) >= _WORKING_PCT:
            doubtful += _NEVER_0_AT_WORK
        for path in doubtful:
            if self.values.get(path) == 0:
                self._drop(path, Unknown.UNSUPPORTED)

    def _balance_memory(self, processes: Sequence[Process] | Unknown) -> None:
        """Drop the figures that can't be true, and work out what no process accounts for."""
        total = self.values.get("memory.total_bytes")
        for path in ("memory.used_bytes", "memory.free_bytes", "memory.reserved_bytes"):
            if total and self.values.get(path, 0) > total:
                self._drop(path, Unknown.INVALID)
        # Drivers derive the free memory from these, so it is wrong when one of them is.
        for path in ("memory.used_bytes", "memory.total_bytes", "memory.reserved_bytes"):
            if self.reasons.get(path) is Unknown.INVALID:
                self._drop("memory.free_bytes", Unknown.INVALID)
        if "memory.unattributed_bytes" not in self.reasons:
            self.set("memory.unattributed_bytes", self._unattributed_bytes(processes))

    def _drop(self, path: str, reason: Unknown) -> None:
        if (value := self.values.pop(path, None)) is not None and reason is Unknown.INVALID:
            logger.debug("%s: dropped %s, which doesn't fit the other readings", path, value)
        self.reasons[path] = reason

    def _unattributed_bytes(self, processes: Sequence[Process] | Unknown) -> int | Unknown:
        used: int | None = self.values.get("memory.used_bytes")
        if used is None:
            return self.reasons.get("memory.used_bytes") or self.reasons.get("memory", Unknown.UNSUPPORTED)
        if isinstance(processes, Unknown):
            return processes
        attributed = 0
        for process in processes:
            if process.memory_bytes is None:
                return Unknown(process.missing.get("memory_bytes", Unknown.UNSUPPORTED))
            attributed += process.memory_bytes
        # Processes that share memory each count it, so their sum may pass the GPU's figure.
        return max(used - attributed, 0)


class KeptReadings:
    """Readings that seldom change, and so are taken anew only every `keep_s`."""

    def __init__(self, read: Callable[[Readings], None], keep_s: float) -> None:
        self._read = read
        self._keep_s = keep_s
        self._latest = Readings()
        self._read_at = -math.inf

    def expire(self) -> None:
        self._read_at = -math.inf

    def add_to(self, readings: Readings) -> None:
        if time.monotonic() - self._read_at >= self._keep_s:
            self._read_at = time.monotonic()
            self._latest = Readings()
            self._read(self._latest)
        readings.values.update(self._latest.values)
        readings.reasons.update(self._latest.reasons)


def _within_memory(process: Process, total_bytes: int | None) -> Process:
    """The process, without a figure for its memory that is more than the GPU has."""
    if total_bytes is None or (process.memory_bytes or 0) <= total_bytes:
        return process
    return replace(process, memory_bytes=None, missing=process.missing | {"memory_bytes": Unknown.INVALID.value})


def build_process(
    pid: int, kinds: tuple[str, ...], values: Mapping[str, float | Unknown], mig_index: int | None = None
) -> Process:
    """`values` has the driver's readings of the process, by field."""
    known: dict[str, Any] = {}
    missing = {}
    for field, value in values.items():
        if isinstance(value, Unknown):
            missing[field] = value.value
        elif PROCESS_READINGS[field].is_plausible(value):
            known[field] = value
        else:
            missing[field] = Unknown.INVALID.value
    return Process(pid, kinds=kinds, mig_index=mig_index, missing=missing, **known)


def sum_of(first: Number | Unknown, second: Number | Unknown) -> Number | Unknown:
    if isinstance(first, Unknown):
        return first
    return second if isinstance(second, Unknown) else first + second
