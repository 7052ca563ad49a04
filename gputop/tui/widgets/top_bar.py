"""The header, and the faults below it."""

from collections.abc import Sequence

from gputop.tui.drawing.cells import Line, line, padded
from gputop.tui.widgets.line_widget import LineWidget


class TopBar(LineWidget):
    """Its page draws its lines, since how many they are decides what room is left for the rest."""

    DEFAULT_CSS = "TopBar { width: 1fr; height: 0; }"

    _shown: Sequence[Line] = ()

    def show(self, lines: Sequence[Line]) -> None:
        if len(lines) != len(self._shown):
            self.styles.height = len(lines)
        self._shown = lines

    def draw(self, width: int, height: int) -> list[Line]:
        return padded([line([each], width) for each in self._shown], width, height)
