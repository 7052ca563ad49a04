"""Causes, from the figures of jobs that ran on an H100 (model-labelled, from how each was built) and made-up ones."""

import gzip
import itertools
import re
from functools import cache

import pytest
from msgspec.structs import replace

from gputop.analysis.causes.rules import computes_in_fp64
from gputop.catalog.codes import CAUSES
from gputop.codec import decode
from gputop.model import Activity, Memory, MigSlice
from gputop.run.tally import RunTally
from gputop.units import GIB, MIB
from tests.conftest import ROOT
from tests.support.hosts import MadeUpHost, job
from tests.support.scenes import EPOCH, follow, gpu, process, snapshot

BURSTS = (115, 624, 115, 115)


def waiting(util, sm_share=0.88, **fields):
    return gpu(util=util, sm=sm_share and util * sm_share, tensor=util / 3, dram=util / 3, watts=200.0, **fields)


def pipes(tensor, fp32, integer=6.0, dram=16.0):
    return gpu(activity=Activity(1.0, 99.0, 96.0, 30.0, tensor, 0.0, fp32, 0.0, integer, dram))


def verdict_of(card, host, **options):
    return follow([card] * 8, probe=MadeUpHost(host, **options))[-1].verdict


def changes(results):
    return [cause for cause, _ in itertools.groupby(result.verdict.cause for result in results)]


MEASURED = {
    "no workers": (6, 0.88, BURSTS, job(92, threads=[60] * 15, free=6), "main_thread"),
    "one worker": (10, 0.88, BURSTS, job(9, workers=[98]), "loader_workers"),
    "8 workers on 2 cores": (18, 0.88, BURSTS, job((12, 15), workers=[(22, 70)] * 8, cores=2, free=0), "cpu_limit"),
    "slow reads": (12, 0.88, BURSTS, job(7, workers=[26] * 4), "input_wait"),
    "tiny transformer": (13, 0.06, (116, 118), job(48, threads=[(51, 0, "pt_autograd_0")]), "launch_bound"),
    "decoding": (24, 0.20, (134, 144), job(100), "launch_bound"),
    "gradients copied out": (13, 0.88, BURSTS, job(99), "main_thread"),
    "12 workers": (67, 0.88, BURSTS, job(70, workers=[73] * 12, free=6), None),
}


@pytest.mark.parametrize("counters", [True, False], ids=["counters", "no counters"])
@pytest.mark.parametrize("name", MEASURED)
def test_measured_jobs(name, counters):
    util, sm_share, watts, host, cause = MEASURED[name]
    verdict = verdict_of(waiting(util, sm_share if counters else None), host, watts=watts)
    assert (verdict.code, verdict.cause) == ("waiting", cause)
    assert cause is None or cause in CAUSES


@pytest.mark.parametrize(("sm_share", "cause"), [(0.88, None), (0.06, "launch_bound")])
def test_a_server_whose_event_loop_no_reading_caught_is_still_a_server(sm_share, cause):
    assert verdict_of(waiting(13, sm_share), job(2, threads=[97]), has_an_event_loop=True).cause == cause


