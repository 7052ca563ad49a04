"""The top of every page: what is being shown, as of when, and what is wrong."""

import time
from collections.abc import Sequence

from gputop import units
from gputop.outputs import phrases
from gputop.text.styles import ACCENT, ALARM, BADGE, BOLD, DIM, RED, SELECTED, YELLOW, Span, bold
from gputop.tui.data.faults import Fault
from gputop.tui.data.store import Store
from gputop.tui.drawing import status
from gputop.tui.drawing.cells import NOTHING, Line, blank, cells, crop, fitting, join, line, spread, wrap

_LEAST_HEIGHT_FOR_A_NOTE = 16


def top_lines(store: Store, faults: Sequence[Fault], width: int, height: int, wants_header: bool) -> list[Line]:
    """`height` is that of the whole pane. Faults show at any size, and so does the mark of what isn't live."""
    badges = _badges(store)
    if not faults:
        header = [_header(store, badges, width)] if wants_header or badges else []
        note = _about_counters(store, width) if wants_header and height >= _LEAST_HEIGHT_FOR_A_NOTE else None
        return [*header, line([(f" {note}", DIM)], width)] if note else header
    rows = max(height // 6, 1)
    if wants_header:
        return [_header(store, badges, width), *_faults(faults, width, rows)]
    marks = fitting(badges, width)
    first, *others = _faults(faults, width - len(marks[0]), rows)
    return [line([each], width) for each in (join([marks, first]), *others)]


def _about_counters(store: Store, width: int) -> str | None:
    """The longest wording that fits."""
    wordings = []
    if store.is_profiling:
        to_free = "pause or quit" if store.source.pause_frees_gpus else "quit"
        wordings = [f"The profiler {phrases.LOCKS_OUT} until you {to_free}.", "The profiler locks out Nsight and DCGM."]
    elif store.could_profile:
        command = "gputop --counters profiler"
        wordings = [
            f"For SM, tensor and DRAM activity in place of estimates, run: {command}",
            f"For SM activity: {command}",
        ]
    return next((wording for wording in wordings if len(wording) < width), None)


def _badges(store: Store) -> list[Span]:
    marks = sorted({phrases.source_mark(snapshot) for snapshot in store.shown.values()} - {""})
    badges = [(f" {crop(cells(mark), 8)} ", BADGE) for mark in marks[:2]]
    if store.is_profiling:
        badges.append((" PROFILER ", BADGE))
    if store.paused:
        badges.append((" PAUSED ", BADGE))
    elif store.playback and store.playback.finished:
        badges.append((" END ", SELECTED))
    elif not store.has_several_hosts and (silent_s := max(map(store.silent_s, store.shown), default=0)):
        badges.append((f" STALE {units.duration(silent_s)} ", ALARM))
    return badges


def _header(store: Store, badges: Sequence[Span], width: int) -> Line:
    start = [*badges, ("gputop" if badges else " gputop", ACCENT)]
    facts: list[Span] = []
    clock = NOTHING
    if store.shown:
        newest = store.newest
        at = newest.timestamp
        # It is the readings' time and not the wall's: a ticking clock would make stale rows look fresh.
        shown_time = time.strftime("%b %d %H:%M:%S " if store.playback else "%H:%M:%S ", time.localtime(at))
        clock = fitting([(shown_time, DIM)], width - sum(len(text) + 2 for text, _ in start))
        if playback := store.playback:
            length = _position(playback.end - playback.start) + ("" if playback.indexed else "+")
            facts.append((f"{playback.speed:g}×  {_position(store.shown_at - playback.start)} of {length}", YELLOW))
        if store.has_several_hosts:
            gpus = sum(len(snapshot.gpus) for snapshot in store.shown.values())
            facts.append((f"{units.plural(len(store.shown), 'host')}, {units.plural(gpus, 'GPU')}", BOLD))
        else:
            facts.append((crop(cells(newest.host.name), 24), BOLD))
            facts += [(cells(fact), DIM) for fact in phrases.host_facts(newest)]
    left = fitting([*start, *facts], width - len(clock[0]) - 1 if clock[0] else width)
    if badges and not left[0]:
        left = (badges[0][0].strip(), BADGE)
    return spread(left, clock, width)


def _position(seconds: float) -> str:
    minutes, rest = divmod(int(max(seconds, 0)), 60)
    if minutes < 60:
        return f"{minutes}:{rest:02}"
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _faults(faults: Sequence[Fault], width: int, rows: int) -> list[Line]:
    """Each gets a line, or more if there is room. Those beyond the last line are named at its end."""
    margin = blank(1 if width >= 40 else 0)
    inner = width - len(margin[0])
    if len(faults) <= rows:
        lines = [each for fault in faults for each in wrap(status.fault(fault), inner, rows // len(faults))]
    else:
        lines = [line(status.fault(fault), inner) for fault in faults[: rows - 1]]
        others = _names(faults[rows:], inner // 2 if inner >= 60 else 0)
        lines.append(join([line(status.fault(faults[rows - 1]), inner - len(others[0])), others]))
    return [line([margin, each], width) for each in lines]


def _names(faults: Sequence[Fault], width: int) -> Span:
    """As many as fit, and how many others there are."""
    text = ""
    for position, fault in enumerate(faults):
        name = f"  {status.FAULT_MARK} {cells(f'{fault.where} {fault.label}'.strip())}"
        if len(text) + len(name) + len(" +99") > width:
            return f"{text} +{len(faults) - position}", bold(RED)
        text += name
    return text, bold(RED)
