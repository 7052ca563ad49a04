"""The keys."""

import asyncio
import re

import pytest
from msgspec.structs import replace

from gputop.model import Error, Event, Job, Memory, Owner
from gputop.sources.source import Playback
from gputop.tui import keys
from gputop.units import GIB
from tests.support.scenes import EPOCH, Screen, Silent, cluster, follow, gpu, process, snapshot

JOB = Job("launcher:7", "launcher", "torchrun", 7, 1)


def three(*memory):
    people = [("ann", "train.py"), ("bob", "serve.py"), ("cy", "eval.py")]
    return snapshot(gpu(processes=tuple(
        process(pid, gib * GIB, user=user, command=(script,))
        for pid, gib, (user, script) in zip((11, 22, 33), memory, people, strict=False)
    )))  # fmt: skip


def scripts(text):
    return re.findall(r"(\w+)\.py", text)


def test_every_function_has_a_letter_key_and_no_key_has_two():
    assert all(any(len(key) == 1 and key.isalpha() for key in each.keys.split()) for each in keys.BINDINGS)
    names = [key for each in keys.BINDINGS for key in each.keys.split()]
    assert len(names) == len(set(names))


@pytest.mark.parametrize("key", ["q", "f10", "ctrl+c"])
def test_quit(key):
    screen = Screen(three(1, 2, 3))
    screen.press(key)
    assert screen.answer == "quit"


@pytest.mark.parametrize(("down", "up"), [("down", "up"), ("j", "k")])
def test_one_cursor_runs_through_processes_and_gpus(down, up):
    screen = Screen(three(3, 2, 1))
    screen.press(down, down)
    assert "serve.py" in screen.selected()
    screen.press(up, up)
    assert "H200" in screen.selected()


def test_the_selection_follows_its_process_and_does_not_pass_to_another():
    screen = Screen(three(3, 2, 1))
    screen.press("down")
    assert scripts(screen.show(three(1, 2, 3))) == ["eval", "serve", "train"]
    assert "train.py" in screen.selected()
    screen.show(snapshot(gpu(processes=(process(11, start_id=2),))))  # its PID was used again
    assert screen.selected() is None
    assert "has ended" in screen.press("x")


def test_two_thousand_processes_scroll():
    screen = Screen(cluster(64, 2000), size=(80, 24))
    assert "-2000 of 2000" in screen.press("down", "end")
    assert "H200" in (screen.press("tab", "end"), screen.selected())[1]
    assert screen.selected().split()[0] == "63"


@pytest.mark.parametrize("key", ["s", "f6"])
def test_sorting(key):
    screen = Screen(three(2, 3, 1))
    assert "GPU MEM▼" in screen.press(key)
    assert scripts(screen.press("r")) == ["eval", "train", "serve"]
    assert scripts(screen.press("r", *[key] * 5)) == ["train", "serve", "eval"]
    assert "USER▲" in screen.text()


def test_the_filter_works_as_it_is_typed():
    screen = Screen(three(3, 2, 1))
    assert scripts(screen.press("/", "v")) == ["serve", "eval"]
    assert "No process matches" in screen.press("q")
    assert screen.answer is None
    assert scripts(screen.press("backspace", "a", "enter")) == ["eval"]
    assert "filter: va" in screen.text()
    assert len(scripts(screen.press("escape"))) == 3


def test_only_mine(monkeypatch):
    monkeypatch.setattr("gputop.host.relatives.own_user", lambda: "bob")
    screen = Screen(three(3, 2, 1))
    assert scripts(screen.press("m")) == ["serve"]
    assert len(scripts(screen.press("m"))) == 3


def test_a_job_is_one_row_over_its_ranks_and_folds():
    screen = Screen(snapshot(*(gpu(rank, processes=(process(20 + rank, job=JOB, rank=rank),)) for rank in range(4))))
    assert re.search(r"0-3 +7 +ann +8.0 GiB .* torchrun 4 ranks", screen.text())
    assert re.findall(r"[├└] rank (\d)", screen.text()) == list("0123")
    assert "rank 0" not in screen.press("down", "down", "c")
    assert "▸ torchrun" in screen.selected()
    assert "rank 0" in screen.press("enter")


def test_layout_graph_and_zoom():
    screen = Screen(cluster(2, 2))
    assert [screen.press("l").count("╮\n") for _ in range(4)] == [2, 1, 0, 2]
    assert " Tensor │" in screen.press("g")
    assert "-24h" in screen.press(*"-" * 9)
    assert "-1m" in screen.press(*"+" * 9)


def test_pause_freezes_the_readings_and_rests_the_source():
    screen = Screen(three(3, 2, 1))
    assert "PAUSED" in screen.press("space")
    assert screen.state.source.paused
    assert len(scripts(screen.show(three(3), seconds=60))) == 3
    screen.press("p")
    assert scripts(screen.show(three(3))) == ["train"]
    assert not screen.state.source.paused