@pytest.mark.parametrize(
    ("host", "sentence"),
    [
        (job(9, workers=[98]), "Its one loader worker is 98% busy, with 14 cores free: add more."),
        (job(9, workers=[98, 3]), "Its one loader worker is 98% busy, with 14 cores free: add more."),
        (
            job(9, threads=[25] * 4),
            "It waits for threads that fill one core, with 14 cores free: "
            "if they load data, do that in several worker processes.",
        ),
        (
            MEASURED["8 workers on 2 cores"][3],
            "Its 8 workers queue 76% of the time for 2 cores: give it more cores, not more workers.",
        ),
        (
            job((40, 60), free=0),
            "It queues 60% of the time for 16 cores, which other processes use too: give it more cores.",
        ),
        (
            job(9, workers=[24] * 8, quota=2, throttled=96),
            "Its CPU quota of 2 cores runs out in 96% of its periods: ask for more cores.",
        ),
        (
            job(9, workers=[23] * 8, cores=2, free=0, queues=False),
            "Its 8 workers are busy, with no core free of the 2 that it may use: give it more cores, not more workers.",
        ),
        (
            job(9, workers=[98], cores=2, free=0),
            "Its worker is busy, with no core free of the 2 that it shares with other processes: "
            "give it more cores, not more workers.",
        ),
        (
            job(9, workers=[95] * 2, quota=2, throttled=10),
            "Its 2 workers are busy, with no core free of the 2 that it may use: give it more cores, not more workers.",
        ),
        (
            job(7, workers=[26] * 4),
            "Its 4 workers wait for input 74% of the time: look at storage or the network; more workers may hide it.",
        ),
        (
            job(1, workers=[(98, 0, "ptxas")]),
            "It is compiling, in ptxas: if that goes on, pad the inputs to a few fixed shapes, "
            "and keep the compiler's cache between runs.",
        ),
        (
            job((6.25, 90), threads=[(6.25, 90)] * 31, cores=2, free=0),
            "Its 32 busy threads compete for 2 cores: set OMP_NUM_THREADS=2, or call torch.set_num_threads(2).",
        ),
        (
            job((25, 60), threads=[(25, 60)] * 15, free=0),
            "Its 16 busy threads compete for 4 cores, its part of 16: "
            "set OMP_NUM_THREADS=4, or call torch.set_num_threads(4).",
        ),
        (
            job(25, threads=[25] * 15, quota=4, throttled=96),
            "Its 16 busy threads compete for 4 cores, its part of 16: "
            "set OMP_NUM_THREADS=4, or call torch.set_num_threads(4).",
        ),
        (
            job((30, 30), threads=[(4, 20)] * 31, cores=2, free=0.5),  # OpenMP's threads sleep between short loops
            "Its 32 busy threads compete for 2 cores: set OMP_NUM_THREADS=2, or call torch.set_num_threads(2).",
        ),
        (job(99), "Busy only 12% of the time, while its main thread is 99% busy: `gputop why` finds the line."),
    ],
)
def test_the_sentence_has_the_evidence_and_the_thing_to_try(host, sentence):
    verdict = verdict_of(waiting(12), host)
    assert verdict.text == sentence == f"{verdict.evidence}: {verdict.advice}."
    assert verdict.with_advice("wait").text == f"{verdict.evidence}: wait."


UNCLEAR = {
    "a process that only sleeps": (waiting(12), job(0)),
    "a main thread that spins only while the GPU works": (waiting(60), job(65)),
    "a busy main thread beside busy children": (waiting(12), job(99, workers=[99] * 4)),
    "kernels of middling size": (waiting(40, 0.42), job(99)),
    "tiny kernels, too few to fill a core": (waiting(3.5, 0.05), job(99)),
    "neither counters nor power samples": (waiting(12, None), job(99)),
    "a busy thread that pins memory": (waiting(12), job(7, threads=[95], workers=[26] * 4)),
    "a busy backward pass": (waiting(12), job(15, threads=[(85, 0, "pt_autograd_0")])),
    "threads that spin on many cores": (waiting(12), job(9, threads=[90] * 8)),
    "a thread that spins between ranks": (waiting(12, processes=(process(rank=1),)), job(9, threads=[100])),
    "a server whose main thread never runs": (waiting(12), job(0, threads=[100])),
    "a thread that may be launching tiny kernels": (waiting(12, 0.06), job(5, threads=[100])),
    "a busy child that is another program": (waiting(12), job(9, workers=[(98, 0, "evaluate")])),
    "children of another program that sleep": (waiting(12), job(7, workers=[(26, 0, "CarlaUE4")] * 4)),
    "a busy thread of some library": (waiting(12), job(9, threads=[(98, 0, "tokio-runtime-w")])),
    "a busy thread beside LLVM's": (waiting(12), job(9, threads=[95, (1, 0, "llvm-worker-0")])),
    "many threads that share Python's lock": (waiting(12), job(0, threads=[(3, 2)] * 32, cores=2, free=0)),
    "a child that only logs": (waiting(12), job(7, workers=[3])),
    "children that come and go": (waiting(12), job(7, workers=[5], ended=90)),
    "a full machine that doesn't count queueing": (waiting(12), job(7, workers=[22] * 4, free=0, queues=False)),
    "a host that can't be read": (waiting(12), None),
    "a PID from another namespace": (waiting(12, processes=(process(start_id=None),)), job(99)),
    "a game": (waiting(45, processes=(process(kinds=("graphics",)),)), job(99)),
    "a crowd": (waiting(12, processes=tuple(map(process, range(5)))), job(99)),
    "two jobs with different causes": (
        waiting(12, processes=(process(1), process(2))),
        {1: job(99), 2: job(9, workers=[98])},
    ),
}


