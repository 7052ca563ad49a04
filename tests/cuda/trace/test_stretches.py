"""The stretches of `gputop run --why`, with the real tracer in real Pythons on a simulated CUPTI."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from gputop import injected
from gputop.cuda.trace import client
from gputop.cuda.trace.client import KernelListener, StretchRequest
from gputop.cuda.trace.records import CallRecord, EndRecord, KernelRecord, ProblemRecord, StackRecord, StartRecord
from gputop.why import tracing
from tests.conftest import GPUTOP

if sys.platform != "linux" or not shutil.which("cc"):
    pytest.skip("needs Linux and a C compiler", allow_module_level=True)
from tests.rig import fake_cupti

VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14"]
OBEYS = """
import ctypes, json, os
print("ready", flush=True)
for line in sys.stdin:
    result = None
    exec(compile(json.loads(line), "/home/jos\\xe9/\\U0001f680/job.py", "exec"))
    print(json.dumps(result), flush=True)
"""


class Job:
    """Runs the code that it is told to, and gives back what that left in `result`."""

    def __init__(self, process):
        self.process = process
        self.pid = process.pid
        self.expected_status = 0
        assert process.stdout.readline() == "ready\n"

    def run(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def stretch(self, code=""):
        request = StretchRequest(self.pid)
        request.wait_until_recording()
        self.result = self.run(code)
        return request.finish()

    @property
    def uses_cupti(self):
        return bool(self.run("result = job.cupti.fake_in_use()"))


@pytest.fixture
def start(libraries, tracer):
    def start(python=sys.executable, flags=(), before="", **variables):
        env = {
            "LD_LIBRARY_PATH": str(libraries),
            "GPUTOP_TRACER": str(tracer),
            "GPUTOP_TRACE_CUPTI": str(libraries / "libcupti.so.13"),
            "GPUTOP_TRACE_STRETCHES": "1",
            "PYTHONPATH": str(injected.FOLDER),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        command = [python, *flags, "-Wignore::DeprecationWarning", "-c", before + fake_cupti.JOB + OBEYS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        jobs.append(Job(stack.enter_context(subprocess.Popen(command, env=env | variables, **pipes))))
        return jobs[-1]

    jobs = []
    with ExitStack() as stack:
        yield start
    assert [job.process.returncode for job in jobs] == [job.expected_status for job in jobs]


def of_kind(kind, records):
    return [record for record in records if isinstance(record, kind)]


def stacks_of_calls(records):
    stacks = {record.id: record.frames for record in of_kind(StackRecord, records)}
    return [stacks[call.stack] for call in of_kind(CallRecord, records)]


def problem_of(records):
    [problem] = of_kind(ProblemRecord, records)
    return problem.code


# Each launch is made on the same line as the look at the true stack.
MANY_KINDS_OF_FRAMES = """
import asyncio, threading
result = []
def true_stack():
    frame, frames = sys._getframe(1), []
    while frame:
        code = frame.f_code
        frames.insert(0, [code.co_filename, frame.f_lineno, getattr(code, "co_qualname", code.co_name)])
        frame = frame.f_back
    return frames
def launch(*_):
    result.append(true_stack()); job.cupti.fake_call(b"cuLaunchKernel", ctypes.c_uint64(1))
class Model:
    def __init__(self):
        launch()
    def __call__(self):
        return list(map(launch, [1]))
    @property
    def größe(self):
        return [launch() for _ in range(1)]
def batches():
    yield launch()
async def serve():
    await asyncio.sleep(0)
    launch()
def recurse(depth):
    return recurse(depth - 1) if depth else launch()
for _ in range(100):  # often enough for the interpreter to specialize
    Model()()
    Model().größe
    next(batches())
