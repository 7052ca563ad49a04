"""The dialog that signals processes, and then tells what came of it."""

from collections.abc import Sequence

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.host import signals
from gputop.host.signals import Target
from gputop.model import Process
from gputop.outputs import phrases
from gputop.text import crop
from gputop.tui.cells import Line, Span, blank, cells, hint_line, line
from gputop.tui.details import indented
from gputop.tui.rows import Row, entries_of
from gputop.tui.state import State
from gputop.tui.styles import BOLD, DIM, GREEN, PLAIN, RED, bold

_GRACE_S = 2.0
_COMMAND_CELLS = 60


class Ending:
    """Its targets are fixed when it opens, whatever the table does afterwards."""

    def __init__(self, state: State, rows: Sequence[Row]) -> None:
        self._state = state
        everyone = entries_of(state.whole.values())  # a filter must not leave half a job running
        jobs = {row.key for row in rows if row.is_job}
        keys = {row.key for row in rows}
        chosen = [entry for entry in everyone if entry.key in keys or entry.job_key in jobs]
        chosen.sort(key=lambda entry: (entry.gpu.index, entry.process.rank or 0))
        self.skipped = {entry.process.pid: entry.process for entry in chosen if entry.process.start_id is None}
        pids = {entry.process.pid for entry in chosen}
        self._entries = [entry for entry in everyone if entry.process.pid in pids]
        targets = {}
        for entry in chosen:  # launchers first, or they would start their ranks again
            job = entry.process.job
            if job and job.launcher_pid and entry.job_key in jobs:
                label = f"{job.name}  (the launcher)"
                targets[job.launcher_pid] = Target(job.launcher_pid, job.launcher_start_id, label)
        for entry in chosen:
            if entry.process.pid not in self.skipped:
                targets[entry.process.pid] = Target(
                    entry.process.pid, entry.process.start_id, self._label(entry.process)
                )
        self.targets = list(targets.values())
        self.signal = signals.SIGNALS[0]
        self._refusals: dict[int, str | None] = {}
        self._sent_at: float | None = None

    def _label(self, process: Process) -> str:
        own = [entry for entry in self._entries if entry.process.pid == process.pid]
        held = units.size(memory_of(entry.process for entry in own))
        gpus = phrases.index_ranges({entry.gpu.index for entry in own})
        command = crop(phrases.command(process), _COMMAND_CELLS)
        return f"{phrases.rank(process)}{command}  ({phrases.who(process)}, {held} on GPU {gpus})"

    def press(self, key: str) -> bool:
        """Whether the dialog stays open. Only `y` sends: Enter is too often typed into the wrong pane."""
        if self._sent_at is not None:
            if key != "k" or not self.offers_kill:
                return key not in ("escape", "enter", "q", "b")
            self.targets, self.signal, self._sent_at = self._survivors(), "KILL", None
        elif key in ("left", "right", "tab", "s"):
            step = -1 if key == "left" else 1
            self.signal = signals.SIGNALS[(signals.SIGNALS.index(self.signal) + step) % len(signals.SIGNALS)]
        elif key == "y" and self.targets:
            self._refusals = {target.pid: signals.send(target, self.signal) for target in self.targets}
            self._sent_at = self._state.clock()
        else:
            return False
        return True

    def _survivors(self) -> list[Target]:
        return [target for target in self.targets if not self._refusals[target.pid] and signals.survival(target)]

    @property
    def offers_kill(self) -> bool:
        waited = self._sent_at is not None and self._state.clock() - self._sent_at >= _GRACE_S
        return waited and self.signal != "KILL" and bool(self._survivors())

    def page(self, width: int) -> tuple[list[Line], list[Line], list[Line]]:
        """The heading, the list that scrolls, and the keys."""
        count = f"{len(self.targets)} process{'es' * (len(self.targets) != 1)}"
        listed = [
            line([(f" {target.pid:>7}  ", BOLD), *self._outcome(target), (cells(target.label), PLAIN)], width)
            for target in self.targets
        ]
        for process in self.skipped.values():
            listed += indented(
                [(cells(f"{process.pid:>7}  can't be signalled {phrases.command(process)}"), DIM)], width
            )
        if self._sent_at is None:
            heading = (
                [(f"Send {self.signal} to {count}?", bold(RED))] if self.targets else [("Nothing to signal.", BOLD)]
            )
            keys = [
                ("y", "Send"),
                ("Esc", "Cancel"),
                *[("s", " / ".join(signals.SIGNALS))] * (len(signals.SIGNALS) > 1),
            ]
            keys = keys if self.targets else [("Esc", "Close")]
        else:
            sent = sum(refusal is None for refusal in self._refusals.values())
            heading = [(f"{self.signal} sent to {sent} of {count}.  ", BOLD), (self._freed(), bold(GREEN))]
            keys = [*[("k", "KILL what is left")] * self.offers_kill, ("Esc", "Close")]
        return indented(heading, width), listed, [blank(width), hint_line(tuple(keys), width)]

    def _outcome(self, target: Target) -> list[Span]:
        if self._sent_at is None:
            return []
        trouble = self._refusals[target.pid] or signals.survival(target)
        return [(f"{trouble or 'ended'}  ", RED if trouble else GREEN)]

    def _freed(self) -> str:
        """What the driver no longer lists, on GPUs that still answer."""
        gpus = {gpu.index: gpu.processes for snapshot in self._state.whole.values() for gpu in snapshot.gpus}
        gone = [
            entry.process
            for entry in self._entries
            if (now := gpus.get(entry.gpu.index)) is not None and all(each.pid != entry.process.pid for each in now)
        ]
        return f"{units.size(freed)} freed." if (freed := memory_of(gone)) else ""
