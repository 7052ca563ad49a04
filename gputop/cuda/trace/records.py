"""The files that tracer.c writes: one for each process, and in it one JSON document a line."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from gputop.cuda.names import MAX_SYMBOL_LENGTH
from gputop.model import Count
from gputop.text import storable


class _Line(Struct, frozen=True, tag=str.lower):
    """A line's `type` is the name of its class in lower case."""


class Process(_Line, frozen=True):
    """`late` counts records that came too late to be wholly placed on the time line."""

    finished: bool
    dropped: Count
    late: Count
    error: str


class Device(_Line, frozen=True):
    """One process's time line on one GPU. `span_ns` starts at its first kernel; `hidden_ns` is copying under one."""

    id: Count
    span_ns: Count
    busy_ns: Count
    overlapped_ns: Count
    peak: Count
    copying_ns: Count
    hidden_ns: Count
    capability: Count | None = None
    sms: Count | None = None
    uuid: str | None = None


class Copies(_Line, frozen=True):
    """One process's copies in one direction, which is a CUpti_ActivityMemcpyKind."""

    direction: Count
    count: Count
    bytes: Count
    ns: Count


class Kernel(_Line, frozen=True):
    """`streams` is a bit mask in hex. Grid and block are zeros where the table had no room for another shape."""

    device: Count
    launches: Count
    ns: Count
    grid: tuple[Count, Count, Count]
    block: tuple[Count, Count, Count]
    registers: Count
    shared_bytes: Count
    streams: str
    symbol: str

    @property
    def decoded_symbol(self) -> str:
        return storable(self.symbol.encode("latin-1"), MAX_SYMBOL_LENGTH)  # the tracer escapes byte by byte

    @property
    def stream_mask(self) -> int:
        return int(self.streams, 16)


Line = Process | Device | Copies | Kernel

_FILE_NAMES = "[0-9]*-??????"  # a PID, and six random characters
_NOT_SAVED = Process(
    finished=False, dropped=0, late=0, error="its totals could not be saved; is the temporary folder full?"
)


def read(folder: Path) -> Iterator[list[Line]]:
    """Each process's lines. A file that is empty or damaged stands for a process with an error."""
    decoder = msgspec.json.Decoder(Line)
    for path in sorted(folder.glob(_FILE_NAMES)):
        try:
            lines = decoder.decode_lines(path.read_bytes())
        except (OSError, msgspec.MsgspecError):
            lines = []
        yield lines or [_NOT_SAVED]