asyncio.run(serve())
recurse(150)
thread = threading.Thread(target=launch)
thread.start()
thread.join()
"""


@pytest.fixture(params=VERSIONS)
def python(request):
    is_ours = request.param == "{}.{}".format(*sys.version_info)
    python = Path(sys.executable) if is_ours else Path(sys.prefix, "pythons", request.param, "bin", "python3")
    if not python.exists():
        pytest.skip("needs .ci/install-pythons")
    return python


def test_the_frames_are_the_true_ones_on_each_python(start, python):
    job = start(python)
    records = job.stretch(MANY_KINDS_OF_FRAMES)
    assert of_kind(StartRecord, records)[0].reads_frames
    # A frame without a line is the interpreter's own, which Python doesn't show either.
    seen = [[list(frame) for frame in stack if frame[1] > 0] for stack in stacks_of_calls(records)]
    assert len(seen) == 503
    assert seen == job.result


@pytest.mark.parametrize("wrong_field", range(6))
def test_a_wrong_layout_fails_the_proof_and_the_job_runs_without_lines(start, tmp_path, wrong_field):
    source = (injected.FOLDER / "gputop_startup.py").read_text()
    spoil = f"    offsets = [offset + 8 * (i == {wrong_field}) for i, offset in enumerate(offsets)]\n    layout = ("
    shutil.copy(injected.FOLDER / "sitecustomize.py", tmp_path)
    (tmp_path / "gputop_startup.py").write_text(source.replace("    layout = (", spoil))
    job = start(PYTHONPATH=str(tmp_path))
    records = job.stretch("job.call(); job.kernel()")
    if of_kind(StartRecord, records)[0].reads_frames:  # a wrong owner passes only where it changes nothing
        assert (wrong_field, stacks_of_calls(records)[0][-1][2].rpartition(".")[2]) == (5, "call")
    else:
        assert stacks_of_calls(records) == [[]]
    assert len(of_kind(KernelRecord, records)) == 1


def test_work_is_joined_to_its_call_and_cupti_is_left_alone_between_stretches(start):
    job = start()
    assert not job.uses_cupti
    for _ in range(2):
        job.run("job.call(); job.kernel()")
        records = job.stretch("job.call(at=7, us=3); job.kernel(at=12); job.call(b'cuCtxGetCurrent')")
        [call], [kernel] = of_kind(CallRecord, records), of_kind(KernelRecord, records)
        assert (call.function, call.end - call.start, kernel.start - call.start) == ("cuLaunchKernel", 3000, 5000)
        assert (call.correlation, type(records[-1])) == (kernel.correlation, EndRecord)
        assert not job.uses_cupti


@pytest.mark.parametrize("call_us", [1000, pytest.param(1_500_000, marks=pytest.mark.slow)])
def test_cupti_is_never_switched_off_in_the_middle_of_a_copy(start, call_us):
    """The real one then aborts the job, now and then."""
    job = start()
    request = StretchRequest(job.pid)
    assert request.wait_until_recording() is None
    job.run(f"""import threading, time
ctypes.c_int.in_dll(job.cupti, "fake_call_us").value = {call_us}
def copy():
    while job.cupti.fake_in_use(): job.call(b"cuMemcpyHtoDAsync_v2")
threading.Thread(target=copy).start(); time.sleep(0.05)""")
    assert type(request.finish()[-1]) is EndRecord
    assert (job.run("result = job.cupti.fake_disabled_in_a_call()"), job.uses_cupti) == (0, False)


ATTACHING_THREAD = "result = job.cupti.fake_attaching_thread()"


def test_cupti_is_attached_by_the_thread_that_starts_cuda(start):
    """Attached beside a thread that creates a context or loads a module, the real one can crash a later launch."""
    job = start()
    assert job.run(ATTACHING_THREAD) == job.pid


def test_cupti_is_not_switched_on_while_a_context_is_created(start):
    job = start()
    job.run("creates = ctypes.c_int.in_dll(ctypes.CDLL('libcuda.so.1'), 'fake_creates_a_context'); creates.value = 1")
    request = StretchRequest(job.pid)
    assert job.run("import time; time.sleep(0.3); result = job.cupti.fake_in_use(); creates.value = 0") == 0
    assert (request.wait_until_recording(), job.uses_cupti) == (None, True)
    assert type(request.finish()[-1]) is EndRecord


def test_a_job_of_many_calls_ends_its_stretch_by_itself(start):
    job = start()
    request = StretchRequest(job.pid)
    assert request.wait_until_recording() is None
    job.run("while job.cupti.fake_in_use(): job.call()")
    assert 30_000 < len(request.finish()) < 500_000


@pytest.fixture
def profilers(tmp_path):
    """Each says what of CUPTI was in use as it started."""
    sources = {
        "torch/autograd/profiler.py": "def _prepare_profiler(job): return job.cupti.fake_in_use()",
        "jax/_src/profiler.py": """
