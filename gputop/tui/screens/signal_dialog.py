"""The dialog that signals processes, and then tells what came of it."""

from collections.abc import Collection
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, Vertical

from gputop import units
from gputop.host.signals import SIGNALS, Target
from gputop.outputs import phrases
from gputop.text.document import Paragraph
from gputop.text.styles import BOLD, DIM, GREEN, PLAIN, RED, Span, bold
from gputop.tui.data.rows import Key
from gputop.tui.data.signal_order import SignalOrder
from gputop.tui.data.store import Store
from gputop.tui.screens.dialog import Dialog
from gputop.tui.screens.keys import key
from gputop.tui.widgets.document import DocumentView
from gputop.tui.widgets.key_footer import KeyFooter
from gputop.tui.widgets.scroller import Scroller

_LOOK_AGAIN_S = 0.25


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

    def __init__(self, store: Store, chosen: Collection[Key]) -> None:
        super().__init__(store)
        self._order = SignalOrder(store, chosen)
        self._was_sent = False
        self._offers_kill = False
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
        if self._order.is_sent:
            self.outdated()

    def show(self) -> None:
        super().show()
        order = self._order
        self._question.show([Paragraph(self._heading())])
        unreachable = [
            [(f"{process.pid:>7}  can't be signalled {phrases.command(process)}", DIM)] for process in order.unreachable
        ]
        self._targets.show([Paragraph(row) for row in (*map(self._row, order.targets), *unreachable)])
        if order.can_escalate != self._offers_kill:
            self._offers_kill = not self._offers_kill
            self.refresh_bindings()

    def _heading(self) -> list[Span]:
        order = self._order
        count = units.plural(len(order.targets), "process", "processes")
        if not order.targets:
            return [("Nothing to signal.", BOLD)]
        if not order.is_sent:
            return [(f"Send {order.signal} to {count}?", bold(RED))]
        heading = [(f"{order.signal} sent to {order.sent_count} of {count}.", BOLD)]
        if freed_bytes := order.freed_bytes():
            heading.append((f"  {units.size(freed_bytes)} freed.", bold(GREEN)))
        return heading

    def _row(self, target: Target) -> list[Span]:
        row = [(f"{target.pid:>7}  ", BOLD)]
        if self._order.is_sent:
            trouble = self._order.trouble(target)
            row.append((f"{trouble}  ", RED) if trouble else ("ended  ", GREEN))
        return [*row, (target.label, PLAIN)]

    @property
    def _is_asking(self) -> bool:
        return bool(self._order.targets) and not self._order.is_sent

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
                return self._offers_kill
        return True

    def action_send(self) -> None:
        self._order.send()
        self._was_sent = True
        self.refresh_bindings()

    def action_escalate(self) -> None:
        self._order.escalate()
        self._offers_kill = False
        self.refresh_bindings()

    def action_choose(self, step: int) -> None:
        self._order.signal = SIGNALS[(SIGNALS.index(self._order.signal) + step) % len(SIGNALS)]

    def action_close(self) -> None:
        self.dismiss(self._was_sent)

    action_cancel = action_close
