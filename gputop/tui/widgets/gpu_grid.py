"""The GPUs as panels, in rows and columns."""

from collections.abc import Sequence

from textual import events
from textual.containers import ScrollableContainer

from gputop.tui.data.rows import Key
from gputop.tui.data.store import Card
from gputop.tui.data.view import View
from gputop.tui.widgets.gpu_panel import GpuPanel
from gputop.tui.widgets.selectable import Selectable


class GpuGrid(ScrollableContainer, Selectable, inherit_bindings=False):
    DEFAULT_CSS = "GpuGrid { layout: grid; overflow-x: hidden; }"

    def __init__(self, view: View) -> None:
        super().__init__()
        self._view = view
        self._panels: dict[Key, GpuPanel] = {}
        self._shape = (0, 0)

    def show(self, cards: Sequence[Card], columns: int, panel_height: int) -> None:
        if (columns, panel_height) != self._shape:
            self._shape = (columns, panel_height)
            self.styles.grid_size_columns = columns
            self.styles.grid_rows = str(panel_height)
        if [card.key for card in cards] != self.keys:
            self._panels = {card.key: GpuPanel(card, self._view) for card in cards}
            self.remove_children()
            self.mount_all(self._panels.values())
        selected = self.selected
        for card in cards:
            self._panels[card.key].show(card, is_selected=card.key == selected)

    @property
    def keys(self) -> list[Key]:
        return list(self._panels)

    def key_at(self, event: events.Click) -> Key | None:
        return next((key for key, each in self._panels.items() if each.region.contains(*event.screen_offset)), None)

    def scroll_to_cursor(self) -> None:
        if self.cursor in self._panels:
            self.scroll_to_widget(self._panels[self.cursor], animate=False, immediate=True)
