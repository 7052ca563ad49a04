"""The activity of real processes. Other tests share the cores, so these go by time awake, not by time running."""

import ctypes
import os
import shutil
import sys
import time

import psutil
import pytest

from gputop.host.activity import quota, threads
from gputop.host.activity.frameworks import framework_of
from gputop.host.activity.model import Child, Quota, Task, activity_between
from gputop.host.activity.reader import JobReader
from tests.support import hosts

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")
counts_queueing = pytest.mark.skipif(
    not threads.scheduler_times(os.getpid(), os.getpid()), reason="needs a kernel with scheduler statistics"
)


def activity_of(pid, others=()):
    reader = JobReader()
    first = reader.read(pid, others)
    time.sleep(1)
    return activity_between(first, reader.read(pid, others))


@counts_queueing
def test_a_busy_worker_and_a_main_thread_that_waits_for_it(slow_job):
    activity = activity_of(slow_job("one_worker").pid)
    [worker] = activity.workers.values()
    assert worker.awake_pct > 75
    assert activity.main_thread.running_pct < 10


@counts_queueing
def test_workers_that_queue_for_one_core(slow_job):
    activity = activity_of(slow_job("few_cores").pid)
    assert (len(activity.children), activity.allowed_cores) == (3, 1)
    assert activity.free_cores < 0.2
    assert activity.used_cores < 1.2


@pytest.mark.parametrize("statistics", [True, False], ids=["as it is", "without scheduler statistics"])
def test_the_main_thread_is_told_from_the_others(slow_job, monkeypatch, statistics):
    if not statistics:
        monkeypatch.setattr(threads, "_read", lambda *_: b"0 0 0")
    activity = activity_of(slow_job("loader_thread").pids[0])
    assert max(load.running_pct for load in activity.other_threads) > 3 * activity.main_thread.running_pct
    assert statistics or activity.main_thread.queued_pct is None


@linux
def test_what_a_job_writes_is_counted(slow_job):
    assert activity_of(slow_job("checkpoints").pid).written_bytes_per_s >= 2**21


@linux
def test_what_its_ended_workers_wrote_is_not(slow_job):
    assert activity_of(slow_job("short_epochs").pid).written_bytes_per_s == 0


@linux
def test_the_ranks_that_a_script_started_are_not_its_workers(slow_job):
    job = slow_job("ranks")
    assert list(JobReader().read(job.pid, others=job.pids[1:]).children) == job.pids[:1]


def test_a_process_that_is_gone_has_no_reading():
    assert JobReader().read(2**22 + 4) is None


def test_a_worker_of_a_new_epoch_is_measured_over_its_own_life():
    reading_at = hosts.job(5)
    young = Child(100, 7, 0.5, Task(0.49, 0.0), frozenset([0]))
    activity = activity_between(reading_at(0), reading_at(6)._replace(children={9: young}))
    assert activity.workers[9].running_pct == pytest.approx(98)


STAT = "usage_usec 9\nnr_periods 50\nnr_throttled 40\n"


@pytest.mark.parametrize(
    ("cgroup", "files", "expected"),
    [
        (
            "0::/a/b",
            {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/cpu.stat": STAT},
            Quota(2.5, 50, 40),
        ),
        ("0::/", {"cpu.max": "50000 100000\n", "cpu.stat": STAT}, Quota(0.5, 50, 40)),
        (
            "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n0::/",
            {"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n", "cpu/cpu.stat": STAT},
            Quota(2, 50, 40),
        ),
        ("4:cpu:/", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ("0::/../other", {"cpu.max": "50000 100000", "cpu.stat": STAT}, None),
        ("nonsense", {}, None),
    ],
    ids=["v2, set above", "v2 container", "v1 container", "no limit", "outside our namespace", "garbled"],
)
def test_quotas(tmp_path, monkeypatch, cgroup, files, expected):
    for name, text in (files | {"7/cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(quota, "PROC", tmp_path)
    monkeypatch.setattr(quota, "CGROUPS", tmp_path)
    assert quota.quota_of(7) == expected


@linux
def test_a_framework_is_told_by_its_library(slow_job, tmp_path):
    assert framework_of(slow_job("slow_reads").pid) is None
    any_library = next(each.path for each in psutil.Process().memory_maps() if "psutil" in each.path)
    ctypes.CDLL(shutil.copy(any_library, tmp_path / "libtorch_cuda.so"))
    assert framework_of(os.getpid()) == "PyTorch"
