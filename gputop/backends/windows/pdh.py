"""The GPU performance counters, which Task Manager reads too."""

import ctypes
import logging
import re
import struct
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_void_p
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

from gputop.backends.windows import system_library

logger = logging.getLogger(__name__)

_DOUBLE, _LARGE, _NO_CAP = 0x200, 0x400, 0x8000
_MORE_DATA, _NO_INSTANCE, _NO_DATA = 0x800007D2, 0x800007D1, 0x800007D5
_REASONS = {0xC0000BB8: "unsupported", 0xC0000BB9: "unsupported", 0xC0000BDB: "denied", 5: "denied"}
_MAX_LOAD, _MAX_BYTES = 1000, 2**48  # a load a little over 100 is timing; far over, a counter that wrapped
_PATHS = {
    "load": r"\GPU Engine(*)\Utilization Percentage",
    "process_dedicated": r"\GPU Process Memory(*)\Dedicated Usage",
    "process_shared": r"\GPU Process Memory(*)\Shared Usage",
    "dedicated": r"\GPU Adapter Memory(*)\Dedicated Usage",
    "shared": r"\GPU Adapter Memory(*)\Shared Usage",
}
# PDH_FMT_COUNTERVALUE_ITEM_W: a pointer to the name, padded to 8 bytes, then the status and the value.
_NAME = "Q" if ctypes.sizeof(c_void_p) == 8 else "I4x"
_LOAD_ITEM, _BYTES_ITEM = struct.Struct(f"={_NAME}I4xd"), struct.Struct(f"={_NAME}I4xq")
_INSTANCE = re.compile(
    r"(?:pid_(\d{1,10})_)?luid_0x([0-9a-f]+)_0x([0-9a-f]+)_phys_(\d+)(?:_eng_(\d+)_engtype_(.*?))?(?:#\d+)?"
)


class Instance(NamedTuple):
    luid: int
    pid: int
    """0 for the adapter as a whole."""
    engine: tuple[str, str]
    """The chip within a linked adapter, and the engine's number."""
    engine_type: str


@dataclass
class Sample:
    """By counter, then by adapter, each instance's value: None where it is new or impossible."""

    values: dict[str, dict[int, list[tuple[Instance, float | None]]]] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @classmethod
    def failed(cls, reason: str) -> "Sample":
        return cls(reasons=dict.fromkeys(_PATHS, reason))

    def of(self, counter: str, luid: int) -> list[tuple[Instance, float | None]] | str:
        return self.reasons.get(counter) or self.values[counter].get(luid, [])


class Query:
    """All instances of all counters. Loads need two collections, so it makes the first one at once."""

    def __init__(self) -> None:
        self._handle = c_void_p()
        self._counters: dict[str, c_void_p] = {}
        self._reasons: dict[str, str] = {}
        try:
            self._library = system_library("pdh.dll")
            status = self._call("PdhOpenQueryW", None, None, byref(self._handle))
        except (OSError, AttributeError) as error:
            logger.debug("pdh.dll: %r", error)
            self._reasons = dict.fromkeys(_PATHS, "unsupported")
            return
        for name, path in _PATHS.items():
            counter = c_void_p()
            # The English call works whatever the language of Windows.
            if failure := status or self._call("PdhAddEnglishCounterW", self._handle, path, None, byref(counter)):
                self._reasons[name] = _reason(path, failure)
            else:
                self._counters[name] = counter
        if self._counters:
            self._call("PdhCollectQueryData", self._handle)

    def _call(self, function: str, *arguments: object) -> int:
        return int(getattr(self._library, function)(*arguments)) & 0xFFFFFFFF

    def close(self) -> None:
        if self._handle:
            self._call("PdhCloseQuery", self._handle)

    def collect(self) -> Sample:
        sample = Sample(reasons=dict(self._reasons))
        failure = self._call("PdhCollectQueryData", self._handle) if self._counters else 0
        for name, counter in self._counters.items():
            by_adapter = sample.values[name] = {}
            status, items = (failure, []) if failure else self._items(counter, is_load=name == "load")
            if status not in (0, _NO_INSTANCE, _NO_DATA):
                sample.reasons[name] = _reason(_PATHS[name], status)
            for instance, value in items:
                by_adapter.setdefault(instance.luid, []).append((instance, value))
        return sample

    def _items(self, counter: c_void_p, is_load: bool) -> tuple[int, list[tuple[Instance, float | None]]]:
        form, layout = (_DOUBLE | _NO_CAP, _LOAD_ITEM) if is_load else (_LARGE, _BYTES_ITEM)
        for _ in range(3):
            # Always from 0: the size that comes back for a buffer too small is not reliable.
            size, count = c_uint32(), c_uint32()
            asking = ("PdhGetFormattedCounterArrayW", counter, form, byref(size), byref(count))
            if (status := self._call(*asking, None)) != _MORE_DATA:
                break
            buffer = ctypes.create_string_buffer(size.value)
            if not (status := self._call(*asking, buffer)):
                items = layout.iter_unpack(memoryview(buffer)[: count.value * layout.size])
                return 0, list(_parsed(items, _MAX_LOAD if is_load else _MAX_BYTES))
            if status != _MORE_DATA:
                break
        return status, []


def _parsed(items: Iterator[tuple[int, int, float]], most: int) -> Iterator[tuple[Instance, float | None]]:
    for name, status, value in items:
        if name and (instance := parse_instance(ctypes.wstring_at(name))):
            yield instance, value if status in (0, 1) and 0 <= value <= most else None


@lru_cache(maxsize=8192)
def parse_instance(name: str) -> Instance | None:
    if not (found := _INSTANCE.fullmatch(name.lower())):
        return None
    pid, high, low, chip, engine, kind = found.groups("")
    return Instance(int(high, 16) << 32 | int(low, 16), int(pid or 0), (chip, engine), kind)


def _reason(path: str, status: int) -> str:
    logger.debug("%s: PDH status %#x", path, status)
    return _REASONS.get(status, "error")
