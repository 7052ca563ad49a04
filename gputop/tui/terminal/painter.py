"""What is written to the terminal: only the cells that have changed, and only what the terminal is meant to show.

Textual would repaint each line of a line widget whole, which costs kilobytes over SSH, and more CPU than all the rest
of a tick. Textual still lays the page out and paints everything else. The page looks the same without the painter.
"""

import re
from codecs import utf_32_le_encode
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from rich.color import ColorType
from rich.segment import Segment
from rich.style import Style
from textual.app import App
from textual.color import Color
from textual.filter import LineFilter
from textual.geometry import Offset, Region
from textual.screen import Screen
from textual.widget import Widget

from gputop.text import to_ascii
from gputop.text.styles import PLAIN, STYLES
from gputop.tui.drawing.cells import FILLER, Line, runs
from gputop.tui.terminal import internals
from gputop.tui.widgets.base import LineWidget

_ATTRIBUTES = {"bold": 1, "dim": 2, "reverse": 7}
_COLOUR_CODES = {"red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_REVERSED = {style for style, words in STYLES.items() if "reverse" in words}
_BYTES_OF_A_CELL = 4
# Changed cells. Rewriting up to five unchanged ones between them is cheaper than a jump.
_CHANGED_CELLS = re.compile(rb"[^\0]+(?:\0{1,5}[^\0]+)*")

_ASCII_FALLBACKS = {
    "+": "╭╮",
    "'": "╰╯",
    "|": "│├",
    "-": "─",
    "=": "━╸",
    "~": "╍",
    "`": "└",
    "_": "▁▂",
    ".": "▃▄░┄",
    "o": "▅▆",
    "#": "▇█",
    ":": "▒",
    "*": "●⚠",
    ">": "▸→",
    "<": "←",
    "^": "▲",
    "v": "▾▼",
}
_TO_ASCII = str.maketrans({symbol: fallback for fallback, symbols in _ASCII_FALLBACKS.items() for symbol in symbols})


class Painter:
    def __init__(self, app: App[Any], ascii_only: bool, color: bool) -> None:
        self._app = app
        self._ascii_only = ascii_only
        codes = _ATTRIBUTES | _COLOUR_CODES if color else _ATTRIBUTES
        self._sequences = {}
        for style, words in STYLES.items():
            numbers = [0, *(codes[word] for word in words.split() if word in codes)]
            self._sequences[style] = f"\x1b[{';'.join(map(str, numbers))}m"
        self._layout: object = None
        self._in_full_view: dict[LineWidget, Region] = {}
        self._partly_covered: list[LineWidget] = []
        self._out_of_sight: list[LineWidget] = []

    def refresh(self, page: Screen[Any]) -> None:
        if not internals.can_write(self._app):
            for widget in page.walk_children(LineWidget):
                widget.refresh()
            return
        self._sort_widgets(page)
        for widget in self._partly_covered:
            widget.refresh()
        for widget in self._out_of_sight:
            widget.lines = None
            internals.forget_rendered_lines(widget)
        output = ""
        for widget, region in self._in_full_view.items():
            old = widget.lines
            if not old or (len(old[0][0]), len(old)) != region.size:  # Textual has yet to paint it
                widget.refresh()
                continue
            widget.lines = widget.draw(*region.size)
            internals.forget_rendered_lines(widget)
            output += self.changes(old, widget.lines, region.offset)
        if output:
            internals.write(self._app, output)

    def _sort_widgets(self, page: Screen[Any]) -> None:
        visible = internals.visible_widgets(page)
        if visible is self._layout:
            return
        self._layout = visible
        self._in_full_view, self._partly_covered = {}, []
        above: list[tuple[Widget, Region]] = []
        for widget, (region, clip) in visible.items():
            if isinstance(widget, LineWidget) and region:
                # A widget leaves blank the cells that its own children cover.
                is_covered = any(region.overlaps(cover) and other.parent is not widget for other, cover in above)
                if is_covered or not clip.contains_region(region):
                    self._partly_covered.append(widget)
                else:
                    self._in_full_view[widget] = region
            above.append((widget, region.intersection(clip)))
        self._out_of_sight = [widget for widget in page.walk_children(LineWidget) if widget not in visible]

    def changes(self, old: Sequence[Line], new: Sequence[Line], corner: Offset) -> str:
        """Escape sequences that turn some lines into others of the same size."""
        parts = []
        current = PLAIN
        for row, (before, after) in enumerate(zip(old, new, strict=True), corner.y + 1):
            if before == after:
                continue
            text, styles = after
            is_in_row = False
            for start, end in _changed(before, after):
                column = corner.x + start + 1
                parts.append(f"\x1b[{column}G" if is_in_row else f"\x1b[{row};{column}H")
                is_in_row = True
                for piece, style in runs((text[start:end], styles[start:end])):
                    # A space looks the same in any style that isn't reversed.
                    if style != current and (style in _REVERSED or current in _REVERSED or not piece.isspace()):
                        parts.append(self._sequences[style])
                        current = style
                    parts.append(piece)
        if current != PLAIN:
            parts.append(self._sequences[PLAIN])
        output = "".join(parts)
        return _in_ascii(output) if self._ascii_only else output


def _changed(before: Line, after: Line) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch that differs. The lines are compared as big numbers, which is quick."""
    difference = 0
    for old, new in zip(before, after, strict=True):
        if old != new:
            difference |= _as_number(old) ^ _as_number(new)
    text = after[0]
    difference |= difference >> 8 | difference >> 16  # so that each cell's first byte tells, and the search is shorter
    byte_for_each_cell = difference.to_bytes(len(text) * _BYTES_OF_A_CELL, "little")[::_BYTES_OF_A_CELL]
    for run in _CHANGED_CELLS.finditer(byte_for_each_cell):
        start, end = run.span()
        # A wide character is written whole.
        if text[start] == FILLER:
            start -= 1
        if text[end : end + 1] == FILLER:
            end += 1
        yield start, end


@lru_cache(maxsize=256)  # a line that is new now is the old one in the next frame
def _as_number(text: str) -> int:
    encoded, _length = utf_32_le_encode(text)  # `encode` would look the codec up each time
    return int.from_bytes(encoded, "little")


# --- Filters, through which Textual's own painting goes


def _in_ascii(text: str) -> str:
    """The same number of cells."""
    return to_ascii(text.translate(_TO_ASCII))


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [segment._replace(text=_in_ascii(segment.text)) for segment in segments]


class ColourFilter(LineFilter):
    """It removes backgrounds and colours that are not the terminal's own, or else all colours.

    Textual before 8.2.5 turns the terminal's default colours into one grey, in which the footer would be invisible.
    """

    def __init__(self, keeps_own_colours: bool) -> None:
        super().__init__()
        self._keeps_own_colours = keeps_own_colours

    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        keeps = self._keeps_own_colours
        return [Segment(text, style and _filtered(style, keeps), control) for text, style, control in segments]


@lru_cache(maxsize=64)
def _filtered(style: Style, keeps_own_colours: bool) -> Style:
    is_own = style.color is not None and style.color.type is ColorType.STANDARD
    return style.without_color + Style(color=style.color) if is_own and keeps_own_colours else style.without_color
