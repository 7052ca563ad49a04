"""How a process ended."""

import signal

_KILLED_BY_SIGNAL = 128  # the shell adds the signal's number to this


def fatal_signal(status: int) -> str | None:
    """The name of the signal that killed it, if one did: its status is then minus the signal's number."""
    if status >= 0:
        return None
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"


def shell_exit_code(status: int) -> int:
    """What a shell would give as `$?`."""
    return status if status >= 0 else _KILLED_BY_SIGNAL + abs(status)
