"""GPU memory summed by user and by owner."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gputop.model import LARGEST_COUNT, Gpu, Process, Usage


def memory_of(processes: Iterable[Process]) -> int | None:
    """The sum of what is known, or None where nothing is."""
    known = [process.memory_bytes for process in processes if process.memory_bytes is not None]
    return min(sum(known), LARGEST_COUNT) if known else None


def usage_of(gpus: Iterable[Gpu]) -> tuple[Usage, ...]:
    """Users come before owners, and among each the one with the most memory comes first."""
    processes: defaultdict[tuple[str, str], list[Process]] = defaultdict(list)
    gpu_indexes: defaultdict[tuple[str, str], set[int]] = defaultdict(set)
    for gpu in gpus:
        for process in gpu.processes or ():
            for account in _accounts(process):
                processes[account].append(process)
                gpu_indexes[account].add(gpu.index)
    totals = []
    for (kind, name), own in processes.items():
        pids = {process.pid for process in own}
        indexes = tuple(sorted(gpu_indexes[kind, name]))
        totals.append(Usage(kind, name, memory_bytes=memory_of(own), process_count=len(pids), gpus=indexes))
    return tuple(sorted(totals, key=lambda total: (total.kind != "user", -(total.memory_bytes or 0), total.name)))


def _accounts(process: Process) -> Iterator[tuple[str, str]]:
    """The kind and the name of each total that it counts towards."""
    if process.user:
        yield "user", process.user
    if process.owner:
        yield process.owner.kind, process.owner.name or process.owner.id