def start_trace(job): return job.cupti.fake_in_use()
class PGLEProfiler:
    def __init__(self, job): self.in_use = job.cupti.fake_in_use()
def compile_with_pgle(job): return PGLEProfiler(job).in_use
""",
        "tensorflow/python/profiler/profiler_v2.py": "def starts_another_way(job): return job.cupti.fake_in_use()",
        "cupti.py": "def subscribe(job): return job.cupti.fake_in_use()",
    }
    for name, source in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    return os.pathsep.join([str(injected.FOLDER), str(tmp_path)])


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("torch.autograd.profiler", "_prepare_profiler"),
        ("jax._src.profiler", "start_trace"),
        ("jax._src.profiler", "compile_with_pgle"),
        ("tensorflow.python.profiler.profiler_v2", "starts_another_way"),
        ("cupti", "subscribe"),
    ],
)
def test_a_stretch_has_ended_before_the_jobs_profiler_starts_and_none_follows(start, profilers, module, function):
    job = start(PYTHONPATH=profilers)
    records = job.stretch(f"job.call(); job.kernel(); import {module}; result = {module}.{function}(job)")
    assert (job.result, len(of_kind(KernelRecord, records))) == (0, 1)
    assert problem_of(job.stretch("result = job.cupti.fake_in_use()")) == "profiler"
    assert job.result == 0


# An import hook that asks all the others, and one that hides them behind its own.
OTHER_HOOKS = """
import sys
class Asks:
    def find_spec(self, *what):
        return next(filter(None, (each.find_spec(*what) for each in finders if each is not self)), None)
class Hides:
    def __init__(self, finder):
        self.find_spec = finder.find_spec
