"""One GPU as a panel."""

from textual.app import ComposeResult
from textual.geometry import NULL_REGION, Region, Size

from gputop.tui.data import series
from gputop.tui.data.series import Series
from gputop.tui.data.store import Card
from gputop.tui.data.view import GRAPHS, View, following
from gputop.tui.drawing import levels, panel
from gputop.tui.drawing.cells import Line
from gputop.tui.drawing.graphs import Chart
from gputop.tui.widgets.graph import Graph
from gputop.tui.widgets.line_widget import LineWidget

_ROWS_OF_A_ROOMY_AREA = 7


class GpuPanel(LineWidget):
    """It draws its own frame, since Textual's borders have room for only one title and can't be dim."""

    DEFAULT_CSS = """
    GpuPanel { width: 1fr; height: 1fr; overflow: hidden; }
    GpuPanel > Graph { display: none; }
    """

    def __init__(self, card: Card, view: View) -> None:
        super().__init__()
        self.card = card
        self._view = view
        self._is_selected = False
        self._graph = Graph()
        self._graph_region = NULL_REGION
        self._verdict_rows: dict[Size, int] = {}
        """The most that a verdict has taken at the present size. They stay its own, so that the graphs don't jump."""

    def compose(self) -> ComposeResult:
        yield self._graph

    def show(self, card: Card, is_selected: bool) -> None:
        self.card = card
        self._is_selected = is_selected
        self._graph.chart = Chart(
            self._graphed(),
            card.track,
            card.gpu,
            card.now,
            self._view.span_s,
            card.states,
            is_stale=bool(card.age_s),
            axis_style=panel.frame_style(card, is_selected),
        )

    def _graphed(self) -> list[Series]:
        """The chosen graph's readings, and in a tall panel those of the next graph too."""
        chosen = self._readings_in(self._view.graph) or [series.UTIL]
        rows = self._graph_region.height // _ROWS_OF_A_ROOMY_AREA
        if rows > len(chosen):
            further = self._readings_in(following(self._view.graph, GRAPHS))
            chosen += [each for each in further if each not in chosen]
            del chosen[rows:]
        return chosen

    def _readings_in(self, graph: str) -> list[Series]:
        readings = series.in_graph(graph, self.card.gpu)
        return [each for each in readings if levels.is_worth_a_row(self.card, each, self._view.span_s)]

    def draw(self, width: int, height: int) -> list[Line]:
        size = Size(width, height)
        drawn = panel.draw(self.card, self._view.span_s, self._is_selected, *size, self._verdict_rows.get(size, 1))
        self._verdict_rows = {size: drawn.verdict_rows}
        if drawn.graph != self._graph_region:
            self._graph_region = drawn.graph
            self.call_later(self._place_graph, drawn.graph, width)
        return drawn.lines

    def _place_graph(self, region: Region, width: int) -> None:
        self._graph.display = bool(region)
        self._graph.styles.margin = (region.y, width - region.right, 0, region.x)
        self.show(self.card, self._is_selected)
