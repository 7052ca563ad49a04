"""Follows a GPU's clients and their loads. A client is one opening of the device, which several processes may share.

The driver tells what each has used in /proc/PID/fdinfo/FD.
"""

import re
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from gputop.backends.drm import DrmCard
from gputop.backends.drm.files import Files, text
from gputop.backends.drm.open_files import KFD, NodesByPid, node_ownership
from gputop.model import Unknown
from gputop.units import GIB, KIB, MIB

_Lines = dict[bytes, tuple[bytes, bytes]]
"""By key, the value and its unit."""

_LINE = re.compile(rb"^(drm-[^:\s]+|pasid):[ \t]*(\S+)[ \t]*(\w*)", re.MULTILINE)
# A statistic, then the engine or memory region that it is about. Longer names come before those that they start with.
_KEY = re.compile(r"drm-(engine-capacity|engine|total-cycles|cycles|resident|memory)-(.+)")
_UNITS = {b"KiB": KIB, b"kB": KIB, b"MiB": MIB, b"GiB": GIB}
_OWN_REGION = re.compile(r"(vram|local)\d*")
_HOST_REGION = re.compile(r"gtt|system\d*")

# They open the device on a compositor's behalf, and keep a copy.
_BROKERS = ("systemd", "systemd-logind", "elogind", "elogind-daemon", "seatd")
_MIN_WINDOW_S = 0.04

Loads = dict[str, float]
"""In percent, by engine."""


class ClientUsage(NamedTuple):
    pasid: int
    """The number of its address space, or 0."""
    own_bytes: int | None
    """In the GPU's own memory. It is None, like `host_bytes`, where the driver tells nothing of memory."""
    host_bytes: int | None
    busy: dict[str, int]
    """By engine, running totals of nanoseconds, or of cycles where `total_cycles` has the engine."""
    total_cycles: dict[str, int]
    capacity: dict[str, int]
    """By engine, how many of that kind there are."""


def _split_lines(content: bytes) -> _Lines:
    return {key: (value, unit) for key, value, unit in _LINE.findall(content)}


def _value_of(lines: _Lines, key: bytes) -> bytes | None:
    if key not in lines:
        return None
    value, _unit = lines[key]
    return value


def _parse_usage(lines: _Lines) -> ClientUsage:
    pasid = 0
    statistics: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for key, (value, unit) in lines.items():
        if not value.isdigit():
            continue
        if key == b"pasid":
            pasid = int(value)
        elif match := _KEY.fullmatch(key.decode(errors="replace")):
            statistic, subject = match.groups()
            statistics[statistic][subject] = int(value) * _UNITS.get(unit, 1)
    # `memory` is the older name of `resident`. It stands in for that, and is never added to it.
    regions = statistics["memory"] | statistics["resident"]
    total_cycles = statistics["total-cycles"]
    cycles = {engine: count for engine, count in statistics["cycles"].items() if engine in total_cycles}
    return ClientUsage(
        pasid,
        own_bytes=_bytes_in(regions, _OWN_REGION),
        host_bytes=_bytes_in(regions, _HOST_REGION),
        busy=statistics["engine"] | cycles,
        total_cycles=total_cycles,
        capacity=statistics["engine-capacity"],
    )


def _bytes_in(regions: dict[str, int], names: re.Pattern[str]) -> int | None:
    if not regions:
        return None
    return sum(size for name, size in regions.items() if names.fullmatch(name))


@dataclass(slots=True)
class Client:
    pid: int
    read_at: float
    usage: ClientUsage
    loads: Loads | Unknown = Unknown.WARMING_UP


