"""A GPU's clients, from fdinfo. A client is one opening of the device, which several processes may share."""

import re
import time
from dataclasses import dataclass, field

from gputop.backends.drm import Card
from gputop.backends.drm.files import Files, text
from gputop.backends.drm.holders import KFD, nodes_of

_LINE = re.compile(rb"^(drm-[^:\s]+|pasid):[ \t]*(\S+)[ \t]*(\w*)", re.MULTILINE)
_UNITS = {b"KiB": 2**10, b"kB": 2**10, b"MiB": 2**20, b"GiB": 2**30}
# Longer prefixes come before those that they start with.
_KEY = re.compile(r"drm-(engine-capacity|engine|total-cycles|cycles|resident|memory)-(.+)")
_OWN_MEMORY, _HOST_MEMORY = re.compile(r"(vram|local)\d*"), re.compile(r"gtt|system\d*")
# They open the device on a compositor's behalf, and keep a copy.
_BROKERS = ("systemd", "systemd-logind", "elogind", "elogind-daemon", "seatd")
_MIN_WINDOW_S = 0.04
_Lines = dict[bytes, tuple[bytes, bytes]]


@dataclass(slots=True)
class Client:
    pid: int
    read_at: float
    pasid: int = 0
    own_bytes: int | None = None
    host_bytes: int | None = None
    busy: dict[str, int] = field(default_factory=dict)
    """By engine, running totals of nanoseconds, or of cycles where `clock` has the engine."""
    clock: dict[str, int] = field(default_factory=dict)
    capacity: dict[str, int] = field(default_factory=dict)
    load: dict[str, float] | str = "warming_up"
    """By engine in percent, or the reason why that is unknown."""


class Clients:
    def __init__(self, card: Card, files: Files, proc: str) -> None:
        self._card, self._files, self._proc = card, files, proc
        self._is_own = nodes_of(card.device)
        self._last: dict[bytes, Client] = {}
        self.silent: dict[int, str] = {}
        """The processes that have the GPU open but whose fdinfo tells nothing, as on old kernels, and why."""

    def forget(self) -> None:
        self._last = {}

    def read(self, open_files: dict[int, dict[str, int]]) -> list[Client]:
        found: dict[bytes, Client] = {}
        self.silent = {}
        for pid in sorted(open_files):  # a parent before the workers that inherit its files
            for fd, node in open_files[pid].items():
                if not (lines := self._fdinfo(pid, fd, node)):
                    continue
                key = lines.get(b"drm-client-id", (b"%d" % pid,))[0]
                if key not in found:
                    found[key] = _parse(Client(pid, time.monotonic()), lines)
                    _measure(found[key], self._last.get(key), lists_idle_engines=self._card.driver != "amdgpu")
                elif found[key].pid != pid and self._is_broker(found[key].pid):
                    found[key].pid = pid
        self._last = found
        return list(found.values())

    def _fdinfo(self, pid: int, fd: str, node: int) -> _Lines | None:
        if node == KFD or self._is_own.get(node) is False:  # reading another GPU's fdinfo could wake it
            return None
        content = self._files.read(f"{self._proc}/{pid}/fdinfo/{fd}")
        lines = {} if isinstance(content, str) else {key: (value, unit) for key, value, unit in _LINE.findall(content)}
        if b"drm-pdev" in lines:
            return lines if lines[b"drm-pdev"][0].lower() == self._card.address.encode() else None
        closed = isinstance(content, str) and content == "unsupported"
        if node in self._is_own and not closed and not self._is_broker(pid):
            self.silent[pid] = content if isinstance(content, str) else "unsupported"
        return None

    def _is_broker(self, pid: int) -> bool:
        name = text(f"{self._proc}/{pid}/comm")
        return name in _BROKERS if name else pid == 1


def _parse(client: Client, lines: _Lines) -> Client:
    tables: dict[str, dict[str, int]] = {}
    for key, (value, unit) in lines.items():
        if not value.isdigit() or len(value) > 20:
            continue
        if key == b"pasid":
            client.pasid = int(value)
        elif found := _KEY.fullmatch(key.decode(errors="replace")):
            tables.setdefault(found[1], {})[found[2]] = int(value) * _UNITS.get(unit, 1)
    regions = tables.get("memory", {}) | tables.get("resident", {})  # the older key stands in, and is never added
    if regions:
        client.own_bytes = sum(size for name, size in regions.items() if _OWN_MEMORY.fullmatch(name))
        client.host_bytes = sum(size for name, size in regions.items() if _HOST_MEMORY.fullmatch(name))
    client.capacity, client.clock = tables.get("engine-capacity", {}), tables.get("total-cycles", {})
    cycles = {name: count for name, count in tables.get("cycles", {}).items() if name in client.clock}
    client.busy = tables.get("engine", {}) | cycles
    return client


def _measure(client: Client, before: Client | None, lists_idle_engines: bool) -> None:
    if not client.busy and lists_idle_engines:
        client.load = "unsupported"
    if before is None or client.load == "unsupported" or client.read_at - before.read_at < _MIN_WINDOW_S:
        return
    load = {}
    for engine, busy in client.busy.items():
        earlier = before.busy.get(engine, 0)  # amdgpu leaves an engine out until its first use
        client.busy[engine] = max(busy, earlier)  # a counter may step back for a while
        if engine in client.clock:
            window: float = client.clock[engine] - before.clock.get(engine, client.clock[engine])
        else:
            window = (client.read_at - before.read_at) * 1e9
        if window > 0:
            load[engine] = max(busy - earlier, 0) / window / (client.capacity.get(engine) or 1) * 100
    client.load = load if load or not client.busy else "warming_up"


def engine_loads(clients: list[Client]) -> dict[str, float] | str:
    """Each engine's load from all these clients, or the reason why none of them has one."""
    loads = [client.load for client in clients if not isinstance(client.load, str)]
    if not loads:
        return "warming_up" if any(client.load == "warming_up" for client in clients) else "unsupported"
    return {engine: sum(load.get(engine, 0) for load in loads) for engine in {name for load in loads for name in load}}


def busiest(loads: dict[str, float] | str, *engines: str) -> float | str:
    """Among the named engines, or among all. Counters and clock are read at slightly different times: hence the cap."""
    if isinstance(loads, str):
        return loads
    return round(min(max((pct for name, pct in loads.items() if not engines or name in engines), default=0), 100.0), 1)
