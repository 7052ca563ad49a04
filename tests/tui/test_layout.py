"""What the screen shows at each size, and that the terminal ends up showing just that."""

import random
import re

import pyte
import pytest
from msgspec.structs import replace

from gputop.backends.device import blank
from gputop.model import Error, GpuWarning, Host, Job, Memory, MigSlice, Unknown
from gputop.text import short_command
from gputop.tui import cells
from gputop.tui.layout import LAYOUTS
from gputop.tui.paint import Painter
from gputop.units import GIB
from tests.support.scenes import Screen, cluster, follow, gpu, process, snapshot

SIZES = [(w, h) for w in (1, 2, 7, 19, 30, 39, 48, 60, 80, 97, 120, 200) for h in (1, 2, 4, 6, 10, 13, 24, 35, 60)]


def motley():
    job = Job("launcher:7", "launcher", "torchrun", 7, 1)
    piece = MigSlice(0, "MIG-1", "NVIDIA H200 MIG 1g.18gb", 16, Memory(GIB, 0, GIB, 18 * GIB))
    return snapshot(*follow([[
        gpu(0, processes=tuple(process(pid, job=job, rank=pid) for pid in range(3)), cuda_visible=True, cuda_index=0),
        gpu(1, sm=None, processes=(process(4_000_000, user="名前", command=("训练.py", "e\u0301\x1b[2J")),)),
        blank(gpu(2), "unresponsive", Unknown.TIMEOUT, 12),
        gpu(3, util=None, sm=None, mig=(piece,), processes=(process(mig_index=0),)),
        gpu(4, limited_by=("thermal",), memory=Memory(unified=True), processes=None),
    ]])[0], errors=(Error("disk_full", "The disk is full."),))  # fmt: skip


def gpu_rows(text):
    return re.findall(r"(\d+) .*? 99% .*?14(?:/140)? GiB.*? busy", text)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("scene", [lambda: cluster(1, 2), lambda: cluster(8, 64), lambda: cluster(17, 0), motley])
def test_every_size_is_filled_exactly(scene, layout):
    screen = Screen(scene(), scene(), layout=layout)
    for width, height in SIZES:
        assert [(len(text), len(styles)) for text, styles in screen.lines((width, height))] == [(width, width)] * height


@pytest.mark.parametrize(
    "keys", ["?", "u", "enter", "right right right right enter", "down down enter", "down x", "/ a"]
)
def test_every_page_fills_every_size(keys):
    screen = Screen(motley())
    screen.press(*keys.split())
    for width, height in SIZES:
        assert [(len(text), len(styles)) for text, styles in screen.lines((width, height))] == [(width, width)] * height


def test_eight_gpus_at_80x24_leave_room_for_ten_processes():
    text = Screen(cluster(8, 64), size=(80, 24)).text()
    assert gpu_rows(text) == list("01234567")
    assert text.count("train.py") >= 10
    assert all("ann" in row for row in text.splitlines()[2:10])


def test_all_gpus_show_wherever_they_can():
    assert gpu_rows(Screen(cluster(8, 64), size=(60, 10)).text()) == list("01234567")
    assert len(gpu_rows(Screen(cluster(8, 64), size=(160, 3)).text())) == 8
    assert len(gpu_rows(Screen(cluster(64, 2000), size=(200, 60)).text())) == 64


def test_a_sliver_keeps_index_utilization_memory_and_state_and_counts_the_rest():
    screen = Screen(cluster(8, 8), size=(30, 4))
    assert gpu_rows(screen.text()) == list("012")
    assert "5 more" in screen.text()
    assert gpu_rows(screen.press("left")) == list("567")


def test_panels_grow_to_fill_the_room():
    assert [Screen(cluster(n, 4), size=(200, 60)).text().count("╭") for n in (1, 2, 8, 16)] == [1, 2, 8, 16]
    assert Screen(cluster(1, 2), size=(200, 60)).text().count("│\n") >= 48


def test_no_number_is_ever_cut():
    whole = {"14", "14/140", "99", "90", "33", "42", "45", "61", "690", "690/700", "1980", "2.0", "1.0", "50", "100",
             "12", "16", "32", "64", "41/128",
             "0", "1", "2", "05", "200", "391", "684", "123456", "3", "4", "30"}  # fmt: skip
    screen = Screen(snapshot(*follow([gpu(processes=(process(123456, command=("a", "--n=123456")),))])))
    for width in range(12, 131):
        for height in (4, 10, 24):
            text = re.sub(r"\d\d:\d\d:\d\d|last \d+ s", "", screen.text((width, height)))
            assert set(re.findall(r"\d+(?:[./]\d+)*", text)) <= whole, text


