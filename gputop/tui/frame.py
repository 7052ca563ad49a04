"""The whole screen, as lines, from the state and the pane's size."""

import time
from math import ceil

from gputop import units
from gputop.outputs import phrases
from gputop.tui import keys, layout
from gputop.tui.cells import (
    Line,
    Span,
    blank,
    cells,
    crop,
    fitting,
    hint_line,
    line,
    padded,
    side_by_side,
    spread,
    wrap,
)
from gputop.tui.gpu_lines import gpu_lines, host_line, items_of
from gputop.tui.panel import panel
from gputop.tui.process_table import process_table
from gputop.tui.state import Card, State
from gputop.tui.styles import ACCENT, ALARM, BADGE, BOLD, DIM, PLAIN, RED, SELECTED, YELLOW


def frame(state: State, width: int, height: int) -> list[Line]:
    state.update_rows()
    badges = _badges(state)
    items = len(items_of(state))
    # In a sliver the GPUs come first, but what isn't live must always say so.
    top = [_header(state, badges, width)] if badges or height >= max(min(items + 2, 8), 6) else []
    wants_footer = state.searching or state.notice or height >= 12 or (height >= 6 and state.is_narrowed)
    bottom = [_footer(state, width)] if wants_footer and height > 2 and not state.ending else []
    room = max(height - len(top) - len(bottom), 0)
    return padded([*top, *padded(_body(state, width, room), width, room), *bottom], width, height)


