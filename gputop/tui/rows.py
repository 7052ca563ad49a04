"""Which rows the process table has: filtered, sorted, and grouped into jobs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from gputop.model import Gpu, Process, Snapshot
from gputop.outputs import phrases

Key = tuple[Any, ...]


class Entry(NamedTuple):
    host: str
    gpu: Gpu
    process: Process

    @property
    def key(self) -> Key:
        """The same for as long as it is the same process, however the rows are sorted."""
        return (self.host, self.gpu.index, self.process.mig_index, self.process.pid, self.process.start_id)

    @property
    def job_key(self) -> Key | None:
        job = self.process.job
        return (self.host, job.id, job.launcher_start_id) if job else None


class Row(NamedTuple):
    key: Key
    entries: Sequence[Entry]
    kind: str = "process"
    """process, job, folded (a job), member or last member."""

    @property
    def is_job(self) -> bool:
        return self.kind in ("job", "folded")


def _largest_first(value: float | None) -> float:
    return 1 if value is None else -value


SORTS: dict[str, Callable[[Entry], Any]] = {
    "gpu": lambda entry: (len(entry.host), entry.host, entry.gpu.index, -(entry.process.memory_bytes or 0)),
    "memory": lambda entry: _largest_first(entry.process.memory_bytes),
    "util": lambda entry: _largest_first(entry.process.util_pct),
    "cpu": lambda entry: _largest_first(entry.process.cpu_pct),
    "time": lambda entry: _largest_first(entry.process.run_time_s),
    "pid": lambda entry: entry.process.pid,
    "user": lambda entry: phrases.who(entry.process).casefold(),
}


def entries_of(snapshots: Iterable[Snapshot]) -> list[Entry]:
    return [
        Entry(snapshot.host.name, gpu, process)
        for snapshot in snapshots
        for gpu in snapshot.gpus
        for process in gpu.processes or ()
    ]


def matches(entry: Entry, search: str) -> bool:
    process = entry.process
    owner, job = process.owner.label if process.owner else None, process.job.name if process.job else None
    names = (process.user, process.name, owner, job)
    text = " ".join(filter(None, (str(process.pid), entry.host, *names, *(process.command or ())))).casefold()
    return all(word in text for word in search.casefold().split())


def rows_of(entries: Sequence[Entry], sort: str, reverse: bool, folded: Collection[Key]) -> list[Row]:
    """A job stands where its first process would."""
    groups: dict[Key, list[Entry]] = {}
    for entry in sorted(entries, key=SORTS[sort], reverse=reverse):
        groups.setdefault(entry.job_key or entry.key, []).append(entry)
    rows = []
    for key, members in groups.items():
        job = members[0].process.job
        if len(members) == 1 and (not job or job.launcher_pid in (None, members[0].process.pid)):
            rows.append(Row(members[0].key, members))
        elif key in folded:
            rows.append(Row(key, members, "folded"))
        else:
            if sort == "gpu":
                members.sort(key=lambda entry: (entry.gpu.index, entry.process.rank or 0), reverse=reverse)
            rows.append(Row(key, members, "job"))
            rows += [Row(each.key, [each], "last member" if each is members[-1] else "member") for each in members]
    return rows