sys.meta_path.insert(1, Asks())
finders = list(sys.meta_path)
"""


@pytest.mark.parametrize("hooks", ["", OTHER_HOOKS, OTHER_HOOKS + "sys.meta_path[:] = map(Hides, finders)\n"])
def test_importing_a_profiler_is_not_starting_it_and_leaves_the_module_as_it_was(start, profilers, hooks):
    job = start(PYTHONPATH=profilers, before=hooks + "import torch.autograd.profiler as p, jax._src.profiler, pickle\n")
    assert len(of_kind(CallRecord, job.stretch("job.call()"))) == 1
    copies = "pickle.loads(pickle.dumps([p.__spec__.loader, p.__loader__, p._prepare_profiler]))"
    job.stretch(f"*loaders, prepare = {copies}; result = [type(each).__name__ for each in loaders] + [prepare(job)]")
    assert job.result == ["SourceFileLoader", "SourceFileLoader", 0]


def test_a_profiler_that_is_started_from_outside_gets_cupti_from_its_import_on(start, profilers):
    job = start(PYTHONPATH=profilers)
    job.run("os.environ['KINETO_USE_DAEMON'] = '1'; import torch.autograd.profiler")
    assert problem_of(job.stretch()) == "profiler"


@pytest.mark.parametrize("version", ["2.7", "3.6"])
def test_an_old_python_prints_nothing_and_runs_its_own_sitecustomize(tracer, tmp_path, version):
    pythons = sorted(
        Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv").glob(f"versions/{version}.*/bin/python")
    )
    if not pythons:
        pytest.skip("needs that Python in pyenv")
    (tmp_path / "sitecustomize.py").write_text("print('its own')")
    env = {"PYTHONPATH": f"{injected.FOLDER}:{tmp_path}", "GPUTOP_TRACER": str(tracer)}
    code = "import sys; print(any('gputop' in repr(finder) for finder in sys.meta_path))"
    done = subprocess.run([pythons[0], "-B", "-c", code], env=env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"its own\n{version != '2.7'}\n", "")


@pytest.mark.skipif(not importlib.util.find_spec("_testcapi"), reason="needs CPython's test modules")
def test_the_end_of_a_subinterpreter_is_not_that_of_the_job(start):
    job = start()
    job.run("import _testcapi; _testcapi.run_in_subinterp('pass')")
    assert len(of_kind(CallRecord, job.stretch("job.call()"))) == 1


def test_the_trace_of_kernels_goes_on_beside_stretches_and_stands_aside_too(start, profilers):
    listener = KernelListener()
    job = start(PYTHONPATH=profilers, GPUTOP_TRACE_KERNELS=listener.address)
    assert len(of_kind(KernelRecord, job.stretch("job.call(); job.kernel()"))) == 1
    assert job.run("job.kernel(at=500); import cupti; result = cupti.subscribe(job)") == 0
    job.process.communicate()
    totals = listener.finish()
    assert (totals.launches, [problem.code for problem in totals.problems]) == (2, ["profiler"])


@pytest.mark.parametrize(
    ("how", "code", "in_use"),
    [
        ({"before": "import ctypes; ctypes.CDLL('libcupti.so.13').cuptiSubscribe(None, None)\n"}, "profiler", 1),
        ({"flags": ["-E"]}, "no_tracer", 0),
        ({"FAKE_CUPTI_VERSION": "130000"}, "old_cupti", 0),
        ({"FAKE_CUPTI_VERSION": "18"}, "old_cupti", 0),
        ({"CUDA_INJECTION64_PATH": "/another/tool.so"}, "no_tracer", 0),
    ],
)
def test_a_refusal_says_why_and_touches_nothing(start, how, code, in_use):
    job = start(**how)
    assert problem_of(job.stretch("result = job.cupti.fake_in_use()")) == code
    assert (job.result, bool(job.run(ATTACHING_THREAD))) == (in_use, bool(in_use))


def test_a_python_that_would_not_announce_its_profiler_is_not_traced(start, tracer):
    job = start(flags=["-E"], CUDA_INJECTION64_PATH=str(tracer))
    assert problem_of(job.stretch("result = job.cupti.fake_in_use()")) == "unannounced_profiler"
    assert job.result == 0


@pytest.mark.parametrize("is_inherited", [False, True])
def test_a_job_under_nsight_compute_never_shows_it_the_tracer(start, tracer, is_inherited):
    job = start(NV_NSIGHT_INJECTION_PORT_BASE="49152", **{"CUDA_INJECTION64_PATH": str(tracer)} if is_inherited else {})
    assert problem_of(job.stretch("result = ctypes.CDLL(None).getenv(b'CUDA_INJECTION64_PATH')")) == "no_tracer"
    assert job.result == 0


@pytest.mark.parametrize(
    "call", ["os.execvp(ncu, [ncu])", "os.system(f'true; {ncu} -h')", "subprocess.run(args=[ncu])"]
)
def test_nsight_compute_is_not_shown_the_tracer_by_a_python_that_starts_it(tracer, tmp_path, call):
    (tmp_path / "ncu").write_text('#!/bin/sh\necho "ncu sees:$CUDA_INJECTION64_PATH"')
    (tmp_path / "ncu").chmod(0o700)
    code = f"import os, subprocess; ncu = '{tmp_path}/ncu'; os.system('printenv CUDA_INJECTION64_PATH'); {call}"
    env = os.environ | {"PYTHONPATH": str(injected.FOLDER), "GPUTOP_TRACER": str(tracer)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True) == f"{tracer}\nncu sees:\n"


def waiting_to_detach(job):
    job.stretch()
    client.ask_to_detach(job.pid)
    job.run("import time\nwhile not job.cupti.fake_in_use(): time.sleep(0.001)\ntime.sleep(0.05)")
    return job


SYNCS = "job.call(b'cuStreamSynchronize'); result = [job.cupti.fake_detachments(), job.cupti.fake_in_use()]"


def test_cupti_is_detached_only_once_the_job_has_synced_and_the_main_thread_attaches_it_again(start, python):
    job = waiting_to_detach(start(python))
    assert job.run("job.call(); job.call(b'cuGraphLaunch'); result = job.cupti.fake_detachments()") == 0
    assert job.run(SYNCS) == job.run(SYNCS) == [1, 0]
    request = StretchRequest(job.pid)
    job.run("while not job.cupti.fake_in_use(): time.sleep(0.001)")
    assert request.wait_until_recording() is None
    assert job.run(f"job.call(); {ATTACHING_THREAD}") == job.pid
    assert len(of_kind(CallRecord, request.finish())) == 1


def test_cupti_stays_detached_while_the_main_thread_runs_no_python(start):
    job = waiting_to_detach(start())
    job.run(SYNCS)
    time.sleep(0.1)  # until it waits for its next line
    assert problem_of(job.stretch()) == "detached"
    assert (job.run(ATTACHING_THREAD), len(of_kind(CallRecord, job.stretch("job.call()")))) == (job.pid, 1)


def test_cupti_is_not_detached_from_a_job_that_works_on_another_thread(start):
    job = waiting_to_detach(start())
    job.run("import threading; thread = threading.Thread(target=job.call, args=[b'cuStreamSynchronize'])")
    assert job.run("thread.start(); thread.join(); result = job.cupti.fake_detachments()") == 0


def test_a_profiler_or_the_next_stretch_calls_the_detaching_off(start, profilers):
    job = waiting_to_detach(start(PYTHONPATH=profilers))
    job.stretch(SYNCS)
    assert job.result[0] == 0
    assert waiting_to_detach(job).run(f"import cupti; {SYNCS}") == [0, 0]


@pytest.mark.parametrize("hindrance", ["CUPTI 12.5", "--kernels"])
def test_cupti_is_not_detached_where_that_is_unsafe(start, hindrance):
    listener = KernelListener()
    job = start(**{"FAKE_CUPTI_VERSION": "23"} if "12" in hindrance else {"GPUTOP_TRACE_KERNELS": listener.address})
    job.stretch()
    client.ask_to_detach(job.pid)
    assert job.run(f"import time; time.sleep(0.2); {SYNCS}")[0] == 0
    listener.finish()


def test_a_fork_during_a_stretch_adds_nothing_and_holds_no_socket(start):
    job = start()
    forks = """
