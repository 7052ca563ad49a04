"""Warnings, events, reports and the Collector, with PyTorch jobs on a real GPU 0 that nobody else uses."""

import gzip
import importlib.util
import json
import subprocess
import sys

import pytest

from gputop.codec import decode
from gputop.model import parse_time
from tests.conftest import GPUTOP
from tests.gpu_jobs.waiting import waiting_jobs

pytestmark = pytest.mark.gpu
COLLECT = "import gputop, json, time; c = gputop.Collector(); time.sleep(30); print(json.dumps(c.collect()))"


@pytest.fixture(scope="module")
def jobs():
    if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
        pytest.skip("needs PyTorch and Transformers")
    with waiting_jobs("growing", "bf16", "varying_lengths", "fp32", "one_worker") as waiting:
        yield waiting


def watch(seconds, *words):
    return subprocess.run([*GPUTOP, "--line", "--count", str(seconds), *words], stdout=subprocess.DEVNULL).returncode


@pytest.fixture(scope="module")
def recording_of(jobs, tmp_path_factory):
    """Runs a job, once, and records it."""
    folder = tmp_path_factory.mktemp("recordings")

    def record(name, seconds):
        path = folder / f"{name}.jsonl.gz"
        if not path.exists():
            with jobs[name].running():
                assert watch(seconds, "--record", path) == 0
        return path

    return record


def report(*paths):
    print(subprocess.check_output([*GPUTOP, "report", *paths], text=True))
    return json.loads(subprocess.check_output([*GPUTOP, "report", *paths, "--json"]))


def test_a_leak_is_forecast_and_its_end_is_told(jobs, tmp_path):
    path, notices = tmp_path / "leak.jsonl.gz", tmp_path / "notices"
    with jobs["growing"].running() as job:
        assert watch(400, "--record", path, "--notify", f"cat >> {notices}", "--fail-on", "job_ended") == 1
    events = [json.loads(line) for line in notices.read_text().splitlines()]
    night = report(path)
    assert events == night["events"]
    (warning,) = (event for event in events if event["code"] == "memory_growing")
    assert (warning["pid"], events[-1]["code"], events[-1]["pid"]) == (job.pid, "job_ended", job.pid)
    assert "nearly full" in events[-1]["text"]

    snapshots = list(map(decode, gzip.decompress(path.read_bytes()).splitlines()))
    fullest = max(snapshots, key=lambda snapshot: snapshot.gpus[0].memory.used_bytes)
    left_s = fullest.timestamp - parse_time(warning["time"])
    forecast_s = next(each.gpus[0].memory.full_in_s for each in snapshots if each.time == warning["time"])
    print(f"warned {left_s:.0f} s before the memory was full, with a forecast of {forecast_s:.0f} s")
    assert left_s > 0.3 * night["jobs"][0]["wall_s"]
    assert forecast_s == pytest.approx(left_s, rel=0.25)


@pytest.mark.parametrize("name", ["bf16", "varying_lengths"])
def test_a_job_that_does_not_leak_gets_no_warning(recording_of, name):
    night = report(recording_of(name, 100))
    assert (len(night["jobs"]), night["events"]) == (1, [])


def test_fp32_beside_bf16(recording_of):
    both = report(recording_of("fp32", 20), recording_of("bf16", 100))
    (fp32,), (bf16,) = (night["jobs"] for night in both["reports"])
    assert fp32["main_limit"]["cause"] == "tensor_unused"
    assert bf16["activity"]["tensor_pct"] > fp32["activity"]["tensor_pct"] + 15


def test_the_collector_agrees_with_run(jobs, tmp_path):
    """Both watch the same half minute of a job whose utilization keeps changing."""
    with jobs["one_worker"].running():
        command = [*GPUTOP, "run", "--gpu", "0", "--report", tmp_path / "run.json", "--", sys.executable, "-c", COLLECT]
        collected = json.loads(subprocess.check_output(command))
    (ran,) = json.loads((tmp_path / "run.json").read_text())["gpus"]
    expected = {f"gpu0/activity.{name}": ran["activity"][name] for name in ("sm_pct", "tensor_pct", "dram_pct")}
    expected["gpu0/util_pct"] = ran["util_pct"]
    print(expected, {name: collected[name] for name in expected})
    assert {name: collected[name] for name in expected} == pytest.approx(expected, abs=2)
