"""Starts py-spy, and is the process that does so for a job of `gputop run --why` where Yama asks that it name one.

The permission extends to all of the reader's descendants. Were gputop itself named, those would include the whole job,
whose processes could then read each other. This process's only children are py-spy.

Any process of the same user may send it a request, one to a connection. It gets stacks, and can't choose more.
"""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Annotated, NamedTuple

from msgspec import DecodeError, Meta, msgpack

from gputop.ipc import parent
from gputop.ipc.child import BACKGROUND_FLAGS, python_command
from gputop.ipc.sockets import address_of, is_our_user, new_socket

_POLL_S = 0.05
_LARGEST_REQUEST_BYTES = 64


class PySpyRequest(NamedTuple):
    pid: Annotated[int, Meta(ge=1)]
    seconds: Annotated[int, Meta(ge=1, le=60)]
    rate: Annotated[int, Meta(ge=1, le=1000)]


class PySpyExit(NamedTuple):
    status: int
    errors: str
    trace: bytes = b""


def start_py_spy(
    py_spy: str, request: PySpyRequest, on_exit: Callable[[PySpyExit], None], in_new_session: bool
) -> subprocess.Popen[bytes]:
    """Interrupts it once it has sampled for so long, whereupon it writes what it has. Raises OSError.

    Its own `--duration` counts samples, and so overruns where the stacks are many or deep.
    """
    trace = tempfile.TemporaryFile()  # noqa: SIM115 (the system removes it, however gputop ends)
    inherited = () if sys.platform == "win32" else (trace.fileno(),)
    command = [py_spy, "record", "--nonblocking", "--idle", "--full-filenames", "--format", "chrometrace"]
    command += ["--pid", str(request.pid), "--duration", str(request.seconds), "--rate", str(request.rate)]
    process = subprocess.Popen(
        [*command, "--output", f"/dev/fd/{inherited[0]}" if inherited else str(trace.name)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        pass_fds=inherited,
        start_new_session=in_new_session,
        creationflags=BACKGROUND_FLAGS,
    )

    def follow() -> None:
        assert process.stdout
        process.stdout.readline()  # it has found the interpreter; until then, the signal would kill it
        try:
            _, errors = process.communicate(timeout=None if sys.platform == "win32" else request.seconds)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate()
        with trace:
            on_exit(PySpyExit(process.returncode, errors.decode(errors="replace"), trace.read()))

    threading.Thread(target=follow, daemon=True).start()
    return process


@contextmanager
def running_reader(py_spy: str) -> Iterator[int]:
    """Gives its PID, while its address holds this process's. The job's permission ends with it. Raises OSError."""
    with new_socket() as listener:
        listener.bind(address_of("reader", os.getpid()))
        listener.listen(socket.SOMAXCONN)
        process = subprocess.Popen(
            python_command(__name__, py_spy, str(listener.fileno())),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            start_new_session=True,  # signals for the job's process group are not for it
        )
    with process:
        yield process.pid


class ReadersPySpy(NamedTuple):
    connection: socket.socket

    def kill(self) -> None:
        self.connection.shutdown(socket.SHUT_WR)


def ask_reader(
    run_pids: Iterable[int], request: PySpyRequest, on_exit: Callable[[PySpyExit], None]
) -> ReadersPySpy | None:
    """Has the reader of the first of those processes that has one call `start_py_spy`."""

    def follow(connection: socket.socket) -> None:
        ending = PySpyExit(1, "the reader of `gputop run` gave no answer")
        with connection, connection.makefile("rb") as answer, suppress(OSError, DecodeError):
            ending = msgpack.decode(answer.read(), type=PySpyExit)
        on_exit(ending)

    for run_pid in run_pids:
        connection = new_socket()
        with suppress(OSError):
            connection.setblocking(False)  # or a listener that never accepts could keep it waiting
            connection.connect(address_of("reader", run_pid))
            connection.setblocking(True)
            if is_our_user(connection):
                connection.sendall(msgpack.encode(request))
                threading.Thread(target=follow, args=[connection], daemon=True).start()
                return ReadersPySpy(connection)
        connection.close()
    return None


def _serve(connection: socket.socket, py_spy: str) -> None:
    with connection, suppress(OSError, DecodeError):
        if not is_our_user(connection):
            return
        request = msgpack.decode(connection.recv(_LARGEST_REQUEST_BYTES), type=PySpyRequest)
        ending: SimpleQueue[PySpyExit] = SimpleQueue()
        try:
            process = start_py_spy(py_spy, request, ending.put, in_new_session=False)
        except OSError as error:
            ending.put(PySpyExit(1, str(error)))
        while ending.empty():
            if select.select([connection], [], [], _POLL_S)[0]:  # the asker has cancelled it, or has died
                process.kill()
                break
        connection.sendall(msgpack.encode(ending.get()))


def main(py_spy: str, listener_fd: str) -> None:
    """The reader's own end. It runs until stdin closes."""
    parent.ignore_signals()
    listener = socket.socket(fileno=int(listener_fd))
    while sys.stdin not in select.select([sys.stdin, listener], [], [])[0]:
        with suppress(OSError, RuntimeError):  # at a limit on files or threads, only this request fails
            threading.Thread(target=_serve, args=[listener.accept()[0], py_spy], daemon=True).start()
    if sys.platform != "win32":
        os.killpg(0, signal.SIGKILL)  # with every py-spy that still runs
