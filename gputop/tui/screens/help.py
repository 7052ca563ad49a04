"""The help: the keys, the readings, the verdicts and the marks."""

from collections.abc import Iterable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from gputop import __version__
from gputop.catalog.codes import VERDICTS, WARNINGS
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.text.document import Fields
from gputop.tui.data.store import Store
from gputop.tui.drawing.status import FAULT_MARK
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.live_screen import Dialog
from gputop.tui.widgets.base import Scroller
from gputop.tui.widgets.bottom_bars import KeyFooter
from gputop.tui.widgets.document import DocumentView
from gputop.units import UNKNOWN

_IDLE = PROCESS_READINGS["idle_s"]
_READINGS = [
    *((reading.label, reading.help) for reading in GPU_READINGS.values() if reading.graphed),
    *((reading.heading, reading.help) for reading in PROCESS_READINGS.values() if reading.graphed),
    (_IDLE.heading, _IDLE.help),
]
_VERDICTS = [(verdict.label, verdict.help) for verdict in VERDICTS.values()]
_WARNINGS = [(f"{FAULT_MARK} {warning.label}", warning.help) for warning in WARNINGS.values()]
_MARKS = [
    (UNKNOWN, "Unknown, never zero. A GPU's details say why."),
    ("busy?", "The verdict is an estimate, made without hardware counters."),
    ("~", "About: TFLOP/s at the clock that the driver reports."),
    ("≥", "At least: it began before gputop did."),
    ("≤", "At most: under the power cap the SMs run slower than the driver reports."),
    ("(gap)", "An idle time that leaves out a pause of gputop."),
    ("█ ▒ ░", "In a graph: up to the lowest, the mean and the highest value of a column's time."),
]


class Help(Dialog[None]):
    HORIZONTAL_BREAKPOINTS = [(0, "-narrow"), (148, "-wide")]  # noqa: RUF012
    DEFAULT_CSS = """
    Help #columns { height: auto; }
    Help.-wide #columns { layout: horizontal; }
    Help.-wide DocumentView { margin-right: 2; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [keys.QUIT, key("escape,b,enter,d,?,h,f1", "dismiss", footer="Close")]

    def __init__(self, store: Store, bindings: Iterable[Binding]) -> None:
        super().__init__(store)
        self._keys = [(" ".join(map(keys.name_of, each.key.split(","))), each.tooltip) for each in bindings]

    def compose(self) -> ComposeResult:
        yield self.top_bar
        with Scroller(id="box"), Container(id="columns"):
            yield DocumentView(
                Fields(self._keys, f"Keys of gputop {__version__}"),
                Fields(_VERDICTS, "Verdicts"),
                Fields(_MARKS, "Marks"),
            )
            yield DocumentView(Fields(_READINGS, "Readings"), Fields(_WARNINGS, "Warnings"))
        yield KeyFooter()
