"""Saving a source's snapshots as they pass."""

import os
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from gputop.errors import GputopError, UsageError
from gputop.model import Error, Snapshot, encode
from gputop.sampler.redaction import redacted
from gputop.sources.source import Source
from gputop.text import storable

_MEMBER_S = 60.0  # a reader can start at any gzip member


class Recording:
    """A new file that is whole after every snapshot: gzip's trailer is written each time, and then written over."""

    def __init__(self, path: str) -> None:
        self.path = path
        try:
            self._file = open(path, "xb", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600))  # noqa: SIM115
        except FileExistsError:
            raise GputopError(f"{path} exists, and --record never overwrites: choose another name", "exists") from None
        except OSError as error:
            raise GputopError(f"can't record to {path}: {error.strerror}", "record_failed") from None
        self._lock = threading.Lock()
        self._size, self._trailer = 0, b""  # `_size` is without the trailer
        self._deflater: Any = None
        self._member_began = 0.0

    def add(self, snapshot: Snapshot) -> None:
        """After an OSError the file is as it was before, and a later snapshot may be added."""
        data, trailer = encode(snapshot) + b"\n", b""
        if self.path.lower().endswith(".gz"):
            data, trailer = self._compress(data, snapshot.timestamp)
        with self._lock:
            if self._file.closed:
                return
            try:
                self._write(data + trailer)
            except OSError:
                self._deflater = None
                with suppress(OSError):
                    self._file.truncate(self._size + len(self._trailer))
                    self._write(self._trailer)
                raise
            self._size, self._trailer = self._size + len(data), trailer

    def _compress(self, line: bytes, timestamp: float) -> tuple[bytes, bytes]:
        ending = b""
        if self._deflater is None or abs(timestamp - self._member_began) >= _MEMBER_S:
            ending, self._deflater, self._member_began = self._trailer, zlib.compressobj(wbits=31), timestamp
        data = self._deflater.compress(line) + self._deflater.flush(zlib.Z_SYNC_FLUSH)
        return ending + data, self._deflater.copy().flush()

    def _write(self, data: bytes) -> None:
        self._file.seek(self._size)
        while data:
            data = data[self._file.write(data) :]

    def close(self, keep: bool = True) -> None:
        with self._lock, suppress(OSError):
            if not self._file.closed:
                self._file.close()
                if not (keep and self._size):  # or it would stand in the way of the next try
                    os.remove(self.path)


class Recorder(Source):
    """It never pauses: what nobody looked at is what a recording is for."""

    def __init__(self, source: Source, recording: Recording, redact: bool) -> None:
        self._source, self._recording, self._redact = source, recording, redact
        self.hosts_count = source.hosts_count
        self._saw_a_gpu = False

    def __iter__(self) -> Iterator[Snapshot]:
        for snapshot in self._source:
            self._saw_a_gpu |= bool(snapshot.gpus)
            try:
                self._recording.add(redacted(snapshot) if self._redact else snapshot)
            except OSError as error:
                message = f"Not recording to {self._recording.path}: {error.strerror}. It resumes when it can."
                snapshot = replace(snapshot, errors=(*snapshot.errors, Error("record_failed", storable(message, 1000))))
            yield snapshot

    def close(self) -> None:
        self._source.close()
        self._recording.close()

    def __exit__(self, *exception: object) -> None:
        # A command that was refused, or found no driver, leaves no file to block the corrected one.
        if isinstance(exception[1], UsageError) or (isinstance(exception[1], GputopError) and not self._saw_a_gpu):
            self._recording.close(keep=False)
        self.close()
