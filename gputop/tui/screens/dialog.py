"""What the dialogs have in common: a framed box below the top bar. A short pane does without the frame."""

from typing import TypeVar

from textual.screen import ModalScreen

from gputop.tui.screens.live_screen import LiveScreen

T = TypeVar("T")


class Dialog(LiveScreen[T], ModalScreen[T]):
    AUTO_FOCUS = "Scroller"
    VERTICAL_BREAKPOINTS = [(0, "-short"), (12, "-tall")]  # noqa: RUF012
    DEFAULT_CSS = """
    Dialog #box { width: 100%; height: 1fr; }
    Dialog.-tall #box { border: round ansi_cyan; }
    """