class Clients:
    def __init__(self, card: DrmCard, files: Files, proc_root: str) -> None:
        self.silent: dict[int, Unknown] = {}
        """The processes that have the GPU open but whose fdinfo tells nothing, as on old kernels, and why."""
        self._card = card
        self._files = files
        self._proc_root = proc_root
        self._is_own_node = node_ownership(card.device)
        self._last: dict[bytes, Client] = {}
        """By client ID."""

    def forget(self) -> None:
        self._last = {}

    def read(self, open_nodes: NodesByPid) -> list[Client]:
        found: dict[bytes, Client] = {}
        self.silent = {}
        for pid in sorted(open_nodes):  # a parent before the workers that inherit its files
            for fd, node in open_nodes[pid].items():
                lines = self._read_fdinfo(pid, fd, node)
                if not lines:
                    continue
                client_id = _value_of(lines, b"drm-client-id") or b"%d" % pid
                client = found.get(client_id)
                if client is None:
                    client = Client(pid, time.monotonic(), _parse_usage(lines))
                    client.loads = self._measure(client, self._last.get(client_id))
                    found[client_id] = client
                elif client.pid != pid and self._is_broker(client.pid):
                    client.pid = pid
        self._last = found
        return list(found.values())

    def _read_fdinfo(self, pid: int, fd: str, node: int) -> _Lines | None:
        """None unless it is about this GPU. A process whose fdinfo should be, but tells nothing, goes into `silent`."""
        if node == KFD or self._is_own_node.get(node) is False:  # reading another GPU's fdinfo could wake it
            return None
        content = self._files.read(f"{self._proc_root}/{pid}/fdinfo/{fd}")
        if content is Unknown.UNSUPPORTED:  # the file has been closed since
            return None
        reason = Unknown.UNSUPPORTED
        if isinstance(content, Unknown):
            reason = content
        else:
            lines = _split_lines(content)
            if address := _value_of(lines, b"drm-pdev"):
                return lines if address.lower() == self._card.address.encode() else None
        if node in self._is_own_node and not self._is_broker(pid):
            self.silent[pid] = reason
        return None

    def _is_broker(self, pid: int) -> bool:
        name = text(f"{self._proc_root}/{pid}/comm")
        return name in _BROKERS if name else pid == 1

    def _measure(self, client: Client, before: Client | None) -> Loads | Unknown:
        # Only amdgpu leaves an engine out until its first use. With other drivers, no engines means no figures.
        if not client.usage.busy and self._card.driver != "amdgpu":
            return Unknown.UNSUPPORTED
        if before is None or client.read_at - before.read_at < _MIN_WINDOW_S:
            return Unknown.WARMING_UP
        loads = _loads_between(before, client)
        if client.usage.busy and not loads:
            return Unknown.WARMING_UP
        return loads


def _loads_between(before: Client, client: Client) -> Loads:
    usage = client.usage
    loads = {}
    for engine, busy in usage.busy.items():
        earlier = before.usage.busy.get(engine, 0)
        # A counter may step back for a while. The next window then starts from its highest value.
        usage.busy[engine] = max(busy, earlier)
        window = _window_of(engine, before, client)
        if window > 0:
            loads[engine] = max(busy - earlier, 0) / window / (usage.capacity.get(engine) or 1) * 100
    return loads


def _window_of(engine: str, before: Client, client: Client) -> float:
    """In the unit of that engine's counter: cycles or nanoseconds."""
    cycles = client.usage.total_cycles.get(engine)
    if cycles is None:
        return (client.read_at - before.read_at) * 1e9
    return cycles - before.usage.total_cycles.get(engine, cycles)


def total_loads(clients: list[Client]) -> Loads | Unknown:
    """Each engine's load from all these clients, or the reason why none of them has one."""
    measured = [client.loads for client in clients if not isinstance(client.loads, Unknown)]
    if not measured:
        if any(client.loads is Unknown.WARMING_UP for client in clients):
            return Unknown.WARMING_UP
        return Unknown.UNSUPPORTED
    totals: Loads = {}
    for loads in measured:
        for engine, percent in loads.items():
            totals[engine] = totals.get(engine, 0) + percent
    return totals


def busiest(loads: Loads | Unknown, engines: tuple[str, ...] | None = None) -> float | Unknown:
    """The highest load among the named engines, or among all."""
    if isinstance(loads, Unknown):
        return loads
    percents = [percent for engine, percent in loads.items() if engines is None or engine in engines]
    # Counters and clock are read at slightly different times, so a full load can pass 100%.
    return round(min(max(percents, default=0), 100.0), 1)


class MemoryHeld(NamedTuple):
    own_bytes: int | Unknown
    host_bytes: int | Unknown


def total_memory(clients: list[Client], otherwise: Unknown) -> MemoryHeld:
    """The sum over these clients, or `otherwise` where none of them tells."""
    usages = [client.usage for client in clients if client.usage.own_bytes is not None]
    if not usages:
        return MemoryHeld(otherwise, otherwise)
    return MemoryHeld(
        own_bytes=sum(usage.own_bytes or 0 for usage in usages),
        host_bytes=sum(usage.host_bytes or 0 for usage in usages),
    )
