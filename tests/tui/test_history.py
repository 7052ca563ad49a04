"""History and its graphs."""

import re

import pytest

from gputop.tui.data import history, series
from gputop.tui.data.history import StateTrack, Track
from gputop.tui.data.view import SPANS
from gputop.tui.widgets.graph import TimeWindow, area, spark, verdict_strip
from tests.support.scenes import follow, gpu, snapshot

BUSY, DIP = gpu(util=100.0), gpu(util=0.0)


@pytest.fixture(scope="module")
def day():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for second in range(1, 90_001):
        track.add(DIP if second in (10_000, 88_000, 89_970) else BUSY, second, 1.0)
    return track


@pytest.mark.parametrize(("span", "dips"), [("1m", 1), ("15m", 1), ("1h", 2), ("24h", 3)])
@pytest.mark.parametrize("height", [1, 2, 6])
def test_a_dip_of_one_second_shows_at_every_zoom(day, span, dips, height):
    rows = area(day, series.UTIL, 100, TimeWindow(90_000, SPANS[span], 100), height)
    assert len(re.findall("[^▇█]+", rows[-1][0])) == dips
    assert len(re.findall("[^▇█]", rows[0][0])) <= dips + 1


def test_an_area_is_solid_to_the_lowest_value_and_shaded_to_the_mean_and_the_highest():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for second, util in enumerate([25.0, 25.0, 100.0] + [50.0] * 3 + [0.0] * 3, 1):
        track.add(gpu(util=util), second, 1.0)
    assert [text for text, _ in area(track, series.UTIL, 100, TimeWindow(9, 9, 3), 4)] == ["░  ", "░  ", "▒█ ", "██▁"]


def test_the_strip_shows_the_verdict_that_held_longest_and_leaves_gaps_blank():
    states = StateTrack()
    for second in [*range(1, 81), *range(101, 121)]:
        states.add("lost" if second > 100 else "waiting" if second <= 40 or second == 60 else "busy", second, 1.0)
    assert verdict_strip(states, TimeWindow(120, 120, 36))[0] == "╍ waiting ╍╍━━━ busy ━━━      ××××××"


def test_the_strip_reaches_as_far_as_the_areas():
    states = StateTrack()
    for second in range(100):
        states.add("busy", second + 0.1, 1.0)
    assert verdict_strip(states, TimeWindow(99.1, 60, 120))[0].endswith("━━")


@pytest.mark.parametrize("width", [36, 95, 109, 146, 196])
def test_the_strip_starts_and_breaks_where_the_areas_do(width):
    states, track = StateTrack(), Track([series.UTIL, series.SMS], history.LIVE)
    for second in [*range(1001, 1030), *range(1051, 1070)]:
        states.add("busy", second + 0.3, 1.0)
        track.add(BUSY, second + 0.3, 1.0)
    window = TimeWindow(1069.3, 120, width)
    strip, _ = verdict_strip(states, window)
    area, _ = spark(track, series.UTIL, 100, window, series.UTIL.style)
    assert strip.replace(" busy ", "━" * 6) == re.sub(r"\S", "━", area)


def test_each_reading_of_a_graph_has_an_area_of_its_own_over_the_verdicts(open_screen):
    ticks = follow([gpu(util=25.0, sm=22.0)] * 60 + [gpu()] * 60)
    text = open_screen(size=(120, 30)).show(*map(snapshot, ticks))
    assert re.search(r"Util 99% ┄.*█.*SMs 90% ┄.*█.*Memory 14 GiB ┄+ 140 GiB.* waiting [^\n]* busy ", text, re.S)


def test_what_is_older_than_a_day_is_forgotten():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for minute in range(1, 3000):
        track.add(BUSY, minute * 60, 60.0)
    assert track.summary(series.UTIL, 0, 50_000) is None
    assert track.summary(series.UTIL, 179_940 - 86_400, 179_940 - 86_000) == (100, 100, 100)


def test_a_suspend_or_an_unknown_value_is_a_gap_and_a_long_interval_is_none():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for at, reading in [(1010, BUSY), (1020, BUSY), (1030, gpu(util=None)), (1040, BUSY), (1090, BUSY)]:
        track.add(reading, at, 10.0)
    [(row, _)] = area(track, series.UTIL, 100, TimeWindow(1090, 90, 9), 1)
    assert [cell != " " for cell in row] == [True, True, False, True, False, False, False, False, True]


@pytest.mark.parametrize("span", ["1m", "2m", "15m"])
@pytest.mark.slow
def test_a_graph_that_scrolled_equals_one_drawn_afresh(open_screen, span):
    watched, ticks = open_screen(span=span), [snapshot(gpu(util=float(second * 37 % 101))) for second in range(70)]
    for tick in ticks:
        watched.show(tick, seconds=1.013)
    afresh = open_screen(span=span)
    afresh.show(*ticks, seconds=1.013)
    assert watched.text() == afresh.text()


@pytest.mark.parametrize(("usual", "rare", "drawn"), [(BUSY, DIP, "▆"), (DIP, BUSY, "▁"), (BUSY, BUSY, "▇")])
def test_a_spark_shows_the_mean_with_a_notch_for_a_dip(usual, rare, drawn):
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for second in range(1, 3601):
        track.add(rare if second % 60 == 30 else usual, second, 1.0)
    assert spark(track, series.UTIL, 100, TimeWindow(3600, 3600, 6), series.UTIL.style)[0] == drawn * 6
