"""Seeded properties: other people's text stays text, and a reading is either the driver's own or dropped."""

import csv
import io
import json
import math
import random
import re

import msgspec
import pytest

from gputop import text
from gputop.analysis.annotator import Annotator
from gputop.analysis.usage import Peaks
from gputop.analysis.warnings.stage import WarningStage
from gputop.backends.device import blank
from gputop.backends.readings import Readings
from gputop.catalog.fields import FIELDS
from gputop.codec import decode, encode
from gputop.masking import masked_command
from gputop.model import Gpu, Host, Process, Snapshot, Unknown, format_time
from gputop.outputs import status_line, text_table
from gputop.outputs.csv_table import CsvTable
from gputop.text.commands import short_command
from tests.support.faults import leaves, reason, sound
from tests.support.streams import START, snapshot

PIECES = [
    "\x1b[2J", "\x1b]0;title\x07", "\x9b31m", "\x85", "\n", "\r", "\t", "\0", "\x7f", "\u2028", "\u202e", "\u200b",
    "[/tmp]", "[bold red]", "#[fg=red]", "{0}", "%s", "=1+1", "@a", '"', ",", "\\", " ", "/", "python", "-m", "-X",
    "MIG ", "訓練", "ｗ", "e\u0301", "\u0301", "👩\u200d🔬", "❤\ufe0f", "\U0010ffff", "…", "1.5e-3", "x" * 300, "",
]  # fmt: skip
SIZES = [(1, 1), (7, 3), (30, 4), (41, 13), (80, 24), (133, 40)]
PAGES = ["", "down enter", "home enter", "u", "down x", "down t x right", "l", "l l", "/ x", "down down enter"]
_FIELDS = msgspec.inspect.type_info(Snapshot).fields


def made_up(kind, chance, name=""):
    """A value for any type of the model: whatever a file or another host may send."""
    if isinstance(kind, msgspec.inspect.Metadata):
        return made_up(kind.type, chance, name)
    match kind:
        case msgspec.inspect.StructType():
            return {each.name: made_up(each.type, chance, each.name) for each in kind.fields}
        case msgspec.inspect.UnionType():
            return None if chance.random() < 0.2 else made_up(kind.types[0], chance, name)
        case msgspec.inspect.VarTupleType():
            return [made_up(kind.item_type, chance, name) for _ in range(chance.choice([0, 1, 2, 2, 3]))]
        case msgspec.inspect.DictType():
            return {path: words(chance) for path in ("processes", "activity", "memory", "fan_pct")}
        case msgspec.inspect.BoolType():
            return chance.random() < 0.3
        case msgspec.inspect.StrType():
            return "ok" if name == "status" and chance.random() < 0.7 else words(chance)
    number = chance.choice([kind.ge, kind.le, 1, chance.uniform(0, 100), chance.uniform(0, kind.le / 2)])
    return int(number) if isinstance(kind, msgspec.inspect.IntType) else number


def words(chance):
    return "".join(chance.choices(PIECES, k=chance.randint(0, 5)))


def hostile(seed, source):
    chance = random.Random(seed)
    value = {each.name: made_up(each.type, chance) for each in _FIELDS if each.name != "schema"}
    return decode(json.dumps(value | {"schema": 1, "time": format_time(START), "source": source or words(chance)}))


def is_text(output):
    return all(each.isprintable() for each in output.split("\n"))


@pytest.mark.parametrize("seeds", [range(100), range(100, 200)], ids=str)
def test_any_snapshot_prints_as_text(seeds):
    for seed in seeds:
        taken = hostile(seed, None)
        assert re.fullmatch(rb"[ -~]+", encode(taken))
        assert decode(encode(taken)) == taken
        assert is_text(text_table.render(taken)), seed
        assert re.fullmatch(r"[^#]*", status := status_line.render([taken], False))
        assert status.isprintable(), seed
        output = CsvTable(FIELDS, with_header=False).render([taken])
        assert is_text(output), seed
        for row in csv.reader(io.StringIO(output)):
            assert len(row) == len(FIELDS)
            assert not any(re.match(r" *([=+@]|-\D)", cell) for cell in row), seed


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.usefixtures("sweep")
@pytest.mark.slow
def test_any_snapshot_fills_the_screen_exactly(open_screen, page, monkeypatch):
    monkeypatch.setattr("gputop.host.signals.send", pytest.fail)  # the PIDs are made up
    for seed in range(PAGES.index(page) * 6, PAGES.index(page) * 6 + 6):
        hosts = [hostile(seed + 1000 * other, "live") for other in range(2 if seed % 4 == 0 else 1)]
        ascii_only = seed % 3 == 0
        screen = open_screen(*hosts, size=SIZES[-1 - seed % 2], ascii_only=ascii_only)
        screen.press(*page.split())
        for width, height in (screen.app.size, SIZES[seed % 4]):
            screen.text((width, height))
            assert len(screen.strips) == height
            assert screen.drawn_exactly(), seed
            for shown in (strip.text for strip in screen.strips):
                assert shown.isprintable(), (seed, shown)
                assert text.width(shown) == width, (seed, shown)
                assert shown.isascii() or not ascii_only, (seed, shown)


