import os
import signal
import subprocess

import pytest

from gputop.doctor.report import shareable
from tests.conftest import GPUTOP
from tests.support.faults import unused_pid


def examine(rig, *words, env=None):
    """The exit status, and the report with each run of white space as one space."""
    result = rig.run([*GPUTOP, "doctor", *words], env=env)
    assert b"Traceback" not in result.stderr
    assert result.stdout.isascii()
    return result.rc, " ".join(result.stdout.decode().split())


def test_a_healthy_machine_is_described_without_names(machine):
    rig = machine("0 fan NOT_SUPPORTED", "1 gpm_supported 0", "1 mem_total NOT_SUPPORTED", "2.0 sms 16", gpus=3)
    rig.spawn(["secret-program", "--token", "hunter2"], sm=30)
    code, report = examine(rig)
    assert (code, report.endswith("No problems found.")) == (0, True)
    assert "libnvidia-ml.so.1" in report.partition("Library")[2].split()[0]
    assert report.partition("Binding")[2].split()[0].endswith("pynvml.py")
    first, second, third = report.split("NVIDIA H100 80GB HBM3")[1:]
    assert "driver 580.65.06 CUDA 13.0 Reads utilization, counters, memory, processes" in first
    assert "Lacks fan: not offered" in first
    assert "shared with the host" in second
    assert "Verdicts estimates" in second
    assert "MIG 1g.10gb" in third
    assert not any(word in report for word in ("secret", "hunter2", "fa4e"))


def test_each_problem_has_its_remedy(machine):
    rig = machine(
        "0 temp 345", "0 power NO_PERMISSION", "0 xid 48", f"0 proc {unused_pid()}", "1 fail * GPU_IS_LOST",
        "2 hang *PowerUsage", gpus=3,
    )  # fmt: skip
    settings = rig.dir / ".config/gputop/config.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text("intervall = 2")
    code, report = examine(rig, "--driver-timeout", "1.5")
    assert (code, report.endswith("5 problems, marked with !")) == (1, True)
    for text in (
        "! Settings ~/.config/gputop/config.toml: `intervall` is not a setting",
        "! Lacks temperature: the driver's value was impossible Remedy:",
        "Lacks power: no permission Remedy:",
        "! Warning Xid 48",
        "Unnamed 1 of its processes",
        "(NVML_ERROR_GPU_IS_LOST). Remedy:",
        "! Unresponsive No answer from the driver",
    ):
        assert text in report


@pytest.mark.parametrize(
    ("line", "said"),
    [("sys fail nvmlInit* LIB_RM_VERSION_MISMATCH", "differ in version"), ("sys crash nvmlInit*", "SIGSEGV")],
)
def test_a_driver_that_does_not_start_is_still_located(machine, line, said):
    code, report = examine(machine(line))
    assert code == 1
    assert said in report.partition("! Failed")[2]
    assert "libnvidia-ml.so.1" in report


def test_a_damaged_library_and_binding_are_named(machine):
    rig = machine()
    (rig.dir / "libnvidia-ml.so.1").write_text("not a library")
    (rig.dir / "pynvml.py").write_text("print('noise'); import missing_half")
    code, report = examine(rig, env={"LD_LIBRARY_PATH": str(rig.dir), "PYTHONPATH": str(rig.dir)})
    assert code == 1
    assert "Binding can't be loaded: No module named 'missing_half'" in report
    assert "Library can't be loaded: ~/libnvidia-ml.so.1" in report
    assert "noise" not in report


def test_while_the_driver_hangs_it_says_what_it_knows_and_can_be_stopped(machine):
    tui = machine("sys hang nvmlInit*").tui([*GPUTOP, "doctor"], 120, 40, env={"TERM": "linux"})
    assert tui.wait_for("Kernel module", 30)
    assert "120x40" in tui.screen()
    assert "drawn in ASCII" in tui.screen()
    tui.proc.send_signal(signal.SIGINT)
    assert tui.wait(15) in (130, -signal.SIGINT)  # a shell shows both as 130; Python chooses the second during an eval


def test_it_runs_on_this_very_machine():
    result = subprocess.run([*GPUTOP, "doctor"], capture_output=True, text=True)
    assert (result.returncode == 0) == result.stdout.endswith("No problems found.\n")
    assert "Binding" in result.stdout
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("path", "shared"),
    [
        ("/home/bob/venv/pynvml.py", "/home/USER/venv/pynvml.py"),
        ("/scratch/alice/env", "/scratch/USER/env"),
        ("/tmp/alice-env/lib", "/tmp/USER-env/lib"),
        (r"C:\Users\Ann Lee\AppData", r"C:\Users\USER\AppData"),
        ("/opt/malice/lib", "/opt/malice/lib"),
    ],
)
def test_paths_lose_the_names_of_users(monkeypatch, path, shared):
    monkeypatch.setenv("USER", "alice")
    monkeypatch.setattr(os.path, "expanduser", lambda _: "/people/a17")
    assert shareable(f"{path}, /people/a17/x") == f"{shared}, ~/x"


def test_it_says_what_the_tracer_lacks_and_counts_that_as_no_problem(machine, tmp_path):
    rig = machine()
    (tmp_path / "libcupti.so.13").write_bytes(b"\x7fELF")
    _, report = examine(rig, env={"GPUTOP_CUPTI": str(tmp_path / "libcupti.so.13"), "CC": "cc -w"})
    assert "Tracing, for run --why and --kernels Compiler cc -w CUPTI /" in report

    code, report = examine(rig, env={"GPUTOP_CUPTI": "/nowhere", "PATH": "/nowhere", "CUDA_INJECTION64_PATH": "/a.so"})
    assert code == 0
    assert all(remedy in report for remedy in ("install gcc", "point it at a libcupti.so", "Unset CUDA_INJECTION64"))
