"""Files that only their owner may read, since the command lines in them can hold secrets."""

import os


def open_privately(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)
