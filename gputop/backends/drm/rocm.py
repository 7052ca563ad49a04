"""Finds ROCm's processes. Their work goes through /dev/kfd, which accounts for memory but not for time."""

from gputop.backends.drm import Card, entries, sysfs_root
from gputop.backends.drm.clients import Client
from gputop.backends.drm.files import text
from gputop.backends.drm.open_files import KFD, NodesByPid


class Rocm:
    def __init__(self, card: Card) -> None:
        self._is_amdgpu = card.driver == "amdgpu"
        self._root = f"{sysfs_root()}/class/kfd/kfd"
        slot, _, _function = card.address.rpartition(".")
        topology = f"{self._root}/topology/nodes"
        nodes = [f"{topology}/{name}" for name in entries(topology)]
        self._gpu_ids = [text(f"{node}/gpu_id") for node in nodes if _slot_of(node) == slot]
        """ROCm's numbers for this GPU. A partitioned one has several."""

    def memory_by_pid(self, open_nodes: NodesByPid, clients: list[Client]) -> dict[int, int]:
        """Bytes on this GPU, which may be 0, for every ROCm process of the machine."""
        held = {}
        if self._is_amdgpu:
            held = {pid: 0 for pid, nodes in open_nodes.items() if KFD in nodes.values()}
        if not self._gpu_ids:
            return held
        # ROCm lists the host's PIDs. Inside a container, the address space's number tells which of ours is meant.
        pid_by_pasid = {str(client.usage.pasid): client.pid for client in clients if client.usage.pasid}
        for host_pid in filter(str.isdecimal, entries(f"{self._root}/proc")):
            folder = f"{self._root}/proc/{host_pid}"
            pid = int(host_pid)
            if pid_by_pasid:
                pid = pid_by_pasid.get(text(f"{folder}/pasid"), pid)
            sizes = [text(f"{folder}/vram_{gpu_id}") for gpu_id in self._gpu_ids]
            held[pid] = sum(int(size) for size in sizes if size.isdecimal())
        return held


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
