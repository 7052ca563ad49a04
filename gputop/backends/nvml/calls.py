"""Calls NVML so that a failure becomes an Unknown, and so that constants and refusals aren't asked for every tick.

It also fetches the driver's lists and sample buffers, for which the binding would make two calls each.
"""

import ctypes
import logging
import math
import struct
import time
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec import Struct

from gputop.backends.nvml.library import Status, binding, describe, nv, status_of
from gputop.model import Unknown
from gputop.text import storable

logger = logging.getLogger(__name__)

T = TypeVar("T")

FOREVER = math.inf
EVERY_FIVE_S = 4.5  # just under 5, so that it falls on every fifth tick of a second
_RETRY_REFUSED_S = 30.0  # what has never worked stays so, unless MIG mode or permissions change
_RETRY_FAILED_S = 5.0

_REASONS: dict[int | None, Unknown] = {
    Status.NOT_SUPPORTED: Unknown.UNSUPPORTED,
    Status.FUNCTION_NOT_FOUND: Unknown.UNSUPPORTED,
    Status.ARGUMENT_VERSION_MISMATCH: Unknown.UNSUPPORTED,
    Status.DEPRECATED: Unknown.UNSUPPORTED,
    Status.NO_PERMISSION: Unknown.DENIED,
    Status.OPERATING_SYSTEM: Unknown.DENIED,
    Status.TIMEOUT: Unknown.TIMEOUT,
}
# The members of the union nvmlValue_t, in the order of nvmlValueType_t.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")

_FIRST_CAPACITY = 128
_WIDEST_RECORD = 40  # more than a process's record takes, since early 535 drivers write longer ones than they should
_ATTEMPTS = 4  # the list can grow between two calls

Buffer = ctypes.Array[ctypes.c_char]

# nvmlSamplingType_t
POWER_MILLIWATTS = 0
UTILIZATION_PCT = 1

_SAMPLE_RECORD = struct.Struct("=QI4x")  # nvmlSample_t
_MAX_SAMPLES = 1024


def reason_for(code: int | None) -> Unknown:
    return _REASONS.get(code, Unknown.ERROR)


class _Cached(Struct, frozen=True):
    answer: Any
    expires_at: float


