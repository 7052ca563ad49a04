"""Shows a document, as tall as it needs to be.

A page of `Static` widgets with Rich's tables takes three times as long to open as a key may.
"""

from collections.abc import Iterator, Sequence

from textual.geometry import Size

from gputop.text.document import Block, CodeLine, Document, Field, Fields, Heading, Paragraph, Remark, Table
from gputop.text.styles import BOLD, CYAN, DIM, PLAIN, YELLOW
from gputop.tui.drawing.cells import Line, TableLayout, bar, blank, cells, crop, join, line, padded, styled, wrap
from gputop.tui.widgets.base import LineWidget

_LABEL_WIDTHS = range(13, 21)
_LEAST_WIDTH_BESIDE_A_MARGIN = 16
_WIDEST_CELL = 32
_BAR_WIDTH = 10
_LEAST_WIDTH_FOR_A_BAR = 70


class DocumentView(LineWidget):
    DEFAULT_CSS = "DocumentView { width: 1fr; height: auto; }"

    def __init__(self, *blocks: Block, id: str | None = None) -> None:  # noqa: A002 - Textual's name for it
        super().__init__(id=id)
        self._blocks: Document = blocks
        self._wrapped: dict[int, list[Line]] = {}
        """At the width that was last asked for."""

    def show(self, blocks: Document) -> None:
        if blocks != self._blocks:
            self._blocks, self._wrapped = blocks, {}
            width, height = self.outer_size
            if not width or len(self._wrapped_at(width)) != height:
                self.refresh(layout=True)

    def _wrapped_at(self, width: int) -> list[Line]:
        if width not in self._wrapped:
            self._wrapped = {width: draw(self._blocks, width)}
        return self._wrapped[width]

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return len(self._wrapped_at(width))

    def draw(self, width: int, height: int) -> list[Line]:
        return padded(self._wrapped_at(width), width, height)


def draw(document: Document, width: int) -> list[Line]:
    return [each for block in document for each in _lines(block, width)]


def _lines(block: Block, width: int) -> list[Line]:
    match block:
        case Heading():
            return wrap([(cells(block.text), BOLD)], width)
        case Paragraph():
            return _paragraph(block, width)
        case Fields():
            return _titled(block.title, list(_fields(block.rows, width)), width)
        case Table():
            return _titled(block.title, _table(block, width), width)
        case Remark():
            code = (each for code_line in block.lines for each in _code_line(code_line, width))
            return [*draw(["", Paragraph(block.sentence)], width), *code]
    return wrap([styled(block)], width)


def _titled(title: str, body: list[Line], width: int) -> list[Line]:
    return [line([(cells(title), BOLD)], width), *body, blank(width)] if title and body else body


def _beside(margin: Line, texts: Sequence[Line], width: int) -> list[Line]:
    """Each text starts a line, and all hang beside the margin."""
    indent = len(margin[0])
    parts = [part for text in texts for part in wrap([text], width - indent)]
    return [line([blank(indent) if row else margin, part], width) for row, part in enumerate(parts)]


def _paragraph(paragraph: Paragraph, width: int) -> list[Line]:
    margin, text = styled(paragraph.margin), styled(paragraph.text)
    if width < len(margin[0]) + _LEAST_WIDTH_BESIDE_A_MARGIN:
        return wrap([margin, text], width)
    return _beside(margin, [text], width)


def _fields(fields: Sequence[Field], width: int) -> Iterator[Line]:
    known = [(cells(label), styled(value)) for label, value in fields if value]
    longest = max((len(label) for label, _ in known), default=0)
    label_width = min(max(longest, _LABEL_WIDTHS[0]), _LABEL_WIDTHS[-1]) + 2
    for label, value in known:
        if width < label_width + _LEAST_WIDTH_BESIDE_A_MARGIN:
            yield from wrap([(f"{label} ".lstrip(), DIM), value], width)
        else:
            yield from _beside(line([(label, DIM)], label_width), [value], width)


def _table(table: Table, width: int) -> list[Line]:
    columns = {str(position): column for position, column in enumerate(table.columns)}
    rows = []
    for row in table.rows:
        named = zip(columns, row, strict=True)
        rows.append({name: (crop(cells(text), _WIDEST_CELL), PLAIN) for name, text in named if text is not None})
    layout = TableLayout(columns, rows, width, gap=2)
    return [line([layout.line(row)], width) for row in (layout.titles(), *rows)] if rows else []


def _code_line(code: CodeLine, width: int) -> list[Line]:
    margin = blank(2)
    if code.share_pct is not None:
        margin = join([(f"{code.share_pct:3.0f}% ", BOLD)])
        if width >= _LEAST_WIDTH_FOR_A_BAR:
            margin = join([margin, bar(code.share_pct / 100, _BAR_WIDTH, YELLOW), blank(1)])
    source = [styled([(code.source, CYAN)])] if code.source else []
    return _beside(margin, [styled(code.place), *source], width)
