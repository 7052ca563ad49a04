"""What the dialogs have in common: a framed box over the page, which a small pane does without."""

from typing import TypeVar

from textual import events
from textual.screen import ModalScreen

from gputop.tui.screens.resizing import drop_if_outdated

T = TypeVar("T")


class Dialog(ModalScreen[T], inherit_bindings=False):
    AUTO_FOCUS = "Scroller"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (12, "-tall")]  # noqa: RUF012
    DEFAULT_CSS = """
    Dialog { align: center middle; }
    Dialog > #box { width: 100%; height: 1fr; background: ansi_default; }
    Dialog.-tall > #box { border: round ansi_cyan; }
    """

    def on_resize(self, event: events.Resize) -> None:
        drop_if_outdated(self, event)
