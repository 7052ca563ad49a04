"""The base of the widgets that change with every snapshot."""

from functools import lru_cache
from typing import Any

from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region, Size
from textual.strip import Strip
from textual.widget import Widget

from gputop.text.styles import STYLES
from gputop.tui.drawing.cells import Line, runs

_RICH_STYLES = {code: Style.parse(words) for code, words in STYLES.items()}


class LineWidget(Widget):
    """A subclass implements `draw`, and Textual gets the result through the Line API.

    The app refreshes these widgets after every snapshot and every action, so they need not ask for that themselves.
    """

    lines: list[Line] | None = None
    """What it last drew, or None if that is out of date."""
    _drawn_size = Size()

    def draw(self, width: int, height: int) -> list[Line]:
        """Exactly so many lines, each exactly so wide."""
        raise NotImplementedError

    def render_line(self, y: int) -> Strip:
        size = self.outer_size
        if self.lines is None or size != self._drawn_size:
            self.lines = self.draw(*size)
            self._drawn_size = size
        return _strip(self.lines[y]) if y < len(self.lines) else Strip.blank(size.width)

    def refresh(self, *regions: Region, **options: Any) -> Any:
        if options.get("repaint", True):
            self.lines = None
        return super().refresh(*regions, **options)


@lru_cache(maxsize=16)
def _strip(line: Line) -> Strip:
    return Strip([Segment(text, _RICH_STYLES[style]) for text, style in runs(line)], len(line[0]))
