"""The screen for a terminal that shows only ASCII."""

from rich.segment import Segment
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
