"""Columns that drop out by rank as the pane narrows, so that what stays is whole."""

from collections.abc import Iterator, Mapping, Sequence

from gputop import units
from gputop.text.styles import DIM, PLAIN, Span
from gputop.text.tables import Column, columns_that_fit
from gputop.tui.drawing.cells import Line

Cells = Mapping[str, Span]
"""One row, by the names of the columns."""


class TableLayout:
    """The columns that fit, and how wide each is. A column that no row has a cell for is left out."""

    def __init__(self, columns: Mapping[str, Column], rows: Sequence[Cells], width: int, gap: int) -> None:
        self._columns = columns
        self._gap = gap
        names = list(columns)
        needed = {}
        for position, (name, column) in enumerate(columns.items()):
            lengths = [len(row[name][0]) for row in rows if name in row]
            if lengths:
                needed[position] = max(column.width, len(column.title), *lengths)
        kept = columns_that_fit(needed, list(columns.values()), width, gap)
        self.widths = {names[position]: cells for position, cells in kept.items()}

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
