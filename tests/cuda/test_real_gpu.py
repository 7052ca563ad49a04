"""Occupancy and the kernel trace against a real GPU, its driver, NPP and PyTorch's profiler."""

import ctypes
import json
import subprocess
import sys
from collections import Counter
from ctypes import byref, c_int, c_size_t, c_void_p
from importlib.util import find_spec
from itertools import product

import pytest

from gputop.cuda.driver import Driver
from gputop.cuda.occupancy.architectures import parse_arch
from gputop.cuda.occupancy.calculator import Block, CannotLaunch, occupancy
from gputop.cuda.occupancy.reader import read_kernels
from tests.conftest import GPUTOP, ROOT
from tests.gpu_jobs.npp_match import load_npp

pytestmark = pytest.mark.gpu
JOBS = ROOT / "tests" / "gpu_jobs"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="--kernels works on Linux only")


def sweep_ptx():
    """Kernels that keep a given number of values alive, with static shared memory and barriers of their own."""
    text = ".version 6.0\n.target sm_60\n.address_size 64\n"
    extras = [(0, 0), (2048, 1), (20_000, 1), (0, 3), (100, 16)]
    for number, live in enumerate([1, 12, 20, 28, 36, 44, 52, 60, 70, 84, 100, 120, 140, 164, 200, 240]):
        shared, barriers = extras[number % len(extras)]
        text += f".visible .entry k{number}(.param .u64 p) .maxnreg 255 {{ .reg .b32 r<{live}>; .reg .b64 q;\n"
        text += "ld.param.u64 q, [p];\n"
        text += "".join(f"ld.volatile.global.u32 r{i}, [q+{4 * i}];\n" for i in range(live))
        if shared:
            text += f".shared .align 4 .b8 s[{shared}]; st.volatile.shared.u32 [s], r0;\n"
        if barriers:
            text += f"bar.sync {barriers - 1};\n"
        text += "".join(f"st.volatile.global.u32 [q+{4 * i}], r{i};\n" for i in range(live)) + "ret; }\n"
    return text.encode() + b"\0"


def test_occupancy_equals_the_drivers():
    driver = Driver()
    ptx = sweep_ptx()
    device = driver.devices()[0]
    arch = parse_arch("{}.{}".format(*device.capability))
    driver.call("cuCtxSetCurrent", c_void_p(driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device.handle)))
    link, image, size = c_void_p(), c_void_p(), c_size_t()
    driver.call("cuLinkCreate_v2", 0, None, None, byref(link))
    driver.call("cuLinkAddData_v2", link, 1, ptx, c_size_t(len(ptx)), b"sweep", 0, None, None)
    driver.call("cuLinkComplete", link, byref(image), byref(size))
    module = c_void_p(driver.get(c_void_p, "cuModuleLoadData", image))
    kernels = read_kernels(ctypes.string_at(image, size.value), "the driver's cubin")
    limits, wrong = Counter(), []
    for kernel in kernels:
        function = c_void_p(driver.get(c_void_p, "cuModuleGetFunction", module, kernel.symbol.encode()))
        registers, static = (driver.get(c_int, "cuFuncGetAttribute", which, function) for which in (4, 1))
        assert (kernel.registers, kernel.shared_bytes) == (registers, static)
        room = arch.shared_per_block - static
        driver.call("cuFuncSetAttribute", function, 8, room)  # opt in to all the dynamic shared memory there is
        dynamic_sizes = [0, 1, 127, 129, *range(1000, room, 4999), room, room + 1]
        for threads, dynamic in product([1, 33, 100, 1000, *range(32, 1025, 32)], dynamic_sizes):
            theirs = driver.get(
                c_int, "cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, c_size_t(dynamic)
            )
            try:
                ours = occupancy(arch, Block(threads, registers, static + dynamic, kernel.barriers))
            except CannotLaunch:
                ours = None
            limits[ours.limited_by[0] if ours else "refused"] += 1
            if theirs != (ours.blocks_per_sm if ours else 0):
                wrong.append((kernel, threads, dynamic, theirs, ours))
    driver.call("cuDevicePrimaryCtxRelease_v2", device.handle)
    print(f"{device.name}: {limits.total()} launches, {limits}, registers {sorted(k.registers for k in kernels)}")
    assert not wrong, (len(wrong), wrong[:5])
    assert limits.keys() >= {"warps", "registers", "shared_memory", "refused"}


@pytest.fixture
def traced(tmp_path):
    def run(*command):
        words = [*GPUTOP, "run", "--kernels", "--report", tmp_path / "report.json", "--", *command]
        subprocess.run(words, check=True, timeout=120)
        report = json.loads((tmp_path / "report.json").read_text())
        assert report["trace"], report["notes"]
        assert (report["trace"]["dropped_records"], report["trace"]["unflushed_processes"]) == (0, 0)
        return report["trace"]

    return run


@on_linux
def test_npp_is_traced_to_its_small_grid(traced):
    if not load_npp():
        pytest.skip("needs libnppist on the library path")
    trace = traced(sys.executable, JOBS / "npp_match.py", "4000")
    top = trace["kernels"][0]
    assert (top["ceiling"]["blocks"], top["launches"], top["time_pct"] > 90) == (20, 4000, True)
    assert trace["notes"] == []
    assert trace["finding"]["code"] == "too_small" or top["ceiling"]["sms"] < 30


@on_linux
@pytest.mark.parametrize(("streams", "code"), [(1, "serial"), (4, "overlapping")])
def test_streams_of_the_load_generator(traced, streams, code):
    overlap = traced(*GPUTOP, "load", "streams", f"--streams={streams}", "--seconds=3", "--force")["overlap"]
    assert (overlap["code"], overlap["peak_kernels"]) == (code, streams)


@on_linux
@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_a_job_with_its_own_profiler_runs_and_the_gap_is_reported(traced, tmp_path):
    trace = traced(sys.executable, JOBS / "train.py", "--steps=2", "--profile", tmp_path / "profile.json")
    assert trace["launches"] > 500 or "profiler" in trace["notes"][0]


@on_linux
@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_launches_agree_with_pytorchs_profiler(traced, tmp_path):
    job = [sys.executable, JOBS / "train.py", "--steps=20"]
    with subprocess.Popen([*job, "--profile", tmp_path / "profile.json"]):
        trace = traced(*job)
    events = [e for e in json.loads((tmp_path / "profile.json").read_text())["traceEvents"] if e.get("cat") == "kernel"]
    print(f"gputop counts {trace['launches']} launches, PyTorch's profiler {len(events)}")
    ours = Counter()
    for k in (shape for kernel in trace["kernels"] for shape in kernel["shapes"]):
        ours[(*k["grid"], *k["block"], k["registers"], k["shared_bytes"])] += k["launches"]
    shapes = (event["args"] for event in events)
    assert ours == Counter((*a["grid"], *a["block"], a["registers per thread"], a["shared memory"]) for a in shapes)
