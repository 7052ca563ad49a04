"""What pages and dialogs have in common: a top bar with the faults, and a `show` that the app calls for each frame."""

from typing import TypeVar

from textual import events
from textual.message import Message
from textual.screen import ModalScreen, Screen

from gputop.tui.data import faults
from gputop.tui.data.store import Store
from gputop.tui.drawing.top_bar import top_lines
from gputop.tui.widgets.base import Banner

T = TypeVar("T")

LEAST_HEIGHT_FOR_HEADER = 6


class LiveScreen(Screen[T], inherit_bindings=False):
    class Outdated(Message):
        """Something other than a snapshot or an action has changed what the screen should show."""

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store = store
        self.top_bar = Banner()

    def show(self) -> None:
        """Hand the widgets what the store holds now."""
        self.show_top_bar(*self.app.size)

    def show_top_bar(self, width: int, height: int) -> None:
        all_faults = faults.of_all(self.store, self.store.cards())
        self.top_bar.show(top_lines(self.store, all_faults, width, height, height >= LEAST_HEIGHT_FOR_HEADER))

    def take_typed(self, character: str, key: str) -> bool:
        """Whether it has dealt with a printable key. Unlike `on_key`, this is called before the next key is read."""
        return False

    def outdated(self) -> None:
        self.post_message(self.Outdated())

    def on_mount(self) -> None:
        self.show()  # before its first layout, which is then the only one

    def on_screen_resume(self) -> None:
        self.outdated()

    def on_resize(self, event: events.Resize) -> None:
        # Textual answers a new size with another Resize. With two different ones in the queue, as when a window is
        # dragged, it would switch between them for ever.
        if event.size != self.app.size:
            event.prevent_default()
        self.outdated()


class Dialog(LiveScreen[T], ModalScreen[T]):
    """A framed box below the top bar. A short pane does without the frame."""

    AUTO_FOCUS = "Scroller"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (12, "-tall")]  # noqa: RUF012
    DEFAULT_CSS = """
    Dialog #box { width: 100%; height: 1fr; }
    Dialog.-tall #box { border: round ansi_cyan; }
    """