if not os.fork():
    job.call()
    sys.exit(sum("socket" in os.path.realpath(f"/proc/self/fd/{fd}") for fd in range(3, 30)))
result = os.wait()[1]
job.call()
"""
    assert len(of_kind(CallRecord, job.stretch(forks))) == 1
    assert job.result == 0


def test_a_job_exits_during_a_stretch_while_a_thread_of_it_launches(start):
    job = start()
    request = StretchRequest(job.pid)
    assert request.wait_until_recording() is None
    job.run("""
import threading
def launch():
    while True:
        job.call()
threading.Thread(target=launch, daemon=True).start()
""")
    job.process.communicate(timeout=20)
    assert isinstance(request.finish()[-1], StartRecord | StackRecord | CallRecord | EndRecord)


def test_a_short_process_sends_its_stretch_before_it_ends(start):
    job = start()
    request = StretchRequest(job.pid)
    request.wait_until_recording()
    job.process.communicate(json.dumps("job.call()"))
    assert [type(record) for record in request.wait()[-2:]] == [CallRecord, EndRecord]


def test_a_reader_that_leaves_ends_its_stretch_and_the_next_is_served(start):
    job = start()
    with socket.socket(socket.AF_UNIX) as reader:
        reader.connect(client.address_of("tracer", job.pid))
        assert b'"start"' in reader.recv(1000)
    assert len(of_kind(CallRecord, job.stretch("job.call()"))) == 1


@pytest.mark.slow
def test_a_job_that_exits_in_a_signal_handler_within_the_tracer_still_ends(start):
    job = start(before="import signal\n")
    request = StretchRequest(job.pid)
    request.wait_until_recording()
    faults = """
