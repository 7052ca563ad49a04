"""When a job's tracers are asked for a stretch, and what becomes of their replies."""

from types import SimpleNamespace

import pytest

from gputop.cuda.trace.client import CUT_SHORT, NO_ANSWER, NO_TRACER
from gputop.cuda.trace.records import DroppedRecord, KernelRecord, ProblemRecord, StartRecord
from gputop.why import measures, tracing
from tests.why.made_up import MATMUL, Second, WatchedJob, at, records_of


def step(program):
    program.kernel(MATMUL, 5000)


RECORDED = records_of(step)
PROFILER = ProblemRecord("profiler", "")


class Tracers:
    """They stand for a job's tracers, and for the clock."""

    def __init__(self):
        self.now, self.replies, self.asked, self.stopped = 1000.0, [], [], []
        self.detached = []
        self.tracing = tracing.JobTracing()

    def request(self, pid, _seconds):
        self.asked.append(pid)
        return SimpleNamespace(
            started_at=self.now, wait=lambda: self.replies[pid], stop=lambda: self.stopped.append(pid)
        )

    def look(self, *replies, still_runs=True, is_one_process=True):
        """For two seconds, at one process for each reply."""
        self.replies = replies
        self.tracing.start(range(len(replies)), 2)
        self.now += 2
        return self.tracing.finish(lambda pid: still_runs, is_one_process)


@pytest.fixture
def tracers(monkeypatch):
    tracers = Tracers()
    monkeypatch.setattr(tracing, "boot_clock", lambda: tracers.now)
    monkeypatch.setattr(tracing, "StretchRequest", tracers.request)
    monkeypatch.setattr(tracing, "ask_to_detach", tracers.detached.append)
    return tracers


def test_stretches_come_ever_more_rarely_and_together_stand_for_all_the_time(tracers):
    traces = [each for each in (tracers.look(RECORDED) for _ in range(200)) if each]
    assert [each.start - 1000 for each in traces] == [0, 2, 6, 12, 22, 38, 62, 102, 162, 222, 282, 342]
    assert [each.since for each in traces] == [1000, *(each.end for each in traces[:-1])]
    assert not tracers.tracing.is_under_way


def test_stretches_come_often_again_once_the_job_has_got_going(tracers):
    job = WatchedJob(is_whole_job=True).watch(Second(util_pct=0))
    job.profile.tracing = tracers.tracing
    for _ in range(55):
        tracers.look(RECORDED)
    job.watch(Second(util_pct=95))
    traces = [each for each in (tracers.look(RECORDED) for _ in range(7)) if each]
    assert [each.start - 1110 for each in traces] == [0, 2, 6, 12]


def test_only_two_of_a_jobs_processes_are_traced_at_once(tracers):
    assert (len(tracers.look(*[RECORDED] * 8).sums), tracers.asked) == (2, [0, 1])


def test_a_stretch_can_be_stopped_early(tracers):
    tracers.tracing.start([5, 6], 2)
    tracers.tracing.stop()
    assert (tracers.tracing.is_under_way, tracers.stopped) == (True, [5, 6])


@pytest.mark.parametrize(("problem", "times"), [(NO_ANSWER, 2), (PROFILER, 12)])
def test_a_tracer_that_gave_no_answer_is_left_alone_for_a_while(tracers, problem, times):
    for _ in range(12):
        tracers.look([problem])
    assert len(tracers.asked) == times


@pytest.mark.parametrize(
    ("replies", "has_traced", "problem"),
    [
        pytest.param([[NO_TRACER]], False, NO_TRACER, id="no tracer"),
        pytest.param([[ProblemRecord("starting", "")], [CUT_SHORT]], False, None, id="bad moments"),
        pytest.param([[*RECORDED, DroppedRecord(1)]], False, None, id="some were dropped"),
        pytest.param([RECORDED[:-1]], False, None, id="killed while it sent"),
        pytest.param([[NO_TRACER], RECORDED], True, None, id="a later one works"),
        pytest.param([RECORDED, [PROFILER]], True, PROFILER, id="its profiler has started"),
    ],
)
def test_only_a_lasting_problem_is_kept(tracers, replies, has_traced, problem):
    for reply in replies:
        tracers.look(reply)
    assert (tracers.tracing.has_traced, tracers.tracing.problem) == (has_traced, problem)


def test_a_process_that_has_ended_is_not_said_to_lack_a_tracer(tracers):
    tracers.look([NO_TRACER], still_runs=False)
    assert tracers.tracing.problem is None


@pytest.mark.parametrize(
    ("start", "correlation", "kernels"),
    [(RECORDED[0].time, 0, 1), (RECORDED[-1].time - 1, 99, 2), (RECORDED[-1].time + 1, 99, 1)],
    ids=["queued before", "of a call that had not returned", "queued after"],
)
def test_work_from_outside_the_stretch_is_left_out(tracers, start, correlation, kernels):
    [sums] = tracers.look([*RECORDED, KernelRecord(start, start + 9, correlation, 0)]).sums
    assert sums.by_measure[measures.kernels].pieces == kernels


def launches(kernel_us=2, python_us=10, also=lambda program: None):
    def step(program):
        for _ in range(50):
            program.kernel(MATMUL, kernel_us)
            program.python(python_us)
        also(program)

    return records_of(step)


@pytest.mark.parametrize(
    ("records", "is_one_process", "detaches"),
    [
        pytest.param(launches(), True, True, id="launch-bound"),
        pytest.param(launches(), False, False, id="a rank"),
        pytest.param(launches(kernel_us=50), True, False, id="GPU-bound"),
        pytest.param(launches(python_us=500), True, False, id="few calls"),
        pytest.param(launches(also=lambda program: program.kernel("ncclDevKernel", 2)), True, False, id="NCCL"),
        pytest.param(launches(also=lambda program: program.call("cuGraphLaunch", 2, at(1))), True, False, id="a graph"),
    ],
)
def test_cupti_is_detached_only_from_a_plain_job_that_it_would_slow(tracers, records, is_one_process, detaches):
    tracers.look(records, is_one_process=is_one_process)
    assert tracers.detached == [0] * detaches


def test_the_notes_say_what_the_tracer_could_not_do(tracers):
    job = WatchedJob(is_whole_job=True).watch(*[Second(step, ((at(1), 1),))] * 2)
    job.profile.tracing = tracers.tracing
    notes = []
    for reply in ([PROFILER], RECORDED, [StartRecord(1, reads_frames=False), *RECORDED[1:]], [PROFILER]):
        tracers.now += 100
        tracers.look(reply)
        notes.append(" ".join(job.profile.answer().notes))
    assert "were not traced: it runs a profiler" in notes[0]
    assert notes[1] == ""
    assert "Its kernels have no lines" in notes[2]
    assert "were only partly traced" in notes[3]
