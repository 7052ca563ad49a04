"""A guard against a fault of Textual's that would keep a core busy for good."""

from typing import Any

from textual import events
from textual.screen import Screen


def drop_if_outdated(screen: Screen[Any], event: events.Resize) -> None:
    """A screen that lays itself out at a new size sends itself another Resize. So with two of different sizes in its
    queue, as when a window is dragged, it would switch between them for ever."""
    if event.size != screen.app.size:
        event.prevent_default()
