"""What each key does."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from gputop.call_thread import CallThread
from gputop.tui import series
from gputop.tui.layout import LAYOUTS
from gputop.tui.rows import SORTS
from gputop.tui.state import State

_FAR = 10**6
_SPEEDS = (0.25, 0.5, 1, 2, 5, 10, 30, 60, 300, 1800)


class Binding(NamedTuple):
    keys: str
    """As Textual names them, or the character itself."""
    shown: str
    meaning: str
    action: Callable[[State], None]
    needs: Callable[[State], object] = lambda state: True


def _after(current: str, choices: Iterable[str], step: int = 1, wrap: bool = True) -> str:
    names = list(choices)
    position = names.index(current) + step
    return names[position % len(names) if wrap else min(max(position, 0), len(names) - 1)]


def move(state: State, step: int) -> None:
    """One cursor runs through the GPUs and on into the processes."""
    if state.page or state.ending:
        state.scroll["page"] = max(state.scroll["page"] + step, 0)
        return
    gpus, rows, index = [card.key for card in state.cards()], state.rows, state.row_index()
    if state.selected_gpu in gpus:
        position = gpus.index(state.selected_gpu) + step
        position = position if step == 1 else min(position, len(gpus) - 1)
    elif index is not None and rows:
        position = len(gpus) + (index + step if step == -1 else max(index + step, 0))
    else:
        position = len(gpus) * bool(rows) + (step > 0) * (state.scroll["rows"] * bool(rows) + step - 1) - (step < 0)
    position = max(min(position, len(gpus) + len(rows) - 1), 0)
    state.selected_gpu = gpus[position] if position < len(gpus) else None
    state.selected_row = rows[position - len(gpus)].key if rows and position >= len(gpus) else None


def _next_gpu(state: State, step: int) -> None:
    gpus = [card.key for card in state.cards()]
    if gpus and state.page in (None, "gpu"):
        position = gpus.index(state.selected_gpu) + step if state.selected_gpu in gpus else min(step, 0)
        state.selected_gpu, state.selected_row = gpus[position % len(gpus)], None


def _other_list(state: State) -> None:
    if state.selected_gpu and state.rows and not state.page:
        state.selected_gpu, state.selected_row = None, state.rows[min(state.scroll["rows"], len(state.rows) - 1)].key
    elif not state.selected_gpu:
        _next_gpu(state, 1)


def _turn_to(state: State, page: str) -> None:
    state.page, state.scroll["page"] = None if state.page == page else page, 0


def _details(state: State) -> None:
    row = state.row()
    if state.page:
        state.page = None
    elif row and row.is_job:
        _fold(state)
    elif row:
        process, state.relatives = row.entries[0].process, None
        if state.is_local and process.start_id is not None:
            from gputop.host.relatives import relatives_of

            lane = CallThread()
            state.relatives = lane.submit(partial(relatives_of, process.pid, process.start_id, state.wanted.redact))
            lane.retire()
            state.relatives.wait(0.2)
        _turn_to(state, "process")
    elif state.selected_row:
        state.selected_row, state.notice = None, "That process has ended."
    else:
        _next_gpu(state, 0)
        if state.selected_gpu:
            _turn_to(state, "gpu")


def _back(state: State) -> None:
    if state.page:
        state.page = None
    elif state.search:
        state.search = ""
    else:
        state.selected_gpu = state.selected_row = None
        state.tagged.clear()


def _fold(state: State) -> None:
    """The selected job, or all of them."""
    row = state.row()
    if row and row.kind != "process" and (job := row.entries[0].job_key):
        state.folded ^= {job}
        state.selected_row = job
    else:
        state.folded = set() if state.folded else {row.key for row in state.rows if row.is_job}


def _tag(state: State) -> None:
    if row := state.row():
        state.tagged ^= {row.key}
        move(state, 1)


def _signal(state: State) -> None:
    from gputop.tui.ending import Ending

    rows = state.tagged_rows() if state.tagged and state.page is None else list(filter(None, [state.row()]))
    if not rows:
        state.notice = "That process has ended." if state.selected_row else "Select a process first, with ↓."
        return
    if state.paused:
        _pause(state)  # what comes of it has to be seen
    state.ending, state.scroll["page"] = Ending(state, rows), 0


def may_signal(state: State) -> bool:
    return state.is_local and not state.readonly


def _only_mine(state: State) -> None:
    from gputop.host.relatives import own_user

    state.only_user = None if state.only_user else own_user()


def _pause(state: State) -> None:
    state.set_paused(not state.paused)


def _search(state: State) -> None:
    state.searching, state.page = True, None


def _cycle(state: State, setting: str, choices: Iterable[str], step: int = 1, wrap: bool = True) -> None:
    setattr(state, setting, _after(getattr(state, setting), choices, step, wrap))
    state.notice = f"{setting.capitalize()}: {getattr(state, setting)}"


def _zoom(state: State, step: int) -> None:
    _cycle(state, "span", series.SPANS, step, wrap=False)


def _reverse(state: State) -> None:
    state.reverse = not state.reverse


def _seek(state: State, direction: int) -> None:
    """By a quarter of what the graphs show, so that zooming out makes longer strides."""
    if state.playback and state.shown:
        now = state.sought or max(snapshot.timestamp for snapshot in state.shown.values())
        state.sought = max(now + direction * series.SPANS[state.span] / 4, state.playback.start)
        state.playback.seek(state.sought, onward=direction > 0)


def _speed(state: State, step: int) -> None:
    if state.playback:
        state.playback.speed = float(_after(f"{state.playback.speed:g}", map(str, _SPEEDS), step, wrap=False))


def _is_playback(state: State) -> object:
    return state.playback


MOVES = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10, "home": -_FAR, "end": _FAR}
BINDINGS = (
    Binding("j", "↓ j", "Move down, through GPUs and processes; also PgDn, End", partial(move, step=1)),
    Binding("k", "↑ k", "Move up; also PgUp, Home", partial(move, step=-1)),
    Binding("right n", "→ n", "Next GPU", partial(_next_gpu, step=1)),
    Binding("left N", "← N", "Previous GPU", partial(_next_gpu, step=-1)),
    Binding("tab w", "Tab w", "Switch between GPUs and processes", _other_list),
    Binding("enter d", "Enter d", "Details of the GPU or process", _details),
    Binding("escape b", "Esc b", "Back; then clear the filter, selection and tags", _back),
    Binding("/ f f4", "/ f F4", "Filter processes as you type", _search),
    Binding("m", "m", "Only my processes", _only_mine),
    Binding("s f6", "s F6", "Sort by the next column", partial(_cycle, setting="sort", choices=SORTS)),
    Binding("r", "r", "Reverse the order", _reverse),
    Binding("c", "c", "Fold or unfold the selected job, or all jobs", _fold),
    Binding("t", "t", "Tag a process or job, to signal several", _tag, may_signal),
    Binding("x f9", "x F9", "Signal the selected or tagged processes, or a whole job", _signal, may_signal),
    Binding("u", "u", "Memory by user and owner", partial(_turn_to, page="usage")),
    Binding("l", "l", "Layout: " + ", ".join(LAYOUTS), partial(_cycle, setting="layout", choices=LAYOUTS)),
    Binding("g", "g", "Graph: " + ", ".join(series.GRAPHS), partial(_cycle, setting="graph", choices=series.GRAPHS)),
    Binding("+ = i", "+ i", "Zoom in, to a minute", partial(_zoom, step=-1)),
    Binding("- o", "- o", "Zoom out, to 24 hours", partial(_zoom, step=1)),
    Binding("space p", "Space p", "Pause; this also lets go of the driver", _pause),
    Binding("[ a", "[ a", "Back by a quarter of the graph", partial(_seek, direction=-1), _is_playback),
    Binding("] e", "] e", "Forward by a quarter of the graph", partial(_seek, direction=1), _is_playback),
    Binding("< A", "< A", "Play slower", partial(_speed, step=-1), _is_playback),
    Binding("> E", "> E", "Play faster", partial(_speed, step=1), _is_playback),
    Binding("? h f1", "? h F1", "This help", partial(_turn_to, page="help")),
)  # fmt: skip


def press(state: State, key: str, character: str | None = None) -> str | None:
    """Returns `quit` or `demo` where the app has to act."""
    typed = character if character and character.isprintable() else None
    key = typed if typed and typed != " " else key
    state.notice = ""
    state.update_rows()
    if key in ("ctrl+c", "ctrl+q", "f10") or (key == "q" and not (state.searching or state.ending)):
        return "quit"
    if state.ending and not state.ending.offers_kill:
        key = {"j": "down", "k": "up"}.get(key, key)
    if key in MOVES:
        state.searching = False
        move(state, MOVES[key])
    elif state.ending:
        if not state.ending.press(key):
            state.ending = None
        elif key == "y":
            state.tagged.clear()
    elif state.searching:
        _type(state, key, typed)
    elif key in ("d", "D") and state.offers_demo:
        return "demo"
    elif binding := next((each for each in BINDINGS if key in each.keys.split()), None):
        if binding.needs(state):
            binding.action(state)
        elif binding.needs is may_signal:
            state.notice = (
                "Signals are off: read-only."
                if state.is_local
                else "Only this machine's live processes can be signalled."
            )
    state.update_rows(force=key not in MOVES and key not in ("j", "k"))
    return None


def _type(state: State, key: str, typed: str | None) -> None:
    if typed:
        state.search = (state.search + typed)[:100]
    elif key in ("backspace", "ctrl+h"):
        state.search = state.search[:-1]
    elif key in ("escape", "ctrl+u"):
        state.search = ""
    state.searching = key not in ("enter", "escape", "tab")
