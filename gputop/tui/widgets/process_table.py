"""The table of processes. Textual's DataTable would cost several times the whole screen's CPU."""

from collections.abc import Sequence

from textual import events
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView

from gputop.text.styles import DIM, SELECTED, YELLOW, bold
from gputop.tui.data.rows import Entry, Key, Row, matching, rows_of
from gputop.tui.data.store import Store
from gputop.tui.data.view import View
from gputop.tui.drawing import process_lines
from gputop.tui.drawing.cells import SPACE, Line, cells, join, line, padded, restyled, spread
from gputop.tui.drawing.table import TableLayout
from gputop.tui.widgets.line_widget import LineWidget
from gputop.tui.widgets.selectable import Selectable

_TAG = ("●", bold(YELLOW))
_WIDEST_COMMAND = 44  # more room than this is the command's only after every column has its own


class ProcessTable(ScrollView, LineWidget, Selectable, inherit_bindings=False):
    DEFAULT_CSS = "ProcessTable { height: 1fr; overflow-x: hidden; scrollbar-size: 0 0; }"

    class HeadingClicked(Message):
        def __init__(self, column: str) -> None:
            super().__init__()
            self.column = column

    class TaggedEnded(Message):
        """All of the tagged processes have ended."""

    def __init__(self, store: Store, view: View) -> None:
        super().__init__()
        self._store = store
        self._view = view
        self.search = ""
        self.tagged: set[Key] = set()
        self._folded: frozenset[Key] = frozenset()
        self._rows: list[Row] = []
        self._keys: list[Key] = []
        self._entries: Sequence[Entry] = ()
        self._choices: object = None
        """What the rows were made with, besides `_entries`."""
        self._column_ends: dict[str, int] = {}
        self._last_position: int | None = None

    # --- Its rows

    @property
    def rows(self) -> list[Row]:
        self._update_rows()
        return self._rows

    @property
    def keys(self) -> list[Key]:
        self._update_rows()
        return self._keys

    @property
    def most_rows(self) -> int:
        """How many it would have without a filter or a fold, which so don't move the panels above it."""
        return len(self._store.entries) + sum(row.is_job for row in self.rows)

    def _update_rows(self) -> None:
        view = self._view
        choices = (view.sort, view.reverse, view.only_user, self.search, self._folded)
        if self._entries is self._store.entries and choices == self._choices:
            return
        self._entries = entries = self._store.entries
        self._choices = choices
        if view.only_user:
            entries = [entry for entry in entries if entry.process.user == view.only_user]
        self._rows = rows_of(matching(entries, self.search), view.sort, view.reverse, self._folded)
        self._keys = [row.key for row in self._rows]

    def _forget_the_ended(self) -> None:
        if not (self.tagged or self._folded):
            return
        alive = {key for entry in self._store.entries for key in (entry.key, entry.job_key)}
        if self.tagged and self.tagged.isdisjoint(alive):
            self.cursor = None  # or a signal meant for them would go to whatever the cursor is on
            self.post_message(self.TaggedEnded())
        self.tagged &= alive
        self._folded &= alive

    @property
    def selected_row(self) -> Row | None:
        position = self.position
        return self._rows[position] if position is not None and self.selected else None

    def toggle_fold(self) -> None:
        """Of the selected job, or of all jobs."""
        row = self.selected_row
        if row and row.kind != "process" and (job := row.entries[0].job_key):
            self._folded ^= {job}
            self.cursor = job
        elif self._folded:
            self._folded = frozenset()
        else:
            self._folded = frozenset(each.key for each in self.rows if each.is_job)

    # --- Scrolling and the mouse

    def show(self) -> None:
        self._forget_the_ended()
        self.virtual_size = Size(0, 1 + len(self.rows))
        self._store.followed = self.cursor
        position = self.position if self.selected else None
        if position != self._last_position:  # otherwise it would undo what the wheel has scrolled
            self._last_position = position
            self.scroll_to_cursor()

    def scroll_to_cursor(self) -> None:
        if (position := self.position) is not None:
            self.scroll_to_region(Region(0, position, 1, 2), animate=False, immediate=True)  # with the heading's row

    def key_at(self, event: events.Click) -> Key | None:
        position = self.scroll_offset.y + event.y - 1
        return self.keys[position] if event.y > 0 and position < len(self.keys) else None

    def on_click(self, event: events.Click) -> None:
        if event.y == 0:
            column = next((name for name, end in self._column_ends.items() if event.x < end), "command")
            self.post_message(self.HeadingClicked(column))

    # --- Drawing

    def draw(self, width: int, height: int) -> list[Line]:
        rows = self.rows
        if not rows:
            self._column_ends = {}
            return padded([line([SPACE, (cells(process_lines.why_empty(self._store)), DIM)], width)], width, height)
        first = max(min(self.scroll_offset.y, len(rows) - (height - 1)), 0)
        shown = rows[first : first + height - 1]
        row_cells = [process_lines.cells_of(row, self._store) for row in shown]
        room = width - 2 - min(width * 2 // 5, _WIDEST_COMMAND)
        table = TableLayout(process_lines.columns(self._view), row_cells, room, gap=2 if width >= 72 else 1)
        self._column_ends = dict(table.ends())

        position = f" {first + 1}-{first + len(shown)} of {len(rows)} " if len(shown) < len(rows) else ""
        titles = process_lines.titles(self._view)
        heading = join([SPACE, table.line(titles), titles["command"]])
        lines = [spread(heading, (position if len(heading[0]) + len(position) <= width else "", DIM), width)]
        selected = self.selected
        command_room = width - 1 - table.width
        for row, own_cells in zip(shown, row_cells, strict=True):
            tag = _TAG if row.key in self.tagged else SPACE
            drawn = line([tag, table.line(own_cells), *process_lines.command(row, command_room)], width)
            if row.key == selected:
                drawn = restyled(drawn, SELECTED)
            elif self._is_stale(row.entries[0]):
                drawn = restyled(drawn, DIM)
            lines.append(drawn)
        return padded(lines, width, height)

    def _is_stale(self, entry: Entry) -> bool:
        return entry.gpu.age_s >= 1 or entry.gpu.status != "ok" or self._store.silent_s(entry.host) > 0
