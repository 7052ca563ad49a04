"""`gputop load` on simulated CUDA and NVML libraries."""

import ctypes.util
import signal
import subprocess
import time

import pytest

from gputop.cli import main
from gputop.units import GIB
from tests.conftest import GPUTOP

pytest.importorskip("fcntl", reason="the simulated driver needs Linux")
from tests.rig.cuda_load import QUIET, cuda_env, logged

MS = 1_000_000
PID = 2**22 + 1  # past the highest that Linux gives out


def load(rig, words, seconds=0.1, **settings):
    return rig.run([*GPUTOP, "load", *words.split(), "--seconds", str(seconds)], env=cuda_env(rig, **settings))


def until_launches(rig, words, count, **settings):
    """Run a load without an end until it has launched so many kernels, then press Ctrl-C."""
    with subprocess.Popen(
        [*GPUTOP, "load", *words.split(), "--seconds", "0"],
        env=rig.env(**cuda_env(rig, **settings)),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        deadline = time.monotonic() + 30
        while len(logged(rig, "launch")) < count and process.poll() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=30)
    assert (process.returncode, "Traceback" in err) == (130, False), err
    assert sorted(logged(rig, "destroy")) == sorted((gpu,) for gpu, _ in logged(rig, "create"))
    return out


def one_line(result):
    assert result.rc == 1
    (line,) = result.stderr.decode().splitlines()
    return line


def test_streams_run_the_same_grid_and_ctrl_c_frees_it(machine):
    rig = machine(*QUIET)
    out = until_launches(rig, "streams --blocks 20 --threads 256 --streams 4", 8)
    assert set(logged(rig, "launch")) == {(0, "spin", 20, 256, 20 * MS, stream) for stream in range(4)}
    assert "expect utilization 100%, SMs 60.6%, occupancy 7.6%" in out


def test_a_terminal_gets_a_bar_that_is_wiped_at_the_end(machine):
    rig = machine(*QUIET)
    terminal = rig.tui([*GPUTOP, "load", "--seconds", "0.5"], env=cuda_env(rig))
    assert terminal.wait(30) == 0
    assert b"...] 0 of 0.5 s" in terminal.output()
    assert ("expect utilization" in terminal.screen(), "of 0.5 s" in terminal.screen()) == (True, False)


def test_a_long_burst_is_made_of_short_kernels(machine):
    rig = machine(*QUIET)
    out = until_launches(rig, "--duty 25 --period 0.28", 5)
    assert {launch[4] for launch in logged(rig, "launch")} == {70 * MS / 4}
    assert "70 ms in every 280" in out


def test_a_large_grid_does_not_lengthen_the_kernel(machine):
    rig = machine(*QUIET)
    until_launches(rig, "grid --blocks 2640 --threads 1024", 1)
    assert {launch[4] for launch in logged(rig, "launch")} == {20 * MS / 10}


@pytest.mark.parametrize(("words", "gpus"), [("", [0]), ("--gpu 2,GPU-00000000", [0, 2]), ("--gpu all", [0, 2, 3])])
def test_gpus_are_matched_by_uuid(machine, words, gpus):
    rig = machine(*QUIET, gpus=4)
    result = load(rig, f"hold --memory 5GiB {words}", order="230")
    assert result.rc == 0
    assert sorted(logged(rig, "allocate")) == [(gpu, 5 * GIB) for gpu in gpus]
    assert not logged(rig, "launch")


def test_the_tour_goes_on_past_what_pascal_cannot_run(machine):
    rig = machine(*QUIET)
    result = load(rig, "tour", seconds=1, capability=61)
    out = result.stdout.decode()
    assert (result.rc, out.count("  expect ")) == (0, 12)
    assert "skipped, as the tensor kernel needs compute capability 7.0" in out
    assert logged(rig, "to-gpu")
    assert logged(rig, "from-gpu")


@pytest.mark.parametrize(("line", "cause"), [(f"0 proc {PID} mem=1G", f"PID {PID}"), ("0 util 90", "90% utilization")])
def test_a_gpu_in_use_needs_force(machine, line, cause):
    rig = machine(*QUIET, line)
    message = one_line(load(rig, ""))
    assert cause in message
    assert "--force" in message
    assert not logged(rig, "create")


@pytest.mark.parametrize(("kinds", "words"), [("C", "--force"), ("G", ""), ("CG", "")])
def test_force_or_a_mere_desktop_lets_it_run(machine, kinds, words):
    rig = machine(*QUIET, "0 util 5", "0 mem_used 300M", f"0 proc {PID} mem=300M type={kinds}")
    assert load(rig, words).rc == 0


@pytest.mark.parametrize(("name", "memory"), [("python3", "300M"), ("blender", "2G")])
def test_a_job_that_both_draws_and_computes_needs_force(machine, name, memory):
    rig = machine(*QUIET, "0 util 5", f"0 mem_used {memory}")
    pid = rig.spawn([name], mem=memory, type="CG")
    assert f"is in use (PID {pid} {name}): add --force" in one_line(load(rig, ""))
    assert not logged(rig, "create")


def test_a_windows_desktop_lets_it_run(machine):
    rig = machine(*QUIET, "0 util 5", "0 mem_used 1800M")
    rig.spawn(["dwm.exe"], mem="1500M", type="CG")
    rig.spawn(["firefox.exe"], mem="300M", type="CG")
    assert load(rig, "").rc == 0


@pytest.mark.parametrize(
    ("words", "settings", "cause"),
    [
        ("", {"fail": "cuInit 100"}, "CUDA_VISIBLE_DEVICES"),
        ("", {"fail": "cuLaunchKernel 719"}, "cuLaunchKernel failed with CUDA_ERROR_LAUNCH_FAILED"),
        ("", {"fail": "cuCtxCreate_v2 2"}, "OUT_OF_MEMORY"),
        ("hold --memory 78GiB", {}, "too little memory"),
        ("tensor", {"fail": "cuModuleLoadData 222"}, "needs a newer driver"),
        ("grid --blocks 2000000000", {}, "too long a kernel"),
        ("--gpu 1", {}, "CUDA can't see GPU 1"),
    ],
)
def test_a_failure_is_one_line(machine, words, settings, cause):
    rig = machine(*QUIET, gpus=2)
    assert cause in one_line(load(rig, words, seconds=20, **settings))
    assert len(logged(rig, "destroy")) == len(logged(rig, "create"))


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a CUDA driver")
def test_no_driver_is_one_line(machine):
    assert "no CUDA driver" in one_line(machine().run([*GPUTOP, "load"]))


@pytest.mark.parametrize("words", ["copy --duty 50", "steady --blocks 3", "tour --seconds 0", "hold --memory 0"])
def test_flags_that_make_no_sense_are_refused(words, capsys):
    assert main(["load", *words.split()]) == 2
    assert words.split()[1] in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("pattern", ["steady", "mixed", "copy"])
def test_on_a_real_gpu(pattern):
    assert subprocess.run([*GPUTOP, "load", pattern, "--seconds", "1"]).returncode == 0
