"""What gputop says and does under Yama, whose setting is a file of the test's here."""

import os
import subprocess
import sys

import pytest

from gputop.doctor.system import job_findings
from gputop.host.relatives import own_user
from gputop.why import permission
from tests.support.scenes import process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Yama is part of Linux")


@pytest.fixture
def yama(tmp_path, monkeypatch):
    monkeypatch.setattr(permission, "PTRACE_SCOPE", tmp_path / "ptrace_scope")
    monkeypatch.setattr(permission, "is_root", lambda: False)
    return lambda scope: (tmp_path / "ptrace_scope").write_text(f"{scope}\n")


@pytest.mark.parametrize(
    ("scope", "remedy"), [(1, "gputop run --why -- CMD"), (2, 'sudo "$(command -v gputop)" why'), (3, "estart")]
)
def test_why_and_the_doctor_say_how_to_get_the_lines(yama, scope, remedy):
    yama(scope)
    *_, diagnosis = job_findings()
    assert remedy in permission.how_to_get_stacks(process(user=own_user()))
    assert remedy in diagnosis.remedy
    assert not diagnosis.is_problem


def test_a_job_that_gputop_started_is_not_told_to_start_with_gputop(yama):
    yama(1)
    assert "PYTHONPATH" in permission.how_to_get_stacks(process(user=own_user()), started_by_gputop=True)


def test_another_users_job_needs_root_whatever_yama_says(yama):
    yama(1)
    assert permission.how_to_get_stacks(process(7, user="somebody else")) == (
        'The job is another user\'s. To get the lines, run `sudo "$(command -v gputop)" why 7`.'
    )


SPY_ON_PRCTL = """
import types
class c_ulong(int): pass
def CDLL(name): return types.SimpleNamespace(prctl=lambda option, pid, *_: print(hex(option), pid, flush=True))
"""
FORKS = "import os, sys; os.fork() or os._exit(0); os.wait(); print(any('injected' in each for each in sys.path))"


@pytest.mark.parametrize("has_its_own", [False, True], ids=["no sitecustomize", "its own sitecustomize"])
def test_each_process_of_the_job_names_the_reader_and_starts_as_it_would_have(yama, tmp_path, monkeypatch, has_its_own):
    yama(1)
    (tmp_path / "ctypes.py").write_text(SPY_ON_PRCTL)
    if has_its_own:
        (tmp_path / "sitecustomize.py").write_text("print('its own', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    environment = os.environ | permission.job_environment(os.getpid())
    result = subprocess.run([sys.executable, "-c", FORKS], env=environment, capture_output=True, text=True)
    named = f"0x59616d61 {os.getpid()}"
    assert result.stdout.splitlines() == [named, *(["its own"] if has_its_own else []), named, "False"]
    assert result.stderr == ""

    environment["GPUTOP_READER"] = f"{os.getpid()} 1"  # the PID has become another process's
    assert named not in subprocess.check_output([sys.executable, "-c", FORKS], env=environment, text=True)
