"""The GPUs as one line each."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

from textual import events
from textual.geometry import Region, Size
from textual.scroll_view import ScrollView

from gputop.catalog.codes import VERDICTS
from gputop.text.styles import DIM, PLAIN
from gputop.tui.data.rows import Key
from gputop.tui.data.store import Card
from gputop.tui.data.view import View
from gputop.tui.drawing import gpu_lines, status
from gputop.tui.drawing.cells import Line, blank, cells, fitting, line, padded
from gputop.tui.drawing.gpu_lines import SLIVER, Block, HostLine, Item
from gputop.tui.widgets.line_widget import LineWidget
from gputop.tui.widgets.selectable import Selectable

_NARROWEST_BLOCK = 30


class _Shape(NamedTuple):
    has_heading: bool
    down: int
    """How many items stand one below the other."""
    across: int = 1
    extra_rows: int = 0


def _shape(items: Sequence[Item], width: int, height: int) -> _Shape:
    """One block where that shows them all, else blocks side by side, and else a block that scrolls."""
    if len(items) <= height:
        has_heading = height > len(items) and width >= SLIVER
        spare = height - len(items) - (1 if has_heading else 0)
        gpus = sum(isinstance(item, Card) for item in items)
        return _Shape(has_heading, len(items), extra_rows=spare // gpus if gpus else 0)
    costs_no_block = height > 2 and ceil(len(items) / (height - 1)) == ceil(len(items) / height)
    has_heading = height >= 8 or (costs_no_block and width >= 2 * SLIVER)
    rows = max(height - 1 if has_heading else height, 1)
    across = ceil(len(items) / rows)
    if width // across >= _NARROWEST_BLOCK and not any(isinstance(item, HostLine) for item in items):
        return _Shape(has_heading, ceil(len(items) / across), across)
    return _Shape(has_heading, max(rows - 1, 1))  # the last row counts those that are out of sight


class GpuList(ScrollView, LineWidget, Selectable, inherit_bindings=False):
    DEFAULT_CSS = "GpuList { overflow-x: hidden; scrollbar-size: 0 0; }"

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view = view
        self._items: Sequence[Item] = ()
        self._item_lines: list[Line] = []
        self._item_lines_made_from: object = None

    def show(self, items: Sequence[Item]) -> None:
        self._items = items
        self.on_resize()

    def on_resize(self) -> None:
        shape = _shape(self._items, *self.outer_size)
        out_of_sight = max(len(self._items) - shape.down * shape.across, 0)
        self.virtual_size = Size(0, self.outer_size.height + out_of_sight if out_of_sight else 0)

    @property
    def keys(self) -> list[Key]:
        return [item.key for item in self._items if isinstance(item, Card)]

    def scroll_to_cursor(self) -> None:
        for index, item in enumerate(self._items):
            if isinstance(item, Card) and item.key == self.cursor:
                other_rows = self.outer_size.height - _shape(self._items, *self.outer_size).down
                top = index - 1 if index and isinstance(self._items[index - 1], HostLine) else index
                region = Region(0, top, 1, index - top + 1 + other_rows)
                self.scroll_to_region(region, animate=False, immediate=True)

    def key_at(self, event: events.Click) -> Key | None:
        shape = _shape(self._items, *self.outer_size)
        block = min(event.x // (self.outer_size.width // shape.across), shape.across - 1)
        first = self.scroll_offset.y + block * shape.down
        row = 1 if shape.has_heading else 0
        for item in self._items[first : first + shape.down]:
            rows = 1 + shape.extra_rows if isinstance(item, Card) else 1
            if row <= event.y < row + rows:
                return item.key if isinstance(item, Card) else None
            row += rows
        return None

    def draw(self, width: int, height: int) -> list[Line]:
        items = self._items
        if not items or not height:
            return padded([], width, height)
        shape = _shape(items, width, height)
        block = Block(width // shape.across, self._view.span_s, shape.has_heading, self.selected, shape.extra_rows)
        first = min(self.scroll_offset.y, max(len(items) - shape.down * shape.across, 0))
        stop = first + shape.down * shape.across
        lines = self._lines_of(items[first:stop], block)
        if shape.across > 1:
            lines = [line(row, width) for row in _side_by_side(lines, shape)]
        if first or stop < len(items):
            lines.append(_out_of_sight(items[:first], items[stop:], width))
        elif not shape.extra_rows and self.keys:
            lines.append(self._one_sentence(width))
        return padded(lines, width, height)

    def _lines_of(self, items: Sequence[Item], block: Block) -> list[Line]:
        """Most keys change nothing here, and drawing many GPUs again would be a third of their answer's time."""
        history_ends = [item.track.end for item in items if isinstance(item, Card)]  # they grow in a paused replay
        made_from = (items, block, history_ends)
        if made_from != self._item_lines_made_from:
            self._item_lines_made_from = made_from
            self._item_lines = gpu_lines.draw(items, block)
        return list(self._item_lines)

    def _one_sentence(self, width: int) -> Line:
        """That of the selected GPU, or else of the one that most needs a look."""
        cards = [item for item in self._items if isinstance(item, Card)]
        selected = self.selected
        card = max(cards, key=lambda card: (card.key == selected, *_urgency(card)))
        margin = blank(1 if width >= SLIVER else 0)
        return line([margin, (f"GPU {cells(card.place)}: ", DIM), (status.sentence(card), PLAIN)], width)


def _side_by_side(lines: list[Line], shape: _Shape) -> Iterator[Sequence[Line]]:
    """The rows of one long block that is cut into several, each under the same heading."""
    if shape.has_heading:
        heading, *lines = lines
        yield [heading] * ceil(len(lines) / shape.down)
    for row in range(shape.down):
        yield lines[row :: shape.down]


def _urgency(card: Card) -> tuple[bool, bool]:
    verdict = VERDICTS.get(card.gpu.verdict.code)
    return verdict is not None and verdict.use == "wasteful", verdict is not None and verdict.use == "good"


def _out_of_sight(above: Sequence[Item], below: Sequence[Item], width: int) -> Line:
    notes = []
    for arrow, items in (("↑", above), ("↓", below)):
        if count := sum(isinstance(item, Card) for item in items):
            notes.append((f"{arrow} {count} more", DIM))
    return line([blank(1), fitting(notes, width - 1)], width)
