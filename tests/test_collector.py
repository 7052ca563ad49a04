"""`gputop.Collector`, and a snapshot in a notebook."""

import json
import os
import re
import subprocess
import sys
import textwrap

import psutil
import pytest

from gputop.backends.device import blank
from gputop.collector import _Accumulator
from gputop.model import Activity, Error, MigSlice, Unknown
from gputop.units import GIB
from tests.conftest import ROOT
from tests.support.faults import is_running
from tests.support.scenes import cluster, gpu, holding, process, snapshot
from tests.support.streams import wait_until

PRELUDE = """
import copy, gc, json, os, pickle, sys, threading, time, warnings, psutil, gputop

def next_figures(collector):
    while not (figures := collector.collect()):
        time.sleep(0.02)
    return figures

def own_sampler():
    def is_own(process):
        scenario = (process.info["environ"] or {}).get("FAKE_NVML_SCENARIO")
        return scenario == os.environ["FAKE_NVML_SCENARIO"] and process.pid != os.getpid()

    (sampler,) = filter(is_own, psutil.process_iter(["environ"]))
    return sampler
"""


def program(text):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(text)]


def gathered(*snapshots, own_gpus=False):
    accumulator = _Accumulator(own_gpus)
    accumulator.follow(snapshots)
    return accumulator


def test_means_are_weighted_by_time_and_start_anew_with_each_call():
    def tick(at, util, gib):
        return snapshot(holding(process(1, gib * GIB), util=util, sm=None), at=at)

    accumulator = gathered(tick(0, 0.0, 1), tick(1, 10.0, 9), tick(4, 50.0, 5))
    figures = accumulator.take()
    assert figures["gpu0/util_pct"] == pytest.approx(40, abs=0.02)
    assert figures["gpu0/memory.used_bytes"] == pytest.approx(6 * GIB, rel=0.001)
    assert figures["gpu0/memory.peak_bytes"] == 9 * GIB
    assert "gpu0/activity.sm_pct" not in figures
    assert {type(value) for value in figures.values()} == {float}
    assert accumulator.take() == {}


def test_slices_have_keys_of_their_own():
    piece = MigSlice(2, "MIG-2", activity=Activity(sm_pct=30.0))
    assert gathered(snapshot(gpu(1, mig=(piece,)))).take()["gpu1/mig2/activity.sm_pct"] == 30


def test_with_a_failing_gpu_it_warns_once_and_gives_the_others():
    failing = snapshot(gpu(0), blank(gpu(1), "lost", Unknown.ERROR), errors=(Error("gpu_lost", "GPU 1 is gone.", 1),))
    with pytest.warns(RuntimeWarning, match="GPU 1 is gone") as warned:
        figures = gathered(failing, failing).take()
    assert len(warned) == 1
    assert {key.partition("/")[0] for key in figures} == {"gpu0"}


def test_it_survives_forks_copies_and_threads_and_ends_when_dropped(machine):
    result = machine("0 util 70", "0 sm_activity 35").run(
        program("""
        collector = gputop.Collector(interval=0.2)
        next_figures(collector)
        if (pid := os.fork()) == 0:
            with collector:
                sys.exit(len(collector.collect()))
        assert os.waitpid(pid, 0)[1] == 0
        for other in (copy.deepcopy(collector), pickle.loads(pickle.dumps(collector))):
            with other:
                assert other.collect() == {}
        sampler = own_sampler()
        collector.collect()
        thread = threading.Thread(target=lambda: print(json.dumps(next_figures(collector))))
        thread.start()
        thread.join()
        assert sampler.is_running()
        del collector
        while sampler.is_running() and sampler.status() != "zombie":
            time.sleep(0.02)
        """),
        env={"PYTHONWARNINGS": "ignore::DeprecationWarning"},  # of fork in a process with threads
    )
    assert (result.rc, result.stderr) == (0, b"")
    figures = json.loads(result.stdout)
    assert (figures["gpu0/util_pct"], figures["gpu0/activity.sm_pct"]) == pytest.approx((70, 35), abs=0.5)


def test_the_sampler_ends_with_a_killed_program_although_a_fork_lives_on(machine):
    command = program("""
        collector = gputop.Collector()
        next_figures(collector)
        sampler = own_sampler()
        if os.fork() == 0:
            print(sampler.pid, flush=True)
        sys.stdin.read()
        """)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=machine().env()) as training:
        sampler = psutil.Process(int(training.stdout.readline()))
        assert is_running(sampler)
        training.kill()
        wait_until(lambda: not is_running(sampler))


