"""A job's report and the screen judge the same readings alike."""

import pytest

from gputop.model import Job, Memory, MigSlice
from gputop.run.tally import Tally
from gputop.units import GIB
from tests.support.scenes import EPOCH, follow, gpu, process, snapshot

STILL = {"util": 0.0, "sm": 0.0, "tensor": 0.0, "dram": 0.0, "watts": 120.0}
EMPTY = gpu(**STILL, processes=(), memory=Memory(0, 0, None, 24 * GIB))
XORG = process(1, GIB // 4, kinds=("graphics",), util_pct=4.0)
GAME = gpu(util=45.0, sm=40.0, tensor=0.0, dram=20.0, processes=(process(kinds=("graphics",)),))


def report(*ticks):
    """The main limit and the time by verdict, of a job that owns the PIDs from 100 on."""
    tally = Tally(longest_span_s=6)
    tally.add(snapshot(EMPTY))
    tally.begin(EPOCH, lambda pid: pid >= 100)
    for second, tick in enumerate(ticks, 1):
        tally.add(snapshot(tick, at=second))
    [summed] = tally.gpu_reports([EMPTY.uuid], len(ticks))
    return tally.limit([EMPTY.uuid], working=False), summed.verdicts_s


def split(*slices, jobs_on):
    """A GPU under MIG. Each slice is given as a GPU whose activity it has."""
    return gpu(
        util=None,
        sm=None,
        mig=tuple(
            MigSlice(n, f"MIG-{n}", memory=Memory(GIB, 0), activity=like.activity) for n, like in enumerate(slices)
        ),
        processes=tuple(process(100 + n if n in jobs_on else n + 1, mig_index=n) for n in range(len(slices))),
    )


@pytest.mark.parametrize(
    ("tick", "words"),
    [
        (GAME, "pauses between frames"),
        (gpu(**STILL | {"util": 100.0, "sm": 1.0}, processes=GAME.processes), "drawing"),
        (gpu(util=30.0, sm=27.0, processes=(process(rank=3, job=Job("slurm:5", "slurm", "5")),)), "this rank's"),
        (gpu(util=30.0, sm=27.0), "feed it faster"),
        (gpu(tensor=93.0), "tensor pipes"),
    ],
    ids=["game", "light game", "rank", "starved", "matrix products"],
)
def test_steady_work_gets_the_screens_sentence(tick, words):
    on_screen = follow([tick] * 6)[-1].verdict
    limit, _ = report(*[tick] * 6)
    assert (limit.code, limit.basis, limit.text) == (on_screen.code, on_screen.basis, on_screen.text)
    assert words in limit.text


def test_a_game_is_still_a_game_in_the_last_snapshot_that_no_longer_lists_it():
    gone = gpu(util=45.0, sm=40.0, tensor=0.0, dram=20.0, processes=())
    assert "between frames" in report(GAME, GAME, GAME, gone)[0].text


def test_a_games_gaps_get_no_advice_about_cuda():
    busy = gpu(processes=GAME.processes)
    still = gpu(**STILL, processes=GAME.processes)
    assert report(busy, still, still, still, busy)[0].text == "The GPU stood still between frames."


def test_a_job_that_rests_beside_a_desktop_is_holding():
    tick = gpu(**STILL | {"util": 4.0}, processes=(XORG, process(util_pct=0.0)))
    assert follow([tick] * 6)[-1].verdict.code == "holding"
    assert report(*[tick] * 6)[1] == {"holding": 6}


def test_under_mig_the_report_has_the_verdict_of_the_jobs_slice():
    tick = split(gpu(dram=90.0), gpu(tensor=93.0), jobs_on=[1])
    on_screen = follow([tick] * 6)[-1].mig[1].verdict
    limit, verdicts_s = report(*[tick] * 6)
    assert verdicts_s == {"compute_bound": 6}
    assert (limit.code, limit.text) == (on_screen.code, on_screen.text)


def test_the_slices_of_one_job_share_its_time():
    tick = split(gpu(dram=90.0), gpu(tensor=93.0), gpu(**STILL), jobs_on=[0, 1])
    assert report(*[tick] * 6)[1] == {"bandwidth_bound": 3, "compute_bound": 3}
