"""The history of some readings."""

from gputop.tui.drawing import graphs
from gputop.tui.drawing.cells import Line, padded
from gputop.tui.drawing.graphs import Chart
from gputop.tui.widgets.line_widget import LineWidget


class Graph(LineWidget):
    DEFAULT_CSS = "Graph { width: 1fr; height: 1fr; }"

    chart: Chart | None = None

    def draw(self, width: int, height: int) -> list[Line]:
        return graphs.draw(self.chart, width, height) if self.chart else padded([], width, height)
