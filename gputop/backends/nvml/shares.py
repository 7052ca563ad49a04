"""Estimates each process's share of a GPU's time.

The driver credits each 200 ms to a single process, so a share needs several seconds to mean anything.
"""

import ctypes
import struct
import time
from collections import deque
from collections.abc import Collection

from gputop.backends.nvml import status
from gputop.backends.nvml.calls import Caller, call_directly
from gputop.backends.nvml.records import RecordBuffer
from gputop.model import Unknown

_SAMPLE = struct.Struct("=I12xI12x")  # the PID and the SM percentage in nvmlProcessUtilizationSample_t
_POLL_EVERY_S = 2.9  # each call costs milliseconds; just under 3 so that it falls on every third tick
_POLLS_AVERAGED = 2
_FIRST_WINDOW_S = 2.0
_LONGEST_WINDOW_S = 10.0
_BUSY_PCT = 20

_SamplesByPid = dict[int, list[int]]


class Shares:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._buffer = RecordBuffer()
        self._polls: dict[int, deque[float]] = {}
        """By PID, its share in each of the latest polls."""
        self._polled_at = -_POLL_EVERY_S
        self._gpu_worked_since_poll = True
        self._reason = Unknown.WARMING_UP
        self._garbled_pids: set[int] = set()

    def of(self, pid: int) -> float | Unknown:
        if polls := self._polls.get(pid):
            return round(sum(polls) / len(polls), 1)
        if pid in self._garbled_pids:
            return Unknown.INVALID
        return self._reason

    def update(self, handle: object, pids: Collection[int], gpu_pct: float | None) -> None:
        """Called on every tick, with the GPU's own utilization. It polls the driver when that is due."""
        if gpu_pct != 0:
            self._gpu_worked_since_poll = True
        if not pids:
            self._polls.clear()
            return
        now = time.monotonic()
        if now - self._polled_at < _POLL_EVERY_S:
            return
        if self._polls and not self._gpu_worked_since_poll:
            # A GPU that stood still needs no asking, once the call is known to work: every share is 0.
            self._polls.clear()
            self._record(pids, {})
        else:
            self._poll(handle, pids, gpu_pct, now)
        self._polled_at = now
        self._gpu_worked_since_poll = False

    def _poll(self, handle: object, pids: Collection[int], gpu_pct: float | None, now: float) -> None:
        window_s = min(now - self._polled_at, _LONGEST_WINDOW_S) if self._polls else _FIRST_WINDOW_S
        samples = self._caller.call("process shares", lambda: self._fetch(handle, window_s))
        if samples == {} and (gpu_pct or 0) >= _BUSY_PCT:  # somebody worked, so 0 for everybody would be false
            samples = Unknown.WARMING_UP
        if isinstance(samples, Unknown):
            self._polls.clear()
            self._reason = samples
        else:
            self._record(pids, samples)

    def _fetch(self, handle: object, window_s: float) -> _SamplesByPid:
        since_us = ctypes.c_ulonglong(int((time.time() - window_s) * 1e6))

        def fill(count: object, buffer: object) -> int:
            allow = (status.INSUFFICIENT_SIZE, status.NOT_FOUND)  # NOT_FOUND means that nobody ran
            return call_directly("nvmlDeviceGetProcessUtilization", handle, buffer, count, since_us, allow=allow)

        samples: _SamplesByPid = {}
        for pid, percent in self._buffer.fetch(fill, _SAMPLE):
            samples.setdefault(pid, []).append(percent)
        return samples

    def _record(self, pids: Collection[int], samples: _SamplesByPid) -> None:
        """Add one poll, and forget the processes that have left."""
        self._reason = Unknown.WARMING_UP
        self._garbled_pids = {pid for pid, percents in samples.items() if max(percents) > 100}
        earlier = self._polls
        self._polls = {}
        for pid in pids:
            if pid in self._garbled_pids:
                continue
            percents = samples.get(pid, [0])
            polls = earlier.get(pid) or deque(maxlen=_POLLS_AVERAGED)
            polls.append(sum(percents) / len(percents))
            self._polls[pid] = polls
