"""Resting that looks like working and the reverse, over time: low clocks, jobs that leave, and split models."""

import gzip
from itertools import pairwise

import pytest

from gputop.codec import decode
from gputop.model import Activity, Clocks, GpuWarning, Job, Memory, MigSlice, Temperature
from gputop.units import GIB, MIB
from tests.support.scenes import NIGHT, OUT_OF_MEMORY, follow, gpu, holding, process

STILL = {"util": 0.0, "sm": 0.0, "tensor": 0.0, "dram": 0.0, "watts": 120.0}
XORG = process(1, 300 * MIB, name="Xorg", kinds=("graphics",), util_pct=1.0)
JOB = process(2, 22 * GIB)


def verdicts(results):
    return [result.verdict.code for result in results]


def warned(result):
    return {warning.code: warning.text for warning in result.warnings}


@pytest.mark.parametrize(
    ("util", "mhz", "code"),
    [
        (40.0, 400, "idle"),
        (70.0, 210, "idle"),
        (40.0, 1980, "waiting"),
        (20.0, 0, "idle"),
        (60.0, 0, "waiting"),
        (85.0, 210, "busy"),
    ],
)
def test_a_desktops_utilization_counts_by_its_clock(util, mhz, code):
    assert set(verdicts(follow([holding(XORG, util=util, sm=None, mhz=mhz)] * 8))) == {code}


def test_another_vendors_card_rests_with_nobody_in_sight():
    memory = Memory(GIB, None, None, 16 * GIB)
    card = gpu(util=25.0, sm=None, vendor="amd", processes=(), memory=memory, clocks=Clocks(96, 2500))
    assert verdicts(follow([card])) == ["idle"]


def test_a_job_at_a_low_clock_is_not_at_rest():
    assert verdicts(follow([holding(JOB, util=40.0, sm=None, mhz=400)])) == ["waiting"]


def test_a_notebook_beside_a_resting_desktop_holds_memory():
    resting = holding(XORG, process(2, util_pct=0.0), util=40.0, sm=None, mhz=400)
    uncredited = holding(XORG, process(2, util_pct=None), util=2.0, sm=None)
    assert verdicts(follow([resting]) + follow([uncredited])) == ["holding", "holding"]


def test_a_small_context_is_still_held():
    assert verdicts(follow([holding(process(memory=100 * MIB, util_pct=0.0), **STILL)])) == ["holding"]


def test_the_recorded_end_of_a_job_claims_no_unseen_holder():
    with gzip.open(NIGHT) as lines:
        ticks = [decode(line).gpus[0] for line in lines]
    assert "isn't visible" in ticks[74].verdict.text
    results = follow(ticks)
    ended = [now for before, now in pairwise(results) if before.processes and not now.processes]
    assert set(verdicts(ended)) == {"idle"}
    assert not any("isn't visible" in each.verdict.text for each in results)


def test_a_recorded_job_that_takes_over_within_a_tick_gets_no_verdict_of_the_one_before():
    with gzip.open(OUT_OF_MEMORY) as lines:
        results = follow([decode(line).gpus[0] for line in lines])
    taken_over = [
        now.verdict.text
        for before, now in pairwise(results)
        if before.processes and now.processes and before.processes[0].pid != now.processes[0].pid
    ]
    assert taken_over == ["Work has just started."] * 2


def test_a_list_of_processes_that_fails_once_starts_no_new_work():
    ticks = [holding(JOB)] * 8 + [gpu(processes=None)] + [holding(JOB)] * 2
    assert set(verdicts(follow(ticks))) == {"busy"}


@pytest.mark.parametrize("others", [(), (XORG,)], ids=["alone", "on a desktop"])
def test_a_gpu_is_idle_as_soon_as_its_job_has_gone(others):
    unfreed = holding(*others, JOB).memory
    ticks = [holding(*others, JOB)] * 8 + [gpu(util=60.0, processes=others, memory=unfreed)]
    ticks += [holding(*others, **STILL | {"util": util}) for util in (0.0, 20.0, 0.0, 0.0, 0.0)]
    assert set(verdicts(follow(ticks)[8:])) == {"idle"}


def test_memory_that_is_never_freed_is_held_after_all():
    left = gpu(**STILL, processes=(), memory=holding(JOB).memory)
    assert verdicts(follow([holding(JOB)] * 8 + [left] * 6)[8:]) == ["idle"] * 4 + ["holding"] * 2


def test_an_unseen_holder_is_named_only_once_the_jobs_part_has_been_freed():
    before, after = (Memory(size * GIB, 0, None, 80 * GIB) for size in (32, 10))
    ticks = [gpu(processes=(JOB,), memory=before)] * 8
    results = follow(ticks + [gpu(**STILL, processes=(), memory=memory) for memory in (before, after)])
    assert results[-2].verdict.code == "idle"
    assert "isn't visible from here holds 10 GiB" in results[-1].verdict.text


def test_a_job_that_leaves_a_slice():
    def split(*processes, **levels):
        mig_slice = MigSlice(0, "MIG-a", memory=Memory(5 * GIB, 0), activity=gpu(**levels).activity)
        return gpu(util=None, sm=None, mig=(mig_slice,), processes=processes)

    results = follow([split(process(memory=5 * GIB, mig_index=0))] * 6 + [split(**STILL)])
    assert verdicts(results[-1].mig) == ["idle"]


