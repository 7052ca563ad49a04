"""Runs the user's own ssh to one host, keeps the newest line that it sent, and explains why it ended."""

import os
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from gputop.errors import GputopError
from gputop.ipc.child import BACKGROUND_FLAGS, LinePipe
from gputop.text import storable

CONNECT_TIMEOUT_S = 10
MAX_SNAPSHOT_BYTES = 4 * 2**20
_SSH_OPTIONS = (
    "BatchMode=yes",
    f"ConnectTimeout={CONNECT_TIMEOUT_S}",
    "ServerAliveInterval=15",
    # What a configuration sets up for interactive logins would clash with them, or end along with this one.
    "ClearAllForwardings=yes",
    "ControlMaster=no",
    "PermitLocalCommand=no",
    "RemoteCommand=none",
)
_PAUSE_AFTER_LINE_S = 0.002  # holds back a host that floods
_MAX_QUOTE = 300

# Exit statuses. Any other is that of the remote command.
_COMMAND_NOT_FOUND = 127
_SSH_FAILED = 255


class Arrival(NamedTuple):
    """A line, and when it came: by the monotonic clock and by the wall clock."""

    line: bytes
    at: float
    timestamp: float


class Connection:
    def __init__(self, target: str, command: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called on another thread, whenever `latest` or `exit_status` has changed."""
        self.started_at = time.monotonic()
        self.latest: Arrival | None = None
        self.exit_status: int | None = None
        self._on_change = on_change
        options = [f"-o{option}" for option in _SSH_OPTIONS]
        # BatchMode doesn't reach a jump host's ssh, so that is left with no terminal and no dialog to ask in.
        self._pipe = LinePipe(
            ["ssh", "-T", "-a", "-x", *options, "--", target, command],  # no terminal, no agent, no X11
            self._on_line,
            self._on_exit,
            env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,  # Windows ignores this
            creationflags=BACKGROUND_FLAGS,
        )

    def _on_line(self, line: bytes) -> None:
        # Anything else is a login script's chatter. A line that is too long is kept, to be reported.
        if line.startswith(b"{") or len(line) > MAX_SNAPSHOT_BYTES:
            self.latest = Arrival(line, time.monotonic(), time.time())
            self._on_change()
        time.sleep(_PAUSE_AFTER_LINE_S)

    def _on_exit(self, status: int) -> None:
        self.exit_status = status
        self._on_change()

    def close(self) -> None:
        self._pipe.kill()

    def why_ended(self) -> GputopError:
        said = self._pipe.last_stderr_line.removeprefix("ssh: ").removeprefix("gputop: ")
        said = storable(said, _MAX_QUOTE).rstrip(".")
        if self.exit_status == _COMMAND_NOT_FOUND or "not recognized as" in said:  # a POSIX shell, or one of Windows
            message = f"gputop was not found there: give its path with --remote-command ({said})."
            return GputopError(message, "no_gputop")
        if self.exit_status != _SSH_FAILED:
            detail = f": {said}" if said else ""
            return GputopError(f"gputop ended there with status {self.exit_status}{detail}.", "remote_failed")
        if re.search(r"Permission denied \(|Too many authentication|Host key verification", said):
            if "Host key" in said:
                remedy = "check its host key with ssh once"
            else:
                remedy = "set up a key, or load it into ssh-agent"
            return GputopError(f"It needs a password or a prompt: {remedy} ({said}).", "login_refused")
        return GputopError(f"ssh: {said or 'the connection was closed'}.", "ssh_failed")
