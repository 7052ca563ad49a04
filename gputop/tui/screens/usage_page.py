"""The memory in use, totalled by user and by owner."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop import units
from gputop.catalog.readings import PROCESS_READINGS
from gputop.outputs import phrases
from gputop.text import Column
from gputop.tui.drawing.prose import Listing, Paragraph
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.page import DetailsPage
from gputop.tui.styles import DIM
from gputop.tui.widgets.document import Document

_COLUMNS = {
    "host": Column("HOST", 1, is_text=True),
    "kind": Column("KIND", 3, is_text=True),
    "name": Column("NAME", 0, is_text=True),
    "memory": Column(PROCESS_READINGS["memory_bytes"].heading, 0),
    "processes": Column("PROCESSES", 4),
    "gpus": Column("GPUS", 2, is_text=True),
}
_NOBODY = Paragraph([("Nobody that can be named holds memory.", DIM)])


class UsagePage(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [key("u", "back"), *keys.TIME]

    def compose_details(self) -> ComposeResult:
        yield Document()

    def show_details(self) -> None:
        rows = []
        for host, snapshot in self.store.shown.items():
            for usage in snapshot.usage:
                row = {
                    "kind": usage.kind,
                    "name": usage.name,
                    "memory": units.size(usage.memory_bytes),
                    "processes": str(usage.process_count),
                    "gpus": phrases.index_ranges(usage.gpus),
                }
                if self.store.has_several_hosts:
                    row["host"] = host
                rows.append(row)
        self.query_one(Document).show([Listing("Who holds the memory", _COLUMNS, rows) if rows else _NOBODY])