def test_a_clock_that_is_slow_to_rise_is_not_stuck_but_one_that_stays_is():
    results = follow([gpu(**STILL, mhz=345)] + [gpu(mhz=345)] * 2 + [gpu()] * 3 + [gpu(mhz=345)] * 6 + [gpu()])
    assert [number for number, each in enumerate(results) if "clock_stuck" in warned(each)] == [10, 11]


def test_a_stuck_clock_outlasts_a_short_pause_and_is_no_hang():
    stuck = gpu(**STILL | {"util": 100.0, "sm": 90.0}, mhz=139)
    results = follow([stuck] * 70 + [gpu(**STILL, mhz=139)] * 3 + [stuck])
    assert {tuple(warned(each)) for each in results} == {("clock_stuck",)}


def test_no_stuck_clock_is_claimed_from_a_guessed_utilization():
    guessed = gpu(sm=None, mhz=300, vendor="intel", warnings=(GpuWarning("util_estimated", ""),))
    assert list(warned(follow([guessed])[0])) == ["util_estimated"]


def split_model(*differences):
    cards = [gpu(index, **{"util": 45.0} | each, processes=(JOB,)) for index, each in enumerate(differences)]
    return follow([cards] * 5)[-1]


def test_a_split_model_has_no_ranks_and_no_outlier_in_utilization():
    gpus = split_model({"util": 80.0, "sm": 70.0}, {"util": 15.0, "sm": 10.0}, {}, {"util": 0.0, "mhz": 345})
    assert not any(map(warned, gpus))
    assert gpus[2].verdict.text == "Busy only 45% of the time: its job has several GPUs, and may use them in turn."


@pytest.mark.parametrize("util", [45.0, 12.0])
def test_a_split_models_clocks_and_throttling_are_compared(util):
    _, slow = split_model({"util": util}, {"util": util, "mhz": 1100, "limited_by": ("thermal",)})
    assert warned(slow)["job_outlier"] == "May hold up its job: thermal throttling, clock 1100 MHz against 1980."


def test_a_servers_replicas_are_not_expected_to_work_in_step():
    def replica(index, util):
        worker = process(
            10 + index, command=(f"VLLM::EngineCore_DP{index}",), job=Job("launcher:7", "launcher", "vllm")
        )
        return gpu(index, util=util, processes=(worker,))

    gpus = follow([[replica(0, 95.0), replica(1, 45.0)]] * 5)[-1]
    assert (any(map(warned, gpus)), "rank" in gpus[1].verdict.text) == (False, False)


def test_a_game_that_heat_slows_down_is_not_at_rest():
    hot = holding(XORG, util=60.0, sm=None, mhz=300, limited_by=("thermal",), temperature=Temperature(92))
    assert verdicts(follow([hot])) == ["waiting"]


def test_unseen_work_at_a_middling_clock_is_not_taken_for_a_desktop():
    memory = Memory(4 * GIB, None, None, 24 * GIB)
    card = gpu(util=30.0, sm=None, vendor="amd", processes=(), memory=memory, clocks=Clocks(900, 2400))
    assert verdicts(follow([card])) == ["waiting"]


@pytest.mark.parametrize(
    ("processes", "util"),
    [
        ((XORG, process(2, util_pct=0.0)), 40.0),
        ((process(2, kinds=("compute", "graphics"), name="chrome"),), 40.0),
        ((process(2, util_pct=None),), 3.0),
    ],
    ids=["a model beside a desktop", "a large browser", "a model alone"],
)
def test_what_rests_at_a_resting_clock_has_not_paused_whatever_the_driver_remembers(processes, util):
    assert verdicts(follow([holding(*processes, util=util, sm=None, mhz=300)], rested_s=0.0)) == ["holding"]


def test_little_power_at_a_low_clock_is_no_sign_of_few_sms():
    assert verdicts(follow([gpu(util=100.0, sm=None, dram=5.0, watts=110.0, mhz=705)])) == ["busy"]


def counted(kernel_pct, **fields):
    """Utilization reads 0, and the counters see this much."""
    return gpu(util=0.0, dram=0.0, watts=123.0, activity=Activity(1.0, kernel_pct, 0.0, 0.0, 0.0), **fields)


def test_many_tiny_kernels_are_not_nothing():
    tiny = counted(0.2, processes=(process(util_pct=0.0, cpu_pct=2.0),))
    last = follow([gpu()] * 60 + [tiny] * 200)[-1]
    assert last.verdict.text == "Busy under 1% of the time, on tiny kernels: batch more, or use CUDA graphs."
    assert (last.verdict.code, last.processes[0].idle_s, last.warnings) == ("waiting", 0, ())


@pytest.mark.parametrize(
    ("ticks", "words"),
    [
        ([counted(0.0)] * 10, "and nothing has run for 10 s"),
        ([counted(0.0), counted(0.0), counted(0.0), counted(0.4), counted(0.0)] * 2, "next to nothing has run"),
        ([gpu(util=0.0, sm=None)] * 10, "next to nothing has run"),
        ([counted(0.4, processes=(process(), process(7, kinds=("graphics",))))] * 10, "next to nothing has run"),
    ],
    ids=["at rest", "a heartbeat", "no counters", "beside a desktop"],
)
def test_it_says_that_nothing_ran_only_where_the_counters_show_that(ticks, words):
    results = follow(ticks)
    assert {each.verdict.code for each in results} == {"holding"}
    assert words in results[-1].verdict.text
