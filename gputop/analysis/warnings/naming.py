"""How a warning names a process."""

from gputop.model import Process
from gputop.text import crop
from gputop.text.commands import without_arguments

_LONGEST_NAME = 32


def named(process: Process) -> str:
    """Without any argument: a warning is stored, and `--redact` can't take one out of it afterwards."""
    name = without_arguments(process.name or "")
    return f"{crop(name, _LONGEST_NAME)} (PID {process.pid})" if name else f"PID {process.pid}"
