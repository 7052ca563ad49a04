"""What all pages have in common: the footer with its notices, and the keys that steer time."""

from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from textual import actions
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.reactive import var
from textual.timer import Timer
from textual.widget import Widget
from textual.widgets import Input, Label

from gputop.model import Process
from gputop.tui.data.rows import Key
from gputop.tui.data.store import Store
from gputop.tui.data.view import SPANS, View, stepped
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.live_screen import LiveScreen
from gputop.tui.widgets.base import Scroller
from gputop.tui.widgets.bottom_bars import KeyFooter
from gputop.tui.widgets.document import DocumentView

_LEAST_HEIGHT_FOR_FOOTER = 12
_LEAST_HEIGHT_FOR_NOTICE = 3
_NOTICE_S = 2.5
_WIDE = 116
_TALL = 24
_SPEEDS = (0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)


class Page(LiveScreen[Key | None]):
    """A page composes its body, and in `show_body` hands that what the store holds now."""

    AUTO_FOCUS = ""
    DEFAULT_CSS = "Page > #notice { dock: bottom; padding-left: 1; text-style: bold; text-wrap: nowrap; }"
    BINDINGS: ClassVar[list[BindingType]] = [keys.QUIT, keys.HELP]

    bottom_line: var[Widget | None] = var(None, init=False, bindings=True)
    """The footer, a notice in its place, or neither."""
    conditions: var[object] = var(None, init=False, bindings=True)
    """What `check_action` goes by."""

    def __init__(self, store: Store, view: View) -> None:
        super().__init__(store)
        self.view = view
        self._footer = KeyFooter()
        self._notice = Label(id="notice", markup=False)
        self._footer.display = self._notice.display = False
        self._notice_timer: Timer | None = None

    def compose(self) -> ComposeResult:
        yield self.top_bar
        yield from self.compose_body()
        yield self._notice
        yield self._footer

    def compose_body(self) -> ComposeResult:
        raise NotImplementedError

    def show_body(self, width: int, height: int) -> None:
        """`height` is what the top bar and the body have together."""
        raise NotImplementedError

    @property
    def is_typing(self) -> bool:
        return isinstance(self.focused, Input)

    @property
    def subject(self) -> Sequence[Process] | None:
        """The processes that the page or its cursor is on. None where nothing is chosen."""
        return None

    def show(self) -> None:
        """A notice, or the line in which text is typed, takes the footer's place."""
        width, height = self.app.size
        store = self.store
        if self.is_typing:
            self.bottom_line = None
        elif self._notice_timer and height >= _LEAST_HEIGHT_FOR_NOTICE:
            self.bottom_line = self._notice
        else:
            self.bottom_line = self._footer if height >= _LEAST_HEIGHT_FOR_FOOTER else None
        self.conditions = (store.has_a_list, store.may_signal, store.offers_demo, store.paused, store.playback)
        self.show_body(width, height if self.bottom_line is None else height - 1)

    def watch_bottom_line(self, shown: Widget | None) -> None:
        self._notice.display = shown is self._notice
        self._footer.display = shown is self._footer

    def tell(self, notice: str) -> None:
        """It replaces the notice before it. Textual's toasts would pile up, and cover the faults of a small pane."""
        if self._notice_timer:
            self._notice_timer.stop()
        self._notice_timer = self.set_timer(_NOTICE_S, self._end_notice)
        self._notice.update(notice)
        self.outdated()

    def _end_notice(self) -> None:
        self._notice_timer = None
        self.outdated()

    # --- Actions

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        store = self.store
        match action:
            case "seek" | "jump" | "change_speed":
                return store.playback is not None
            case "pause":
                return not store.paused
            case "resume":
                return store.paused
            case "signal" | "tag":
                return store.may_signal
            case "explain_no_signals":
                return not store.may_signal
        return True

    def offers(self, binding: Binding) -> bool:
        namespace, action, parameters = actions.parse(binding.action)
        owner = self.app if namespace == "app" else self
        return bool(owner.check_action(action, parameters))

    def action_pause(self) -> None:
        self.store.set_paused(True)

    def action_resume(self) -> None:
        self.store.set_paused(False)

    def action_zoom(self, step: int) -> None:
        self.view.span = stepped(self.view.span, SPANS, step)
        self.tell(f"Span: {self.view.span}")

    def action_seek(self, direction: int) -> None:
        """By a quarter of what the graphs show, so that zooming out makes longer strides."""
        self.store.seek_by(direction * self.view.span_s / 4)

    def action_jump(self, direction: int) -> None:
        store = self.store
        if events := store.seek_events(direction):
            self.tell(" ".join(event.placed_text(store.has_several_hosts) for event in events[:3]))
        elif direction > 0 and store.playback and not store.playback.indexed:
            self.tell("No later event so far: the recording is still being read.")
        else:
            self.tell("No later event." if direction > 0 else "No earlier event.")

    def action_change_speed(self, step: int) -> None:
        if playback := self.store.playback:
            playback.speed = stepped(playback.speed, _SPEEDS, step)

    def action_explain_no_signals(self) -> None:
        if self.store.is_local:
            self.tell("Signals are off: read-only.")
        else:
            self.tell("Only this machine's live processes can be signalled.")

    async def open_signal_dialog(
        self, chosen: Collection[Key], on_close: Callable[[bool | None], None] | None = None
    ) -> None:
        """`on_close` is told whether a signal was sent."""
        from gputop.tui.screens.signal_dialog import SignalDialog

        if self.store.paused:
            self.store.set_paused(False)  # what comes of the signal has to be seen
        await self.app.push_screen(SignalDialog(self.store, chosen), on_close)


class DetailsPage(Page):
    """A page that is opened from the overview. Its body scrolls."""

    AUTO_FOCUS = "Scroller"
    DEFAULT_CSS = "DetailsPage.-tall > Scroller { margin-top: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("escape,b,enter,d", "back", footer="Back"),
        key(keys.FILTER_KEYS, "app.filter"),
        keys.USAGE,
        keys.EVENTS,
    ]

    def __init__(self, store: Store, view: View) -> None:
        super().__init__(store, view)
        self.document = DocumentView(id="document")

    def compose_body(self) -> ComposeResult:
        self._set_size_classes()
        with Scroller():
            yield from self.compose_details()

    def compose_details(self) -> ComposeResult:
        yield self.document

    def show_details(self) -> None:
        raise NotImplementedError

    def show_body(self, width: int, height: int) -> None:
        self._set_size_classes()
        self.show_top_bar(width, height)
        self.show_details()

    def _set_size_classes(self) -> None:
        """Textual's breakpoints would apply only after a first layout, which makes the page slow to open."""
        self.set_class(self.app.size.width >= _WIDE, "-wide")
        self.set_class(self.app.size.height >= _TALL, "-tall")

    def action_back(self) -> None:
        self.dismiss()
