"""Estimates each process's share of a GPU's time.

The driver credits each 200 ms to a single process, so a share needs several seconds to mean anything.
Asking is expensive, and needless where the GPU stood still, or had a single user whose share is the GPU's own load.
"""

import ctypes
import math
import struct
import time
from collections import deque
from collections.abc import Collection, Iterable

from gputop.backends.nvml.calls import Buffer, Caller, RecordBuffer, call_directly
from gputop.backends.nvml.library import Status
from gputop.model import Unknown

_POLL_EVERY_S = 2.9  # each call costs milliseconds; just under 3 so that it falls on every third tick
_POLLS_AVERAGED = 2
_FIRST_WINDOW_S = 2.0
_LONGEST_WINDOW_S = 10.0
_WORKING_PCT = 1
_LONGEST_GAP_S = 2.5  # between ticks that are further apart, another process could come and go unseen
_ASK_ANYWAY_S = 30.0  # a hidden process may hold too little memory to show, and a GPU may be busy for nobody

# What is unpacked is the PID, and then the percentages of the SMs, the memory and the other engines.
_OLDER_SAMPLE = struct.Struct("=I4x8x4I")  # nvmlProcessUtilizationSample_t
_NEWER_SAMPLE = struct.Struct("=8x7I4x")  # nvmlProcessUtilizationInfo_v1_t
_NO_FAILURES = (Status.INSUFFICIENT_SIZE, Status.NOT_FOUND)  # NOT_FOUND means that it has no samples

_SamplesByPid = dict[int, list[float]]


class Shares:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._buffer = RecordBuffer()
        self._polls: dict[int, deque[float]] = {}
        """By PID, its share in each of the latest polls."""
        self._polled_at = -_POLL_EVERY_S
        self._asked_at = -math.inf
        """When a poll last went to the driver."""
        self._alone_at = -math.inf
        """The time of the last tick, if one process had the GPU to itself then."""
        self._gpu_worked_since_poll = True
        self._gpu_pcts_alone: list[float | None] = []
        """For each tick since the last poll, the GPU's load if one process had it to itself."""
        self._gpu_works = True
        self._last_poll_was_empty = False
        self._credits_work: bool | None = None
        """Whether the driver has ever credited anybody. It is None until there was work to credit."""
        self._reason = Unknown.WARMING_UP
        self._garbled_pids: set[int] = set()

    def of(self, pid: int, is_an_mps_client: bool) -> float | Unknown:
        polls = self._polls.get(pid)
        if not polls:
            return Unknown.INVALID if pid in self._garbled_pids else self._reason
        share_pct = round(sum(polls) / len(polls), 1)
        if share_pct == 0 and self._gpu_works:
            if is_an_mps_client:
                return Unknown.UNSUPPORTED  # its work is credited to the MPS server
            if self._last_poll_was_empty:
                return Unknown.WARMING_UP  # the work began after it
        return share_pct

    def update(self, handle: object, pids: Collection[int], gpu_pct: float | None, is_alone: bool) -> None:
        """Called on every tick, with the load of the GPU's busiest engine. It polls the driver when that is due."""
        self._gpu_works = (gpu_pct or 0) >= _WORKING_PCT
        if gpu_pct != 0:
            self._gpu_worked_since_poll = True
        if not pids:
            self._polls.clear()
            return
        now = time.monotonic()
        # The load covers the time since the last tick, so the process must have been alone at both ends.
        stayed_alone = is_alone and now - self._alone_at < _LONGEST_GAP_S
        self._alone_at = now if is_alone else -math.inf
        self._gpu_pcts_alone.append(gpu_pct if stayed_alone else None)
        if now - self._polled_at < _POLL_EVERY_S:
            return
        if self._polls and not self._gpu_worked_since_poll:
            # A GPU that stood still needs no asking, once the call is known to work: every share is 0.
            self._polls.clear()
            self._record(pids, {})
        elif samples := self._samples_of_a_lone_process(pids, now):
            self._record(pids, samples)
        else:
            self._poll(handle, pids, now)
        self._polled_at = now
        self._gpu_pcts_alone = []
        self._gpu_worked_since_poll = False

    def _samples_of_a_lone_process(self, pids: Collection[int], now: float) -> _SamplesByPid:
        """Empty unless the driver has lately credited it, and since then it has had the GPU to itself."""
        percents = [percent for percent in self._gpu_pcts_alone if percent is not None]
        was_credited = all(pid in self._polls and self._polls[pid][-1] > 0 for pid in pids)
        if was_credited and now - self._asked_at < _ASK_ANYWAY_S and percents == self._gpu_pcts_alone:
            return dict.fromkeys(pids, percents)
        return {}

    def _poll(self, handle: object, pids: Collection[int], now: float) -> None:
        self._asked_at = now
        window_s = min(now - self._polled_at, _LONGEST_WINDOW_S) if self._polls else _FIRST_WINDOW_S
        samples = self._fetch(handle, since_us=int((time.time() - window_s) * 1e6))
        if isinstance(samples, Unknown):
            self._polls.clear()
            self._reason = samples
        else:
            self._record(pids, samples)

    def _fetch(self, handle: object, since_us: int) -> _SamplesByPid | Unknown:
        """Blackwell cards may answer only the newer call. While the GPU works, crediting nobody is no answer."""
        older = self._caller.call("process shares", lambda: _from_older_call(handle, self._buffer, since_us))
        if self._is_an_answer(older):
            return older
        newer = self._caller.call("newer process shares", lambda: _from_newer_call(handle, self._buffer, since_us))
        if self._is_an_answer(newer):
            return newer
        if isinstance(older, Unknown):
            return older
        if self._credits_work is None:  # the work may have only just begun
            self._credits_work = False
            return Unknown.WARMING_UP
        return Unknown.WARMING_UP if self._credits_work else Unknown.UNSUPPORTED

    def _is_an_answer(self, samples: _SamplesByPid | Unknown) -> bool:
        return not isinstance(samples, Unknown) and (_credit_somebody(samples) or not self._gpu_works)

    def _record(self, pids: Collection[int], samples: _SamplesByPid) -> None:
        """Add one poll, and forget the processes that have left."""
        self._reason = Unknown.WARMING_UP
        self._last_poll_was_empty = not _credit_somebody(samples)
        if not self._last_poll_was_empty:
            self._credits_work = True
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


