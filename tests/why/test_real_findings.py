"""The findings for the jobs of known.py, and the tracer's harmlessness, on a real GPU 0 that nobody else uses.

All of it takes a quarter of an hour and 16 cores, and only the jobs of the selected tests are started. Select with
`-k`: `harm`, `crash`, `table` (eleven common mistakes), `guides` (the others), `healthy`, `faster` (`eleven` for only
those), or a job's name.

If FINDINGS_FOLDER names a folder, each job's reports and its recording are kept there, and its fixture in `fixtures`.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest

from tests.conftest import GPUTOP, ROOT
from tests.gpu_jobs.known import JOBS, planted_lines
from tests.gpu_jobs.waiting import Job

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
RECORDINGS = [sys.executable, "-m", "tests.why.recordings"]
COMMON = list(JOBS)[:11]
MISTAKEN = [name for name, job in JOBS.items() if job.code]
# Their steps are slow, or their cause comes from the host, which takes several ticks to tell.
TAKING_LONGER = ("cudnn_shapes", "jax_shapes", "recompiles", "simulators", "oversubscribed", "no_workers")
BESIDE_THE_TRACER = (
    *("profiler_after_stretch", "profiler_during_stretch", "stretch_during_profiler", "jax_profiler_during_stretch"),
    *("profiler_after_detaching", "graphs_after_detaching"),
    *("forks", "graphs", "compiled", "ranks", "exit_during_stretch"),
)
WATCHED_S, WATCHED_LONGER_S, TIMED_S = 7, 11, 2.5
FIRST_STEP_S, LAST_STEP_S, REPORT_S = 40, 6, 20


class Jobs:
    """Starts the jobs at once, since their imports take longer than they run."""

    def __init__(self, folder, records, say, cleanup):
        self.folder, self.say = folder, say
        self._records, self._cleanup = records, cleanup
        self.started = {}

    def start(self, name, how, file=None):
        """`how` is traced, plain or mended."""
        prefix = []
        if how == "traced":
            gputop = [*RECORDINGS, "record", self._recording_of(name)] if self._records and not file else GPUTOP
            prefix = [*gputop, "run", "--why", "--report", self.folder / f"{name}.json", "--"]
        with open(self.folder / f"{name}.{how}.txt", "w") as stderr:
            job = Job(name, *["--mended"] * (how == "mended"), file=file, prefix=prefix, stderr=stderr)
        self._cleanup.callback(job.kill)
        self.started[name, how] = job

    def printed(self, name, how):
        return (self.folder / f"{name}.{how}.txt").read_text()

    def wait_until_ready(self):
        """Imports would take cores from a job that is measured."""
        for job in self.started.values():
            with suppress(AssertionError):  # its own test will fail
                job.wait_until_ready()

    def _recording_of(self, name):
        return self.folder / f"{name}.recording.json.xz"

    def make_fixture(self, name):
        """In the background, while the next job has the GPU."""
        if self._records and self._recording_of(name).exists():
            (self.folder / "fixtures").mkdir(exist_ok=True)
            steps = json.dumps(self.started[name, "traced"].step_times)
            (self.folder / f"{name}.steps.json").write_text(steps)
            files = [self._recording_of(name), self.folder / f"{name}.steps.json", self.folder / "fixtures"]
            self._cleanup.enter_context(subprocess.Popen([*RECORDINGS, "finish", *files], cwd=ROOT))


def selected(request, test):
    return [item.callspec.params["name"] for item in request.session.items if getattr(item, "function", None) is test]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    kept_in = os.environ.get("FINDINGS_FOLDER")
    folder = Path(kept_in or tmp_path_factory.mktemp("findings")).resolve()
    folder.mkdir(parents=True, exist_ok=True)

    def say(line):
        with request.config.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
            print(f"\n{line}", end=" ", flush=True)

    with ExitStack() as cleanup:
        jobs = Jobs(folder, bool(kept_in), say, cleanup)
        for name in selected(request, test_the_tracer_does_no_harm):
            jobs.start(name, "plain", "beside_the_tracer.py")
            jobs.start(name, "traced", "beside_the_tracer.py")
        for name in selected(request, test_the_first_finding):
            jobs.start(name, "traced")
        for name in selected(request, test_the_advice_makes_it_faster):
            jobs.start(name, "mended")
            if (name, "traced") not in jobs.started:
                jobs.start(name, "plain")
        yield jobs


# --- The job comes first


@pytest.fixture(scope="module")
def beside_the_tracer(jobs):
    """They all run at once, and while the other jobs still import."""
    running = [job for (name, _), job in jobs.started.items() if name in BESIDE_THE_TRACER]
    for job in running:
        job.let_go()
    yield
    for job in running:
        job.kill()


@pytest.mark.usefixtures("beside_the_tracer")
@pytest.mark.parametrize("name", BESIDE_THE_TRACER)
def test_the_tracer_does_no_harm(jobs, name):
    def result_of(how):
        job = jobs.started[name, how]
        job.wait_until_ready()
        assert job.wait(70) == 0, jobs.printed(name, how)
        return json.loads(job.printed[-1])

    plain, traced = result_of("plain"), result_of("traced")
    outcomes = [each["refusal"] or each["records"] for each in traced["stretches"]]
    jobs.say(f"{name}: {'the same' if plain['exact'] == traced['exact'] else 'NOT THE SAME'}, stretches {outcomes}")
    assert traced["exact"] == plain["exact"]
    assert plain["stretches"] == []
    if name == "stretch_during_profiler":
        assert outcomes == ["profiler", "profiler"]
    elif name == "exit_during_stretch":
        assert outcomes == [None]
    else:
        assert any(isinstance(records, int) and records > 20 for records in outcomes)


@needs_torch
def test_thousands_of_stretches_crash_no_job_and_lose_no_kernel():
    job = [sys.executable, ROOT / "tests/gpu_jobs/on_and_off.py", "35"]
    done = subprocess.run([*GPUTOP, "run", "--why", "--", *job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    *trials, statuses = map(json.loads, done.stdout.splitlines())
    stretches, kernels = sum(each["stretches"] for each in trials), {each["kernels"] for each in trials}
    print(f"{stretches} stretches in {len(trials)} processes, and then {kernels} kernels a step")
    assert (set(statuses), len(kernels), stretches > 1000) == ({0}, 1, True), (statuses, done.stderr[:2000])


def test_a_stretch_crashes_no_job_that_is_loading_modules():
    job = [sys.executable, ROOT / "tests/gpu_jobs/loading_modules.py", "20"]
    done = subprocess.run([*GPUTOP, "run", "--why", "--", *job], capture_output=True, text=True)
    statuses = json.loads(done.stdout)
    print(f"{len(statuses)} processes")
    assert (set(statuses), len(statuses) > 20) == ({0}, True), done.stderr[:4000]


@pytest.mark.skipif(not shutil.which("ncu"), reason="needs Nsight Compute")
def test_the_tracer_does_nsight_compute_no_harm():
    code = "import torch; print(torch.ones(9, device='cuda').sum())"
    ncu = ["ncu", "--clock-control", "none", "--metrics", "gpu__time_duration.sum", sys.executable, "-c", code]
    alone = subprocess.run(ncu, capture_output=True, text=True)
    done = subprocess.run([*GPUTOP, "run", "--why", "--", *ncu], capture_output=True, text=True)
    assert (done.returncode, alone.stdout.count("gpu__time_duration") > 0) == (0, True), done.stderr + done.stdout
    assert done.stdout.count("gpu__time_duration") == alone.stdout.count("gpu__time_duration"), done.stdout


# --- The findings


def watch(job, seconds):
    """Returns as soon as it has left the GPU, while gputop still sums up."""
    job.let_go()
    job.wait_for_steps(1, FIRST_STEP_S)
    process = psutil.Process(job.own_pids[0])
    family = [process, *process.children(recursive=True)]
    time.sleep(max(job.step_times[0] + seconds - time.monotonic(), 0))
    job.ask_to_end()
    with suppress(psutil.TimeoutExpired):
        process.wait(LAST_STEP_S)
    for each in family:
        with suppress(psutil.NoSuchProcess):
            each.kill()


def answer_of(jobs, name):
    """None if there is none."""
    job = jobs.started[name, "traced"]
    try:
        job.wait(REPORT_S)
        answer = json.loads((jobs.folder / f"{name}.json").read_text())["why"]
        verdict, found = answer["verdict"], [(f["code"], f["cost_pct"], f["line"]) for f in answer["findings"]]
    except (subprocess.TimeoutExpired, OSError, LookupError, TypeError) as error:
        jobs.say(f"{name}: no answer, {error!r}")
        return None
    jobs.say(
        f"{name}: {job.steps_per_s() or 0:.2f} steps a second; wanted {JOBS[name].code} {planted_lines(name)}, "
        f"found {found}; {verdict['code']}, {verdict['cause']}; traced {answer['traced_s']} s; {answer['notes']}"
    )
    jobs.make_fixture(name)
    return answer


@pytest.fixture(scope="module")
def answers(request, jobs):
    """Each job's report is read once the next job has been let go."""
    names, answers = selected(request, test_the_first_finding), {}
    jobs.wait_until_ready()
    for earlier, name in zip([None, *names], [*names, None], strict=True):
        if name:
            jobs.started[name, "traced"].let_go()
        if earlier:
            answers[earlier] = answer_of(jobs, earlier)
        if name:
            try:
                watch(jobs.started[name, "traced"], WATCHED_LONGER_S if name in TAKING_LONGER else WATCHED_S)
            except (AssertionError, psutil.NoSuchProcess) as error:
                jobs.say(f"{name}: {error}")
                jobs.started[name, "traced"].kill()
    return answers


