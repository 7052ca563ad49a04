"""The readings against nvidia-smi and against jobs of known cause, on a real GPU 0 that nobody else uses."""

import importlib.util
import itertools
import json
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import pytest

import gputop
from tests.conftest import GPUTOP, ROOT

pytestmark = pytest.mark.gpu
MIB = 2**20


@contextmanager
def running(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            threading.Thread(target=process.stdout.read, daemon=True).start()  # a full pipe would stall the job
            yield process
        finally:
            process.kill()


def job(name):
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs PyTorch")
    return running(sys.executable, str(ROOT / "tests" / "gpu_jobs" / "real_jobs.py"), name)


def once():
    return json.loads(subprocess.check_output([*GPUTOP, "--once", "--json"]))["gpus"][0]


def ticks(count):
    with closing(gputop.watch()) as snapshots:
        return [snapshot.gpus[0] for snapshot in itertools.islice(snapshots, count)]


def nvidia_smi(query):
    lines = subprocess.check_output(["nvidia-smi", "-i", "0", query, "--format=csv,noheader,nounits"], text=True)
    return [line.split(", ") for line in lines.splitlines()]


def test_a_snapshot_agrees_with_nvidia_smi():
    fields = "name,uuid,memory.total,memory.used,power.limit,temperature.gpu,power.draw,clocks.sm,clocks.mem"
    with job("train") as training:
        time.sleep(4)
        gpu, [[name, uuid, *numbers]] = once(), nvidia_smi(f"--query-gpu={fields}")
        listed = nvidia_smi("--query-compute-apps=pid,used_memory")
    total, used, limit, celsius, watts, sm_mhz, memory_mhz = map(float, numbers)
    assert (gpu["name"], gpu["uuid"], gpu["power"]["limit_w"]) == (name, uuid, limit)
    assert gpu["memory"]["total_bytes"] / MIB == pytest.approx(total, abs=0.999)  # nvidia-smi prints whole MiB
    assert gpu["memory"]["used_bytes"] / MIB == pytest.approx(used, abs=0.999)
    assert {each["pid"]: each["memory_bytes"] // MIB for each in gpu["processes"]} == {
        int(p): int(m) for p, m in listed
    }
    assert [each["command"] for each in gpu["processes"]] == [list(training.args)]
    assert gpu["temperature"]["gpu_c"] == pytest.approx(celsius, abs=3)
    assert gpu["power"]["draw_w"] == pytest.approx(watts, rel=0.1)
    assert gpu["clocks"]["sm_mhz"] == pytest.approx(sm_mhz, rel=0.15)
    assert gpu["clocks"]["memory_mhz"] == memory_mhz


def test_one_thread_is_fully_utilized_and_nearly_empty():
    with running(*GPUTOP, "load", "grid", "--blocks", "1", "--threads", "1"):
        time.sleep(3.5)
        first, later = once(), ticks(2)[-1]
    if later.activity.sm_pct is None:
        pytest.skip("needs a GPU with counters")
    print(first["util_pct"], first["activity"]["sm_pct"], later.util_pct, later.activity.sm_pct)
    assert min(first["util_pct"], later.util_pct) > 97
    assert 0.3 < first["activity"]["sm_pct"] < 2
    assert 0.3 < later.activity.sm_pct < 2


def test_70_ms_in_every_280_reads_a_quarter_on_every_tick():
    with running(*GPUTOP, "load", "--duty", "25", "--period", "0.28"):
        time.sleep(3.5)
        readings = [once()["util_pct"] for _ in range(4)] + [gpu.util_pct for gpu in ticks(9)]
    print(readings)
    assert readings == pytest.approx([25] * 13, abs=8)


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("starved", {"waiting"}),
        ("tiny_mlp", {"waiting"}),
        ("decode", {"bandwidth_bound"}),
        ("fp64_matmul", {"compute_bound"}),
        ("pageable_copy", {"copying"}),
        ("long_scan", {"underfilled"}),
        ("convnet", {"busy", "bandwidth_bound"}),
    ],
)
def test_verdicts_of_real_jobs(name, codes):
    with job(name):
        time.sleep(2)
        seen = ticks(6)[1:]
    print(seen[-1].verdict, seen[-1].activity)
    assert len({gpu.verdict.code for gpu in seen}) == 1
    assert seen[-1].verdict.code in codes
    if name == "fp64_matmul" and (activity := seen[-1].activity).source == "gpm":
        assert activity.tensor_fp64_pct == pytest.approx(activity.tensor_pct, abs=2)


def test_doctor_passes_the_card_and_its_figures_agree_with_the_readings_of_the_same_loads():
    done = subprocess.run([*GPUTOP, "doctor", "--load", "--gpu", "0", "--json"], stdout=subprocess.PIPE)
    (card,) = json.loads(done.stdout)["load"]
    assert (done.returncode, card["result"]) == (0, "pass")
    for pattern, figure in (("tensor", "tensor_tflops"), ("dram", "dram_bytes_per_s")):
        with running(*GPUTOP, "load", pattern):
            time.sleep(5)
            activity = ticks(2)[-1].activity
        read, counted = getattr(activity, figure), card["figures"][figure]["value"]
        print(figure, read, counted)
        if read is not None:
            most = 1.15 if pattern == "tensor" and activity.tensor_tflops_is_upper_bound else 1.05
            assert 0.95 < read / counted < most


def test_a_healthy_card_has_no_warning_at_rest_or_under_training():
    assert [gpu.warnings for gpu in ticks(3)] == [()] * 3
    with job("train"):
        assert [gpu.warnings for gpu in ticks(35)] == [()] * 35
