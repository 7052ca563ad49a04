"""Narrowing a snapshot. Verdicts come before this, so they always speak of the whole GPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputop.analysis.usage import usage_of
from gputop.errors import UsageError
from gputop.model import Gpu, Process, Snapshot
from gputop.sampler.redaction import redacted


def _named(gpus: Sequence[Gpu], word: str) -> list[Gpu]:
    if word.isdecimal() and len(word) < 8:
        return [gpu for gpu in gpus if gpu.index == int(word)]
    exact = [gpu for gpu in gpus if gpu.uuid.lower() == word.lower()]
    return exact or [gpu for gpu in gpus if gpu.uuid.lower().startswith(word.lower())]


def choose_gpus(gpus: Sequence[Gpu], words: Sequence[str]) -> list[Gpu]:
    """The GPUs that `--gpu` names by index, UUID or the start of one, in the machine's order."""
    chosen = set()
    for word in words:
        matches = _named(gpus, word)
        if len(matches) != 1:
            problem = f"names {len(matches)} GPUs" if matches else "names no GPU here"
            raise UsageError(f"--gpu {word} {problem}; the indexes are {', '.join(str(gpu.index) for gpu in gpus)}")
        chosen.add(matches[0].index)
    return [gpu for gpu in gpus if gpu.index in chosen]


def _with_processes(snapshot: Snapshot, change: Callable[[Process], Process | None]) -> Snapshot:
    gpus = (
        replace(gpu, processes=gpu.processes and tuple(filter(None, map(change, gpu.processes))))
        for gpu in snapshot.gpus
    )
    return replace(snapshot, gpus=tuple(gpus))


def is_user(process: Process, name: str) -> bool:
    """On Windows a name may be given without its domain."""
    return process.user is not None and name in (process.user, process.user.rpartition("\\")[2])


class Filter(NamedTuple):
    gpus: Sequence[str] = ()
    users: Sequence[str] = ()
    pids: Sequence[int] = ()
    redact: bool = False

    def check(self, snapshot: Snapshot) -> None:
        """Refuse a `--gpu` that names nothing. A silent GPU may not have told its UUID, so it could be the one."""
        silent = any(gpu.name is None for gpu in snapshot.gpus)
        if snapshot.gpus:
            choose_gpus(snapshot.gpus, [word for word in self.gpus if word.isdecimal() or not silent])

    def apply(self, snapshot: Snapshot) -> Snapshot:
        if self.redact:
            snapshot = redacted(snapshot)
        if self.gpus:
            indexes = {gpu.index for word in self.gpus for gpu in _named(snapshot.gpus, word)}
            gpus = tuple(gpu for gpu in snapshot.gpus if gpu.index in indexes)
            errors = tuple(error for error in snapshot.errors if error.gpu is None or error.gpu in indexes or not gpus)
            snapshot = replace(snapshot, gpus=gpus, errors=errors)
        if self.users or self.pids:
            snapshot = _with_processes(snapshot, lambda process: process if self._keeps(process) else None)
        return replace(snapshot, usage=usage_of(snapshot.gpus)) if self.gpus or self.users or self.pids else snapshot

    def _keeps(self, process: Process) -> bool:
        by_user = not self.users or any(is_user(process, name) for name in self.users)
        return by_user and (not self.pids or process.pid in self.pids)
