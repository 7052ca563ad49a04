"""The help page."""

from gputop import __version__
from gputop.catalog.codes import VERDICTS
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.tui.cells import Line, padded, side_by_side
from gputop.tui.details import fact, section
from gputop.tui.keys import BINDINGS
from gputop.tui.state import State
from gputop.units import UNKNOWN

_IDLE = PROCESS_READINGS["idle_s"]
_READINGS = {
    **{reading.label: reading.help for reading in GPU_READINGS.values() if reading.graphed},
    **{reading.heading: reading.help for reading in PROCESS_READINGS.values() if reading.graphed},
    _IDLE.heading: f"{_IDLE.help} ≥ is at least.",
    UNKNOWN: "Unknown, never zero. A GPU's details say why.",
}
_VERDICTS = {
    **{verdict.label: verdict.help for verdict in VERDICTS.values()},
    "!": "A warning stands beside the verdict.",
}


def help_page(state: State, width: int) -> list[Line]:
    def listing(title: str, entries: dict[str, str], room: int) -> list[Line]:
        label_width = max(map(len, entries)) + 2
        lines = [each for label, text in entries.items() for each in fact(label, text, room, label_width=label_width)]
        return section(title, lines, room)

    keys = {each.shown: each.meaning for each in BINDINGS if each.needs(state)} | {"q F10": "Quit"}
    left = 68 if width >= 148 else width
    right = width - left or width
    blocks = (
        listing(f"Keys of gputop {__version__}", keys, left),
        listing("Readings", _READINGS, right) + listing("Verdicts", _VERDICTS, right),
    )
    if left == width:
        return blocks[0] + blocks[1]
    height = max(map(len, blocks))
    return side_by_side([padded(blocks[0], left, height), padded(blocks[1], right, height)])
