"""Styled text in which one character is one terminal cell.

Plain string operations lay it out and compare it, at a small part of the cost of Rich's segments. That is what keeps a
tick cheap. It becomes segments only when Textual asks a widget for a line.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from math import inf

from gputop import text as plain_text
from gputop import units
from gputop.text.document import Text, spans_of
from gputop.text.styles import DIM, PLAIN, Span
from gputop.text.tables import Column, columns_that_fit

Line = Span
"""A span with a style for each cell."""

NOTHING: Line = ("", "")
SPACE: Line = (" ", PLAIN)
FILLER = "\0"  # the second cell of a wide character


def cells(text: str) -> str:
    """Any text, made safe to show."""
    return text if text.isascii() and text.isprintable() else _spelled_out(text)


@lru_cache(maxsize=256)
def _spelled_out(text: str) -> str:
    shown = plain_text.printable(unicodedata.normalize("NFC", text))
    return "".join((character + FILLER)[: plain_text.width(character)] for character in shown)


def runs(shown: Line) -> list[Span]:
    """Text as a terminal takes it, in one piece for each stretch of one style."""
    text, styles = shown
    pieces = []
    while styles:
        rest = styles.lstrip(styles[0])
        length = len(styles) - len(rest)
        pieces.append((text[:length].replace(FILLER, ""), styles[0]))
        text, styles = text[length:], rest
    return pieces


def crop(text: str, width: int) -> str:
    """With an ellipsis, and never in the middle of a number or of a wide character."""
    if len(text) <= width:
        return text
    if width < 1:
        return ""
    end = width - 2 if text[width - 1] == FILLER else width - 1
    kept = text[:end]
    if text[end] != " ":
        kept = re.sub(r"\d[\d.,:/]*(e-?\d*)?$", "", kept)
    return kept.rstrip() + "…"


def join(spans: Iterable[Span]) -> Line:
    texts = styles = ""
    for text, style in spans:
        texts += text
        styles += style * len(text) if len(style) == 1 else style
    return texts, styles


def styled(text: Text) -> Line:
    """Any text of a document, made safe to show."""
    return join((cells(piece), style) for piece, style in spans_of(text))


def line(spans: Iterable[Span], width: int) -> Line:
    """Exactly this wide."""
    text, styles = join(spans)
    if len(text) > width:
        text = crop(text, width) if text[width:].strip() else text[: max(width, 0)]
        styles = styles[: len(text)]
    return text.ljust(width), styles.ljust(width)


def blank(width: int) -> Line:
    return " " * width, PLAIN * width


def restyled(span: Span, style: str) -> Line:
    return span[0], style * len(span[0])


def fitting(spans: Iterable[Span], width: int) -> Line:
    """As many as fit whole, from the first on, two cells apart. Empty ones are passed over."""
    kept: list[Span] = []
    for span in spans:
        if not span[0]:
            continue
        pieces = [blank(2), span] if kept else [span]
        width -= sum(len(text) for text, _ in pieces)
        if width < 0:
            break
        kept += pieces
    return join(kept)


def spread(left: Span, right: Span, width: int, fill: Span = SPACE) -> Line:
    return line([left, (fill[0] * (width - len(left[0]) - len(right[0])), fill[1]), right], width)


def wrap(spans: Iterable[Span], width: int, most: float = inf) -> list[Line]:
    """At most so many lines, broken between words where that can be done. The last is cropped."""
    text, styles = join(spans)
    lines: list[Line] = []
    while len(text) > width > 1 and len(lines) < most - 1:
        end = _first_break(text[: width + 1])
        lines.append(line([(text[:end], styles[:end])], width))
        rest = text[end:].lstrip()
        text, styles = rest, styles[len(text) - len(rest) :]
    return [*lines, line([(text, styles)], width)]


def _first_break(text: str) -> int:
    """Where to break a line that is one cell too long."""
    last_space = text.rfind(" ", len(text) // 3)
    if last_space > 0:
        return last_space
    return len(text) - 2 if text[-1] == FILLER else len(text) - 1


def padded(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    return [*lines[: max(height, 0)], *[blank(width)] * (height - len(lines))]


def bar(share: float | None, width: int, style: str) -> Line:
    """`share` is from 0 to 1. Whatever rounds to 1% shows, and an unknown share has no bar at all."""
    if share is None or width <= 0:
        return blank(width)
    halves = max(round(min(share, 1) * width * 2), 1) if share >= 0.005 else 0
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return filled.ljust(width, "─"), (style * len(filled)).ljust(width, DIM)


Cells = Mapping[str, Span]
"""One row, by the names of the columns."""


class TableLayout:
    """The columns that fit, and how wide each is.

    They drop out by rank as the pane narrows, so that what stays is whole. One that no row has a cell for is left out.
    """

    def __init__(self, columns: Mapping[str, Column], rows: Sequence[Cells], width: int, gap: int) -> None:
        self._columns = columns
        self._gap = gap
        needed = {}
        for name, column in columns.items():
            if lengths := [len(row[name][0]) for row in rows if name in row]:
                needed[name] = max(column.width, len(column.title), *lengths)
        self.widths = columns_that_fit(needed, columns, width, gap)

    @property
    def width(self) -> int:
        """With the gap after the last column."""
        return sum(self.widths.values()) + self._gap * len(self.widths)

    def titles(self) -> dict[str, Span]:
        return {name: (column.title, DIM) for name, column in self._columns.items()}

    def ends(self) -> Iterator[tuple[str, int]]:
        """Each column's name, and the cell at which the next one starts."""
        end = 0
        for name, width in self.widths.items():
            end += width + self._gap
            yield name, end

    def line(self, row: Cells) -> Line:
        texts = styles = ""
        for name, width in self.widths.items():
            text, style = row.get(name, ("", PLAIN))
            if len(style) == 1:
                style = (DIM if text == units.UNKNOWN else style) * len(text)
            if not self._columns[name].is_text:
                text, style = text.rjust(width), style.rjust(width, PLAIN)
            texts += text.ljust(width + self._gap)
            styles += style.ljust(width + self._gap, PLAIN)
        return texts, styles
