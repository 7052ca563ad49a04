"""The line in which a filter is typed, and which otherwise says what narrows the table."""

from dataclasses import replace
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Input, Label

_LONGEST_FILTER = 200
_WITHOUT_CONTROLS = r"[^\x00-\x1f\x7f-\x9f]*"


class FilterInput(Input):
    """It deals with each key before the next is read. Otherwise keys that arrive at once would change their order."""

    BINDINGS: ClassVar[list[BindingType]] = [
        replace(binding, priority=True) for binding in Input.BINDINGS if isinstance(binding, Binding)
    ]

    def __init__(self) -> None:
        super().__init__(compact=True, max_length=_LONGEST_FILTER, restrict=_WITHOUT_CONTROLS, select_on_focus=False)
        self.cursor_blink = False

    def put(self, character: str) -> None:
        self.replace(character, *self.selection)


class FilterBar(Horizontal):
    DEFAULT_CSS = """
    FilterBar { height: 1; padding-left: 1; display: none; }
    FilterBar > Label { color: ansi_yellow; text-wrap: nowrap; }
    FilterBar > Input { width: 1fr; }
    """

    def __init__(self) -> None:
        super().__init__()
        self.input = FilterInput()
        self._label = Label(markup=False)
        self._text = ""

    def compose(self) -> ComposeResult:
        yield self._label
        yield self.input

    def show(self, summary: str, is_typing: bool) -> None:
        text = "Filter: " if is_typing else summary
        if text != self._text:
            self._text = text
            self._label.update(text)
            self.input.display = is_typing
            self.display = bool(text)
