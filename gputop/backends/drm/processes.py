"""From a GPU's clients, and from ROCm's own accounts, to its processes."""

from gputop.backends.drm import entries, sysfs_root
from gputop.backends.drm.clients import Client, busiest, engine_loads
from gputop.backends.drm.files import text
from gputop.backends.process import process_with
from gputop.model import Process
from gputop.units import MIB

_ENGINES = {"compute": ("compute", "ccs"), "graphics": ("gfx", "render", "rcs")}
_ROCM_HANDSHAKE_BYTES = 16 * MIB  # ROCm opens every GPU of the machine, and leaves a little on each


class Rocm:
    """ROCm's work goes through /dev/kfd, which accounts for memory but not for time."""

    def __init__(self, address: str) -> None:
        self._root = f"{sysfs_root()}/class/kfd/kfd"
        nodes = [f"{self._root}/topology/nodes/{node}" for node in entries(f"{self._root}/topology/nodes")]
        self._ids = [text(f"{node}/gpu_id") for node in nodes if _slot_of(node) == address.rpartition(".")[0]]

    def memory(self, clients: list[Client]) -> dict[int, int]:
        """Bytes on this GPU for every ROCm process of the machine."""
        held = {}
        # These are the host's PIDs. Inside a container, the address space's number tells which of ours is meant.
        ours = {str(client.pasid): client.pid for client in clients if client.pasid}
        for pid in filter(str.isdecimal, entries(f"{self._root}/proc") if self._ids else ()):
            folder = f"{self._root}/proc/{pid}"
            sizes = (text(f"{folder}/vram_{each}") for each in self._ids)
            owner = ours.get(text(f"{folder}/pasid"), int(pid)) if ours else int(pid)
            held[owner] = sum(int(size) for size in sizes if size.isdecimal())
        return held


def _slot_of(node: str) -> str | None:
    """Its PCI address without the function, in whose place a partitioned GPU has the partition's number."""
    words = text(f"{node}/properties").split()
    facts = {name: int(value) for name, value in zip(words[::2], words[1::2], strict=False) if value.isdecimal()}
    place = facts.get("location_id", 0)
    return f"{facts.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 31:02x}" if facts.get("simd_count") else None


def processes_of(clients: list[Client], rocm: dict[int, int], silent: dict[int, str], unified: bool) -> list[Process]:
    by_pid: dict[int, list[Client]] = {pid: [] for pid in (*rocm, *silent)}
    for client in clients:
        by_pid.setdefault(client.pid, []).append(client)
    processes = []
    for pid, own in by_pid.items():
        sized = [client for client in own if client.own_bytes is not None]
        unknown = silent.get(pid, "unsupported")
        memory = sum(client.own_bytes or 0 for client in sized) if sized else unknown
        shared = sum(client.host_bytes or 0 for client in sized) if sized else unknown
        used = {engine for client in own for engine, busy in client.busy.items() if busy}
        held = sum(size for size in (memory, shared) if isinstance(size, int))
        if not (used or pid in silent or rocm.get(pid) or held > _ROCM_HANDSHAKE_BYTES * (pid in rocm)):
            continue  # it has only opened the device
        load = busiest(engine_loads(own)) if own else unknown
        kinds = [kind for kind, engines in _ENGINES.items() if used.intersection(engines)]
        if pid in rocm:
            kinds, load = ["compute", *(kind for kind in kinds if kind != "compute")], "unsupported"
            memory = max(rocm[pid], memory if isinstance(memory, int) else 0)  # both may count the same memory
        if unified:
            memory, shared = shared, "unsupported"
        values = {"memory_bytes": memory, "shared_memory_bytes": shared, "util_pct": load}
        processes.append(process_with(pid, tuple(kinds) or ("graphics",), values))
    return processes
