"""History and its graphs."""

import pytest

from gputop.tui import graph, history, series
from gputop.tui.history import Track
from tests.support.scenes import Screen, gpu, snapshot

BUSY, DIP = gpu(util=100.0), gpu(util=0.0)


@pytest.fixture(scope="module")
def day():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for second in range(1, 90_001):
        track.add(DIP if second in (10_000, 88_000, 89_970) else BUSY, second, 1.0)
    return track


@pytest.mark.parametrize(("span", "dips"), [("1m", 1), ("15m", 1), ("1h", 2), ("24h", 3)])
def test_a_dip_of_one_second_shows_at_every_zoom(day, span, dips):
    top, *_, bottom = graph.plot(day, [series.UTIL], [100], 90_000, series.SPANS[span], 100, 6)
    assert len(bottom[0].split()) == dips
    assert top[0].count(" ") <= dips + 1


def test_what_is_older_than_a_day_is_forgotten():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for minute in range(1, 3000):
        track.add(BUSY, minute * 60, 60.0)
    assert track.extent(series.UTIL, 0, 50_000) is None
    assert track.extent(series.UTIL, 179_940 - 86_400, 179_940 - 86_000) == (100, 100)


def test_a_suspend_or_an_unknown_value_is_a_gap_and_a_long_interval_is_none():
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for at, reading in [(1010, BUSY), (1020, BUSY), (1030, gpu(util=None)), (1040, BUSY), (1090, BUSY)]:
        track.add(reading, at, 10.0)
    [(row, _)] = graph.plot(track, [series.UTIL], [100], 1090, 90, 9, 1)
    assert [cell != " " for cell in row] == [True, True, False, True, False, False, False, False, True]


@pytest.mark.parametrize("span", ["1m", "2m", "15m"])
def test_a_graph_that_scrolled_equals_one_drawn_afresh(span):
    watched, ticks = Screen(span=span), [snapshot(gpu(util=float(second * 37 % 101))) for second in range(70)]
    for tick in ticks:
        watched.show(tick, seconds=1.013)
    afresh = Screen(span=span)
    afresh.show(*ticks, seconds=1.013)
    assert watched.text() == afresh.text()


@pytest.mark.parametrize(("usual", "rare", "drawn"), [(BUSY, DIP, "▆"), (DIP, BUSY, "▁"), (BUSY, BUSY, "▇")])
def test_a_spark_shows_the_mean_with_a_notch_for_a_dip(usual, rare, drawn):
    track = Track([series.UTIL, series.SMS], history.LIVE)
    for second in range(1, 3601):
        track.add(rare if second % 60 == 30 else usual, second, 1.0)
    assert graph.spark(track, series.UTIL, 100, 3600, 3600, 6)[0] == drawn * 6
