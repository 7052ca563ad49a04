"""Gives a file's JSON documents from any position, whether it is gzipped, in another encoding, or indented."""

from __future__ import annotations

import codecs
import json
import os
import stat
import threading
import zlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from copy import copy
from typing import NamedTuple

from msgspec import Struct

from gputop.errors import GputopError
from gputop.recording import GZIP_WBITS
from gputop.recording.loading import TOO_LONG
from gputop.text import MAX_LINE_BYTES

_GZIP_MAGIC = b"\x1f\x8b"
_ENCODING_BYTES = 4  # all that json.detect_encoding looks at
_BLOCK_BYTES = 2**18
_GZIP_RATIO = 8  # a guess, by which less is read of a gzipped file at a time

# The text between two points at which reading can restart. Inside a gzip member, as in a file from `gzip`, each costs
# a 40 KiB copy of the decompressor. Elsewhere they cost next to nothing, so there are more.
_RESTART_BYTES = 2**23
_CHEAP_RESTARTS = 8

_PADDING = b" \t\r\n\0" + codecs.BOM_UTF8
_MAX_ZERO_BYTES = 2**26  # a power cut can leave zeros, and so can logrotate


class Location(NamedTuple):
    position: int
    """In bytes of the decoded text."""
    line: int


START = Location(position=0, line=1)


class JsonText(NamedTuple):
    """What should be one JSON document: a line, or several where `jq` or an editor indented it."""

    location: Location
    text: bytes
    finished: bool
    """False where the file ends before it does."""


class _Cursor(Struct):
    """How far the file has been read, with all that it takes to go on from there."""

    position: int = 0  # in the text
    offset: int = 0  # in the file
    decompressor: zlib._Decompress | None = None  # only inside a gzip member
    decoder: codecs.IncrementalDecoder | None = None  # none for UTF-8

    def fork(self) -> _Cursor:
        decompressor = self.decompressor.copy() if self.decompressor else None
        return _Cursor(self.position, self.offset, decompressor=decompressor, decoder=copy(self.decoder))


