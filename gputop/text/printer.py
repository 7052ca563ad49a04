"""Prints a document as plain text."""

import os
import sys
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple, TextIO

from gputop import terminal
from gputop.text import crop, printable, to_ascii, width
from gputop.text.document import Block, Document, Fields, Heading, Paragraph, Remark, Table, Text, spans_of
from gputop.text.tables import table_lines

_WIDEST_FIELDS = 120
_LEAST_VALUE_CELLS = 30
_LEAST_PARAGRAPH_CELLS = 20


class Printer(NamedTuple):
    stream: TextIO
    cells: int
    ascii_only: bool

    @classmethod
    def for_terminal(cls, stream: TextIO, ascii_only: bool, log_cells: int) -> "Printer":
        """As wide as the terminal on stdout or stderr, or `log_cells` where there is none."""
        cells = None
        if stream is sys.stdout:
            cells = terminal.width()
        else:
            with suppress(OSError):
                cells = os.get_terminal_size(stream.fileno()).columns
        return cls(stream, cells or log_cells, ascii_only)

    def print(self, document: Document) -> None:
        page = "\n".join(render(document, self.cells))
        print(to_ascii(page) if self.ascii_only else page, file=self.stream, flush=True)


def render(document: Iterable[Block], cells: int) -> list[str]:
    return [line for block in document for line in _lines(block, cells)]


def _lines(block: Block, cells: int) -> list[str]:
    match block:
        case Heading():
            return [printable(block.text)]
        case Paragraph():
            return _paragraph(block, cells)
        case Fields():
            return _titled(block.title, list(_fields(block, cells)))
        case Table():
            return _titled(block.title, _table(block, cells))
        case Remark():
            return list(_fields(_as_fields(block), cells))
    return [printable(block)]


def _plain(text: Text) -> str:
    return printable("".join(piece for piece, _style in spans_of(text)))


def _titled(title: str, body: list[str]) -> list[str]:
    return [printable(title), *body, ""] if title and body else body


def _paragraph(paragraph: Paragraph, cells: int) -> list[str]:
    margin = _plain(paragraph.margin)
    return textwrap.wrap(
        _plain(paragraph.text),
        max(cells, len(margin) + _LEAST_PARAGRAPH_CELLS),
        initial_indent=margin,
        subsequent_indent=" " * len(margin),
        break_on_hyphens=False,
    )


def _fields(fields: Fields, cells: int) -> Iterator[str]:
    """A long word, such as a path, stays whole, so that it can be copied."""
    for label, value in fields.rows:
        yield from textwrap.wrap(
            printable(value or ""),
            max(min(cells, _WIDEST_FIELDS), fields.label_cells + _LEAST_VALUE_CELLS),
            initial_indent=label.ljust(fields.label_cells),
            subsequent_indent=" " * fields.label_cells,
            break_long_words=False,
            break_on_hyphens=False,
        )


def _as_fields(remark: Remark) -> Fields:
    rows = [(remark.label, _plain(remark.sentence))]
    for line in remark.lines:
        rows.append(("" if line.share_pct is None else f"{line.share_pct:11.0f}%", _plain(line.place)))
        if line.source:
            rows.append(("", f"    {line.source}"))
    return Fields(rows)


def _table(table: Table, cells: int) -> list[str]:
    rows = [[cell and printable(cell) for cell in row] for row in table.rows]
    if rows and table.last_is_cropped_to is not None:
        others = table_lines(table.columns[:-1], [row[:-1] for row in rows], cells)
        room = cells - max(map(width, others)) - 3  # less the gap, and the terminal's last cell
        for row in rows:
            row[-1] = crop(row[-1] or "", max(room, table.last_is_cropped_to))
    return table_lines(table.columns, rows, cells)
