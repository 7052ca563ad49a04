"""Which rows the process table has: filtered, sorted, and grouped into jobs."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

from gputop.model import Gpu, Process, Progress, Snapshot
from gputop.outputs import phrases
from gputop.text.hostlist import natural_order

Key = tuple[Any, ...]
"""Names a GPU, a process or a job for as long as it is the same one, however the rows are sorted."""


class ProcessEntry(NamedTuple):
    """A process on one GPU."""

    key: Key
    host: str
    gpu: Gpu
    process: Process
    cluster_key: str | None = None
    """That of its job, if other hosts have parts of it."""

    @property
    def job_key(self) -> Key | None:
        if self.cluster_key:
            return (self.cluster_key,)
        job = self.process.job
        return (self.host, self.process.job_key, job.launcher_start_id) if job else None


class Row(NamedTuple):
    key: Key
    entries: Sequence[ProcessEntry]
    kind: Literal["process", "job", "folded job", "member", "last member"] = "process"

    @property
    def is_job(self) -> bool:
        return self.kind in ("job", "folded job")


def _largest_first(value: float | None) -> float:
    return 1 if value is None else -value


def _pace_of(process: Process) -> float | None:
    return process.server.tokens_per_s if process.server else (process.progress or Progress()).steps_per_s


# One for each column of the table.
_ORDERS: dict[str, Callable[[ProcessEntry], Any]] = {
    "gpu": lambda entry: (len(entry.host), entry.host, entry.gpu.index, -(entry.process.memory_bytes or 0)),
    "host": lambda entry: (len(entry.host), entry.host),
    "pid": lambda entry: entry.process.pid,
    "user": lambda entry: phrases.who(entry.process).casefold(),
    "command": lambda entry: phrases.command(entry.process).casefold(),
    "memory": lambda entry: _largest_first(entry.process.memory_bytes),
    "shared": lambda entry: _largest_first(entry.process.shared_memory_bytes),
    "util": lambda entry: _largest_first(entry.process.util_pct),
    "cpu": lambda entry: _largest_first(entry.process.cpu_pct),
    "ram": lambda entry: _largest_first(entry.process.host_memory_bytes),
    "time": lambda entry: _largest_first(entry.process.run_time_s),
    "pace": lambda entry: _largest_first(_pace_of(entry.process)),
    "requests": lambda entry: _largest_first(entry.process.server.requests_waiting if entry.process.server else None),
    "left": lambda entry: _largest_first((entry.process.progress or Progress()).remaining_s),
    "idle": lambda entry: _largest_first(entry.process.idle_s if phrases.idleness(entry.process) else None),
}
ASCENDING = ("gpu", "host", "pid", "user", "command")


def entries_of(snapshot: Snapshot) -> list[ProcessEntry]:
    host = snapshot.host.name
    return [
        ProcessEntry((host, gpu.index, process.mig_index, process.pid, process.start_id), host, gpu, process)
        for gpu in snapshot.gpus
        for process in gpu.processes or ()
    ]


def matching(entries: Iterable[ProcessEntry], search: str) -> list[ProcessEntry]:
    kept = list(entries)
    for word in search.casefold().split():
        kept = [entry for entry in kept if word in _searched_text(entry)]
    return kept


def _searched_text(entry: ProcessEntry) -> str:
    process = entry.process
    owner = process.owner.label if process.owner else None
    job = process.job.name if process.job else None
    facts = (str(process.pid), entry.host, process.user, process.name, owner, job, *(process.command or ()))
    return " ".join(filter(None, facts)).casefold()


def _place_in_a_job(entry: ProcessEntry) -> tuple[Any, ...]:
    return natural_order(entry.host), entry.gpu.index, entry.process.rank or 0


def rows_of(entries: Iterable[ProcessEntry], sort: str, reverse: bool, folded: Collection[Key]) -> list[Row]:
    """A job stands where its first process would."""
    groups: dict[Key, list[ProcessEntry]] = {}
    for entry in sorted(entries, key=_ORDERS[sort], reverse=reverse):
        groups.setdefault(entry.job_key or entry.key, []).append(entry)
    rows = []
    for key, members in groups.items():
        job = members[0].process.job
        if len(members) == 1 and (not job or job.launcher_pid in (None, members[0].process.pid)):
            rows.append(Row(members[0].key, members))
        elif key in folded:
            rows.append(Row(key, members, "folded job"))
        else:
            if sort == "gpu":
                members.sort(key=_place_in_a_job, reverse=reverse)
            rows.append(Row(key, members, "job"))
            rows += [Row(each.key, [each], "last member" if each is members[-1] else "member") for each in members]
    return rows
