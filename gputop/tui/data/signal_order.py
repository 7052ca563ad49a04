"""The processes that a signal is to go to, and what came of it."""

from collections.abc import Collection

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.host import signals
from gputop.host.signals import Target
from gputop.model import Process
from gputop.outputs import phrases
from gputop.text import crop
from gputop.tui.data.rows import Key, entries_of
from gputop.tui.data.store import Store

_GRACE_S = 2.0
_COMMAND_CELLS = 60


class SignalOrder:
    """Its targets are fixed when it is made, whatever the table does afterwards."""

    def __init__(self, store: Store, keys: Collection[Key]) -> None:
        """`keys` are those of processes and of whole jobs."""
        self._store = store
        # A filter must not leave half a job running.
        everyone = [entry for snapshot in store.unfiltered.values() for entry in entries_of(snapshot)]
        chosen = [entry for entry in everyone if entry.key in keys or entry.job_key in keys]
        chosen.sort(key=lambda entry: (entry.gpu.index, entry.process.rank or 0))
        pids = {entry.process.pid for entry in chosen}
        self._entries = [entry for entry in everyone if entry.process.pid in pids]

        launchers = {}
        for entry in chosen:
            job = entry.process.job
            if job and job.launcher_pid and entry.job_key in keys:
                label = f"{job.name}  (the launcher)"
                launchers[job.launcher_pid] = Target(job.launcher_pid, job.launcher_start_id, label)
        processes = {entry.process.pid: entry.process for entry in chosen}
        self.unreachable = [process for process in processes.values() if process.start_id is None]
        others = {pid: self._target(process) for pid, process in processes.items() if process.start_id is not None}
        self.targets = list((launchers | others).values())  # launchers first, or they would start their ranks again
        self.signal = signals.SIGNALS[0]
        self._refusals: dict[int, str | None] = {}
        self._sent_at: float | None = None

    def _target(self, process: Process) -> Target:
        own = [entry for entry in self._entries if entry.process.pid == process.pid]
        held = units.size(memory_of(entry.process for entry in own))
        gpus = phrases.index_ranges({entry.gpu.index for entry in own})
        command = crop(phrases.command(process), _COMMAND_CELLS)
        label = f"{phrases.rank(process)}{command}  ({phrases.who(process)}, {held} on GPU {gpus})"
        return Target(process.pid, process.start_id, label)

    def send(self) -> None:
        self._refusals = {target.pid: signals.send(target, self.signal) for target in self.targets}
        self._sent_at = self._store.clock()

    def escalate(self) -> None:
        """Get ready to kill those that survived. It has to be sent anew."""
        self.targets = self._survivors()
        self.signal = "KILL"
        self._sent_at = None

    @property
    def is_sent(self) -> bool:
        return self._sent_at is not None

    @property
    def sent_count(self) -> int:
        return sum(refusal is None for refusal in self._refusals.values())

    @property
    def can_escalate(self) -> bool:
        has_waited = self._sent_at is not None and self._store.clock() - self._sent_at >= _GRACE_S
        return has_waited and self.signal != "KILL" and bool(self._survivors())

    def trouble(self, target: Target) -> str | None:
        """Once it is sent: why this process has not ended, or None if it has."""
        return self._refusals[target.pid] or signals.survival(target)

    def _survivors(self) -> list[Target]:
        return [target for target in self.targets if not self._refusals[target.pid] and signals.survival(target)]

    def freed_bytes(self) -> int | None:
        """What the driver no longer lists, on GPUs that still answer."""
        listed = {gpu.index: gpu.processes for snapshot in self._store.unfiltered.values() for gpu in snapshot.gpus}
        gone = []
        for entry in self._entries:
            processes = listed.get(entry.gpu.index)
            if processes is not None and all(process.pid != entry.process.pid for process in processes):
                gone.append(entry.process)
        return memory_of(gone)
