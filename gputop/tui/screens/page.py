"""What all pages have in common: the top bar, the footer, and the keys that steer time."""

from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen
from textual.widgets import Input

from gputop.tui.data import faults
from gputop.tui.data.rows import Key
from gputop.tui.data.store import Card, Store
from gputop.tui.data.view import SPANS, View, stepped
from gputop.tui.drawing import top_lines
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.resizing import drop_if_outdated
from gputop.tui.screens.signal_dialog import SignalDialog
from gputop.tui.widgets.key_footer import KeyFooter
from gputop.tui.widgets.scroller import Scroller
from gputop.tui.widgets.top_bar import TopBar

_SPEEDS = (0.25, 0.5, 1.0, 2.0, 5.0, 10.0, 30.0, 60.0, 300.0, 1800.0)
_LEAST_HEIGHT_FOR_FOOTER = 12
LEAST_HEIGHT_FOR_HEADER = 6


class Page(Screen[Key | None], inherit_bindings=False):
    """A page composes its body, and in `show_body` hands that what the store holds now."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [keys.QUIT, keys.HELP]

    class Outdated(Message):
        """Something other than a snapshot or an action has changed what the page should show."""

    def __init__(self, store: Store, view: View) -> None:
        super().__init__()
        self.store = store
        self.view = view
        self.top_bar = TopBar()
        self._footer = KeyFooter()
        self._conditions: object = None

    def compose(self) -> ComposeResult:
        yield self.top_bar
        yield from self.compose_body()
        yield self._footer

    def compose_body(self) -> ComposeResult:
        raise NotImplementedError

    def show_body(self, width: int, height: int) -> None:
        """`height` is what the top bar and the body have together."""
        raise NotImplementedError

    @property
    def is_typing(self) -> bool:
        """The line in which text is typed takes the footer's place."""
        return isinstance(self.focused, Input)

    def show(self) -> None:
        width, height = self.app.size
        has_footer = height >= _LEAST_HEIGHT_FOR_FOOTER and not self.is_typing
        store = self.store
        sources_state = (store.has_a_list, store.may_signal, store.offers_demo, store.paused, store.playback)
        conditions = (has_footer, self.is_active, sources_state)
        if conditions != self._conditions:
            self._conditions = conditions
            self._footer.display = has_footer
            self._footer.visible = self.is_active  # under a dialog its keys do nothing
            self.refresh_bindings()
        self.show_body(width, height - 1 if has_footer else height)

    def on_mount(self) -> None:
        self.show()  # before its first layout, which is then the only one

    def on_screen_resume(self) -> None:
        self.post_message(self.Outdated())

    def on_resize(self, event: events.Resize) -> None:
        drop_if_outdated(self, event)
        self.post_message(self.Outdated())

    def tell(self, notice: str) -> None:
        """It replaces the notice before it."""
        self.app.clear_notifications()
        self.query("ToastRack > *").remove()  # Textual would leave an empty holder behind for each
        self.notify(notice, markup=False)

    # --- Actions

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        store = self.store
        match action:
            case "seek" | "change_speed":
                return store.playback is not None
            case "pause":
                return not store.paused
            case "resume":
                return store.paused
            case "signal" | "tag":
                return store.may_signal
        return True

    def offers(self, binding: Binding) -> bool:
        action, _, _arguments = binding.action.partition("(")
        return bool(self.check_action(action, ()))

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
        if self.store.paused:
            self.store.set_paused(False)  # what comes of the signal has to be seen
        await self.app.push_screen(SignalDialog(self.store, chosen), on_close)


class DetailsPage(Page):
    """A page that is opened from the overview. Its body scrolls."""

    AUTO_FOCUS = "Scroller"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (24, "-tall")]  # noqa: RUF012
    DEFAULT_CSS = "DetailsPage.-tall > Scroller { margin-top: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        key("escape,b,enter,d", "back", footer="Back"),
        key(keys.FILTER_KEYS, "app.filter"),
        keys.USAGE,
    ]

    def compose_body(self) -> ComposeResult:
        with Scroller():
            yield from self.compose_details()

    def compose_details(self) -> ComposeResult:
        raise NotImplementedError

    def show_details(self) -> None:
        raise NotImplementedError

    def show_body(self, width: int, height: int) -> None:
        store = self.store
        wrong = [*faults.of_hosts(store), *faults.of_gpus(self.cards_not_shown(), store.has_several_hosts)]
        self.top_bar.show(top_lines.draw(store, wrong, width, height, height >= LEAST_HEIGHT_FOR_HEADER))
        self.show_details()

    def cards_not_shown(self) -> Sequence[Card]:
        """The GPUs whose faults the top bar has to tell."""
        return self.store.cards()

    def action_back(self) -> None:
        self.dismiss()
