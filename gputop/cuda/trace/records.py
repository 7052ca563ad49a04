"""What the tracer sends: one JSON array a line, whose first item says what it is. Times are CUPTI's, in nanoseconds."""

import msgspec
from msgspec import Struct

from gputop.cuda.kernels import MAX_SYMBOL_LENGTH
from gputop.text import storable

# From CUPTI's CUpti_ActivityMemcpyKind. Arrays count as device memory.
_DIRECTIONS = {
    1: "to_gpu",
    2: "to_host",
    3: "to_gpu",
    4: "to_host",
    5: "within_gpu",
    6: "within_gpu",
    7: "within_gpu",
    8: "within_gpu",
    9: "within_host",
    10: "between_gpus",
}


class _Record(Struct, frozen=True, array_like=True, gc=False):
    pass


# --- Definitions. An id stands for what was last defined with it.


class DeviceRecord(_Record, frozen=True, tag="device"):
    id: int
    capability: int
    sms: int
    uuid: str


class ShapeRecord(_Record, frozen=True, tag="shape"):
    id: int
    device: int
    stream: int
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    registers: int
    shared_bytes: int
    escaped_symbol: str

    @property
    def symbol(self) -> str:
        return storable(self.escaped_symbol.encode("latin-1"), MAX_SYMBOL_LENGTH)  # the tracer escapes byte by byte


class StackRecord(_Record, frozen=True, tag="stack"):
    id: int
    frames: list[tuple[str, int, str]]
    """File, line and function, from the outermost to the innermost."""


# --- What happened


class TimedRecord(_Record, frozen=True):
    """`correlation` joins work on the GPU to the call that queued it."""

    start: int
    end: int
    correlation: int

    @property
    def has_ended(self) -> bool:
        """CUPTI gives no times for work that was still queued when the recording stopped."""
        return 0 < self.start <= self.end


class KernelRecord(TimedRecord, frozen=True, tag="kernel"):
    shape: int


class CopyRecord(TimedRecord, frozen=True, tag="copy"):
    device: int
    kind: int
    bytes: int
    is_pageable: bool

    @property
    def direction(self) -> str:
        return _DIRECTIONS.get(self.kind, "other")


class FillRecord(TimedRecord, frozen=True, tag="fill"):
    pass


class CallRecord(TimedRecord, frozen=True, tag="call"):
    """A call to the driver. Only a stretch has these."""

    function: str
    stack: int


# --- About the recording


class StartRecord(_Record, frozen=True, tag="start"):
    time: int
    reads_frames: bool


class EndRecord(_Record, frozen=True, tag="end"):
    """A process that is killed sends none."""

    time: int


class DroppedRecord(_Record, frozen=True, tag="dropped"):
    count: int


_PROBLEMS = {
    "old_cupti": "CUPTI before 12.0, and the first release of 13.0, can't be switched on and off safely. Upgrade it.",
    "profiler": "it runs a profiler of its own, and CUPTI serves only one.",
    "unannounced_profiler": "it may start a profiler unseen. Let its Python keep PYTHONPATH: no -I, -E or -S.",
    "starting": "CUDA was still starting.",
    "detached": "its main thread ran no Python meanwhile.",
    "exiting": "it was ending.",
    # The rest are what client.py finds.
    "no_tracer": "it has not started CUDA, runs under Nsight, or is no Python that keeps PYTHONPATH.",
    "another_user": "only its own user may ask its tracer.",
    "no_answer": "its tracer gave no answer, as when the job is stopped.",
    "cut_short": "gputop was stopped meanwhile.",
}


class ProblemRecord(_Record, frozen=True, tag="problem"):
    """Why there are no records. With the code `cupti`, `detail` is CUPTI's or the loader's own message."""

    code: str
    detail: str

    @property
    def explanation(self) -> str:
        """It ends a sentence, and says what to do where that is known."""
        if self.code in _PROBLEMS:
            return _PROBLEMS[self.code]
        error = storable(self.detail)
        if "PRIVILEGES" in error:
            return f"{error}. The driver keeps profiling for administrators (NVreg_RestrictProfilingToAdminUsers)."
        return f"{error}. Set GPUTOP_CUPTI to a libcupti.so that suits this driver and GPU."


Record = (
    DeviceRecord
    | ShapeRecord
    | StackRecord
    | KernelRecord
    | CopyRecord
    | FillRecord
    | CallRecord
    | StartRecord
    | EndRecord
    | DroppedRecord
    | ProblemRecord
)

_DECODER = msgspec.json.Decoder(Record)


def decode(data: bytes) -> tuple[list[Record], bytes]:
    """The records of the whole lines, and what is left of the last. Raises msgspec.DecodeError."""
    lines, _, rest = data.rpartition(b"\n")
    return _DECODER.decode_lines(lines), rest
