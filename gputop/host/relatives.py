"""What is read of a process only when somebody asks for its details. It may block."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import psutil

from gputop.host.vitals import is_alive
from gputop.text import short_command, storable, storable_command

T = TypeVar("T")


class Relatives(NamedTuple):
    """Each is None where it can't be read."""

    directory: str | None = None
    parents: list[tuple[int, str]] | None = None
    children: list[tuple[int, str]] | None = None


def _attempt(read: Callable[[], T]) -> T | None:
    try:
        return read()
    except (psutil.Error, OSError):
        return None


def relatives_of(pid: int, start_id: int | None, redact: bool) -> Relatives:
    process = _attempt(lambda: psutil.Process(pid))
    if process is None or not is_alive(pid, start_id):
        return Relatives()

    def named(other: psutil.Process) -> tuple[int, str]:
        command = None if redact else _attempt(lambda: short_command(storable_command(other.cmdline())))
        return other.pid, command or storable(_attempt(other.name) or "?")

    return Relatives(
        _attempt(lambda: storable(process.cwd(), 1000)),
        _attempt(lambda: [named(parent) for parent in process.parents()]),
        _attempt(lambda: [named(child) for child in process.children()]),
    )


def own_user() -> str | None:
    return _attempt(lambda: psutil.Process().username())