libc = ctypes.CDLL(None)
libc.signal(signal.SIGSEGV, libc.exit)
ctypes.c_void_p.in_dll(job.cupti, "fake_wrong_name").value = 8
job.call()
"""
    job.expected_status = signal.SIGSEGV
    try:
        job.process.communicate(json.dumps(faults), timeout=20)
    finally:
        job.process.kill()


def test_a_job_that_is_stopped_while_it_sends_loses_nothing(start):
    job = start()
    with socket.socket(socket.AF_UNIX) as reader:
        reader.connect(client.address_of("tracer", job.pid))
        reader.recv(1000)
        job.run("while job.cupti.fake_in_use(): job.call()")
        for _ in range(3):  # the first only cuts a send short
            for number in (signal.SIGSTOP, signal.SIGCONT):
                time.sleep(0.02)
                job.process.send_signal(number)
        assert reader.makefile("rb").readlines()[-1].startswith(b'["end"')


def test_two_askers_each_get_a_whole_stretch_of_each_rank(start):
    ranks = [start(), start()]
    askers = [tracing.JobTracing(), tracing.JobTracing()]
    askers[0].start([rank.pid for rank in ranks], 0.2)
    askers[1].start([rank.pid for rank in reversed(ranks)], 0.2)
    assert [len(asker.finish(lambda pid: True, is_one_process=False).sums) for asker in reversed(askers)] == [2, 2]


def test_a_stopped_job_holds_up_no_asker_and_one_that_has_ended_leaves_no_problem(start, monkeypatch):
    monkeypatch.setattr(client, "_PATIENCE_S", 0.1)
    job, asker = start(), tracing.JobTracing()
    job.process.send_signal(signal.SIGSTOP)
    os.waitpid(job.pid, os.WUNTRACED)
    try:
        crowd = [StretchRequest(job.pid) for _ in range(20)]  # more than its queue holds
        assert {problem_of(request.wait()) for request in crowd} == {"no_answer"}
    finally:
        job.process.send_signal(signal.SIGCONT)
    job.process.communicate()
    asker.start([job.pid], 1)
    assert (asker.finish(lambda pid: False, is_one_process=True), asker.problem) == (None, None)


def test_a_stretch_that_gputop_slept_through_is_dropped(start, monkeypatch):
    request = StretchRequest(start().pid, seconds=2)
    request.wait_until_recording()
    monkeypatch.setattr(client, "boot_clock", lambda: request.started_at + 60)
    assert problem_of(request.wait()) == "cut_short"


def test_under_kernels_a_stretch_keeps_only_the_work_of_its_own_time(start):
    listener = KernelListener()
    job = start(GPUTOP_TRACE_KERNELS=listener.address)
    job.run("job.call(at=0)")
    records = job.stretch("""
