"""The arithmetic of loads, against what an H200's counters read for the same grids."""

import re
from importlib.resources import files

import pytest

from gputop.cuda.load import patterns
from gputop.cuda.load.patterns import Chip
from gputop.units import GIB

H200 = Chip((9, 0), 132, 64, 32, 60 * 2**20, 4_814_000_000_000)
RTX_3060 = Chip((8, 6), 28, 48, 16, 3 * 2**20, 360_000_000_000)


@pytest.mark.parametrize(
    ("blocks", "threads", "streams", "duty", "sm_pct", "occupancy_pct"),
    [
        (1, 1, 1, 1, 0.75, 0.01),
        (66, 1024, 1, 1, 49.9, 24.9),
        (132, 32, 1, 1, 99.8, 1.6),
        (264, 1024, 1, 0.25, 25.0, 25.0),
        (20, 256, 1, 1, 15, 2),
        (20, 256, 4, 1, 61, 7.6),
    ],
)
def test_arithmetic_matches_the_hardware(blocks, threads, streams, duty, sm_pct, occupancy_pct):
    load = patterns.grid(H200, blocks, threads, streams).paced(duty)
    assert load.sm_pct(H200) == pytest.approx(sm_pct, abs=0.5)
    assert load.occupancy_pct(H200) == pytest.approx(occupancy_pct, abs=0.5)


def test_a_grid_larger_than_the_gpu_runs_in_turns():
    load = patterns.grid(H200, 264 + 66, 1024)
    assert (load.turns(H200), load.sm_pct(H200), load.occupancy_pct(H200)) == (2, 75, 62.5)


@pytest.mark.parametrize("chip", [H200, RTX_3060])
def test_steady_fills_any_chip(chip):
    load = patterns.steady(chip)
    assert (load.turns(chip), load.sm_pct(chip), load.occupancy_pct(chip)) == (1, 100, 100)


def test_no_verdict_is_promised_on_a_border_or_for_slow_bursts():
    full = patterns.steady(H200)
    assert [full.paced(duty).verdict for duty in (0.25, 0.5, 0.75, 1)] == ["waiting", "waiting", None, "busy"]
    assert full.paced(0.25, period_s=20).verdict is None


def test_a_wave_spans_the_whole_range():
    wave = patterns.wave(H200, 20)
    assert [wave.duty_at(seconds) for seconds in (0, 5, 10, 20)] == pytest.approx([0, 0.5, 1, 0])


def test_the_tour_shows_every_verdict_and_holds_before_any_work():
    tour = patterns.tour(H200, GIB, 90)
    verdicts = [load.verdict for load, _ in tour]
    assert verdicts[:2] == ["idle", "holding"]
    assert {"waiting", "copying", "underfilled", "busy", "compute_bound", "bandwidth_bound"} <= set(verdicts)
    assert sum(seconds for _, seconds in tour) == pytest.approx(90)


@pytest.mark.parametrize(("file", "target"), [("kernels.ptx", 60), ("tensor.ptx", 70)])
def test_ptx_is_old_enough_for_cuda_11_0(file, target):
    ptx = (files("gputop.cuda.load") / "ptx" / file).read_text("ascii")
    assert float(re.search(r"^\.version (\S+)", ptx, re.M)[1]) <= 7.0
    assert int(re.search(r"^\.target sm_(\d+)", ptx, re.M)[1]) <= target
