"""Builds a GPU's processes from its clients, and from the accounts that ROCm keeps."""

import os

from gputop.backends.drm import DrmCard, entries, proc_root, sysfs_root
from gputop.backends.drm.clients import Client, MemoryHeld, busiest, total_loads, total_memory
from gputop.backends.drm.files import text
from gputop.backends.drm.open_files import KFD, NodesByPid
from gputop.backends.readings import build_process
from gputop.model import Process, Unknown
from gputop.units import MIB

_COMPUTE_ENGINES = ("compute", "ccs")
_GRAPHICS_ENGINES = ("gfx", "render", "rcs")
_ROCM_HANDSHAKE_BYTES = 16 * MIB  # ROCm opens every GPU of the machine, and leaves a little on each

_ALIKE_SHARE = 0.1  # fdinfo also counts page tables, and is read at another moment


def processes_of(
    clients: list[Client], rocm_bytes: dict[int, int], silent: dict[int, Unknown], unified: bool
) -> list[Process]:
    """`rocm_bytes` has ROCm's processes, and `silent` those whose fdinfo tells nothing."""
    clients_by_pid: dict[int, list[Client]] = {pid: [] for pid in (*rocm_bytes, *silent)}
    for client in clients:
        clients_by_pid.setdefault(client.pid, []).append(client)
    processes = []
    for pid, own_clients in clients_by_pid.items():
        if process := _process(pid, own_clients, rocm_bytes.get(pid), silent.get(pid), unified):
            processes.append(process)
    return processes


def _process(
    pid: int, clients: list[Client], rocm_bytes: int | None, why_silent: Unknown | None, unified: bool
) -> Process | None:
    """None for a process that has only opened the device. `rocm_bytes` is None unless it uses ROCm."""
    reason = why_silent or Unknown.UNSUPPORTED
    memory = total_memory(clients, otherwise=reason)
    engines = _engines_used(clients)
    if not (engines or why_silent or _holds_memory(memory, rocm_bytes)):
        return None

    own_bytes, host_bytes = memory
    if unified:
        if not isinstance(own_bytes, Unknown):
            own_bytes += _or_zero(host_bytes)
        host_bytes = Unknown.UNSUPPORTED
    load = busiest(total_loads(clients)) if clients else reason
    if rocm_bytes is not None:
        if isinstance(load, Unknown) or load == 0:  # fdinfo shows its video and graphics, but not ROCm's own work
            load = Unknown.UNSUPPORTED
        own_bytes = max(rocm_bytes, _or_zero(own_bytes))  # both may count the same memory
    values = {"memory_bytes": own_bytes, "shared_memory_bytes": host_bytes, "util_pct": load}
    return build_process(pid, _kinds(engines, uses_rocm=rocm_bytes is not None), values)


def _engines_used(clients: list[Client]) -> set[str]:
    engines: set[str] = set()
    for client in clients:
        engines.update(engine for engine, busy in client.usage.busy.items() if busy)
    return engines


def _holds_memory(memory: MemoryHeld, rocm_bytes: int | None) -> bool:
    held = _or_zero(memory.own_bytes) + _or_zero(memory.host_bytes)
    if rocm_bytes is None:
        return held > 0
    return rocm_bytes > 0 or held > _ROCM_HANDSHAKE_BYTES


def _kinds(engines: set[str], uses_rocm: bool) -> tuple[str, ...]:
    computes = uses_rocm or not engines.isdisjoint(_COMPUTE_ENGINES)
    if not computes:
        return ("graphics",)
    if engines.isdisjoint(_GRAPHICS_ENGINES):
        return ("compute",)
    return ("compute", "graphics")


def _or_zero(size: int | Unknown) -> int:
    return 0 if isinstance(size, Unknown) else size


