"""The base of the lists that the cursor runs through."""

from collections.abc import Sequence

from textual import events
from textual.message import Message
from textual.widget import Widget

from gputop.tui.data.rows import Key


class Selectable(Widget):
    """Its cursor stays with one GPU or process however they are ordered, and shows while the list has the focus."""

    class Clicked(Message):
        def __init__(self, selectable: "Selectable", key: Key, is_double: bool) -> None:
            super().__init__()
            self.selectable = selectable
            self.key = key
            self.is_double = is_double

    cursor: Key | None = None

    @property
    def keys(self) -> Sequence[Key]:
        """Those of its items, in their order."""
        raise NotImplementedError

    def key_at(self, event: events.Click) -> Key | None:
        raise NotImplementedError

    def scroll_to_cursor(self) -> None:
        raise NotImplementedError

    @property
    def selected(self) -> Key | None:
        return self.cursor if self.cursor and self.screen.focused is self else None

    @property
    def position(self) -> int | None:
        """That of the cursor, or None if its item has gone."""
        keys = self.keys
        return keys.index(self.cursor) if self.cursor in keys else None

    def select(self, key: Key) -> None:
        self.cursor = key
        self.screen.set_focus(self, scroll_visible=False)
        self.scroll_to_cursor()

    def select_position(self, position: int) -> None:
        """One beyond either end is taken as that end."""
        if keys := self.keys:
            self.select(keys[min(max(position, 0), len(keys) - 1)])

    def on_resize(self) -> None:
        if self.selected:
            self.call_after_refresh(self.scroll_to_cursor)

    def on_click(self, event: events.Click) -> None:
        if (key := self.key_at(event)) is not None:
            self.post_message(self.Clicked(self, key, is_double=event.chain == 2))