class Caller:
    """Makes the calls of one GPU or MIG slice. Each call has a key, which names it in the cache and in the log."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.answered = False
        """Set by every call that succeeds. The owner clears it, as it does `failure`."""
        self.failure: Exception | None = None
        """The latest error, other than that something is unsupported."""
        self._cache: dict[str, _Cached] = {}
        self._has_worked: set[str] = set()
        self._need_a_reset: set[str] = set()

    @property
    def is_told_to_reset(self) -> bool:
        """Whether the latest answer to some call was that the GPU must be reset first."""
        return bool(self._need_a_reset)

    def call(self, key: str, function: Callable[[], T], keep_s: float = 0.0) -> T | Unknown:
        """`keep_s` is how long the answer may be used again."""
        now = time.monotonic()
        cached = self._cache.get(key)
        if cached and now < cached.expires_at:
            return cached.answer  # type: ignore[no-any-return]
        answer: T | Unknown
        self._need_a_reset.discard(key)
        try:
            answer = function()
            self.answered = True
            self._has_worked.add(key)
        except Exception as error:
            answer = self._note_failure(key, error)
            if answer in (Unknown.UNSUPPORTED, Unknown.DENIED) and key not in self._has_worked:
                keep_s = _RETRY_REFUSED_S
            else:
                keep_s = min(keep_s, _RETRY_FAILED_S)
        if keep_s:
            self._cache[key] = _Cached(answer, now + keep_s)
        return answer

    def call_first(self, key: str, *versions: Callable[[], T]) -> T | Unknown:
        """The first answer from several versions of one call. A real failure outranks `unsupported`."""
        reason = Unknown.UNSUPPORTED
        for number, function in enumerate(versions):
            answer = self.call(f"{key} {number}", function)
            if not isinstance(answer, Unknown):
                return answer
            if reason is Unknown.UNSUPPORTED:
                reason = answer
        return reason

    def call_for_text(self, key: str, function: Callable[[], str | bytes], keep_s: float = 0.0) -> str | Unknown:
        """For a name or an ID. Old bindings give bytes, and an empty answer is an error."""

        def checked() -> str:
            text = storable(function())
            if not text:
                raise ValueError("empty text")
            return text

        return self.call(key, checked, keep_s)

    def clear_cache(self) -> None:
        self._cache.clear()
        self._need_a_reset.clear()

    def _note_failure(self, key: str, error: Exception) -> Unknown:
        logger.debug("%s %s: %s", self.label, key, describe(error))
        if isinstance(error, AttributeError):  # the binding is too old to have the function
            return Unknown.UNSUPPORTED
        if status_of(error) == Status.RESET_REQUIRED:
            self._need_a_reset.add(key)
        reason = reason_for(status_of(error))
        if reason is not Unknown.UNSUPPORTED:
            self.failure = error
        return reason


def call_directly(name: str, *arguments: object, allow: tuple[int, ...] = ()) -> int:
    """Call the library itself, where the binding would ask twice (once for the size) or lacks a version.

    Like the binding, it raises NVMLError, except for the statuses in `allow`, which it returns.
    """
    function = getattr(binding().nvmlLib, name, None)
    code: int = function(*arguments) if function else Status.FUNCTION_NOT_FOUND
    if code != Status.SUCCESS and code not in allow:
        raise nv.NVMLError(code)
    return code


def read_fields(handle: object, *fields: int | tuple[int, int]) -> list[float]:
    """Each field is an NVML_FI_* number, alone or with its scope. Raises NVMLError if any of them fails."""
    values = []
    for field in nv.nvmlDeviceGetFieldValues(handle, fields):
        if field.nvmlReturn != Status.SUCCESS:
            raise nv.NVMLError(field.nvmlReturn)
        values.append(getattr(field.value, _VALUE_MEMBERS[field.valueType]))
    return values


class RecordBuffer:
    """A buffer that grows to what the driver has to say, so that one call is usually enough."""

    def __init__(self) -> None:
        self._allocate(_FIRST_CAPACITY)

    def _allocate(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffer = ctypes.create_string_buffer(capacity * _WIDEST_RECORD)

    def fetch(self, fill: Callable[[ctypes.c_uint, Buffer], int], layout: struct.Struct) -> list[tuple[Any, ...]]:
        """`fill` takes the count, which it sets, and the buffer. It returns SUCCESS, INSUFFICIENT_SIZE or NOT_FOUND."""
        for _ in range(_ATTEMPTS):
            count = ctypes.c_uint(self._capacity)
            code = fill(count, self._buffer)
            if code == Status.NOT_FOUND:
                return []
            if code == Status.SUCCESS:
                size = min(count.value, self._capacity) * layout.size
                return list(layout.iter_unpack(memoryview(self._buffer)[:size]))
            if count.value > self._capacity:
                self._allocate(count.value * 2)
        raise nv.NVMLError(Status.INSUFFICIENT_SIZE)


class DriverSample(Struct, frozen=True):
    time_us: int
    """By the wall clock."""
    value: int


def fetch_samples(handle: object, kind: int, since_us: int = 0) -> list[DriverSample]:
    """Oldest first. Raises NVMLError."""
    buffer = ctypes.create_string_buffer(_SAMPLE_RECORD.size * _MAX_SAMPLES)
    value_type = ctypes.c_int()
    count = ctypes.c_uint(_MAX_SAMPLES)
    code = call_directly(
        "nvmlDeviceGetSamples",
        handle,
        kind,
        ctypes.c_ulonglong(since_us),
        ctypes.byref(value_type),
        ctypes.byref(count),
        buffer,
        allow=(Status.NOT_FOUND,),
    )
    if code == Status.NOT_FOUND:
        return []
    records = _SAMPLE_RECORD.iter_unpack(memoryview(buffer)[: count.value * _SAMPLE_RECORD.size])
    return [DriverSample(time_us, value) for time_us, value in sorted(records) if time_us > since_us]