class Rocm:
    """Finds ROCm's processes. Their work goes through /dev/kfd, which accounts for memory but not for time."""

    def __init__(self, card: DrmCard) -> None:
        self._is_amdgpu = card.driver == "amdgpu"
        self._root = f"{sysfs_root()}/class/kfd/kfd"
        slot, _, _function = card.address.rpartition(".")
        topology = f"{self._root}/topology/nodes"
        nodes = [f"{topology}/{name}" for name in entries(topology)]
        self._gpu_ids = [text(f"{node}/gpu_id") for node in nodes if _slot_of(node) == slot]
        """ROCm's numbers for this GPU. A partitioned one has several."""

    def memory_by_pid(self, open_nodes: NodesByPid, clients: list[Client], unified: bool) -> dict[int, int]:
        """Bytes on this GPU, which may be 0, for every ROCm process of the machine."""
        rocm_pids = {pid for pid, nodes in open_nodes.items() if self._is_amdgpu and KFD in nodes.values()}
        accounts = self._read_accounts(clients)
        # A process that is in the accounts under its own PID needs no other.
        ours = {pid: size for pid, size in _bytes_by_pid(clients, unified).items() if pid not in accounts}
        strangers = {pid: size for pid, size in accounts.items() if pid not in open_nodes}
        for host_pid, pid in _pair_by_size(strangers, ours, rocm_pids).items():
            accounts[pid] = accounts.pop(host_pid)
        return dict.fromkeys(sorted(rocm_pids), 0) | accounts

    def _read_accounts(self, clients: list[Client]) -> dict[int, int]:
        """Bytes by the host's PID, or by ours where the number of the address space tells. Newer kernels give 0."""
        if not self._gpu_ids:
            return {}
        accounts = {}
        pid_by_pasid = {str(client.usage.pasid): client.pid for client in clients if client.usage.pasid}
        for host_pid in filter(str.isdecimal, entries(f"{self._root}/proc")):
            folder = f"{self._root}/proc/{host_pid}"
            pid = int(host_pid)
            if pid_by_pasid:
                pid = pid_by_pasid.get(text(f"{folder}/pasid"), pid)
            sizes = [text(f"{folder}/vram_{gpu_id}") for gpu_id in self._gpu_ids]
            accounts[pid] = sum(int(size) for size in sizes if size.isdecimal())
        return accounts


def _bytes_by_pid(clients: list[Client], unified: bool) -> dict[int, int]:
    """What fdinfo shows of the memory that ROCm accounts for, which on an APU may lie in system RAM."""
    sizes: dict[int, int] = {}
    for client in clients:
        size = client.usage.own_bytes or 0
        if unified:
            size += client.usage.host_bytes or 0
        sizes[client.pid] = sizes.get(client.pid, 0) + size
    return sizes


def _pair_by_size(strangers: dict[int, int], ours: dict[int, int], rocm_pids: set[int]) -> dict[int, int]:
    """By the host's PID, that of the same process in this container. The closest sizes are paired first."""
    candidates = [
        (abs(host_bytes - own_bytes), pid not in rocm_pids, host_pid, pid)
        for pid, own_bytes in ours.items()
        for host_pid, host_bytes in strangers.items()
        if _may_be_same(host_pid, host_bytes, own_bytes, uses_rocm=pid in rocm_pids)
    ]
    pairs: dict[int, int] = {}
    paired_pids = set()
    for *_rank, host_pid, pid in sorted(candidates):
        if host_pid not in pairs and pid not in paired_pids:
            pairs[host_pid] = pid
            paired_pids.add(pid)
    return pairs


def _may_be_same(host_pid: int, host_bytes: int, own_bytes: int, uses_rocm: bool) -> bool:
    """Whoever has /dev/kfd open has an account under some PID. Of any other process, only the very size is a sign."""
    if not uses_rocm:
        return host_bytes == own_bytes > 0 and not _exists_here(host_pid)
    are_alike = abs(host_bytes - own_bytes) <= max(host_bytes, own_bytes) * _ALIKE_SHARE
    return are_alike or not _exists_here(host_pid)


def _exists_here(pid: int) -> bool:
    """Then it is likely another user's process, though in a container it may have the number by chance."""
    return os.path.exists(f"{proc_root()}/{pid}")


def _slot_of(node: str) -> str | None:
    """Its PCI address without the function, in whose place a partitioned GPU has the partition's number."""
    words = text(f"{node}/properties").split()
    pairs = zip(words[::2], words[1::2], strict=False)
    properties = {name: int(value) for name, value in pairs if value.isdecimal()}
    if not properties.get("simd_count"):  # the node is a CPU
        return None
    domain = properties.get("domain", 0)
    location = properties.get("location_id", 0)  # 8 bits of bus, 5 of device, 3 of function
    bus = location >> 8
    device = (location >> 3) & 0b11111
    return f"{domain:04x}:{bus:02x}:{device:02x}"
