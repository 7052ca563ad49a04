"""What a process has open, on Linux."""

import os
from collections.abc import Iterator
from contextlib import suppress


def open_files(pid: int) -> Iterator[str]:
    """Each is a path, or a name such as `pipe:[7]`. Raises OSError."""
    for number in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):  # it was closed meanwhile
            yield os.readlink(f"/proc/{pid}/fd/{number}")