def test_unknown_is_a_dash_and_a_gpu_without_counters_shows_what_it_has():
    text = Screen(snapshot(gpu(util=None, sm=None))).text()
    assert re.search(r"Util +–", text)
    assert "SMs" not in text
    assert re.search(r"Power .* 690 W", text)
    assert re.search(r"Mem I/O .* 42%", text)


@pytest.mark.parametrize("source", ["demo", "replay"])
def test_what_is_not_live_says_so_at_every_size(source):
    screen = Screen(replace(cluster(8, 8), source=source))
    assert all(source.upper() in screen.text(size) for size in SIZES if size[0] >= 7)


def test_stale_readings_say_so():
    screen = Screen(cluster(1, 1))
    assert "STALE" not in screen.text()
    screen.now += 12
    assert "STALE 12 s" in screen.text()
    assert "12 s old" in screen.text((30, 4))
    assert "2 s old" in Screen(snapshot(gpu(age_s=2.0))).text()


def test_trouble_shows_in_lines_and_in_panels():
    hot = gpu(1, warnings=(GpuWarning("thermal", "Too hot."),))
    scene = snapshot(*follow([[gpu(0), hot, blank(gpu(2), "unresponsive", Unknown.TIMEOUT, 12)]])[0])
    for size in ((80, 24), (200, 60)):
        text = Screen(scene, size=size).text()
        assert "No answer from the driver for 12 s" in text
        assert "! Too hot." in text


def test_hosts_stand_in_order_each_with_its_gpus_or_its_trouble():
    down = replace(snapshot(errors=(Error("ssh", "Connection refused."),)), host=Host("node3", status="unreachable"))
    screen = Screen(
        replace(cluster(4, 4), host=Host("node10")), down, replace(cluster(4, 4), host=Host("node2")), local=False
    )
    for size in ((80, 24), (200, 60)):
        assert re.search(r"node2 .*node3  Connection refused.*node10 ", screen.text(size), re.S)
    assert "can be signalled" in screen.press("down", "x")


@pytest.mark.parametrize(
    ("command", "short"),
    [
        ("/home/a/.venv/bin/python3.12 -u -X faulthandler /src/app/train.py --lr 3e-4", "train.py --lr 3e-4"),
        ("python -m vllm.entrypoints.api --port 8000", "vllm.entrypoints.api --port 8000"),
        ("/usr/lib/xorg/Xorg vt2", "Xorg vt2"),
        (r"C:\envs\ml\python.exe D:\code\fit.py", "fit.py"),
        ("python -c pass", "python -c pass"),
    ],
)
def test_the_telling_part_of_a_command_survives(command, short):
    assert short_command(command.split()) == short


def test_a_crop_never_splits_a_number_or_a_wide_character():
    assert cells.crop("train.py --lr 0.0003", 18) == "train.py --lr…"
    assert cells.crop(cells.cells("训练训练"), 6) == cells.cells("训练") + "…"


@pytest.mark.parametrize("ascii_only", [False, True])
def test_the_changes_that_are_written_add_up_to_the_frame(ascii_only):
    terminal, painter, chance = pyte.Screen(100, 30), Painter(ascii_only, color=True), random.Random(2)
    stream, screen, shown = pyte.Stream(terminal), Screen(size=(100, 30)), [cells.blank(100)] * 30
    for _ in range(60):
        screen.show(chance.choice([motley(), snapshot(gpu(util=chance.uniform(0, 100)))]))
        screen.press(chance.choice(["down", "up", "l", "enter", "g", "escape"]))
        stream.feed(written := painter.changes(shown, shown := screen.lines()))
        assert written.isascii() or not ascii_only
        assert terminal.display == ["".join(text for text, _ in painter.runs(line)) for line in shown]
        reversed_cells = [[terminal.buffer[y][x].reverse for x in range(100)] for y in range(30)]
        assert reversed_cells == [[style == "s" for style in styles] for _, styles in shown]
    assert painter.changes(shown, screen.lines()) == ""


@pytest.mark.parametrize(("color", "allowed"), [(True, {0, 1, 2, 7, *range(31, 37)}), (False, {0, 1, 2, 7})])
def test_only_the_terminals_own_colours_are_used(color, allowed):
    written = Painter(False, color).changes([cells.blank(200)] * 60, Screen(motley(), size=(200, 60)).lines())
    assert {int(code or 0) for codes in re.findall(r"\x1b\[([\d;]*)m", written) for code in codes.split(";")} <= allowed
