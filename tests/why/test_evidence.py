"""How stretches are joined, weighed and summed, on made-up ones."""

import gc
import random
from types import FunctionType, ModuleType

import pytest

from gputop.cuda.trace.records import CallRecord, EndRecord, FillRecord, KernelRecord, StartRecord
from gputop.why import measures
from gputop.why.evidence import JobEvidence, TraceSums
from gputop.why.phases import StartUp
from gputop.why.stacks import Frame, StackSpan, stretch_of
from gputop.why.still_time import StillMoments
from gputop.why.traced import BusyTime, TracedStretch
from tests.why.made_up import (
    IN_BACKWARD,
    MATMUL,
    NO_FRAMES,
    POINTWISE,
    SCRIPT,
    TO_GPU,
    US,
    Program,
    Second,
    WatchedJob,
    answer_of,
    at,
    found,
    library,
    records_of,
    stretch,
)

# --- One stretch


@pytest.mark.parametrize("seed", range(5))
def test_busy_time_is_the_count_of_covered_moments(seed):
    chance = random.Random(seed)
    for _ in range(40):
        starts = chance.choices(range(50), k=chance.randrange(8))
        intervals = [(start, start + chance.randrange(12)) for start in starts]
        covered, busy = {moment for each in intervals for moment in range(*each)}, BusyTime(intervals)
        for _ in range(10):
            start, end = sorted(chance.choices(range(-5, 70), k=2))
            assert busy.ns_within(start, end) == len(covered & set(range(start, end))), intervals


def test_a_stretch_says_nothing_of_the_time_before_its_first_work():
    def step(program):
        program.call("cuMemAlloc_v2", 5000, at(1))
        program.kernel(MATMUL, 1000)
        program.python(3000)

    traced = stretch(step)
    assert (traced.length_ns, traced.end - traced.start) == (8006 * US, 3001 * US)
    assert sum(ns for _, ns in measures.gaps(traced)) == 2001 * US


def test_work_that_was_still_queued_at_the_end_is_no_gap():
    program = Program()
    program.kernel(MATMUL, 1000)
    program.python(3000)
    *records, end = program.records()
    traced = TracedStretch([*records, KernelRecord(0, 0, 77, 0), end])
    assert (len(traced.work), traced.idle_ns(0, end.time)) == (1, 0)


def test_work_whose_call_came_before_the_stretch_has_no_line():
    traced = TracedStretch([StartRecord(1000, True), FillRecord(2000, 5000, 1), EndRecord(6000)])
    [fill] = traced.work
    assert (fill.kind, fill.origin.frames, traced.kernels, traced.idle_ns(0, 9000)) == ("fill", (), [], 1000)


def test_kernels_and_copies_whose_calls_are_missing_count_as_work_and_as_no_mistake():
    def step(program):
        program.kernel(MATMUL, 3000)
        program.copy(TO_GPU, 1000, at(2), pageable=True)

    sums = TraceSums.of(TracedStretch([each for each in records_of(step) if not isinstance(each, CallRecord)]))
    assert sums.seconds_by_kind == pytest.approx({"matmul": 0.003, "copy": 0.001})
    assert sums.by_measure[measures.pageable_to_gpu].pieces == 0


def test_work_that_outlasts_the_recording_counts_to_its_end():
    traced = TracedStretch([StartRecord(1000, True), FillRecord(2000, 9000, 1), EndRecord(6000)])
    assert (traced.length_ns, traced.end) == (5000, 9000)


def test_the_lines_whose_text_is_wanted_are_those_of_the_calls():
    sums = TraceSums.of(stretch(lambda program: [program.kernel(MATMUL, 9, each) for each in (at(5), NO_FRAMES)]))
    assert sums.frames == [at(5)[-1]]


def test_a_stretch_without_work_leaves_the_gaps_unknown():
    answer = answer_of(Second(lambda program: program.python(500_000)))
    assert (answer.traced_s, answer.gap_pct, answer.findings, answer.was_seen_at_work) == (3.0, None, [], False)


def test_each_call_of_the_driver_has_its_kind():
    kinds = {
        "cuMemcpyHtoDAsync_v2": "copy",
        "cuMemsetD8Async": "launch",
        "cuGraphLaunch": "launch",
        "cuMemFreeHost": "free",
        "cuMemRelease": "free",
        "cuMemCreate": "allocation",
        "cuInit": "other",
    }
    calls = stretch(lambda program: [program.call(function, 1, at(1)) for function in kinds]).calls
    assert [call.kind for call in calls] == [*kinds.values(), "sync"]