def test_a_script_that_waits_until_it_has_no_child_left_ends(machine):
    text = """
        with gputop.Collector(0.1) as collector:
            if os.fork() == 0:
                os._exit(0)
            try:
                while True:
                    os.wait()
            except ChildProcessError:
                print(next_figures(collector)["gpu0/util_pct"])
    """
    result = machine("0 util 70").run(program(text), env={"PYTHONWARNINGS": "ignore::DeprecationWarning"})
    assert (result.rc, float(result.stdout)) == (0, pytest.approx(70))


def test_it_keeps_the_keys_of_all_gpus_unless_it_is_asked_for_the_jobs_own(machine):
    text = """
        for own_gpus in (False, True):
            with gputop.Collector(0.1, own_gpus=own_gpus) as collector:
                print(*sorted({key.partition("/")[0] for key in next_figures(collector)}))
    """
    result = machine(gpus=4).run(program(text), env={"CUDA_VISIBLE_DEVICES": "2"})
    assert result.stdout.splitlines() == [b"gpu0 gpu1 gpu2 gpu3", b"gpu2"]


def test_its_own_gpus_are_those_that_it_is_seen_on():
    before, on_it = snapshot(gpu(0), gpu(1)), snapshot(gpu(0), gpu(1, processes=(process(os.getpid()),)), at=1)
    assert {key.partition("/")[0] for key in gathered(before, on_it, own_gpus=True).take()} == {"gpu1"}


@pytest.mark.parametrize("fault", ["sys fail nvmlInit* DRIVER_NOT_LOADED", "0 crash *Temperature*"])
def test_no_fault_ends_the_training(machine, fault):
    result = machine(fault).run(
        program("""
        warned = threading.Semaphore(0)
        warnings.showwarning = lambda message, *rest: (print(message), warned.release())
        with gputop.Collector(interval=0.1) as collector:
            warned.acquire()
            assert not warned.acquire(timeout=0.4)
            assert collector.collect() == {}
        """)
    )
    assert (result.rc, result.stderr) == (0, b"")
    assert result.stdout.startswith(b"gputop can't read all GPUs: ")


@pytest.mark.slow
def test_the_manuals_example_for_tensorboard(machine, tmp_path):
    pytest.importorskip("tensorboardX")
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "watch.md").read_text("utf-8"), re.S)
    (example,) = (each for each in examples if "SummaryWriter" in each)
    set_up = f"os.chdir({str(tmp_path)!r}); loader = range(301); train = lambda batch: time.sleep(0.01)\n"
    # tensorboardX has the same SummaryWriter, and spares the tests a download of PyTorch.
    result = machine("0 util 70").run(program(set_up + example.replace("torch.utils.tensorboard", "tensorboardX")))
    assert result.rc == 0, result.stderr
    (run,) = (tmp_path / "runs").iterdir()
    scalars = events.EventAccumulator(str(run)).Reload().Scalars("gpu0/util_pct")
    assert {round(each.value) for each in scalars} == {70}
    assert {each.step for each in scalars} <= {0, 100, 200, 300}


def test_a_snapshots_repr_is_a_line_for_each_gpu():
    heading, first, *others = repr(cluster(8, 64)).splitlines()
    assert heading == "<Snapshot of node1 at 2027-01-15T08:00:00.000Z, live"
    assert first == "  GPU 0 NVIDIA H200: busy, util 99%, SMs 90%, 14/140 GiB, 8 processes"
    assert len(others) == 7


@pytest.mark.parametrize("scenario", ["0 util 70", "sys fail nvmlInit* DRIVER_NOT_LOADED"])
def test_its_thread_imports_nothing_since_a_fork_could_copy_a_half_imported_module(machine, scenario):
    text = """
        def note(event, arguments):
            if event == "import" and threading.current_thread() is not threading.main_thread():
                print(arguments[0])

        sys.addaudithook(note)
        warned = threading.Event()
        warnings.showwarning = lambda *_: warned.set()
        with gputop.Collector(0.1) as collector:
            while not (collector.collect() or warned.wait(0.02)):
                pass
            time.sleep(0.3)
    """
    result = machine(scenario).run(program(text))
    assert (result.rc, result.stdout.decode()) == (0, "")
