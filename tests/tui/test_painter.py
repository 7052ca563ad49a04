"""What reaches the terminal, from the painter and from Textual, adds up to what Textual alone would show."""

import random
import re

import pyte
import pytest
from textual.drivers.headless_driver import HeadlessDriver

from tests.support.scenes import cluster, gpu, motley, snapshot

SIZE = (100, 30)
KEYS = ["down", "up", "l", "enter", "g", "escape", "?", "u", "right", "end"]


@pytest.fixture
def written(monkeypatch):
    """Pilot's driver, made to pass for a terminal."""
    texts = []
    monkeypatch.setattr(HeadlessDriver, "is_headless", False)
    monkeypatch.setattr(HeadlessDriver, "write", lambda _, text: texts.append(text))
    monkeypatch.setattr("gputop.tui.app._end_on_signals", lambda *_: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    return texts


def take(written):
    text = "".join(written)
    written.clear()
    return text


def looks(strip):
    return [
        (character, bool(style and style.reverse))
        for text, style, _ in strip
        for character in text
        if character.isascii()
    ]


@pytest.mark.parametrize("ascii_only", [False, True])
@pytest.mark.slow
def test_the_changes_that_are_written_add_up_to_the_screen(open_screen, written, ascii_only):
    terminal, chance = pyte.Screen(*SIZE), random.Random(2)
    stream, screen = pyte.Stream(terminal), open_screen(size=SIZE, ascii_only=ascii_only)
    for _ in range(30):
        scene = chance.choice([motley(), cluster(6, 40), snapshot(gpu(util=chance.uniform(0, 100)))])
        screen.press(chance.choice(KEYS))
        screen.show(scene)
        stream.feed(output := take(written))
        assert output.isascii() or not ascii_only
        assert terminal.display == [strip.text for strip in screen.strips]
        for y, strip in enumerate(screen.strips):
            row = [terminal.buffer[y][x] for x in range(SIZE[0])]
            assert [(cell.data, cell.reverse) for cell in row if cell.data and cell.data.isascii()] == looks(strip)


def test_a_tick_writes_only_the_cells_that_changed(open_screen, written):
    screen = open_screen(snapshot(gpu(watts=690.0)), size=SIZE, layout="lines")
    take(written)
    screen.text()
    assert take(written) == ""
    screen.show(snapshot(gpu(watts=691.0)), seconds=0.001)
    assert re.fullmatch(r"\x1b\[3;\d+H1", take(written))


@pytest.mark.parametrize(("color", "allowed"), [(True, set(range(31, 37))), (False, set())])
def test_only_the_terminals_own_colours_are_used(open_screen, written, color, allowed):
    screen = open_screen(motley(), size=(150, 42), color=color)
    screen.press("?")
    screen.press("escape", "/", "a")
    for key in ("escape", "down", "x", "escape", "g", "right", "enter", "u"):
        screen.press(key)
    codes = {int(code or 0) for codes in re.findall(r"\x1b\[([\d;]*)m", take(written)) for code in codes.split(";")}
    assert codes <= {0, 1, 2, 7} | allowed
