"""Who is on a GPU, and the driver's estimate of each one's share."""

import ctypes
import struct
import time
from collections import deque
from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

from gputop.backends.base import plausible
from gputop.backends.nvml.library import INSUFFICIENT_SIZE, NOT_FOUND, Asker, nv, raw

_LISTS = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}
_RECORDS = {"_v3": struct.Struct("=I4xQ8x"), "_v2": struct.Struct("=I4xQ8x"), "": struct.Struct("=I4xQ")}
_SHARE = struct.Struct("=I4xQI12x")
_WIDEST_RECORD = 32  # early 535 drivers write longer records than they should
_NOT_AVAILABLE = 2**64 - 1
_MAX_RECORDS = 2**17
SHARE_EVERY_S = 2.9  # each call costs milliseconds; just under 3 so that it falls on every third tick
_SHARE_POLLS = 2
_BUSY_PCT = 20


class Listing(NamedTuple):
    kinds: dict[int, tuple[str, ...]]
    memory: dict[int, int | str]
    incomplete: str | None
    """Why some processes may be missing."""


class _Records:
    """A buffer that grows to what the driver has to say, so that one call is usually enough."""

    def __init__(self) -> None:
        self._room = 0
        self._grow(128)

    def _grow(self, room: int) -> None:
        self._room, self.buffer = room, ctypes.create_string_buffer(room * _WIDEST_RECORD)

    def fetch(self, call: Any, layout: struct.Struct) -> list[tuple[Any, ...]]:
        for _ in range(4):
            count = ctypes.c_uint(self._room)
            code = call(ctypes.byref(count), self.buffer)
            if code == NOT_FOUND:
                return []
            if not code:
                return list(layout.iter_unpack(memoryview(self.buffer)[: min(count.value, self._room) * layout.size]))
            if self._room < count.value <= _MAX_RECORDS:
                self._grow(count.value * 2)
        raise nv.NVMLError(INSUFFICIENT_SIZE)


class Lister:
    def __init__(self, ask: Asker) -> None:
        self._ask, self._records = ask, _Records()

    def _fetch(self, handle: object, name: str, version: str) -> list[tuple[Any, ...]]:
        call = partial(raw, f"nvmlDeviceGet{name}RunningProcesses{version}", handle, allow=(INSUFFICIENT_SIZE,))
        return self._records.fetch(call, _RECORDS[version])

    def read(self, handle: object) -> Listing | str:
        """The three lists as one, or the reason why there is none."""
        kinds: dict[int, tuple[str, ...]] = {}
        memory: dict[int, int | str] = {}
        failures = {}
        for kind, name in _LISTS.items():
            records = self._ask.first(f"{kind} list", *(partial(self._fetch, handle, name, v) for v in _RECORDS))
            if isinstance(records, str):
                if kind == "compute" or records != "unsupported":
                    failures[kind] = records
                continue
            for pid, used in records:
                if not 0 < pid < 2**31:
                    failures[kind] = "invalid"
                    continue
                if kind not in kinds.setdefault(pid, ()):
                    kinds[pid] += (kind,)
                if isinstance(memory.get(pid, ""), str):  # each list repeats the same figure
                    unknown = "unsupported" if used == _NOT_AVAILABLE else "invalid"
                    memory[pid] = used if plausible("memory_bytes", used) else unknown
        if not kinds and "compute" in failures:
            return failures["compute"]
        return Listing(kinds, memory, next(iter(failures.values()), None))


class Shares:
    """The driver credits each 200 ms to a single process, so a share needs several seconds to mean anything."""

    def __init__(self, ask: Asker) -> None:
        self._ask, self._records = ask, _Records()
        self._polls: dict[int, deque[float]] = {}
        self._polled_at = -SHARE_EVERY_S
        self._worked = True
        self._reason = "warming_up"
        self._garbled: set[int] = set()

    def _fetch(self, handle: object, seconds: float) -> list[tuple[Any, ...]]:
        since = ctypes.c_ulonglong(int((time.time() - seconds) * 1e6))
        allow = (INSUFFICIENT_SIZE, NOT_FOUND)  # NOT_FOUND: nobody ran
        return self._records.fetch(
            lambda count, buffer: raw("nvmlDeviceGetProcessUtilization", handle, buffer, count, since, allow=allow),
            _SHARE,
        )

    def update(self, handle: object, pids: Collection[int], gpu_pct: float | None) -> None:
        now = time.monotonic()
        self._worked |= gpu_pct != 0
        if not pids:
            self._polls.clear()
        if not pids or now - self._polled_at < SHARE_EVERY_S:
            return
        seconds = min(now - self._polled_at, 10) if self._polls else 2
        # A GPU that stood still needs no asking, once the call is known to work.
        skip = self._polls and not self._worked
        samples = [] if skip else self._ask("process shares", lambda: self._fetch(handle, seconds))
        self._polled_at, self._worked = now, False
        if not samples and (gpu_pct or 0) >= _BUSY_PCT:  # somebody worked, so 0 for everybody would be false
            samples = "warming_up"
        if isinstance(samples, str):
            self._polls, self._reason = {}, samples
            return
        seen: dict[int, list[int]] = {}
        for pid, _, share in samples:
            seen.setdefault(pid, []).append(share)
        self._reason, self._garbled = "warming_up", {pid for pid, shares in seen.items() if max(shares) > 100}
        kept = {} if skip else self._polls
        self._polls = {pid: kept.get(pid) or deque(maxlen=_SHARE_POLLS) for pid in pids if pid not in self._garbled}
        for pid, polls in self._polls.items():
            polls.append(sum(seen[pid]) / len(seen[pid]) if pid in seen else 0.0)

    def of(self, pid: int) -> float | str:
        if polls := self._polls.get(pid):
            return round(sum(polls) / len(polls), 1)
        return "invalid" if pid in self._garbled else self._reason
