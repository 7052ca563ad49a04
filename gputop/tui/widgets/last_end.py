"""A line about the job that ended last."""

from gputop.events import sentences
from gputop.outputs import phrases
from gputop.text.styles import DIM
from gputop.tui.data.store import Store
from gputop.tui.drawing.cells import Line, cells, line, padded
from gputop.tui.widgets.line_widget import LineWidget

_DAY_S = 86400


class LastEnd(LineWidget):
    DEFAULT_CSS = "LastEnd { width: 1fr; height: 1; display: none; }"

    _text = ""

    def show(self, store: Store, has_room: bool) -> None:
        """It is displayed only if a job has ended."""
        end = store.log.last_end(store.shown_at) if has_room and store.log.count else None
        if self.display != (end is not None):
            self.display = end is not None
        if end:
            time = phrases.clock_time(end.event.time, with_date=store.shown_at - end.at >= _DAY_S)
            self._text = cells(f" {time}  {sentences.placed(end.event, store.has_several_hosts)}")

    def draw(self, width: int, height: int) -> list[Line]:
        return padded([line([(self._text, DIM)], width)], width, height)
