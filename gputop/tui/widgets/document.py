"""Text and tables that are as tall as they need to be.

A page of `Static` widgets with Rich's tables takes three times as long to open as a key may.
"""

from collections.abc import Sequence

from textual.geometry import Size

from gputop.tui.drawing import prose
from gputop.tui.drawing.cells import Line, padded
from gputop.tui.drawing.prose import Block
from gputop.tui.widgets.line_widget import LineWidget


class Document(LineWidget):
    DEFAULT_CSS = "Document { width: 1fr; height: auto; }"

    def __init__(self, *blocks: Block, id: str | None = None) -> None:  # noqa: A002 - Textual's name for it
        super().__init__(id=id)
        self._blocks: Sequence[Block] = blocks
        self._wrapped: dict[int, list[Line]] = {}
        """At the width that was last asked for."""

    def show(self, blocks: Sequence[Block]) -> None:
        if blocks != self._blocks:
            self._blocks, self._wrapped = blocks, {}
            width, height = self.outer_size
            if not width or len(self._wrapped_at(width)) != height:
                self.refresh(layout=True)

    def _wrapped_at(self, width: int) -> list[Line]:
        if width not in self._wrapped:
            self._wrapped = {width: prose.draw(self._blocks, width)}
        return self._wrapped[width]

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._wrapped_at(width))

    def draw(self, width: int, height: int) -> list[Line]:
        return padded(self._wrapped_at(width), width, height)
