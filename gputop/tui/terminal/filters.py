"""Filters that keep everything on the screen within what the terminal is meant to show."""

from functools import lru_cache

from rich.color import ColorType
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter

from gputop.text import to_ascii

_STAND_INS = {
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
_TABLE = str.maketrans({symbol: stand_in for stand_in, symbols in _STAND_INS.items() for symbol in symbols})


def in_ascii(text: str) -> str:
    """The same number of cells."""
    return to_ascii(text.translate(_TABLE))


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [segment._replace(text=in_ascii(segment.text)) for segment in segments]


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
