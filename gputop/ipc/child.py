"""Runs a child process whose lines arrive by callback. Nothing here waits for it, since it may be unkillable."""

import errno
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any
from weakref import WeakSet

from gputop.errors import AT_THE_PROCESS_LIMIT
from gputop.text import MAX_LINE_BYTES

# The `creationflags` for a child that opens no console window and doesn't get the user's Ctrl-C.
if sys.platform == "win32":
    BACKGROUND_FLAGS = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
else:
    BACKGROUND_FLAGS = 0

_READ_BYTES = 2**16
_MAX_STDERR_LINE_BYTES = 4096
_STDERR_WAIT_S = 0.5

_to_children: WeakSet[IO[bytes]] = WeakSet()


def _close_in_a_fork() -> None:
    """A child ends when its stdin closes, so a fork of this process, such as a data loader's, must not hold it open."""
    for stream in _to_children:
        stream.close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_in_a_fork)


class LinePipe:
    def __init__(
        self,
        argv: Sequence[str],
        on_line: Callable[[bytes], None],
        on_end: Callable[[int], None],
        detaches: bool = False,
        **options: Any,
    ) -> None:
        """The callbacks run on another thread; `on_end` gets the exit status. `options` go to Popen.

        A program that `detaches` starts a process group, forks, and exits at once. Its status is then always 0.
        """
        self.alive = True
        self._detaches = detaches
        self._starter_pid = os.getpid()
        self._process = subprocess.Popen(
            argv, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options
        )
        assert self._process.stdin
        _to_children.add(self._process.stdin)
        import logging  # while the child starts, instead of before

        if detaches:
            self._process.wait()
        self._logger = logging.getLogger(__name__)
        self._logs_stderr = self._logger.isEnabledFor(logging.DEBUG)
        self.last_stderr_line = ""
        self._stderr_reader = threading.Thread(target=self._read_stderr, daemon=True)
        try:
            self._stderr_reader.start()
            threading.Thread(target=self._read_stdout, args=[on_line, on_end], daemon=True).start()
        except RuntimeError:
            self._close_stdin()
            self._process.kill()
            self._process.wait()  # it has had no time to get stuck, and a zombie would count towards the limit
            raise OSError(errno.EAGAIN, AT_THE_PROCESS_LIMIT) from None

    def _read_stdout(self, on_line: Callable[[bytes], None], on_end: Callable[[int], None]) -> None:
        for line in _lines(self._process.stdout, MAX_LINE_BYTES):
            on_line(line)
        self._close_stdin()
        status = self._process.wait()
        self.alive = False
        self._stderr_reader.join(_STDERR_WAIT_S)  # its last line may say why it ended
        on_end(status)

    def _read_stderr(self) -> None:
        for line in _lines(self._process.stderr, _MAX_STDERR_LINE_BYTES):
            if text := line.decode(errors="replace").strip():
                self.last_stderr_line = text
                self._logger.debug("%s", text)

    def send(self, data: bytes) -> None:
        with suppress(OSError, ValueError):  # it has ended, which `on_end` reports
            assert self._process.stdin
            self._process.stdin.write(data)

    def _close_stdin(self) -> None:
        with suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def kill(self) -> None:
        self._close_stdin()
        with suppress(OSError):
            is_ours = os.getpid() == self._starter_pid  # and not that of the process from which this one was forked
            if self._detaches and self.alive and is_ours and sys.platform != "win32":
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        if self._logs_stderr:
            self._stderr_reader.join(_STDERR_WAIT_S)  # or a one-shot would end before its log is through


def _lines(stream: IO[bytes] | None, max_bytes: int) -> Iterator[bytes]:
    """Whole lines. One that is longer than `max_bytes` comes out cut, and its rest is skipped."""
    assert stream
    line = bytearray()
    skipping = False
    with stream, suppress(OSError):
        while data := os.read(stream.fileno(), _READ_BYTES):
            *line_ends, unfinished = data.split(b"\n")
            for line_end in line_ends:
                if not skipping:
                    yield bytes(line + line_end)[:max_bytes]
                line.clear()
                skipping = False
            if skipping:
                continue
            line += unfinished
            if len(line) > max_bytes:
                yield bytes(line[:max_bytes])
                line.clear()
                skipping = True


# The command line after this program is: MODULE [ARGUMENT...] -- PATH_ENTRY...
# It sets the path before it imports anything, where `python -m` would import from the working directory.
_PROGRAM = (
    "import sys; "
    "divider = sys.argv.index('--'); "
    "sys.path[:] = sys.argv[divider + 1:]; "
    "import importlib; "
    "importlib.import_module(sys.argv[1]).main(*sys.argv[2:divider])"
)


def python_command(module: str, *arguments: str) -> list[str]:
    """The command that calls a module's `main` with these arguments, none of which may be `--`."""
    # -S saves the time that `site` would take to work out the path again.
    return [sys.executable, "-S", "-c", _PROGRAM, module, *arguments, "--", *_import_path()]


def _import_path() -> list[str]:
    """Our own path, less the working directory and the script's folder: a user's `queue.py` there must not run."""
    path = [entry for entry in sys.path if isinstance(entry, str) and os.path.isabs(entry)]
    if path and path[0] == sys.path[0] and _is_launch_folder(path[0]):
        del path[0]
    # gputop may have come from the entry just dropped, or through an editable install's hook, which -S leaves out.
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    package_parent = os.path.dirname(package)
    if package_parent not in path:
        path.insert(0, package_parent)
    return path


def _is_launch_folder(entry: str) -> bool:
    """Whether this is the folder that Python puts first on the path, for a script or for `-m`."""
    if not sys.argv:
        return False
    try:
        folders = (os.path.dirname(sys.argv[0]), os.getcwd())
    except OSError:  # the working directory was deleted
        return False
    return any(os.path.realpath(folder) == os.path.realpath(entry) for folder in folders)
