"""`gputop run --kernels`, with the real tracer on a simulated CUPTI."""

import json
import os
import random
import re
import shutil
import subprocess
import sys

import pytest

from gputop import injected
from gputop.cuda import cupti
from gputop.cuda.trace import summary, table
from gputop.cuda.trace.client import KernelListener
from gputop.cuda.trace.tracer import build
from gputop.errors import GputopError
from gputop.text.printer import render
from tests.conftest import GPUTOP
from tests.support.toolkits import each_toolkit, includes

if sys.platform != "linux" or not shutil.which("cc"):
    pytest.skip("needs Linux and a C compiler", allow_module_level=True)
from tests.rig import fake_cupti

WAIT_UNTIL_SENT = """
import os, time
while job.cupti.fake_in_use() & 4:
    time.sleep(0.01)
time.sleep(0.3)
"""


def job(code):
    return [sys.executable, "-S", "-Wignore::DeprecationWarning", "-c", fake_cupti.JOB + code]


@pytest.fixture
def trace(libraries, tracer):
    def run(*codes, driver_busy_s=0, **variables):
        listener = KernelListener()
        env = {
            "LD_LIBRARY_PATH": str(libraries),
            "CUDA_INJECTION64_PATH": str(tracer),
            "GPUTOP_TRACE_CUPTI": str(libraries / "libcupti.so.13"),
            "GPUTOP_TRACE_KERNELS": listener.address,
        }
        for code in codes:
            done = subprocess.run(job(code), env=env | variables, capture_output=True, timeout=60)
            assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
        return summary.summarize(listener.finish(), driver_busy_s)

    return run


@pytest.fixture
def gputop_run(machine, libraries, tracer, tmp_path):
    def run(command, *flags, **variables):
        rig = machine()
        env = {
            "LD_LIBRARY_PATH": f"{libraries}:{rig.lib}",
            "GPUTOP_CUPTI": str(libraries / "libcupti.so.13"),
            "XDG_CACHE_HOME": str(libraries),
            "TMPDIR": str(tmp_path),
        }
        return rig.run([*GPUTOP, "run", "--kernels", *flags, "--", *command], env=env | variables)

    return run