@pytest.mark.parametrize("name", UNCLEAR)
def test_missing_or_mixed_evidence_gives_no_cause(name):
    card, host = UNCLEAR[name]
    results = follow([card] * 20, probe=MadeUpHost(host))
    assert (results[-1].verdict.code, changes(results)) == ("waiting", [None])


def test_a_stalled_job_is_not_waiting_for_input():
    results = follow([gpu()] * 5 + [waiting(0.0)] * 30, probe=MadeUpHost(job(0.1, workers=[3])))
    assert changes(results) == [None]


@pytest.mark.parametrize("every_s", [4, 9, 15])
def test_workers_that_deliver_in_rare_bursts_keep_their_cause(every_s):
    burst = [waiting(22)] + [waiting(0.0)] * (every_s - 1)
    results = follow(burst * 8, probe=MadeUpHost(job(3, workers=[38] * 4)), rested_s=0.0)
    assert changes(results) == [None, "input_wait"]


@pytest.mark.parametrize(
    ("util", "host", "cause"),
    [
        (0, job(1, workers=[(98, 0, "ptxas")]), "compiling"),
        (0, job(50, workers=[(10, 0, "cc1plus")], ended=40), "compiling"),
        (0, job(20, threads=[80, (1, 0, "llvm-worker-0")]), "compiling"),
        (12, job(9, threads=[(90, 0, "tf_xla-cpu-llvm")]), "compiling"),
        (12, job(9, workers=[98, (98, 0, "nvcc")]), "loader_workers"),
        (12, job(9, workers=[98, (0.1, 0, "ninja")], ended=90), "loader_workers"),
        (12, job(99, workers=[(98, 0, "nvcc")]), "main_thread"),
        (0, job(99), None),
        (0, job(1, workers=[98]), None),
    ],
)
def test_a_compiler_is_named_where_the_job_waits_for_it_even_before_its_first_step(util, host, cause):
    verdict = verdict_of(waiting(util), host)
    assert (verdict.code, verdict.cause) == ("waiting" if util else "holding", cause)


@pytest.mark.parametrize(("framework", "cause"), [("JAX", "compiling"), ("PyTorch", None)])
def test_xla_is_known_to_compile_though_no_look_catches_its_ptxas(framework, cause):
    assert verdict_of(waiting(11), job(12, threads=[42] * 16, ended=300), framework=framework).cause == cause


ONE_BY_ONE = [[n] for n in range(6)]
ALL = list(range(6))


@pytest.mark.parametrize(
    ("workers", "at_work", "cause"),
    [
        pytest.param([16] * 6, ONE_BY_ONE, "workers_in_turn", id="steps that compute"),
        pytest.param([0.1] * 6 + [(3, 0, "wandb-core")], ONE_BY_ONE, "workers_in_turn", id="steps that sleep"),
        pytest.param([(15, 15)] * 6, [[0, 1], [1], [2, 3], [4, 5]], "workers_in_turn", id="on a crowded machine"),
        pytest.param([16] * 6, [ALL], "input_wait", id="loaders that wait for storage"),
        pytest.param([5] * 6 + [(3, 0, "wandb-core")], [ALL], "input_wait", id="and a logger"),
        pytest.param([(16, 0, "pt_data_worker")] * 6, ONE_BY_ONE, "input_wait", id="PyTorch's workers"),
        pytest.param([80] * 6, [ALL, ALL, ALL, []], None, id="all at once"),
        pytest.param([1] * 6, [ALL, [0], [1], [2]], None, id="all at once, with stragglers"),
        pytest.param([1] * 6, [[4]], None, id="one that is stuck"),
    ],
)
def test_workers_in_turn(workers, at_work, cause):
    results = follow([waiting(12)] * 20, probe=MadeUpHost(job(2, workers=workers), at_work=at_work))
    assert changes(results) == ([None, cause] if cause else [None])


def test_workers_in_turn_are_named_where_the_gpu_shows_no_work():
    verdict = verdict_of(waiting(0, None), job(2, workers=[16] * 6), at_work=ONE_BY_ONE)
    assert verdict.text.startswith("Its 6 workers run one at a time")


def test_a_job_that_only_holds_memory_is_seldom_looked_at():
    host = MadeUpHost(job(0, workers=[0] * 4))
    follow([waiting(0)] * 600, probe=host)
    assert host.asked == {"job": 27, "children": 2}


