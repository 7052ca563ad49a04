"""`gputop run`, `gputop report` and the screen say the same of one job."""

import gzip

import pytest

from gputop.analysis.timeline import steady_time
from gputop.codec import decode
from gputop.events.tracker import EventTracker
from gputop.model import Job, Memory, MigSlice
from gputop.run.tally import RunTally
from gputop.units import GIB
from tests.support.scenes import NIGHT, follow, gpu, process, snapshot

STILL = {"util": 0.0, "sm": 0.0, "tensor": 0.0, "dram": 0.0, "watts": 120.0}
EMPTY = gpu(**STILL, processes=(), memory=Memory(0, 0, None, 24 * GIB))
XORG = process(1, GIB // 4, kinds=("graphics",), util_pct=4.0)
GAME = gpu(util=45.0, sm=40.0, tensor=0.0, dram=20.0, processes=(process(kinds=("graphics",)),))


def tally_of(snapshots, owns=lambda pid: pid >= 100):
    """Of a command that starts after the first of them."""
    tally = RunTally(longest_span_s=6)
    tally.add(snapshots[0])
    tally.begin(steady_time(snapshots[0]), owns)
    for each in snapshots[1:]:
        tally.add(each)
    return tally


def report(*ticks):
    """The main limit and the time by verdict."""
    tally = tally_of([snapshot(tick, at=second) for second, tick in enumerate([EMPTY, *follow(ticks)])])
    return tally.limits([0])[0], tally.gpu_report(0, len(ticks)).verdicts_s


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


@pytest.mark.parametrize("pid", [650, 705, 755, 818])
def test_a_real_job_has_the_same_figures_in_run_and_in_report(pid):
    snapshots = [decode(line) for line in gzip.decompress(NIGHT.read_bytes()).splitlines()]
    tracker = EventTracker()
    [record] = [each for one in snapshots for each in tracker.follow(one).ended.values() if each.pids == [pid]]

    listed = [number for number, each in enumerate(snapshots) if [one.pid for one in each.gpus[0].processes] == [pid]]
    tally = tally_of(snapshots[listed[0] - 3 : listed[-1] + 2])
    run, (limit, _, _) = tally.gpu_report(0, record.wall_s), tally.limits([0])
    assert (limit.code, limit.time_pct) == (record.main_limit.code, record.main_limit.time_pct)
    for figure in ("verdicts_s", "util_pct", "activity", "peak_memory_bytes", "sampled_s"):
        assert getattr(run, figure) == pytest.approx(getattr(record, figure), abs=0.02)
    assert tally.off_gpu_s([run]) == pytest.approx(3, abs=0.1)


def test_a_job_that_leaves_the_gpu_and_comes_back_is_one():
    limit, verdicts_s = report(
        *[gpu(tensor=93.0)] * 5, *[EMPTY] * 5, *[gpu(tensor=93.0, processes=(process(101),))] * 5
    )
    assert (limit.code, sum(verdicts_s.values())) == ("compute_bound", 10)


def test_a_job_that_was_hardly_seen_has_the_figures_of_the_whole_command():
    limit, verdicts_s = report(*[EMPTY] * 8, gpu(), gpu())
    assert (limit.code, limit.time_pct, sum(verdicts_s.values())) == ("idle", 80, 10)
    assert "start-up" in limit.text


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


def test_a_rank_that_could_not_be_looked_up_at_first_is_still_the_jobs():
    answers = {100: iter([True]), 101: iter([None, True])}
    ticks = [snapshot(EMPTY, gpu(1, processes=())), *(snapshot(gpu(0), gpu(1), at=second) for second in range(1, 6))]
    tally = tally_of(ticks, owns=lambda pid: next(answers[pid]))
    assert (tally.job.pids, tally.used_gpus(), tally.gpu_report(1, 5).shared_with) == ({100, 101}, [0, 1], [])


def test_the_peak_on_a_gpu_is_the_highest_and_not_the_last():
    ticks = [gpu(processes=(process(memory=gib * GIB),)) for gib in (0, 9, 3)]
    tally = tally_of([snapshot(tick, at=second) for second, tick in enumerate([EMPTY, *ticks])])
    assert tally.gpu_report(0, 3).peak_memory_bytes == 9 * GIB


def test_a_command_that_only_draws_is_still_the_job():
    assert tally_of([snapshot(EMPTY), snapshot(GAME, at=1)]).used_gpus() == [0]