@each_toolkit("include/cupti_activity.h", "include/cuda.h", "include/crt/host_defines.h")
def test_the_tracer_declares_what_cupti_does(toolkit):
    compile_ = ["cc", "-xc", "-", *includes(toolkit)]
    declared = subprocess.run([*compile_, "-E"], input="#include <cupti_activity.h>", capture_output=True, text=True)
    timed = {"start": "start", "end": "end", "correlation": "correlationId", "device": "deviceId"}
    kernel = timed | {"registers": "registersPerThread", "stream": "streamId", "grid[0]": "gridX", "grid[2]": "gridZ"}
    kernel |= {"block[0]": "blockX", "block[2]": "blockZ", "name": "name"}
    kernel |= {"static_shared": "staticSharedMemory", "dynamic_shared": "dynamicSharedMemory"}
    copy = timed | {"direction": "copyKind", "bytes": "bytes", "source_memory": "srcKind", "target_memory": "dstKind"}
    call = {"site": "callbackSite", "function": "functionName", "correlation": "correlationId"}
    constants = {
        "KIND_COPY": "CUPTI_ACTIVITY_KIND_MEMCPY",
        "KIND_PEER_COPY": "CUPTI_ACTIVITY_KIND_MEMCPY2",
        "KIND_FILL": "CUPTI_ACTIVITY_KIND_MEMSET",
        "KIND_KERNEL": "CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL",
        "FLUSH_ALL": "CUPTI_ACTIVITY_FLAG_FLUSH_FORCED",
        "PAGEABLE_MEMORY": "CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE",
        "DRIVER_CALLS": "CUPTI_CB_DOMAIN_DRIVER_API",
        "CALL_ENTERS": "CUPTI_API_ENTER",
        "ALREADY_SUBSCRIBED": "CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED",
        "ATTRIBUTE_SM_COUNT": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
        "ATTRIBUTE_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "ATTRIBUTE_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        "1": "CUPTI_ACTIVITY_MEMCPY_KIND_HTOD",
        "2": "CUPTI_ACTIVITY_MEMCPY_KIND_DTOH",
        "8": "CUPTI_ACTIVITY_MEMCPY_KIND_DTOD",
        "10": "CUPTI_ACTIVITY_MEMCPY_KIND_PTOP",
    }
    facts = [f"{ours} == (int){theirs}" for ours, theirs in constants.items()]
    facts.append("(CUPTI_API_VERSION >= CUPTI_12_0) == (CUDA_VERSION >= 12000)")
    for ours, pattern, fields in (
        ("KernelActivity", r"ActivityKernel(?:[4-9]|\d\d)", kernel),
        ("CopyActivity", r"ActivityMemcpy[3-9]", copy),
        ("CopyActivity", r"ActivityMemset\d", timed),
        ("PeerCopyActivity", r"ActivityMemcpyPtoP\d", copy),
        ("DriverCall", "CallbackData", call),
    ):
        versions = re.findall(rf"}} (CUpti_{pattern});", declared.stdout)
        assert versions
        for theirs in versions:
            for a, b in fields.items():
                facts.append(f"offsetof({ours}, {a}) == offsetof({theirs}, {b})")
                facts.append(f"sizeof((({ours} *)0)->{a}) == sizeof((({theirs} *)0)->{b})")
    source = f'#include "{injected.FOLDER}/cupti_abi.h"\n#include <cupti_activity.h>\n#include <cupti_version.h>\n'
    source += "".join(f'_Static_assert({fact}, "{fact}");\n' for fact in facts)
    strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    done = subprocess.run([*compile_, *strict], input=source, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_the_tracer_compiles_without_a_warning(compiler):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    strict = [compiler, "-std=gnu11", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    done = subprocess.run([*strict, *injected.FOLDER.glob("*.c")], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_small_grid_in_a_child_process_from_end_to_end(gputop_run, tmp_path):
    child = job("""
job.kernel(b"_ZN3npp4corrIfEEvPT_", us=1430, count=100, every=1450, grid=20, static=2048, dynamic=1024)
job.kernel(b"sum", at=1430, us=20, count=100, every=1450)
""")
    done = gputop_run(["sh", "-c", '"$@"; echo out; exit 3', "sh", *child], "--report", str(tmp_path / "report.json"))
    assert (done.rc, done.stdout) == (3, b"out\n")
    text = " ".join(done.stderr.decode().split())
    assert "99% 100 20 256 5,120 32 3 KiB 1 100% warps 15% / 1.9% corr" in text
    assert "corr (99% of kernel time) is too small for this GPU: a grid of 20 blocks" in text
    found = json.loads((tmp_path / "report.json").read_text())["trace"]
    assert (found["launches"], found["finding"]["code"], found["overlap"]["code"]) == (200, "too_small", "serial")
    assert (found["kernels"][0]["time_s"], found["notes"]) == (0.143, [])
    assert os.listdir(tmp_path) == ["report.json"]


@pytest.mark.parametrize(
    ("starts", "code", "overlapped_pct", "mean", "peak"),
    [
        ((0, 0, 0, 0), "overlapping", 100, 4, 4),
        ((0, 100, 200, 300), "serial", 0, 1, 1),
        ((0, 75), "overlapping", 14.2857, 1.14, 2),
    ],
)
def test_streams(trace, starts, code, overlapped_pct, mean, peak):
    overlap = trace(f"for i, at in enumerate({starts}): job.kernel(at=at, stream=13 + i, count=9, every=400)").overlap
    assert (overlap.code, overlap.streams, overlap.overlapped_pct) == (code, len(starts), overlapped_pct)
    assert (overlap.mean_kernels, overlap.peak_kernels) == (mean, peak)


def test_the_time_line_equals_a_count_of_each_microsecond(trace):
    draw = random.Random(7)
    kernels, copies = ([(draw.randrange(3000), draw.randint(1, 40)) for _ in range(n)] for n in (150, 50))
    found = trace(f"for at, us in {kernels}: job.kernel(at=at, us=us)\nfor at, us in {copies}: job.copy(at, us, 1, 10)")
    running = [[sum(at <= t < at + us for at, us in spans) for spans in (kernels, copies)] for t in range(3040)]
    assert round(found.overlap.busy_s * 1e6) == sum(k > 0 for k, _ in running)
    assert round(found.overlap.busy_s * found.overlap.overlapped_pct * 1e4) == sum(k > 1 for k, _ in running)
    assert round(found.copy_s * 1e6) == sum(c > 0 for _, c in running)
    assert round(found.copy_hidden_s * 1e6) == sum(k > 0 and c > 0 for k, c in running)
    assert [(copy.direction, copy.count, copy.bytes) for copy in found.copies] == [("to_gpu", 50, 500)]


@pytest.mark.parametrize(
    ("code", "finding"),
    [
        ("job.kernel(count=10)", "fills_gpu"),
        ("job.kernel(count=10, every=1000)", "waiting"),
        ("job.kernel(); job.copy(100, 900, 2, 1 << 20)", "copying"),
        ("job.copy(0, 900, 1, 1 << 20)", "copying"),
        ("job.kernel(b'ncclDevKernel_AllReduce', grid=16)", "waiting"),
        ("job.kernel(grid=28, block=1024)", "too_small"),
        ("job.kernel(grid=28, block=1024, gpu=1)", "fills_gpu"),
        ("job.kernel(dynamic=1 << 20)", "unknown"),
        ("", "no_kernels"),
    ],
)
def test_findings(trace, code, finding):
    found = trace(code)
    assert found.finding.code == finding
    assert found.finding.text in " ".join(" ".join(render(table.document(found), 80)).split())


def test_a_kernel_with_many_grids_is_ranked_by_its_total_and_shown_with_its_main_grid(trace):
    found = trace("""
job.kernel(b"attend", us=100, count=5, grid=3000, step=1)
job.kernel(b"attend", at=500, us=100, count=2, grid=4000, stream=8)
job.kernel(b"lesser", at=700, us=300)
""")
    attend, lesser = found.kernels
    assert (attend.name, attend.launches, attend.streams, attend.grid) == ("attend", 7, 2, (4000, 1, 1))
    assert (attend.time_pct, lesser.time_pct) == pytest.approx((70, 30))
    assert [shape.launches for shape in attend.shapes] == [2, 1, 1, 1, 1, 1]
    assert "attend leads with 70%" in found.finding.text
    assert "70% 7 *4000 256" in " ".join(" ".join(render(table.document(found), 120)).split())


@pytest.mark.parametrize(
    ("main", "others", "finding"),
    [(2640, 10, "work (60% of kernel time) is too small"), (10, 2640, "Most kernel time goes to grids large enough")],
)
def test_a_kernel_is_too_small_by_all_of_its_grids_and_not_by_the_main_one(trace, main, others, finding):
    found = trace(f"job.kernel(us=400, grid={main}); job.kernel(at=400, count=6, grid={others}, step=1)")
    assert found.kernels[0].grid == (main, 1, 1)
    assert found.finding.text.startswith(finding)


def test_processes_are_merged_and_a_fork_counts_nothing_twice(trace):
    forks = "job.kernel(count=5)\nimport os\nif os.fork(): os.wait()"
    found = trace("job.kernel(count=3)", forks)
    assert (found.processes, found.unflushed_processes, [kernel.launches for kernel in found.kernels]) == (2, 0, [8])
    assert found.overlap.code == "serial"
    assert "Several processes used one GPU" in found.notes[0]


@pytest.mark.slow
def test_a_million_launches_and_endless_shapes_take_bounded_room(trace):
    found = trace("""
import resource, time
for burst in range(10):
    job.kernel(at=burst * 300_000, us=2, count=100_000, every=3)
    time.sleep(0.3)
job.kernel(b"shapes", at=3_000_000, us=1, count=100_000, grid=1, step=1)
job.kernel(b"straggler", us=1)
assert int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize() < 96 << 20
""")
    assert (found.launches, round(found.overlap.busy_s, 6)) == (1_100_001, 2.1)
    assert sum(len(kernel.shapes) for kernel in found.kernels) < 20_000
    assert [("too late" in note, "too many shapes" in note) for note in found.notes] == [(True, False), (False, True)]
    assert len(render(table.document(found), 120)) < 30


def test_what_is_lost_is_reported(trace):
    found = trace(f"job.cupti.fake_drop(40); job.kernel(us=0); job.kernel(count=5){WAIT_UNTIL_SENT}os._exit(0)")
    assert (found.launches, found.dropped_records, found.unflushed_processes) == (5, 41, 1)
    assert "did not flush" in found.notes[0]
    assert "41 records" in found.notes[1]


@pytest.mark.parametrize(
    ("code", "variables", "cause"),
    [
        ("", {"FAKE_CUPTI_ERROR": "2"}, "CUPTI_ERROR_INVALID_DEVICE. Set GPUTOP_CUPTI"),
        ("", {"GPUTOP_TRACE_CUPTI": "/nowhere/libcupti.so.13"}, "/nowhere/libcupti.so.13"),
        ("job.cupti.cuptiSubscribe(None, None)", {}, "a profiler of its own"),
    ],
)
def test_a_cupti_that_fails_in_the_job_is_named(trace, code, variables, cause):
    assert cause in trace(code, **variables).notes[0]


def test_work_that_the_driver_saw_and_the_trace_did_not_is_reported(trace):
    a_second = "job.kernel(us=1000, count=1000)"
    assert trace(a_second, driver_busy_s=2).notes == []
    assert "busy for 10 s, but the trace holds 1 s" in trace(a_second, driver_busy_s=10).notes[0]


def test_kernel_names_stay_text(trace):
    found = trace(r"""job.kernel(b'\x1b[2J"a\\\n\xff' + "é".encode()); job.kernel(b"_Z" + b"N1a" * 99_999, us=1)""")
    assert found.kernels[0].name == '\x1b[2J"a\\\n\ufffdé'
    lines = render(table.document(found), 120)
    assert all(line.isprintable() and len(line) < 130 for line in lines)


@pytest.mark.parametrize(
    ("variables", "remedy"),
    [
        ({"GPUTOP_CUPTI": "/nowhere"}, b"point it at a libcupti.so"),
        ({"PATH": "/nowhere", "XDG_CACHE_HOME": ""}, b"install gcc or clang"),
        ({"CUDA_INJECTION64_PATH": "/other.so"}, b"unset CUDA_INJECTION64_PATH"),
    ],
)
def test_what_is_missing_gets_one_line_before_the_job_which_still_runs(gputop_run, variables, remedy):
    done = gputop_run(["/bin/sh", "-c", "echo job >&2; exit 4"], **variables)
    first, second = done.stderr.splitlines()[:2]
    assert (done.rc, remedy in first, second) == (4, True, b"job")


def test_the_cupti_suits_the_driver_and_is_the_jobs_own(tmp_path, monkeypatch):
    files = ["env/lib/python3.12/site-packages/nvidia/cuda_cupti/lib/libcupti.so.12", "env/bin/python"]
    files += ["toolkit/extras/CUPTI/lib64/libcupti.so.12", "toolkit/lib64/libcupti.so.13"]
    for file in files:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch(0o700)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "toolkit"))
    monkeypatch.delenv("GPUTOP_CUPTI", raising=False)
    everywhere = cupti._library_folders
    monkeypatch.setattr(cupti, "_library_folders", lambda job: [f for f in everywhere(job) if str(tmp_path) in f])
    python = str(tmp_path / files[1])
    assert cupti.find_cupti(12, python) == str(tmp_path / files[0])
    assert cupti.find_cupti(13, python) == str(tmp_path / files[3])
    with pytest.raises(GputopError, match=r'pip install "\.\[cupti11\]"'):
        cupti.find_cupti(11, python)

    needed = cupti.Function("cuptiPmSamplingEnable", since="12.6")
    with pytest.raises(GputopError, match=r"is older than CUDA 12\.6"):
        cupti.find_cupti(13, python, needed)
    with pytest.raises(GputopError, match="this is a CUDA 11 driver: upgrade"):
        cupti.find_cupti(11, python, needed)
    (tmp_path / files[2]).write_text(needed.name)
    assert cupti.find_cupti(13, python, needed) == str(tmp_path / files[2])


def test_the_cache_is_private_or_not_used(tracer, tmp_path, monkeypatch):
    assert tracer.parent.stat().st_mode & 0o777 == 0o700
    (tmp_path / "gputop").mkdir()
    (tmp_path / "gputop").chmod(0o777)
    (tmp_path / "gputop" / tracer.name).write_text("someone else's")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert build(tmp_path) == tmp_path / tracer.name


@pytest.mark.parametrize(("variable", "folder"), [("", ".cache/gputop"), ("{home}/elsewhere", "elsewhere/gputop")])
def test_the_cache_is_in_its_usual_place(tracer, tmp_path, monkeypatch, variable, folder):
    cache = tmp_path / folder
    cache.mkdir(mode=0o700, parents=True)
    shutil.copy(tracer, cache)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", variable.format(home=tmp_path))
    assert build(tmp_path) == cache / tracer.name


def test_occupancy_takes_the_local_gpu(libraries):
    words = [*GPUTOP, "occupancy", "--threads", "256", "--registers", "32", "--grid", "20", "--json"]
    done = subprocess.run(words, env=os.environ | {"LD_LIBRARY_PATH": str(libraries)}, capture_output=True)
    answer = json.loads(done.stdout)
    assert (answer["arch"], answer["grid"]["sms"]) == ("sm_90", 132)
