"""How the pane is shared out: a calculation on its size and on what there is to show."""

from math import ceil
from typing import NamedTuple

LAYOUTS = ("auto", "panels", "grid", "lines")
PANEL_MIN_WIDTH, PANEL_MIN_HEIGHT = 48, 6
_PANEL_ROOMY_HEIGHT = 9
_CELL_ASPECT = 7  # a panel looks best about this many times as wide, in cells, as it is high


class Plan(NamedTuple):
    gpu_height: int
    table_height: int
    """With its heading; 0 for no table."""
    columns: int = 0
    """Of panels; 0 for a line a GPU."""
    panel_height: int = 0


def plan(width: int, height: int, gpus: int, gpu_lines: int, processes: int, choice: str = "auto") -> Plan:
    """`gpu_lines` is what the GPUs take at a line each, with their hosts and slices."""
    if gpus and choice != "lines" and (panels := _panels(width, height, gpus, processes, choice)):
        return panels
    if height < gpu_lines + 5:  # every GPU comes before any process, unless they can't all show anyway
        table = height - gpu_lines - 1 if height > gpu_lines else height // 3 * (height >= 14)
        table *= table >= 2 and height >= 5
        return Plan(height - table, table)
    wanted = _table_height(processes)
    if height - 2 * gpu_lines - 1 >= min(wanted, 11):  # room for each GPU's sentence
        return Plan(2 * gpu_lines + 1, height - 2 * gpu_lines - 1)
    return Plan(gpu_lines + 2, height - gpu_lines - 2)


def _table_height(processes: int) -> int:
    """In steps, so that the graphs don't jump with each process that comes or goes."""
    return 1 + max(ceil(processes / 4), 1) * 4


def _panels(width: int, height: int, gpus: int, processes: int, choice: str) -> Plan | None:
    least_table = max(height // 4 + 1, 3) if height >= 9 else 0
    most_columns = min(width // PANEL_MIN_WIDTH, gpus)
    options = range(2 if choice == "grid" and most_columns > 1 else 1, (1 if choice == "panels" else most_columns) + 1)
    if not options or width < 30:
        return None

    def panel_height(columns: int) -> int:
        return (height - least_table) // ceil(gpus / columns)

    # Many of the smallest panels tell less than lines with a whole sentence each.
    least = PANEL_MIN_HEIGHT + (choice == "auto" and gpus > 2)
    fitting = [columns for columns in options if panel_height(columns) >= least]
    if not fitting:
        if choice == "auto" or height - least_table < PANEL_MIN_HEIGHT:
            return None
        each = min(_PANEL_ROOMY_HEIGHT, height - least_table)  # asked for, so they scroll
        used = (height - least_table) // each * each
        return Plan(used, height - used, options[-1], each)
    columns = max(fitting, key=lambda n: min(width / n / _CELL_ASPECT, panel_height(n)) - (-gpus % n))
    rows = ceil(gpus / columns)
    table = min(_table_height(processes), max(height * 2 // 5, least_table)) if least_table else 0
    each = max((height - table) // rows, min(panel_height(columns), _PANEL_ROOMY_HEIGHT - 1))
    return Plan(each * rows, height - each * rows, columns, each)


def scrolled(offset: int, cursor: int | None, count: int, room: int) -> int:
    """The first item to show: as near to the last one as keeps the cursor in view."""
    if cursor is not None:
        offset = min(max(offset, cursor - room + 1), cursor)
    return max(min(offset, count - room), 0)
