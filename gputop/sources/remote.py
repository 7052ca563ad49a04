"""One other host, through the user's own ssh. Nothing that it sends is trusted, not even its name or its clock."""

import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gputop import units
from gputop.errors import GputopError
from gputop.model import SCHEMA, Error, Host, Snapshot, decode, format_time
from gputop.sampler.config import STARTUP_TIMEOUT_S, SamplerConfig
from gputop.sources.pipe import LinePipe
from gputop.text import storable

CONNECT_TIMEOUT_S = 10
MAX_SNAPSHOT_BYTES = 4 * 2**20
_MAX_GPUS, _MAX_PROCESSES = 256, 10_000
_FIRST_RETRY_S, _LAST_RETRY_S = 1.0, 30.0
_FIRST_LOGIN_RETRY_S, _LAST_LOGIN_RETRY_S = 30.0, 600.0  # servers ban those who fail to log in often
_RECONNECT_S = 20.0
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


class _Connection:
    def __init__(self, target: str, command: str, on_change: Callable[[], None]) -> None:
        self.started_at, self._on_change = time.monotonic(), on_change
        self.latest: tuple[bytes, float, float] | None = None  # the line, and its arrival by both clocks
        self.status: int | None = None
        argv = ["ssh", "-T", "-a", "-x", *(f"-o{option}" for option in _SSH_OPTIONS), "--", target, command]
        # BatchMode doesn't reach a jump host's ssh, so that is left with no terminal and no dialog to ask in.
        apart: dict[str, Any] = (
            {"creationflags": 0x08000200} if sys.platform == "win32" else {"start_new_session": True}
        )
        self.pipe = LinePipe(argv, self._take, self._end, env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"}, **apart)

    def _take(self, line: bytes) -> None:
        if line.startswith(b"{") or len(line) > MAX_SNAPSHOT_BYTES:  # the rest is a login script's chatter
            self.latest = line, time.monotonic(), time.time()
            self._on_change()
        time.sleep(0.002)  # holds back a host that floods

    def _end(self, status: int) -> None:
        self.status = status
        self._on_change()


class Remote:
    def __init__(self, target: str, command: str, config: SamplerConfig, on_change: Callable[[], None]) -> None:
        self._target, self._command, self._config, self._on_change = target, command, config, on_change
        self._connection: _Connection | None = None
        self._taken: object = None
        self._last: Snapshot | None = None
        self._failure: Error | None = None
        self._retry_at = self._retry_s = 0.0
        self._late_s = 3 * config.interval_s + config.timeout_s

    @property
    def has_news(self) -> bool:
        connection = self._connection
        return connection is not None and (
            connection.status is not None or connection.latest not in (None, self._taken)
        )

    @property
    def is_up(self) -> bool:
        return self._last is not None

    def connect(self) -> None:
        """Unless it is connected, or it is too soon to try again."""
        if self._connection is None and time.monotonic() >= self._retry_at:
            try:
                self._connection = _Connection(self._target, self._command, self._on_change)
            except OSError as error:
                self._fail(GputopError(f"ssh can't be run: {error.strerror}.", "ssh_failed"))

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.pipe.kill()

    def snapshot(self) -> Snapshot:
        try:
            if (connection := self._connection) and (snapshot := self._receive(connection)):
                return snapshot
        except GputopError as error:
            self._fail(error)
        self._last = None
        unknown = dict.fromkeys(("cpu_pct", "memory_used_bytes", "memory_total_bytes"), "error")
        return Snapshot(
            schema=SCHEMA,
            time=format_time(time.time()),
            interval_s=self._config.interval_s,
            host=Host(self._target, status="unreachable", missing=unknown),
            gpus=(),
            errors=(self._failure or Error("host_connecting", "Connecting: no answer yet."),),
        )

    def _receive(self, connection: _Connection) -> Snapshot | None:
        status, latest = connection.status, connection.latest
        silent_s = time.monotonic() - (latest[1] if latest else connection.started_at)
        if latest and latest is not self._taken and silent_s < self._late_s:
            self._taken, snapshot = latest, _checked(latest[0])
            host = replace(snapshot.host, name=self._target, status="ok")
            self._last = replace(snapshot, host=host, time=format_time(latest[2]), interval_s=self._config.interval_s)
            self._failure, self._retry_s = None, 0.0
            return self._last
        if status is not None:
            raise _why_ended(status, connection.pipe.last_words)
        silence = GputopError(f"No answer for {units.duration(silent_s)}.", "host_silent")
        if silent_s > (self._late_s + _RECONNECT_S if latest else CONNECT_TIMEOUT_S + STARTUP_TIMEOUT_S + 10):
            raise silence
        if silent_s > (self._late_s if latest else CONNECT_TIMEOUT_S + 1):
            self._failure = Error(silence.code, str(silence))
        elif self._last:
            gpus = tuple(replace(gpu, age_s=min(round(gpu.age_s + silent_s, 1), 1e15)) for gpu in self._last.gpus)
            return replace(self._last, time=format_time(time.time()), gpus=gpus)
        return None

    def _fail(self, error: GputopError) -> None:
        self.close()
        refused = error.code == "login_refused"
        first, last = (_FIRST_LOGIN_RETRY_S, _LAST_LOGIN_RETRY_S) if refused else (_FIRST_RETRY_S, _LAST_RETRY_S)
        self._retry_s = min(max(self._retry_s * 2, first), last)
        self._failure, self._retry_at = Error(error.code, storable(str(error), 500)), time.monotonic() + self._retry_s


def _checked(line: bytes) -> Snapshot:
    if len(line) > MAX_SNAPSHOT_BYTES:
        raise GputopError(f"It sent a line longer than the limit of {MAX_SNAPSHOT_BYTES // 2**20} MiB.", "too_long")
    try:
        snapshot = decode(line)
    except GputopError as error:
        raise GputopError(f"Its answer can't be used: {error}", error.code) from None
    gpus = snapshot.gpus
    if len(gpus) > _MAX_GPUS or sum(len(gpu.processes or ()) for gpu in gpus) > _MAX_PROCESSES:
        raise GputopError(f"It sent more than {_MAX_GPUS} GPUs or {_MAX_PROCESSES} processes.", "too_long")
    return snapshot


def _why_ended(status: int, last_words: str) -> GputopError:
    said = storable(last_words.removeprefix("ssh: ").removeprefix("gputop: "), 300).rstrip(".")
    if status == 127 or "not recognized as" in said:  # a POSIX shell, or one of Windows
        return GputopError(f"gputop was not found there: give its path with --remote-command ({said}).", "no_gputop")
    if status != 255:
        return GputopError(f"gputop ended there with status {status}{said and ': '}{said}.", "remote_failed")
    if re.search(r"Permission denied \(|Too many authentication|Host key verification", said):
        remedy = "check its host key with ssh once" if "Host key" in said else "set up a key, or load it into ssh-agent"
        return GputopError(f"It needs a password or a prompt: {remedy} ({said}).", "login_refused")
    return GputopError(f"ssh: {said or 'the connection was closed'}.", "ssh_failed")