def test_a_notebook_that_only_holds_memory_is_left_out():
    card = waiting(12, processes=(process(1), process(2)))
    assert verdict_of(card, {1: job(0.1), 2: job(9, workers=[98])}).cause == "loader_workers"


def test_a_mig_slice_gets_its_own_cause():
    starved = MigSlice(0, "MIG-a", memory=Memory(5 * GIB, 0), activity=waiting(12).activity)
    card = gpu(util=None, sm=None, mig=(starved,), processes=(process(mig_index=0),))
    split = follow([card] * 8, probe=MadeUpHost(job(9, workers=[98])))[-1]
    assert (split.verdict.cause, split.mig[0].verdict.cause) == (None, "loader_workers")


# --- Over time


def test_the_host_is_looked_at_only_while_a_gpu_waits_and_not_on_every_tick():
    healthy, starved, one_shot = (MadeUpHost(job(99)) for _ in range(3))
    follow([gpu()] * 60, probe=healthy)
    follow([waiting(12)] * 60, probe=starved)
    follow([waiting(12, activity=Activity(0.1))], probe=one_shot)
    assert (healthy.asked, starved.asked, one_shot.asked) == ({}, {"job": 9}, {})


def test_the_first_cause_comes_within_three_seconds_and_goes_with_its_verdict():
    results = follow([waiting(12)] * 10 + [gpu()] * 10, probe=MadeUpHost(job(99)))
    assert results[3].verdict.cause == "main_thread"
    assert {each.verdict.cause for each in results if each.verdict.code == "busy"} == {None}


def test_one_odd_look_does_not_change_the_cause_and_a_lasting_change_does():
    def host(odd):
        return lambda at: job(9, workers=[98])(at) if not odd(at) else None

    assert changes(follow([waiting(12)] * 40, probe=MadeUpHost(host(lambda at: at == 11)))) == [None, "loader_workers"]
    results = follow([waiting(12)] * 40, probe=MadeUpHost(host(lambda at: at >= 12)))
    assert changes(results) == [None, "loader_workers", None]
    assert results[19].verdict.cause is None


@pytest.mark.parametrize("changed_at", range(20, 29))
def test_a_steady_cause_gives_way_to_a_new_one_within_fifteen_seconds(changed_at):
    def host(at):
        before, after = job(9, workers=[98])(min(at, changed_at)), job(99)(max(at - changed_at, 0))
        main_s = before.main_thread.running_s + after.main_thread.running_s
        now = job(9, workers=[98])(at)
        return now._replace(main_thread=now.main_thread._replace(running_s=main_s), children=before.children)

    results = follow([waiting(12)] * (changed_at + 16), probe=MadeUpHost(host))
    assert (results[changed_at].verdict.cause, results[-1].verdict.cause) == ("loader_workers", "main_thread")


def test_a_new_job_does_not_inherit_the_cause():
    ticks = [waiting(12)] * 8 + [waiting(12, processes=(process(7),))]
    assert follow(ticks, probe=MadeUpHost(job(99)))[-1].verdict.cause is None


CHECKPOINTING = ([gpu(dram=85.0)] * 18 + [waiting(0.0)] * 6) * 6


def checkpoints(at):
    cycles, into_cycle = divmod(at, 24)
    return 300 * MIB * (6 * cycles + max(into_cycle - 17, 0))


@pytest.mark.parametrize("written", [checkpoints, lambda at: checkpoints(at) ** 0.98], ids=["alike", "ever slower"])
def test_a_job_that_stops_for_checkpoints_is_not_bandwidth_bound(written):
    settled = follow(CHECKPOINTING, probe=MadeUpHost(job(70, writes=written)))[75:]
    assert {(each.verdict.code, each.verdict.cause) for each in settled} == {("waiting", "pauses")}
    assert all(each.verdict.text.startswith("It stops for 6 s in every 24 s, 25% of the time, and") for each in settled)


def test_a_single_long_checkpoint_is_named_while_it_lasts():
    verdict = follow([gpu()] * 30 + [waiting(0.0)] * 20, probe=MadeUpHost(job(99, writes=300 * MIB)))[-1].verdict
    assert verdict.cause == "pauses"
    assert "and writes 300 MiB/s: save checkpoints less often" in verdict.text


