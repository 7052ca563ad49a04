"""The connections to the tracers in a job. Each end of one deals only with its own user.

The sockets have abstract names, so nothing is left behind, and nothing depends on a folder that the job can write to.
"""

import os
import secrets
import socket
import struct
import sys
import threading
from contextlib import suppress

import msgspec

from gputop.cuda.trace.records import ProblemRecord, Record, decode
from gputop.cuda.trace.totals import ProcessTotals, TraceTotals

_PATIENCE_S = 5.0  # the first stretch loads CUPTI, and the end of each waits for queued work
_POLL_S = 0.1
_CHUNK_BYTES = 2**20
_LARGEST_STRETCH_BYTES = 2**26  # twice what the tracer holds
_CREDENTIALS = struct.Struct("iII")  # PID, user and group

NO_TRACER = ProblemRecord("no_tracer", "")
ANOTHER_USER = ProblemRecord("another_user", "")
NO_ANSWER = ProblemRecord("no_answer", "")


def _new_socket() -> socket.socket:
    if sys.platform != "linux":
        raise OSError("the tracer works on Linux only")
    return socket.socket(socket.AF_UNIX)


def _is_our_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":
        return False
    _, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return bool(user == os.geteuid())


def _address_of(pid: int) -> str:
    """tracer.c makes the same."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"\0gputop-tracer-{namespace}-{pid}"


class StretchRequest:
    """Has a process of a job that runs under `run --why` record until `finish`. It may end earlier by itself."""

    def __init__(self, pid: int) -> None:
        self._received = bytearray()
        self._connection: socket.socket | None = None
        self._problem: ProblemRecord | None = NO_TRACER
        with suppress(OSError):
            self._connection = _new_socket()
            self._connection.settimeout(_PATIENCE_S)
            self._connection.connect(_address_of(pid))
            self._problem = None if _is_our_user(self._connection) else ANOTHER_USER

    def wait_until_recording(self) -> str | None:
        """Returns the code of the problem, if it won't record."""
        self._receive()
        records = self._records()
        return next((record.code for record in records if isinstance(record, ProblemRecord)), None)

    def stop(self) -> None:
        """Ends the recording without waiting for it. Any thread may call this."""
        if self._connection:
            with suppress(OSError):
                self._connection.shutdown(socket.SHUT_WR)

    def finish(self) -> list[Record]:
        """If there are no others, one record says why."""
        self.stop()
        while self._receive():
            pass
        if self._connection:
            self._connection.close()
        return self._records()

    def _receive(self) -> bool:
        """Returns whether more may come."""
        if self._problem or not self._connection:
            return False
        try:
            chunk = self._connection.recv(_CHUNK_BYTES)
        except OSError:
            self._problem = NO_ANSWER
            return False
        self._received += chunk
        return bool(chunk) and len(self._received) < _LARGEST_STRETCH_BYTES

    def _records(self) -> list[Record]:
        records: list[Record] = []
        with suppress(msgspec.DecodeError):  # the job was started by another version of gputop
            records, _ = decode(bytes(self._received))
        return [self._problem] if self._problem else records or [NO_ANSWER]


class KernelListener:
    """Sums what each process of a job under `run --kernels` sends, on a thread for each."""

    def __init__(self) -> None:
        """Raises OSError."""
        self.address = f"gputop-kernels-{secrets.token_hex(16)}"
        self._listener = _new_socket()
        self._listener.bind(f"\0{self.address}")
        self._listener.listen(socket.SOMAXCONN)
        self._listener.settimeout(_POLL_S)
        self._totals = TraceTotals()
        self._lock = threading.Lock()
        self._readers: dict[socket.socket, threading.Thread] = {}
        self._is_closing = False
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def finish(self) -> TraceTotals:
        """A process that still runs counts with what it has sent."""
        self._is_closing = True
        self._acceptor.join()
        with self._lock:
            readers = dict(self._readers)
        for connection, reader in readers.items():
            with suppress(OSError):  # its reader has closed it
                connection.shutdown(socket.SHUT_RD)
            reader.join()
        return self._totals

    def _accept(self) -> None:
        with self._listener:
            while True:
                try:
                    connection, _ = self._listener.accept()
                except TimeoutError:
                    if self._is_closing:
                        return
                    continue
                if not _is_our_user(connection):
                    connection.close()
                    continue
                with self._lock:
                    self._readers[connection] = threading.Thread(target=self._read, args=[connection], daemon=True)
                    self._readers[connection].start()

    def _read(self, connection: socket.socket) -> None:
        process = ProcessTotals()
        rest = b""
        with connection:
            while chunk := connection.recv(_CHUNK_BYTES):
                records, rest = decode(rest + chunk)
                process.add(records)
        with self._lock:
            self._totals.add_process(process)
            del self._readers[connection]
