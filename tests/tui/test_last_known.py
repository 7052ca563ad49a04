"""Idle times across a pause, after which a new sampler counts from nothing."""

import re

import pytest

from tests.support.scenes import follow, gpu, process, snapshot

STILL = gpu(util=0.0, sm=0.0, processes=(process(util_pct=0.0),))
WORKING = gpu()


def sampled(*stretches):
    """The snapshots of one sampler, a minute apart."""
    return [snapshot(tick) for tick in follow([card for card, ticks in stretches for _ in range(ticks)], seconds=60)]


def idle(text):
    return re.search(r"2h05m +(.*?) *train.py", text)[1]


@pytest.fixture
def screen(open_screen):
    screen = open_screen(*sampled((WORKING, 1), (STILL, 12)))
    assert idle(screen.text()) == "12m"
    return screen


def test_idle_times_are_kept_and_marked(screen):
    screen.press("p", "p")
    assert idle(screen.show(*sampled((STILL, 4)))) == "15m (gap)"
    screen.press("p", "p")
    assert idle(screen.show(*sampled((STILL, 2)))) == "16m (gap)"
    assert "16 min, not counting a gap" in screen.press("down", "enter")


def test_work_after_the_pause_starts_the_count_anew(screen):
    screen.press("p", "p")
    assert idle(screen.show(*sampled((STILL, 2), (WORKING, 1), (STILL, 3)))) == "3m"


def test_a_sampler_that_went_on_recording_leaves_no_gap(open_screen):
    ticks = sampled((STILL, 21))
    screen = open_screen(*ticks[:10])
    screen.press("p")
    screen.show(*ticks[10:20])
    screen.press("p")
    assert idle(screen.show(ticks[20])) == "≥20m"