def test_the_backward_thread_works_for_the_line_that_last_began_a_backward_pass():
    second_loss = (*at(31), *IN_BACKWARD[2:])
    own_function = (library("torch/autograd/function.py", "apply"), Frame(SCRIPT, 60, "backward"))
    other_thread = (Frame("/usr/lib/python3.12/threading.py", 1, "Thread._bootstrap"), Frame(SCRIPT, 70, "feed"))
    stacks = [NO_FRAMES, IN_BACKWARD, other_thread, NO_FRAMES, second_loss, own_function[:1], own_function, at(5)]
    origins = [each.origin for each in stretch(lambda job: [job.kernel(MATMUL, 9, each) for each in stacks]).work]
    assert [origin.place.frame.line for origin in origins] == [30, 30, 70, 30, 31, 31, 60, 5]
    assert [origin.is_backward for origin in origins] == [True, True, False, True, True, True, True, False]


def test_the_interpreters_own_frames_are_left_out():
    [work] = stretch(lambda program: program.kernel(MATMUL, 9, (*at(5), Frame(SCRIPT, 0, "<shim>")))).work
    assert work.origin.frames == at(5)


# --- Several


def busy_for(pct, kernel=MATMUL):
    def step(program):
        program.kernel(kernel, pct * 100)
        program.python(10_000)

    return step


def test_a_stretch_weighs_as_much_as_the_time_that_it_stands_for():
    evidence = JobEvidence()
    evidence.add_trace(TraceSums.of(TracedStretch(records_of(busy_for(10, POINTWISE), steps=9))), stands_for_s=1)
    evidence.add_trace(TraceSums.of(stretch(busy_for(90))), stands_for_s=9)
    assert (round(evidence.gap_pct), round(evidence.traced_s, 2)) == (18, 0.1)
    assert [(kind, round(pct)) for kind, pct in evidence.kinds_pct().items()] == [("matmul", 99), ("elementwise", 1)]
    assert evidence.trace.per_s(measures.kernels) == pytest.approx(100, rel=0.01)


@pytest.mark.parametrize(("unknown_us", "util_pct", "idle_pct"), [(0, 20, 50), (10_000, 20, 80), (10_000, 90, 50)])
def test_utilization_counts_only_where_the_stretches_leave_much_unknown(unknown_us, util_pct, idle_pct):
    evidence = JobEvidence()
    evidence.means.add([("util_pct", util_pct)], 1)
    evidence.add_trace(TraceSums.of(stretch(lambda job: (job.python(unknown_us), busy_for(50)(job)))), stands_for_s=1)
    assert round(evidence.idle_pct) == idle_pct


FP64, HEALTHY = Second(busy_for(100, "volta_dgemm")), Second(busy_for(100))


def test_what_only_one_of_several_stretches_shows_is_no_habit():
    assert found(Second(), FP64) == [("float64", 1, 100)]
    assert found(HEALTHY, FP64) == []
    assert found(HEALTHY, HEALTHY, FP64) == []
    assert found(HEALTHY, HEALTHY, FP64, FP64) == [("float64", 1, 50)]


def test_a_trace_of_something_in_other_stretches_does_not_make_it_a_habit():
    def step(program):
        program.kernel("volta_dgemm", 60)
        program.kernel(MATMUL, 10_000)

    assert found(Second(step), Second(step), FP64) == []


def test_a_workers_stacks_are_not_the_jobs_own():
    evidence, loading = JobEvidence(), at(5, library("torch/utils/data/_utils/fetch.py"))
    evidence.add_stacks(stretch_of([[StackSpan(0, 1, loading)]], is_of_a_worker=True), StillMoments(), 1)
    assert evidence.stacks.pct(measures.loading_data) == 0


def ends_of_start_up(utils_pct, seconds=1):
    start_up = StartUp()
    return [tick for tick, pct in enumerate(utils_pct) if start_up.has_just_ended(1000 + tick * seconds, pct)]


@pytest.mark.parametrize(
    ("utils_pct", "ends"),
    [
        pytest.param([0] * 5 + [95] * 20, [5], id="it loads, then trains"),
        pytest.param([10] * 9 + [95] * 20, [1, 9], id="it tunes, then trains"),
        pytest.param([0, 40] + [99] * 9, [1, 2], id="it gets going within a tick"),
        pytest.param([0, 50] + [99] * 9, [1], id="it gets going in the middle of a tick"),
        pytest.param([50] * 9 + [95] * 20, [0], id="it speeds up a little"),
        pytest.param([95, 95, 0, 0, 0, 0, 0, 0] * 4, [0], id="it pauses now and then"),
        pytest.param([20] * 6 + [35] * 6 + [60] * 6, [0], id="it speeds up slowly"),
        pytest.param([0, 3, 0, 4, 4, 4] * 4, [], id="it never gets going"),
    ],
)
def test_when_start_up_ends(utils_pct, ends):
    assert ends_of_start_up(utils_pct) == ends


