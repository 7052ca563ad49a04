"""Writes snapshots to a new file, which is whole after each one, whenever gputop is killed or the disk fills."""

from __future__ import annotations

import os
import threading
import zlib
from contextlib import suppress

from gputop.codec import encode
from gputop.errors import GputopError
from gputop.model import Snapshot, SnapshotWithPower
from gputop.recording import GZIP_WBITS

_MEMBER_S = 60.0  # a new gzip member begins this often, since a reader can start at any member


class RecordingWriter:
    """A line for each snapshot, gzipped if the name ends in `.gz`."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._file = open(path, "xb", buffering=0, opener=_open_privately)  # noqa: SIM115 - open until `close`
        except FileExistsError:
            raise GputopError(f"{path} exists, and --record never overwrites: choose another name", "exists") from None
        except OSError as error:
            raise GputopError(f"can't record to {path}: {error.strerror}", "record_failed") from None
        self._gzipped = path.lower().endswith(".gz")
        self._lock = threading.Lock()
        self._size = 0  # without the trailer
        self._trailer = b""
        self._compressor: zlib._Compress | None = None
        self._member_began = 0.0

    def add(self, snapshot: Snapshot) -> None:
        """After an OSError the file is as it was before, and a later snapshot may be added."""
        if isinstance(snapshot, SnapshotWithPower):
            snapshot = Snapshot(**{field: getattr(snapshot, field) for field in Snapshot.__struct_fields__})
        line = encode(snapshot) + b"\n"
        data, trailer = self._compress(line, snapshot.timestamp) if self._gzipped else (line, b"")
        with self._lock:
            if self._file.closed:
                return
            try:
                self._write_at_end(data + trailer)
            except OSError:
                self._roll_back()
                raise
            self._size += len(data)
            self._trailer = trailer

    def close(self, keep: bool = True) -> None:
        """An empty file is never kept, since it would stand in the way of the next try."""
        with self._lock, suppress(OSError):
            if self._file.closed:
                return
            self._file.close()
            if not keep or self._size == 0:
                os.remove(self.path)

    def _compress(self, line: bytes, timestamp: float) -> tuple[bytes, bytes]:
        """The data, and the trailer that ends the gzip member after it. The next snapshot writes over that."""
        data = b""
        if self._compressor is None or abs(timestamp - self._member_began) >= _MEMBER_S:
            data = self._trailer  # the member before now ends for good
            self._compressor = zlib.compressobj(wbits=GZIP_WBITS)
            self._member_began = timestamp
        data += self._compressor.compress(line)
        data += self._compressor.flush(zlib.Z_SYNC_FLUSH)
        return data, self._compressor.copy().flush()

    def _write_at_end(self, data: bytes) -> None:
        self._file.seek(self._size)
        while data:
            written = self._file.write(data)
            data = data[written:]

    def _roll_back(self) -> None:
        self._compressor = None  # it has taken in a line that the file lacks
        with suppress(OSError):
            self._file.truncate(self._size + len(self._trailer))
            self._write_at_end(self._trailer)


def _open_privately(path: str, flags: int) -> int:
    """Only its owner may read it, since the command lines in it can hold secrets."""
    return os.open(path, flags, 0o600)