def _body(state: State, width: int, height: int) -> list[Line]:
    if state.ending:
        heading, listed, choices = state.ending.page(width)
        heading, choices = (
            ([blank(width), *heading, blank(width)], choices) if height >= 10 else (heading[:1], choices[1:])
        )
        room = min(max(height - len(heading) - len(choices), 1), len(listed))
        return heading + _scrolling(state, listed, width, room) + choices
    if state.page and (page := _page(state, width, height)) is not None:
        return _scrolling(state, [blank(width)] * (height >= 16) + page, width, height)
    if not state.several_hosts and not any(snapshot.gpus for snapshot in state.shown.values()):
        return _welcome(state, width, height)
    problems = [] if state.several_hosts else [error for each in state.shown.values() for error in each.errors]
    banners = [
        each
        for error in problems
        if error.gpu is None
        for each in wrap([(f" ! {cells(error.message)}", RED)], width, 2)
    ]
    banners = banners[: height // 3]
    return banners + _overview(state, width, height - len(banners))


def _page(state: State, width: int, height: int) -> list[Line] | None:
    from gputop.tui import details

    if state.page == "help":
        from gputop.tui.help import help_page

        return help_page(state, width)
    if state.page == "usage":
        return details.usage_page(state, width)
    if state.page == "process":
        entry = next((each for each in state.entries if each.key == state.selected_row), None)
        gone = [("This process has ended, or its GPU no longer lists it.", PLAIN)]
        return details.process_page(state, entry, width, height - 1) if entry else details.indented(gone, width)
    card = next((each for each in state.cards() if each.key == state.selected_gpu), None)
    return card and details.gpu_page(state, card, width)


def _scrolling(state: State, lines: list[Line], width: int, height: int) -> list[Line]:
    while lines and not lines[-1][0].strip():
        lines = lines[:-1]
    room = height - (len(lines) > height > 1)
    first = state.scroll["page"] = layout.scrolled(state.scroll["page"], None, len(lines), room)
    below = len(lines) - first - room
    return lines[first : first + room] + [line([(f" ↓ {below} more" if below else " ↑ more", DIM)], width)] * (
        height - room
    )


def _welcome(state: State, width: int, height: int) -> list[Line]:
    """No GPU is known: the driver is starting, or can't."""
    messages = [error.message for snapshot in state.shown.values() for error in snapshot.errors]
    waited = state.clock() - state.started_at
    starting = "Reading the recording…" if state.playback else "Starting the GPU driver…"
    texts = [(cells(message), BOLD) for message in messages] or [("No GPUs." if state.shown else starting, BOLD)]
    if state.offers_demo:
        texts += [
            ("Press d for a demo, recorded on a real GPU, or q to quit.", PLAIN),
            ("`gputop doctor` says more. gputop keeps trying.", DIM),
        ]
    elif not state.shown and waited >= 3:
        texts.append((f"{units.duration(waited)} so far. Without persistence mode it can take half a minute.", DIM))
    inner = max(min(width - 2, 72), 1)
    lines = [each for text in texts for each in (*wrap([text], inner), *[blank(inner)] * (height >= 10))]
    margin = (" " * ((width - inner) // 2), PLAIN)
    return [blank(width)] * ((height - len(lines)) // 3) + [line([margin, each], width) for each in lines]


def _overview(state: State, width: int, height: int) -> list[Line]:
    items = items_of(state)
    cards = [item for item in items if isinstance(item, Card)]
    jobs = sum(row.is_job for row in state.rows)
    plan = layout.plan(width, height, len(cards), len(items), len(state.entries) + jobs, state.layout)
    hosts: list[Line] = []
    if plan.columns and state.several_hosts:  # panels have no place for a host in trouble
        hosts = [host_line(state, state.shown[host], width) for host in state.hosts]
        plan = layout.plan(width, height - len(hosts), len(cards), len(items), len(state.entries) + jobs, state.layout)
        if not plan.columns:
            hosts, plan = [], layout.plan(width, height, len(cards), len(items), len(state.entries) + jobs, "lines")
    if state.selected_row and plan.table_height < 2:  # no room for both, so the cursor decides
        return process_table(state, width, height)
    gpus = _panels(state, cards, plan, width) if plan.columns else gpu_lines(state, items, width, plan.gpu_height)
    return hosts + gpus + process_table(state, width, height - len(hosts) - len(gpus))


def _panels(state: State, cards: list[Card], plan: layout.Plan, width: int) -> list[Line]:
    across, down = plan.columns, plan.gpu_height // plan.panel_height
    cursor = next((i // across for i, card in enumerate(cards) if card.key == state.selected_gpu), None)
    first = state.scroll["gpus"] = layout.scrolled(state.scroll["gpus"], cursor, ceil(len(cards) / across), down)
    widths = [width // across + (column < width % across) for column in range(across)]
    lines = []
    for row in range(first, first + down):
        chosen = cards[row * across : (row + 1) * across]
        blocks = [panel(card, state, each, plan.panel_height) for card, each in zip(chosen, widths, strict=False)]
        lines += side_by_side(blocks + [[blank(each)] * plan.panel_height for each in widths[len(chosen) :]])
    if (hidden := len(cards) - len(cards[first * across : (first + down) * across])) and width >= 40:
        note, (text, styles) = f" {hidden} more: → ", lines[-1]
        lines[-1] = (text[:2] + note + text[2 + len(note) :], styles[:2] + BOLD * len(note) + styles[2 + len(note) :])
    return lines


def _badges(state: State) -> list[Span]:
    marks = sorted({phrases.source_mark(snapshot) for snapshot in state.shown.values()} - {""})
    badges = [(f" {crop(cells(mark), 8)} ", BADGE) for mark in marks[:2]]
    if state.paused:
        badges.append((" PAUSED ", BADGE))
    elif state.playback and state.playback.finished:
        badges.append((" END ", SELECTED))
    elif not state.several_hosts and (silent_s := max(map(state.silent_s, state.shown), default=0)):
        badges.append((f" STALE {units.duration(silent_s)} ", ALARM))
    return badges


def _position(seconds: float) -> str:
    hours, rest = divmod(int(seconds), 3600)
    return f"{hours}:{rest // 60:02}:{rest % 60:02}" if hours else f"{rest // 60}:{rest % 60:02}"


def _header(state: State, badges: list[Span], width: int) -> Line:
    left: list[Span] = [*badges, ("gputop" if badges else " gputop", ACCENT)]
    right: list[Span] = []
    if state.shown:
        newest = max(state.shown.values(), key=lambda snapshot: snapshot.time)
        # The readings' time and not the wall's: a ticking clock would make stale rows look fresh.
        right.append(
            (time.strftime("%b %d %H:%M:%S " if state.playback else "%H:%M:%S ", time.localtime(newest.timestamp)), DIM)
        )
        if playback := state.playback:
            done, length = (_position(max(end - playback.start, 0)) for end in (newest.timestamp, playback.end))
            left.append((f"{playback.speed:g}×  {done} of {length}{'' if playback.indexed else '+'}", YELLOW))
        if state.several_hosts:
            gpus = sum(len(snapshot.gpus) for snapshot in state.shown.values())
            left.append((f"{len(state.shown)} hosts, {gpus} GPUs", BOLD))
        else:
            left += [
                (crop(cells(newest.host.name), 24), BOLD),
                *((cells(fact), DIM) for fact in phrases.host_facts(newest)),
            ]
    clock = fitting(right, width - sum(len(text) + 2 for text, _ in left[: len(badges) + 1]))
    shown = fitting(left, width - len(clock[0]) - bool(clock[0]))
    return spread(shown if shown[0] or not badges else (badges[0][0].strip()[:width], BADGE), clock, width)


def _footer(state: State, width: int) -> Line:
    if state.searching:
        typed = state.search[-max((width - 10) // 2, 1) :]
        return line([(" Filter: ", BOLD), (cells(typed), PLAIN), (" ", SELECTED)], width)
    if state.notice:
        return line([(" " + state.notice, BOLD)], width)
    active = [
        (f"filter: {crop(cells(state.search), 20)}" * bool(state.search), YELLOW),
        ("only mine" * bool(state.only_user), YELLOW),
        (f"{len(state.tagged)} tagged" * bool(state.tagged), YELLOW),
    ]
    hints = [("q", "Quit"), ("?", "Help")]
    if state.page:
        hints += [("Esc", "Back"), ("j k", "Scroll"), *[("n", "Next GPU"), ("+-", "Zoom")] * (state.page == "gpu")]
        hints += [("x", "Signal")] * (state.page == "process" and keys.may_signal(state))
    elif any(snapshot.gpus for snapshot in state.shown.values()):
        hints += [("[]", "Seek"), ("<>", "Speed")] * bool(state.playback)
        hints += [("Enter", "Details"), ("/", "Filter"), ("s", "Sort"), *[("x", "Signal")] * keys.may_signal(state)]
        hints += [("Space", "Resume" if state.paused else "Pause"), ("+-", "Zoom"), ("g", "Graph"), ("l", "Layout")]
        hints += [("m", "Mine"), ("u", "Users")]
    return hint_line(tuple(hints), width, tuple(active))
