"""The memory in use, totalled by user and by owner."""

from typing import ClassVar

from textual.binding import BindingType

from gputop import units
from gputop.catalog.readings import PROCESS_READINGS
from gputop.outputs import phrases
from gputop.text.document import Paragraph, Table
from gputop.text.styles import DIM
from gputop.text.tables import Column
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.page import DetailsPage

_COLUMNS = (
    Column("HOST", 1, is_text=True),
    Column("KIND", 3, is_text=True),
    Column("NAME", 0, is_text=True),
    Column(PROCESS_READINGS["memory_bytes"].heading, 0),
    Column("PROCESSES", 4),
    Column("GPUS", 2, is_text=True),
)
_NOBODY = Paragraph([("Nobody that can be named holds memory.", DIM)])


class UsagePage(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [key("u", "back"), *keys.TIME]

    def show_details(self) -> None:
        rows = [
            [
                host if self.store.has_several_hosts else None,
                usage.kind,
                usage.name,
                units.size(usage.memory_bytes),
                str(usage.process_count),
                phrases.index_ranges(usage.gpus),
            ]
            for host, snapshot in self.store.shown.items()
            for usage in snapshot.usage
        ]
        self.document.show([Table(_COLUMNS, rows, "Who holds the memory") if rows else _NOBODY])