def _credit_somebody(samples: _SamplesByPid) -> bool:
    return any(map(any, samples.values()))


class _Request(ctypes.Structure):
    """nvmlProcessesUtilizationInfo_v1_t"""

    _fields_ = (
        ("version", ctypes.c_uint),
        ("count", ctypes.c_uint),
        ("since_us", ctypes.c_ulonglong),
        ("samples", ctypes.c_void_p),
    )


_REQUEST_VERSION = ctypes.sizeof(_Request) | 1 << 24


def _from_older_call(handle: object, records: RecordBuffer, since_us: int) -> _SamplesByPid:
    def fill(count: ctypes.c_uint, buffer: Buffer) -> int:
        arguments = (handle, buffer, ctypes.byref(count), ctypes.c_ulonglong(since_us))
        return call_directly("nvmlDeviceGetProcessUtilization", *arguments, allow=_NO_FAILURES)

    return _by_pid(records.fetch(fill, _OLDER_SAMPLE))


def _from_newer_call(handle: object, records: RecordBuffer, since_us: int) -> _SamplesByPid:
    def fill(count: ctypes.c_uint, buffer: Buffer) -> int:
        request = _Request(_REQUEST_VERSION, count.value, since_us, ctypes.addressof(buffer))
        code = call_directly("nvmlDeviceGetProcessesUtilizationInfo", handle, ctypes.byref(request), allow=_NO_FAILURES)
        count.value = request.count
        return code

    return _by_pid(records.fetch(fill, _NEWER_SAMPLE))


def _by_pid(records: Iterable[tuple[int, ...]]) -> _SamplesByPid:
    """Of each sample, the busiest engine. A process that only copies shows in the memory's figure alone."""
    samples: _SamplesByPid = {}
    for pid, sm_pct, memory_pct, *other_engines_pct in records:
        samples.setdefault(pid, []).append(max(sm_pct, *other_engines_pct) or memory_pct)
    return samples
