"""Columns that drop out by rank as the pane narrows, so that what stays is whole."""

from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.tui.cells import Line, Span, line
from gputop.tui.styles import DIM, PLAIN


class Column(NamedTuple):
    title: str
    rank: int
    """The highest goes first."""
    width: int = 0
    """The least, so that changing values don't move the columns."""
    left: bool = False
    style: str = DIM


def choose(columns: Sequence[Column], rows: Sequence[Sequence[Span]], width: int, gap: int) -> dict[int, int]:
    """The widths of the columns that fit, by position."""
    widths = {
        position: max(column.width, len(column.title), *[len(row[position][0]) for row in rows])
        for position, column in enumerate(columns)
        if column.rank >= 0
    }
    while len(widths) > 1 and used(widths, gap) > width:
        del widths[max(widths, key=lambda position: (columns[position].rank, position))]
    return widths


def used(widths: dict[int, int], gap: int) -> int:
    return sum(widths.values()) + gap * (len(widths) - 1)


def titles(columns: Sequence[Column]) -> list[Span]:
    return [(column.title, column.style) for column in columns]


def spans(columns: Sequence[Column], row: Sequence[Span], widths: dict[int, int], gap: int) -> list[Span]:
    parts = []
    for position, width in widths.items():
        text, style = row[position]
        style = DIM if text == units.UNKNOWN else style
        if columns[position].left:
            parts += [(text, style), (" " * (width - len(text) + gap), PLAIN)]
        else:
            parts += [(" " * (width - len(text)), PLAIN), (text, style), (" " * gap, PLAIN)]
    return parts


def simple(columns: Sequence[Column], rows: Sequence[Sequence[Span]], width: int) -> list[Line]:
    widths = choose(columns, rows, width - 1, 2)
    return [line([(" ", PLAIN), *spans(columns, row, widths, 2)], width) for row in (titles(columns), *rows)]