def group_of(name):
    return "table" if name in COMMON else "guides" if name in MISTAKEN else "none"


@pytest.mark.parametrize("name", JOBS, ids=lambda name: f"{group_of(name)}-{name}")
def test_the_first_finding(jobs, answers, name):
    answer, known = answers[name], JOBS[name]
    assert answer, jobs.printed(name, "traced")
    assert answer["traced_s"], answer["notes"]
    assert [finding["code"] for finding in answer["findings"][:1]] == ([known.code] if known.code else [])
    if known.planted:
        assert answer["findings"][0]["line"] in planted_lines(name)


# --- The advice


def plain_steps_per_s(job, warm_up_steps):
    with job.running(FIRST_STEP_S):
        job.wait_for_steps(warm_up_steps, FIRST_STEP_S)
        since = job.step_times[warm_up_steps - 1]
        time.sleep(TIMED_S)
        job.wait_for_steps(warm_up_steps + 1, FIRST_STEP_S)
        return job.steps_per_s(since)


@pytest.mark.parametrize("name", MISTAKEN, ids=lambda name: f"{'eleven' if name in COMMON else 'other'}-{name}")
def test_the_advice_makes_it_faster(jobs, name):
    """To save time, a job that has run under gputop is not timed again."""
    jobs.wait_until_ready()
    traced = jobs.started.get((name, "traced"))
    if traced and traced.steps > 1:
        slow = max(traced.steps_per_s(), traced.steps_per_s(traced.step_times[1]) or 0)
    else:
        slow = plain_steps_per_s(jobs.started[name, "plain"], warm_up_steps=1 if name in TAKING_LONGER else 3)
    mended = plain_steps_per_s(jobs.started[name, "mended"], warm_up_steps=3)
    jobs.say(f"{name}: {slow:.2f} steps a second {'under gputop' if traced else 'plainly'}, and {mended:.2f} mended")
    assert mended > 1.05 * slow