def test_the_report_of_a_job_names_a_cause_that_is_not_its_main_limit():
    tally = RunTally(longest_span_s=6)
    tally.add(snapshot(gpu(processes=())))
    tally.begin(EPOCH, lambda pid: True)
    for second, tick in enumerate(
        [*follow(CHECKPOINTING, probe=MadeUpHost(job(70))), *follow([gpu(dram=90.0)] * 99)], 1
    ):
        tally.add(snapshot(tick, at=second))
    main, _, explained = tally.limits([0])
    assert (main.code, main.cause, explained.code, explained.cause) == ("bandwidth_bound", None, "waiting", "pauses")
    assert explained.text.endswith("`gputop run --why` finds the line.")


# --- Precision


@pytest.mark.parametrize(
    ("card", "framework", "cause"),
    [
        (pipes(3.5, 61.0), "PyTorch", "tensor_unused"),
        (pipes(3.5, 55.0), "PyTorch", "tensor_unused"),  # just too little to be compute-bound
        (pipes(3.5, 61.0), None, None),  # a solver
        (pipes(33.0, 2.6), "PyTorch", None),
        (pipes(0.0, 35.0, integer=80.0), "PyTorch", None),
        (gpu(sm=None), "PyTorch", None),
    ],
)
def test_tensor_unused(card, framework, cause):
    verdict = verdict_of(card, job(100), framework=framework)
    assert verdict.cause == cause
    assert ("BF16" in verdict.text) == (cause is not None)


@pytest.mark.parametrize(
    ("activity", "expected"),
    [
        (Activity(kernel_pct=99, tensor_pct=96, tensor_fp64_pct=96), True),
        (Activity(kernel_pct=10, tensor_pct=6, tensor_fp64_pct=6), True),  # a starved job
        (Activity(kernel_pct=99, fp64_pct=40, fp32_pct=5), True),
        (Activity(kernel_pct=99, tensor_pct=33, tensor_fp64_pct=0, fp64_pct=12), False),
        (Activity(kernel_pct=99, fp64_pct=1), False),
        (Activity(kernel_pct=99, tensor_pct=96), False),  # the profiler can't tell
        (Activity(), False),
    ],
)
def test_computing_in_fp64(activity, expected):
    assert computes_in_fp64(activity) is expected


def test_the_job_after_one_in_fp32_is_not_told_to_use_mixed_precision():
    fp32 = pipes(3.0, 60.0)
    ticks = [fp32] * 8 + [replace(card, processes=(process(7),)) for card in (fp32, pipes(29.0, 3.0))]
    assert changes(follow(ticks, probe=MadeUpHost(job(100)))[7:]) == ["tensor_unused", None]


def test_a_bandwidth_bound_job_is_not_told_to_use_smaller_types():
    verdict = verdict_of(pipes(3.1, 0.0, dram=90.0), job(100))
    assert verdict.code == "bandwidth_bound"
    assert "types" not in verdict.text


def test_a_solvers_libraries_are_not_read_on_every_tick():
    host = MadeUpHost(job(100), framework=None)
    follow([pipes(0.0, 75.0)] * 60, probe=host)
    assert host.asked == {"framework": 2}


@cache
def night():
    with gzip.open(ROOT / "tests" / "data" / "h200-night.jsonl.gz") as file:
        return [replace(decode(line).gpus[0], warnings=()) for line in file]


def test_four_jobs_that_were_recorded_on_an_h200():
    """The GPU's readings are the recorded ones. The host's are as the same jobs had them on an H100."""
    hosts = {650: job(100), 705: job(100), 755: job(69, writes=346e6), 818: job(100)}
    seen = {pid: [] for pid in hosts}
    for result in follow(night(), probe=MadeUpHost(hosts)):
        for each in result.processes:
            seen[each.pid].append(result)
    assert {pid: changes(results) for pid, results in seen.items()} == {
        650: [None],
        705: [None, "tensor_unused"],
        755: [None, "pauses"],
        818: [None],
    }
    # The job made 5.9 steps a second, and 14.2 without its checkpoint after every 20.
    period_s, work_s = 20 / 5.9, 20 / 14.2
    figures = re.findall(r"\d[\d.]*", seen[755][25].verdict.text)
    truth = [period_s - work_s, period_s, 100 - 100 * work_s / period_s, 346e6 / MIB]
    assert [float(figure) for figure in figures] == pytest.approx(truth, rel=0.05)