class DecodedFile:
    """Several threads may read at once. Failures are OSError or zlib.error."""

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):  # before opening, since opening a pipe can block
            raise OSError("it is a folder" if os.path.isdir(path) else "it is a pipe or a device: save it to a file")
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115 - open until `close`
        self._lock = threading.Lock()
        try:
            self._gzipped = self._read(0, len(_GZIP_MAGIC)) == _GZIP_MAGIC
            self._restarts = [_Cursor(decoder=self._new_decoder())]
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._file.close()

    @property
    def size_bytes(self) -> int:
        """On disk, and 0 once it is closed."""
        with self._lock:
            return 0 if self._file.closed else os.fstat(self._file.fileno()).st_size

    @property
    def share_read(self) -> float:
        """How far into the file the latest read went."""
        return self._file.tell() / max(self.size_bytes, 1)

    def read_from(self, position: int) -> Iterator[bytes]:
        """The text in blocks, from this byte of it to the end."""
        nearest = bisect_right(self._restarts, position, key=lambda restart: restart.position) - 1
        cursor = self._restarts[nearest].fork()
        while (block := self._next_block(cursor)) is not None:
            if cursor.decoder:
                block = cursor.decoder.decode(block).encode()
            skip = max(position - cursor.position, 0)
            cursor.position += len(block)
            if skip < len(block):
                yield block[skip:]
            self._keep_as_restart(cursor)

    def _new_decoder(self) -> codecs.IncrementalDecoder | None:
        cursor = _Cursor()
        head = b""
        while len(head) < _ENCODING_BYTES and (block := self._next_block(cursor)) is not None:
            head += block
        # Zeros are no sign of UTF-32. They start a file that was emptied under its writer, as logrotate does.
        encoding = json.detect_encoding(head) if any(head[:_ENCODING_BYTES]) else "utf-8"
        if encoding in ("utf-8", "utf-8-sig"):
            return None  # it passes as it is, so a damaged line is reported and not patched up
        return codecs.getincrementaldecoder(encoding)(errors="replace")

    def _next_block(self, cursor: _Cursor) -> bytes | None:
        """The next bytes, decompressed but not decoded, or None at the end. It moves the cursor's offset."""
        if self._gzipped:
            return self._decompress_block(cursor)
        block = self._read(cursor.offset, _BLOCK_BYTES)
        cursor.offset += len(block)
        return block or None

    def _decompress_block(self, cursor: _Cursor) -> bytes | None:
        data = self._read(cursor.offset, _BLOCK_BYTES // _GZIP_RATIO)
        decompressor = cursor.decompressor or zlib.decompressobj(wbits=GZIP_WBITS)
        block = decompressor.decompress(data, _BLOCK_BYTES)  # bounded, since a small file can hold gigabytes
        if not data and not block:
            return None
        if decompressor.eof:  # of this member; another may follow
            cursor.decompressor = None
            unused = decompressor.unused_data
        else:
            cursor.decompressor = decompressor
            unused = decompressor.unconsumed_tail
        cursor.offset += len(data) - len(unused)
        return block

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if self._file.closed:
                return b""
            self._file.seek(offset)
            return self._file.read(size)

    def _keep_as_restart(self, cursor: _Cursor) -> None:
        """If it is far enough beyond the last one."""
        spacing = _RESTART_BYTES if cursor.decompressor else _RESTART_BYTES // _CHEAP_RESTARTS
        with self._lock:
            if cursor.position - self._restarts[-1].position >= spacing:
                self._restarts.append(cursor.fork())


def documents(blocks: Iterable[bytes], start: Location) -> Iterator[JsonText]:
    """An indented document runs from a lone `{` to the next unindented `}`. Raises GputopError at a limit."""
    indented = bytearray()
    opened_at = start
    for position, number, line, finished in _lines(blocks, start):
        if indented and not line.startswith(b"{"):
            indented += line + b"\n"
            if len(indented) > MAX_LINE_BYTES:
                raise _too_long(f"the snapshot from line {opened_at.line}", MAX_LINE_BYTES)
            if line.startswith(b"}"):
                yield JsonText(opened_at, bytes(indented).rstrip(_PADDING), finished=True)
                indented.clear()
            continue
        if indented:  # it was never closed, and the next one begins
            yield JsonText(opened_at, bytes(indented), finished=True)
            indented.clear()
        text = line.strip(_PADDING)
        if text == b"{":
            opened_at = Location(position, number)
            indented += b"{\n"
        elif text:
            yield JsonText(Location(position, number), text, finished)
    if indented:
        yield JsonText(opened_at, bytes(indented).rstrip(_PADDING), finished=False)


def _lines(blocks: Iterable[bytes], start: Location) -> Iterator[tuple[int, int, bytes, bool]]:
    """Each line's position and number, its text, and whether a line break ends it."""
    position, number = start
    begun = bytearray()  # of a line that goes on in the next block
    zeros = 0  # that came before it, and are not kept
    for block in blocks:
        has_only_carriage_returns = b"\n" not in block and b"\r" in block[:-1]
        *lines, rest = block.split(b"\r" if has_only_carriage_returns else b"\n")
        for line in lines:
            if begun:
                line = bytes(begun + line)
                begun.clear()
            if len(line) > MAX_LINE_BYTES:
                raise _too_long(f"line {number}", MAX_LINE_BYTES)
            yield position, number, line, True
            position += zeros + len(line) + 1
            number += 1
            zeros = 0
        kept = rest if begun else rest.lstrip(b"\0")
        zeros += len(rest) - len(kept)
        begun += kept
        if zeros > _MAX_ZERO_BYTES:
            raise _too_long(f"the run of zeros on line {number}", _MAX_ZERO_BYTES)
        if len(begun) > MAX_LINE_BYTES:
            raise _too_long(f"line {number}", MAX_LINE_BYTES)
    yield position, number, bytes(begun), False


def _too_long(what: str, limit_bytes: int) -> GputopError:
    return GputopError(f"{what} is longer than the limit of {limit_bytes // 2**20} MiB", TOO_LONG)
