"""A file's text as UTF-8, from any position, whether it is gzipped, UTF-16, both or neither."""

import codecs
import os
import stat
import threading
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

_GZIP = b"\x1f\x8b"
_BLOCK_BYTES = 2**18
# Where a gzip member is longer than this, as in a file from `gzip`, restarting costs a 40 KiB copy of the inflater.
_RESTART_BYTES = 2**23


class _Restart(NamedTuple):
    position: int  # in the text
    offset: int  # in the file
    inflater: Any
    undecoded: bytes


class Unpacked:
    """Several threads may read at once. Failures are OSError or zlib.error."""

    def __init__(self, path: str) -> None:
        if not stat.S_ISREG(os.stat(path).st_mode):  # before opening, since opening a pipe can block
            raise OSError("it is a folder" if os.path.isdir(path) else "it is a pipe or a device: save it to a file")
        self._file, self._lock = open(path, "rb", buffering=0), threading.Lock()  # noqa: SIM115
        self._restarts = [_Restart(0, 0, None, b"")]
        self._gzipped, self._wide = self._read(0, 2) == _GZIP, None
        try:
            head = next(self._blocks(self._restarts[0]), b"")[:2]
        except BaseException:
            self.close()
            raise
        if head == codecs.BOM_UTF16_LE or head[1:] == b"\0":
            self._wide = codecs.utf_16_le_decode
        elif head == codecs.BOM_UTF16_BE or head[:1] == b"\0":
            self._wide = codecs.utf_16_be_decode

    def close(self) -> None:
        with self._lock:
            self._file.close()

    def _read(self, offset: int, size: int) -> bytes:
        with self._lock:
            if self._file.closed:
                return b""
            self._file.seek(offset)
            return self._file.read(size)

    def read_from(self, position: int) -> Iterator[bytes]:
        restart = self._restarts[bisect_right(self._restarts, position, key=lambda each: each.position) - 1]
        skip = position - restart.position
        for block in self._blocks(restart):
            if skip < len(block):
                yield block[skip:]
            skip = max(skip - len(block), 0)

    def _blocks(self, restart: _Restart) -> Iterator[bytes]:
        position, offset, inflater, undecoded = restart
        inflater = inflater and inflater.copy()
        while True:
            data = self._read(offset, _BLOCK_BYTES // 8 if self._gzipped else _BLOCK_BYTES)
            block, unused = data, 0
            if self._gzipped:
                inflater = inflater or zlib.decompressobj(wbits=31)
                block = inflater.decompress(data, _BLOCK_BYTES)
                unused = len(inflater.unused_data if inflater.eof else inflater.unconsumed_tail)
                inflater = None if inflater.eof else inflater
            if not data and not block:
                return
            if self._wide:
                text, used = self._wide(undecoded + block, "replace", False)
                block, undecoded = text.encode(), (undecoded + block)[used:]
            position, offset = position + len(block), offset + len(data) - unused
            if block:
                yield block
            with self._lock:
                if position - self._restarts[-1].position >= (_RESTART_BYTES if inflater else _RESTART_BYTES // 8):
                    self._restarts.append(_Restart(position, offset, inflater and inflater.copy(), undecoded))
