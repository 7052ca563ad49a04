"""The lines at the foot of a page: the filter, and the keys."""

import asyncio
from dataclasses import replace
from typing import Any, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widgets import Footer, Input, Label

_LONGEST_FILTER = 200
_WITHOUT_CONTROLS = r"[^\x00-\x1f\x7f-\x9f]*"
_AFTER_THE_ANSWER_S = 0.05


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
    """The line in which a filter is typed, and which otherwise says what narrows the table."""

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


class KeyFooter(Footer):
    """Textual's footer, for panes of any width and for a cursor that moves fast."""

    _shown: object = None

    def bindings_changed(self, screen: Screen[Any]) -> None:
        """Building it takes as long as a key may. So that waits for the key's answer, and is not done in vain."""
        bindings = [active.binding for active in screen.active_bindings.values() if active.binding.show]
        shown = (bindings, self.outer_size.width)
        if shown != self._shown and self.display:
            self._shown = shown
            asyncio.get_running_loop().call_later(_AFTER_THE_ANSWER_S, super().bindings_changed, screen)

    def on_resize(self) -> None:
        self.bindings_changed(self.screen)

    def compose(self) -> ComposeResult:
        """Only the keys that fit whole."""
        self.mutate_reactive(Footer.compact)  # only this makes Textual let go of the keys that it has removed
        room = self.outer_size.width
        key: Any
        for key in super().compose():
            room -= len(f" {key.key_display} {key.description}")
            if room < 0:
                return
            room -= 1
            yield key
