"""A child process whose lines arrive by callback. Nothing here waits for it, since it may be unkillable."""

import logging
import os
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from gputop.text import MAX_LINE_BYTES

logger = logging.getLogger(__name__)


class LinePipe:
    def __init__(
        self, argv: Sequence[str], on_line: Callable[[bytes], None], on_end: Callable[[int], None], **options: Any
    ) -> None:
        """The callbacks run on another thread; `on_end` gets the exit status. `options` go to Popen."""
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(argv, bufsize=0, stdin=pipe, stdout=pipe, stderr=pipe, **options)
        self.last_words = ""
        """The last line on its stderr."""
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()
        threading.Thread(target=self._read, args=[on_line, on_end], daemon=True).start()

    def _read(self, on_line: Callable[[bytes], None], on_end: Callable[[int], None]) -> None:
        for line in _lines(self._process.stdout, MAX_LINE_BYTES):
            on_line(line)
        self.close()
        status = self._process.wait()
        self._listener.join(0.5)
        on_end(status)

    def _listen(self) -> None:
        for line in _lines(self._process.stderr, 4096):
            if text := line.decode(errors="replace").strip():
                self.last_words = text
                logger.debug("%s", text)

    @property
    def alive(self) -> bool:
        return self._process.returncode is None

    def send(self, data: bytes) -> None:
        with suppress(OSError, ValueError):  # it has ended, which `on_end` reports
            assert self._process.stdin
            self._process.stdin.write(data)

    def close(self) -> None:
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def kill(self) -> None:
        self.close()
        with suppress(OSError):
            self._process.kill()
        if logger.isEnabledFor(logging.DEBUG):
            self._listener.join(0.5)  # or a one-shot would end before its log is through


def _lines(stream: IO[bytes] | None, limit: int) -> Iterator[bytes]:
    """Whole lines. One that passes the limit comes out cut, and its rest is skipped."""
    assert stream
    line, skipping = bytearray(), False
    with stream, suppress(OSError):
        while data := os.read(stream.fileno(), 2**16):
            *ends, rest = data.split(b"\n")
            for end in ends:
                if not skipping:
                    yield bytes(line + end)[:limit]
                line, skipping = bytearray(), False
            if not skipping:
                line += rest
                if len(line) > limit:
                    yield bytes(line[:limit])
                    line, skipping = bytearray(), True
