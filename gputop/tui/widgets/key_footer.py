"""Textual's footer, for panes of any width and for a cursor that moves fast."""

import asyncio
from typing import Any

from textual.app import ComposeResult
from textual.screen import Screen
from textual.widgets import Footer

_AFTER_THE_ANSWER_S = 0.05


class KeyFooter(Footer):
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