def test_start_up_takes_five_minutes_at_most():
    assert [ends_of_start_up([0] * 5 + [95], seconds) for seconds in (50, 70)] == [[5], []]


def test_what_a_job_does_before_it_gets_going_is_no_mistake():
    starting = Second(busy_for(15, "volta_dgemm"), ((at(3), 0.9), (at(4), 0.1)), util_pct=2, cpu_pct=1)
    seconds = [*[starting] * 8, *[HEALTHY._replace(stacks=((at(1), 1),))] * 3]
    assert [code for code, *_ in found(*seconds)] == ["blocked", "float64"]
    assert found(*seconds, is_whole_job=True) == []
    [note] = answer_of(*seconds[:8], Second(), is_whole_job=True).notes
    assert "only while it started" in note


@pytest.mark.parametrize(
    ("seconds_saving", "works_on", "is_whole_job", "codes"),
    [
        (6, False, True, []),
        (6, True, True, ["main_thread"]),
        (30, False, True, ["main_thread"]),
        (6, False, False, ["main_thread"]),
    ],
    ids=["at its end", "between two steps", "for too long to be its end", "while it is asked about"],
)
def test_what_a_job_does_as_it_winds_down_is_no_mistake(seconds_saving, works_on, is_whole_job, codes):
    def save(program):
        program.kernel(MATMUL, 10)
        program.python(500_000)

    working, saving = HEALTHY._replace(stacks=((at(1), 1),)), Second(save, ((at(9), 1),), util_pct=0)
    seconds = [*[working] * 6, *[saving] * seconds_saving, *[working] * works_on]
    assert [code for code, *_ in found(*seconds, is_whole_job=is_whole_job)] == codes


def test_the_lines_leave_out_start_up_and_winding_down_but_not_a_hang():
    def lines(*seconds):
        return [each.line for each in answer_of(*seconds, is_whole_job=True).lines]

    starting, working, ending = (
        Second(stacks=((at(line), 1),), util_pct=pct) for line, pct in enumerate((0, 50, 0), 1)
    )
    assert lines(*[starting] * 5, *[working] * 9, *[ending] * 3) == [2]
    assert lines(*[starting] * 5, *[working] * 9, *[ending] * 12) == [3, 2]
    [note] = answer_of(*[starting] * 5, Second(), is_whole_job=True).notes
    assert "only while it started" in note


def test_a_backward_pass_that_outlasts_the_stretch_goes_to_the_line_that_the_stacks_show():
    job = WatchedJob().watch(Second(stacks=((IN_BACKWARD, 1),)))
    records = records_of(lambda program: program.kernel(MATMUL, 500, NO_FRAMES))
    [work] = TracedStretch(records, job.profile.backward).work
    assert (work.origin.place.frame.line, work.origin.is_backward) == (30, True)


def test_a_main_thread_that_waits_for_the_backward_pass_is_not_said_to_be_busy():
    assert found(Second(stacks=((at(9), 1),), util_pct=5, cause="main_thread")) == [("main_thread", 9, 95)]
    assert found(Second(stacks=((IN_BACKWARD, 1),), util_pct=5, cause="main_thread")) == []


def objects_in(root):
    seen, waiting = set(), [root]
    while waiting:
        each = waiting.pop()
        if id(each) not in seen and not isinstance(each, type | FunctionType | ModuleType):
            seen.add(id(each))
            waiting += gc.get_referents(each)
    return len(seen)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_stretches_even_if_each_has_new_lines(monkeypatch):
    monkeypatch.setattr("gputop.why.still_time._MOST_PLACES", 100)
    job, sizes = WatchedJob(is_whole_job=True), []
    for line in range(1, 3001):
        job.watch(Second(lambda program, line=line: program.kernel(MATMUL, 9, at(line)), ((at(line), 1),), util_pct=30))
        if 450 < line <= 505 or line > 2995:  # a tally fills, and is then halved
            sizes.append(objects_in(job.profile))
    assert max(sizes[-5:]) < 1.1 * max(sizes[:-5])