job.kernel(at=10)
job.call(at=200); job.kernel(at=210)
job.call(b"cuCtxGetCurrent", at=400); job.kernel(at=9000)
""")
    [call] = of_kind(CallRecord, records)
    assert len(of_kind(KernelRecord, records)) == 3
    assert [each.correlation for each in of_kind(KernelRecord, tracing._own_records(records))] == [call.correlation]
    job.process.communicate()
    assert listener.finish().launches == 3


def test_cupti_is_given_back_when_gputop_goes_during_a_stretch(start):
    with socket.socket(socket.AF_UNIX) as gputop:
        gputop.bind(f"\0gputop-test-{os.getpid()}")
        gputop.listen()
        job = start(GPUTOP_TRACE_KERNELS=f"gputop-test-{os.getpid()}")
        request = StretchRequest(job.pid)
        request.wait_until_recording()
    job.run("""
import time
while len(os.listdir("/proc/self/task")) > 2:  # until the thread that sends the kernels has ended
    job.kernel()
    time.sleep(0.01)
""")
    request.finish()
    assert not job.uses_cupti


@pytest.mark.slow
def test_a_process_starts_though_a_stopped_gputop_takes_no_more_connections(start):
    address = f"gputop-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX) as gputop, socket.socket(socket.AF_UNIX) as earlier:
        gputop.bind(f"\0{address}")
        gputop.listen(0)
        earlier.connect(f"\0{address}")
        assert not start(GPUTOP_TRACE_KERNELS=address).uses_cupti


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to be two users")
def test_the_job_gives_another_user_nothing(start):
    job = start()
    job.run("os.seteuid(12345)")
    assert problem_of(job.stretch("result = job.cupti.fake_in_use()")) == "no_answer"
    assert job.result == 0


def test_gputop_takes_nothing_from_another_user(start, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 12345)
    listener = KernelListener()
    job = start(GPUTOP_TRACE_KERNELS=listener.address)
    assert problem_of(job.stretch("job.kernel()")) == "another_user"
    job.process.communicate()
    assert listener.finish().processes == 0


RANK = """
import os, time
with open(os.environ["FAKE_NVML_SCENARIO"], "a") as scenario:
    print(f"{sys.argv[1]} proc {os.getpid()} mem=3G sm=90", file=scenario)
print(os.getpid(), flush=True)
def step(now):
    job.call(at=now); job.kernel(at=now + 10, us=5000)
while True:
    step(int(time.monotonic() * 1e6))
    time.sleep(0.005)
"""


@pytest.mark.slow
def test_run_and_a_second_asker_both_see_the_ranks_lines_and_ctrl_c_ends_with_the_report(machine, libraries, tmp_path):
    rig = machine("* util 90", gpus=2)
    (tmp_path / "rank.py").write_text(fake_cupti.JOB + RANK)
    env = rig.env(
        LD_LIBRARY_PATH=f"{libraries}:{rig.lib}",
        GPUTOP_CUPTI=str(libraries / "libcupti.so.13"),
        XDG_CACHE_HOME=str(libraries),
    )
    launch = "import subprocess, sys; [rank.wait() for rank in [subprocess.Popen([*sys.argv[1:], n]) for n in '01']]"
    ranks = [sys.executable, "-c", launch, sys.executable, tmp_path / "rank.py"]
    words = [*GPUTOP, "run", "--why", "--kernels", "--report", tmp_path / "report.json", "--", *ranks]
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, start_new_session=True) as run:
        try:
            pid, _ = (run.stdout.readline().strip() for _ in range(2))
            asked = subprocess.check_output([*GPUTOP, "why", pid, "--json", "--seconds", "8"], env=env)
        finally:
            os.killpg(run.pid, signal.SIGINT)
    report = json.loads((tmp_path / "report.json").read_text())
    for answer in (json.loads(asked)["jobs"][0], report["why"]):
        assert (answer["traced_s"] >= 2, answer["gpu_lines"][0]["share_pct"] > 99) == (True, True)
        assert not any("traced" in note for note in answer["notes"])
    assert (run.returncode, report["trace"]["processes"]) == (-signal.SIGINT, 2)
