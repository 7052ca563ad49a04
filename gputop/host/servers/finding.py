"""Finds the process of a server that listens, and its port.

A stray byte can end a training job's rendezvous, so nothing is tried out: a port is known to be the server's, or left.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from gputop.catalog.servers import SERVERS, ServerKind
from gputop.host import ports
from gputop.host.ports import TcpSocket
from gputop.host.process_stat import read_stat
from gputop.model import Unknown
from gputop.text.commands import flag_among, short_command, value_of_flag

_MOST_ANCESTORS = 3  # a worker may have an engine or a controller above it, and on Windows a redirector
_PORTS_OF_ANY_WEB_APP = {8000, 8080}


class NoFigures(Exception):
    """Its message is a sentence for the user."""

    def __init__(self, reason: Unknown, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class Listener(NamedTuple):
    """The process of a server that takes its requests."""

    kind: str
    pid: int
    start_id: int
    words: Sequence[str]
    """Its command, which may hold secrets."""

    @property
    def description(self) -> ServerKind:
        return SERVERS[self.kind]

    def has_flag(self, *flags: str) -> bool:
        return flag_among(self.words, flags) is not None

    def value_of(self, flag: str) -> str | None:
        return value_of_flag(self.words, [flag])


def listener_of(pid: int) -> Listener | None:
    """The process itself or an ancestor, whichever is the nearest of the first kind that matches."""
    commands: dict[int, list[str]] = {}
    with suppress(psutil.Error):
        process: psutil.Process | None = psutil.Process(pid)
        while process and len(commands) <= _MOST_ANCESTORS:
            commands[process.pid] = [word for word in process.cmdline() if word]
            process = process.parent()
    for code, kind in SERVERS.items():
        for own_pid, command in commands.items():
            if re.match(kind.listener, short_command(command)):
                words = command[0].split() if len(command) == 1 else command  # a title has it all in one
                return Listener(code, own_pid, read_stat(own_pid).start_id, words)
    return None


class Endpoint(NamedTuple):
    host: str
    port: int
    in_the_network_of: int | None
    """The server's PID, if it has a network of its own. Another container may have the same address."""


def endpoint_of(listener: Listener) -> Endpoint:
    """Raises NoFigures."""
    for flag in listener.description.not_http_flags:
        if listener.has_flag(flag):
            raise NoFigures(Unknown.UNSUPPORTED, f"With {flag} it has no one port for plain HTTP, so it is not asked.")
    if (listener.value_of("--host") or "").endswith(".sock"):
        raise NoFigures(Unknown.UNSUPPORTED, "It listens on a Unix socket, so it is not asked.")
    try:
        sockets = _own_sockets(listener)
    except PermissionError:
        sockets = _sockets_of_its_user(listener)
    for each in sorted(sockets, key=lambda each: each.address.version):
        if host := ports.address_from_here(listener.pid, each):
            return Endpoint(host, each.port, listener.pid if ports.has_its_own_network(listener.pid) else None)
    where = "listens only inside its container" if sockets[0].address.is_loopback else "is in a container's own network"
    raise NoFigures(Unknown.UNSUPPORTED, f"It {where}, so its port can't be reached from here. Run gputop in there.")


def _given_port(listener: Listener) -> int | None:
    value = listener.value_of("--port") or ""
    return int(value) or None if value.isdecimal() else None


def _own_sockets(listener: Listener) -> list[TcpSocket]:
    """Those on the port that its command gives, or else on its only one, or else on its default."""
    own = ports.listeners_of(listener.pid)
    given = _given_port(listener)
    if given is None and ports.may_take_requests(own):
        return own  # a variable or a file may have set it
    wanted = (given,) if given else listener.description.default_ports
    if found := [each for each in own if each.port in wanted] or _sockets_of_its_children(listener, wanted):
        return found
    if given is None and len({each.port for each in own}) > 1:
        raise NoFigures(
            Unknown.UNSUPPORTED, "It listens on several ports. Start it with --port, so that gputop can tell."
        )
    raise NoFigures(Unknown.WARMING_UP, "It does not listen on its port yet.")


def _sockets_of_its_children(listener: Listener, wanted: Sequence[int]) -> list[TcpSocket]:
    """vLLM can leave its port to several front ends."""
    found = []
    for child in psutil.Process(listener.pid).children():
        with suppress(OSError):
            found += [each for each in ports.listeners_of(child.pid) if each.port in wanted]
    return found


def _sockets_of_its_user(listener: Listener) -> list[TcpSocket]:
    """For another user's server, such as Ollama's service. That user listens on a port that it must have got."""
    users = ports.listeners_of_its_user(listener.pid)
    given, is_in_a_container = _given_port(listener), ports.has_its_own_network(listener.pid)
    wanted = set(listener.description.default_ports)
    if given:
        wanted = {given}
    elif listener.has_flag("--config"):
        wanted = set()
    elif not is_in_a_container and len({each.port for each in users}) > 1:
        wanted -= _PORTS_OF_ANY_WEB_APP  # a variable may have given it another
    can_tell = listener.description.binds_before_loading or is_in_a_container
    if can_tell and (found := [each for each in users if each.port in wanted - ports.RENDEZVOUS_PORTS]):
        return found
    if can_tell and given:
        raise NoFigures(Unknown.WARMING_UP, "It does not listen on its port yet.")
    raise NoFigures(Unknown.DENIED, "Only its own user and root can see which port it listens on.")
