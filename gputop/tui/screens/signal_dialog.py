"""The dialog that signals processes, and then tells what came of it."""

from collections.abc import Collection
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Vertical
from textual.reactive import var

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.host import signals
from gputop.host.signals import SIGNALS, SignalTarget
from gputop.model import Process
from gputop.outputs import phrases
from gputop.text import crop
from gputop.text.document import Paragraph
from gputop.text.styles import BOLD, DIM, GREEN, PLAIN, RED, Span, bold
from gputop.tui.data.rows import Key, entries_of
from gputop.tui.data.store import Store
from gputop.tui.screens.keys import key
from gputop.tui.screens.live_screen import Dialog
from gputop.tui.widgets.base import Scroller
from gputop.tui.widgets.bottom_bars import KeyFooter
from gputop.tui.widgets.document import DocumentView

_LOOK_AGAIN_S = 0.25
_GRACE_S = 2.0
_COMMAND_CELLS = 60


class _SignalRequest:
    """The processes that a signal is to go to, and what came of it.

    Its targets are fixed when it is made, whatever the table does afterwards.
    """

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
                launchers[job.launcher_pid] = SignalTarget(job.launcher_pid, job.launcher_start_id, label)
        processes = {entry.process.pid: entry.process for entry in chosen}
        self.unreachable = [process for process in processes.values() if process.start_id is None]
        others = {pid: self._target(process) for pid, process in processes.items() if process.start_id is not None}
        self.targets = list((launchers | others).values())  # launchers first, or they would start their ranks again
        self.signal = SIGNALS[0]
        self._refusals: dict[int, str | None] = {}
        self._sent_at: float | None = None

    def _target(self, process: Process) -> SignalTarget:
        own = [entry for entry in self._entries if entry.process.pid == process.pid]
        held = units.size(memory_of(entry.process for entry in own))
        gpus = phrases.index_ranges({entry.gpu.index for entry in own})
        command = crop(phrases.command(process), _COMMAND_CELLS)
        label = f"{phrases.rank(process)}{command}  ({phrases.who(process)}, {held} on GPU {gpus})"
        return SignalTarget(process.pid, process.start_id, label)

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

    def trouble(self, target: SignalTarget) -> str | None:
        """Once it is sent: why this process has not ended, or None if it has."""
        return self._refusals[target.pid] or signals.survival(target)

    def _survivors(self) -> list[SignalTarget]:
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


class SignalDialog(Dialog[bool]):
    """It is dismissed with whether a signal was sent.

    Only `y` sends, and anything else that is typed cancels: a command meant for another pane must not end a job.
    """

    DEFAULT_CSS = """
    SignalDialog #middle { align: center middle; }
    SignalDialog.-tall #box { height: auto; max-width: 110; border: round ansi_red; }
    SignalDialog #question { margin: 0 1; }
    SignalDialog.-tall #question { margin: 0 1 1 1; }
    SignalDialog.-tall Scroller { height: auto; max-height: 40vh; margin-bottom: 1; }
    SignalDialog KeyFooter { dock: none; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        key("y", "send", footer="Send"),
        key("k", "escalate", footer="KILL what is left"),
        key("escape,enter,backspace,delete", "cancel", footer="Cancel"),
        key("escape,enter,q,b", "close", footer="Close"),
        key("s,tab,right", "choose(1)", footer=" / ".join(SIGNALS)),
        key("left", "choose(-1)"),
    ]

    offers_kill: var[bool] = var(False, init=False, bindings=True)

    def __init__(self, store: Store, chosen: Collection[Key]) -> None:
        super().__init__(store)
        self._request = _SignalRequest(store, chosen)
        self._was_sent = False
        self._question = DocumentView(id="question")
        self._targets = DocumentView()

    def compose(self) -> ComposeResult:
        yield self.top_bar
        with Container(id="middle"), Vertical(id="box"):
            yield self._question
            yield Scroller(self._targets)
            yield KeyFooter()

    def on_mount(self) -> None:
        self.set_interval(_LOOK_AGAIN_S, self._look_again)

    def _look_again(self) -> None:
        if self._request.is_sent:
            self.outdated()

    def show(self) -> None:
        super().show()
        request = self._request
        self._question.show([Paragraph(self._heading())])
        unreachable = [
            [(f"{process.pid:>7}  can't be signalled {phrases.command(process)}", DIM)]
            for process in request.unreachable
        ]
        self._targets.show([Paragraph(row) for row in (*map(self._row, request.targets), *unreachable)])
        self.offers_kill = request.can_escalate

    def _heading(self) -> list[Span]:
        request = self._request
        count = units.plural(len(request.targets), "process", "processes")
        if not request.targets:
            return [("Nothing to signal.", BOLD)]
        if not request.is_sent:
            return [(f"Send {request.signal} to {count}?", bold(RED))]
        heading = [(f"{request.signal} sent to {request.sent_count} of {count}.", BOLD)]
        if freed_bytes := request.freed_bytes():
            heading.append((f"  {units.size(freed_bytes)} freed.", bold(GREEN)))
        return heading

    def _row(self, target: SignalTarget) -> list[Span]:
        row = [(f"{target.pid:>7}  ", BOLD)]
        if self._request.is_sent:
            trouble = self._request.trouble(target)
            row.append((f"{trouble}  ", RED) if trouble else ("ended  ", GREEN))
        return [*row, (target.label, PLAIN)]

    @property
    def _is_asking(self) -> bool:
        return bool(self._request.targets) and not self._request.is_sent

    def take_typed(self, character: str, key: str) -> bool:
        is_stray = self._is_asking and key not in self.active_bindings
        if is_stray:
            self.action_cancel()
        return is_stray

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        match action:
            case "send" | "cancel":
                return self._is_asking
            case "choose":
                return self._is_asking and len(SIGNALS) > 1
            case "close":
                return not self._is_asking
            case "escalate":
                return self.offers_kill
        return True

    def action_send(self) -> None:
        self._request.send()
        self._was_sent = True
        self.refresh_bindings()

    def action_escalate(self) -> None:
        self._request.escalate()
        self.offers_kill = False

    def action_choose(self, step: int) -> None:
        self._request.signal = SIGNALS[(SIGNALS.index(self._request.signal) + step) % len(SIGNALS)]

    def action_close(self) -> None:
        self.dismiss(self._was_sent)

    action_cancel = action_close
