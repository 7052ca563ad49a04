"""The stretches of `gputop run --why`, with the real tracer in real Pythons on a simulated CUPTI."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from gputop import injected
from gputop.cuda.trace import client
from gputop.cuda.trace.client import KernelListener, StretchRequest
from gputop.cuda.trace.records import CallRecord, EndRecord, KernelRecord, ProblemRecord, StackRecord, StartRecord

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
            "CUDA_INJECTION64_PATH": str(tracer),
            "GPUTOP_TRACER": str(tracer),
            "GPUTOP_TRACE_CUPTI": str(libraries / "libcupti.so.13"),
            "GPUTOP_TRACE_STRETCHES": "1",
            "PYTHONPATH": str(injected.FOLDER),
            "PYTHONDONTWRITEBYTECODE": "1",
        }
        command = [python, *flags, "-Wignore::DeprecationWarning", "-c", before + fake_cupti.JOB + OBEYS]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(stack.enter_context(subprocess.Popen(command, env=env | variables, **pipes)))
        return Job(processes[-1])

    processes = []
    with ExitStack() as stack:
        yield start
    assert [process.returncode for process in processes] == [0] * len(processes)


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


@pytest.mark.parametrize("version", VERSIONS)
def test_the_frames_are_the_true_ones_on_each_python(start, version):
    is_ours = version == "{}.{}".format(*sys.version_info)
    python = Path(sys.executable) if is_ours else Path(sys.prefix, "pythons", version, "bin", "python3")
    if not python.exists():
        pytest.skip("needs .ci/install-pythons")
    job = start(python)
    records = job.stretch(MANY_KINDS_OF_FRAMES)
    assert of_kind(StartRecord, records)[0].reads_frames
    # A frame without a line is the interpreter's own, which Python doesn't show either.
    seen = [[list(frame) for frame in stack if frame[1] > 0] for stack in stacks_of_calls(records)]
    assert len(seen) == 503
    assert seen == job.result


@pytest.mark.parametrize("wrong_field", range(6))
def test_a_wrong_layout_fails_the_proof_and_the_job_runs_without_lines(start, tmp_path, wrong_field):
    source = (injected.FOLDER / "sitecustomize.py").read_text()
    spoil = f"    offsets = [offset + 8 * (i == {wrong_field}) for i, offset in enumerate(offsets)]\n    layout = ("
    (tmp_path / "sitecustomize.py").write_text(source.replace("    layout = (", spoil))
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
        "jax/_src/profiler.py": "def start_trace(job): return job.cupti.fake_in_use()\ndef start_server(): pass",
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


def test_importing_pytorchs_profiler_is_not_starting_it(start, profilers):
    job = start(PYTHONPATH=profilers, before="import torch.autograd.profiler\n")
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
        ({"KINETO_USE_DAEMON": "1"}, "profiler", 0),
        ({"flags": ["-E"]}, "unannounced_profiler", 0),
        ({"FAKE_CUPTI_VERSION": "18"}, "old_cupti", 0),
        ({"GPUTOP_TRACE_STRETCHES": "", "CUDA_INJECTION64_PATH": "/nowhere"}, "no_tracer", 0),
    ],
)
def test_a_refusal_says_why_and_touches_nothing(start, how, code, in_use):
    job = start(**how)
    assert problem_of(job.stretch("result = job.cupti.fake_in_use()")) == code
    assert job.result == in_use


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


def test_a_reader_that_leaves_ends_its_stretch_and_the_next_is_served(start):
    job = start()
    with socket.socket(socket.AF_UNIX) as reader:
        reader.connect(client._address_of(job.pid))
        assert b'"start"' in reader.recv(1000)
    assert len(of_kind(CallRecord, job.stretch("job.call()"))) == 1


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
