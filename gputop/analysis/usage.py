"""GPU memory summed by user and by owner."""

from collections.abc import Iterable

from gputop.model import Gpu, Process, Usage


def memory_of(processes: Iterable[Process]) -> int | None:
    """The sum of what is known, or None where nothing is."""
    known = [process.memory_bytes for process in processes if process.memory_bytes is not None]
    return min(sum(known), 2**63 - 1) if known else None


def usage_of(gpus: Iterable[Gpu]) -> tuple[Usage, ...]:
    groups: dict[tuple[str, str], tuple[list[Process], set[int]]] = {}
    for gpu in gpus:
        for process in gpu.processes or ():
            owner = process.owner
            for key in (process.user and ("user", process.user), owner and (owner.kind, owner.name or owner.id)):
                if key:
                    processes, indexes = groups.get(key) or groups.setdefault(key, ([], set()))
                    processes.append(process)
                    indexes.add(gpu.index)
    totals = (
        Usage(kind, name, memory_of(processes), len({process.pid for process in processes}), tuple(sorted(indexes)))
        for (kind, name), (processes, indexes) in groups.items()
    )
    return tuple(sorted(totals, key=lambda total: (total.kind != "user", -(total.memory_bytes or 0), total.name)))
