"""A container for what may be longer than the pane."""

from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll


class Scroller(VerticalScroll, inherit_bindings=False):
    """It leaves the left and right arrows to its screen."""

    DEFAULT_CSS = "Scroller { padding: 0 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "scroll_down", show=False),
        Binding("up,k", "scroll_up", show=False),
        Binding("pagedown", "page_down", show=False),
        Binding("pageup", "page_up", show=False),
        Binding("end", "scroll_end", show=False),
        Binding("home", "scroll_home", show=False),
    ]