def test_a_gpus_details():
    event = Event("2026-01-01T00:00:00.000Z", "xid", "Xid 79: it fell off.", 79)
    card = gpu(limited_by=("power_cap",), events=(event,), memory=Memory(14 * GIB, GIB // 2, GIB, 140 * GIB, 12 * GIB))
    screen = Screen(snapshot(*follow([card])), size=(160, 50))
    text = screen.press("enter")
    for words in ("Processes +2.0 GiB in 1", "Unattributed +12 GiB", "Reserved +512 MiB", "Limited by +the power limit",
                  "Xid 79", "Tensor +33% +▃", "Fan, Encoder.*: not offered"):  # fmt: skip
        assert re.search(words, text)
    assert "COMMAND" in screen.press("escape")


def test_totals_by_user_and_owner_and_the_containers_name_in_place_of_root():
    boxed = [process(pid, user="root", owner=Owner("docker", "0123456789ab", "trainer")) for pid in (1, 2)]
    screen = Screen(snapshot(gpu(0, processes=(boxed[0], process(3))), gpu(1, processes=(boxed[1],))))
    assert re.search(r" 1  trainer +2.0 GiB", screen.text())
    assert re.search(r"root +4.0 GiB +2 +0-1.*ann +2.0 GiB.*docker +trainer +4.0 GiB", screen.press("u"), re.S)


def test_help_explains_keys_and_readings_and_scrolls():
    screen = Screen(three(1), size=(80, 24))
    assert "F6" in screen.press("?")
    assert "Always running" in screen.press("end")
    assert "Signal" not in Screen(three(1), size=(200, 60), readonly=True).press("?")


def test_without_a_driver_the_cause_is_named_and_the_demo_offered():
    screen = Screen(snapshot(errors=(Error("driver_not_loaded", "The driver is not loaded."),)))
    assert "The driver is not loaded." in screen.text()
    assert "Press d for a demo" in screen.press("d")
    assert screen.answer == "demo"


def test_replay_keys():
    class Tape(Silent, Playback):
        start, end, indexed = EPOCH, EPOCH + 3600, True

        def seek(self, timestamp, onward=False):
            self.sought = timestamp - EPOCH

        def index(self, on_snapshot):
            pass

    screen = Screen(snapshot(gpu(), at=600, source="replay"), source=Tape())
    assert "5×  10:00 of 1:00:00" in screen.press(">", ">", "]")
    assert screen.state.source.sought == 630
    screen.press("-", "-", "-", "[")
    assert screen.state.source.sought == 0
    assert "can be signalled" in screen.press("down", "x")


def test_the_app_carries_snapshots_and_keys():
    from gputop.tui.app import Monitor
    from gputop.tui.feed import Feed
    from gputop.tui.paint import Painter
    from gputop.tui.state import State

    class Scripted(Silent):
        def __init__(self, only):
            self.only = only

        def __iter__(self):
            yield self.only

    async def drive():
        no_driver = Scripted(snapshot(errors=(Error("library_missing", "No driver."),)))
        demo = Scripted(replace(three(3, 2, 1), source="demo"))
        app = Monitor(Feed(State(no_driver)), Painter(False, True), lambda: demo)
        async with app.run_test(size=(80, 24)) as pilot:

            async def shown(words):
                for _ in range(200):
                    await pilot.pause(0.02)
                    if words in (text := "\n".join(s.text for s in app.canvas.render_lines(app.canvas.region))):
                        return text
                pytest.fail(f"{words} never showed")

            await shown("No driver.")
            await pilot.press("d")
            await shown("DEMO")
            await pilot.press("slash", "b", "o", "enter")
            await pilot.resize_terminal(100, 30)
            assert scripts(await shown("filter: bo")) == ["serve"]
            await pilot.press("q")
            last = app.canvas.lines
            app.draw()
            assert app.canvas.lines is last
        assert (app.return_code, app.failure) == (0, None)

    asyncio.run(drive())


def test_the_event_log_outlasts_a_pause_which_leaves_nothing_stale():
    screen = Screen(
        snapshot(gpu(events=(Event("2026-01-01T00:00:00.000Z", "xid", "Xid 31: bad.", 31),))), size=(160, 50)
    )
    screen.press("space")
    screen.now += 60
    assert "STALE" not in screen.press("space")
    screen.show(snapshot(gpu()))
    assert "Xid 31" in screen.press("enter")


def test_in_a_pane_too_short_for_both_the_cursor_brings_up_the_processes():
    screen = Screen(cluster(8, 64), size=(60, 10))
    assert "train.py" not in screen.text()
    screen.press("down")
    assert "train.py" in screen.selected()
    assert "H200" in screen.press("up")


def test_a_notice_passes():
    screen = Screen(three(1))
    assert "Layout: panels" in screen.press("l")
    assert "Quit" in screen.show(*[three(1)] * 3)
