"""How a process ended."""

import signal


def fatal_signal(status: int) -> str | None:
    """The name of the signal that killed it, if one did: its status is then minus the signal's number."""
    if status >= 0:
        return None
    try:
        return signal.Signals(-status).name
    except ValueError:
        return f"signal {-status}"