def test_markup_is_shown_as_it_is(open_screen):
    process = Process(7, "[bold]", command=("train", "[/tmp]", "\x1b[2J"), start_id=1)
    screen = open_screen(snapshot(gpus=[Gpu(0, "GPU-0", processes=(process,))]), size=(100, 24))
    for key in ("down", "x"):
        assert any(r"train [/tmp] \x1b[2J" in row and "[bold]" in row for row in screen.press(key).splitlines())
    assert re.search(r"train '\[/tmp\]' '\\x1b\[2J'.*\[bold\]", screen.press("escape", "enter"), re.S)
    assert "filter: [/tmp" in screen.press(*"/[/tmp", "enter")


def test_any_command_line_can_be_stored():
    chance = random.Random(0)
    for _ in range(300):
        raw = chance.randbytes(chance.randrange(40))
        choices = [raw.decode(errors="surrogateescape"), words(chance), "\ud800", "x" * 10**6]
        command = masked_command(chance.choices(choices, k=chance.randrange(6)))
        assert sum(map(len, command)) <= text.MAX_COMMAND + 1
        stored = snapshot(gpus=[Gpu(0, "GPU-0", processes=(Process(1, command=command),))])
        assert decode(encode(stored)) == stored
        assert short_command(command).isprintable()


_UNREAD = leaves(msgspec.to_builtins(blank(Gpu(0, ""), "lost", Unknown.ERROR)))
_NUMBERS = sorted(path for path in _UNREAD if re.search(r"_(pct|bytes|mhz|w|c|errors|per_s)$", path))
_NUMBERS.remove("memory.unattributed_bytes")
_NUMBERS.remove("memory.peak_bytes")
_ODD = [0, 1, 50, 100, 101, 255, 345, 2619, -1, 2**31, 2**32 - 1, 2**36, 2**63, 2**64 - 1]


def test_any_reading_is_kept_as_it_is_or_dropped_with_a_reason(open_screen):
    chance, annotator, screen = random.Random(0), Annotator(), open_screen(size=(100, 30))
    peaks, stage = Peaks(), WarningStage()
    identity = Gpu(0, "GPU-0", "name", pci_bus_id="0000:01:00.0", driver_version="1")
    for tick in range(400):
        readings, given_values = Readings(), {}
        for path in _NUMBERS:
            fractions = [math.nan, math.inf, -math.inf, chance.uniform(0, 100)] * path.endswith(("_pct", "_w", "_c"))
            given_values[path] = chance.choice([*_ODD, *fractions, chance.randrange(100), Unknown.DENIED])
            readings.set(path, given_values[path])
        gpus = annotator.annotate([readings.build(identity, ())], float(tick))
        taken = stage.apply(peaks.apply(snapshot(tick, Host("node"), gpus)))
        (gpu,) = sound(encode(taken), schema=tick < 10)["gpus"]
        for path, value in leaves(gpu).items():
            if path in given_values and value is None:
                assert Unknown(reason(gpu, path)) in (Unknown.INVALID, given_values[path]) or given_values[path] == 0
            elif path in given_values:
                assert value == given_values[path]
                assert value < 2**32 - 1 or "_bytes" in path
        assert (gpu["memory"]["used_bytes"] or 0) <= (gpu["memory"]["total_bytes"] or math.inf)
        assert not re.search(r"\b(nan|inf|None)\b", gpu["verdict"]["text"] + text_table.render(taken))
        screen.now += 1
        screen.store.receive(taken, screen.now)
        if tick % 20 == 0:
            assert not re.search(r"\b(nan|inf|None)\b", screen.text())
            assert screen.drawn_exactly()
