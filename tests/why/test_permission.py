"""What gputop says and does under Yama, whose setting is a file of the test's here."""

import os
import subprocess
import sys
from queue import SimpleQueue

import psutil
import pytest

from gputop.doctor.system import job_findings
from gputop.host.process_stat import is_alive, read_stat
from gputop.host.relatives import own_user
from gputop.why import permission, reader
from gputop.why.reader import PySpyRequest, ask_reader, running_reader
from tests.support.scenes import process
from tests.support.streams import wait_until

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


@pytest.fixture
def py_spy(tmp_path):
    """It writes its arguments in place of the stacks. For PID 1, it never ends."""
    script = 'case "$*" in *"--pid 1 "*) exec sleep 60;; esac; for output; do :; done; echo "$@" >"$output"'
    (tmp_path / "py-spy").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "py-spy").chmod(0o755)
    return str(tmp_path / "py-spy")


def answer_to(request):
    endings = SimpleQueue()
    assert ask_reader([os.getpid()], request, endings.put)
    return endings.get(timeout=20)


def test_the_reader_takes_three_numbers_and_nothing_else(py_spy):
    with running_reader(py_spy):
        for request in (["7 --locals", 2, 50], [7, 10**6, 50], [7, 2, 0], ["sh", "-c", "true"], "x" * 100):
            assert answer_to(request) == (1, "the reader of `gputop run` gave no answer", b"")
        assert b" --pid 7 --duration 2 --rate 50 --output /dev/fd/" in answer_to(PySpyRequest(7, 2, 50)).trace
    assert ask_reader([os.getpid()], PySpyRequest(7, 2, 50), print) is None


def test_an_asker_holds_up_no_other_and_py_spy_ends_with_its_asker_or_with_run(py_spy):
    asks = f"from gputop.why.reader import *; ask_reader([{os.getpid()}], (1, 60, 50), print); sys.stdin.read()"
    with running_reader(py_spy) as reader_pid:
        children = psutil.Process(reader_pid).children
        with subprocess.Popen([sys.executable, "-c", asks], stdin=subprocess.PIPE) as asker:
            wait_until(children)
            assert answer_to(PySpyRequest(7, 2, 50)).status == 0
            asker.kill()
        wait_until(lambda: not children())

        endings = SimpleQueue()
        ask_reader([os.getpid()], PySpyRequest(1, 60, 50), endings.put).kill()
        assert endings.get(timeout=20).status == -9

        ask_reader([os.getpid()], PySpyRequest(1, 60, 50), endings.put)
        wait_until(children)
        [last] = children()
        start_id = read_stat(last.pid).start_id
    assert endings.get(timeout=20).status == 1
    wait_until(lambda: not is_alive(last.pid, start_id))


@pytest.mark.skipif(not permission.is_root(), reason="needs root, to become another user")
def test_the_reader_and_an_asker_deal_only_with_their_own_user(py_spy, monkeypatch):
    with running_reader(py_spy):
        os.seteuid(65534)
        try:
            assert ask_reader([os.getpid()], PySpyRequest(7, 2, 50), print) is None
            monkeypatch.setattr(reader, "is_our_user", lambda connection: True)
            endings = SimpleQueue()
            was_sent = ask_reader([os.getpid()], PySpyRequest(7, 2, 50), endings.put)
        finally:
            os.seteuid(0)
        assert not was_sent or endings.get(timeout=20).trace == b""


@pytest.mark.parametrize("is_a_daemon", [False, True], ids=["by its ancestors", "by its environment"])
def test_the_run_of_a_job_is_found(yama, py_spy, is_a_daemon):
    yama(1)
    run_pid = os.getpid()
    with running_reader(py_spy) as reader_pid:
        script = "exec 3<&0; cat <&3 & echo $!" if is_a_daemon else "echo $$; read line"
        environment = os.environ | (permission.job_environment(reader_pid) if is_a_daemon else {})
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(["sh", "-c", script], env=environment, **pipes) as job:
            pid = int(job.stdout.readline())
            if is_a_daemon:
                job.wait()
                wait_until(lambda: psutil.Process(pid).name() == "cat" and psutil.Process(pid).environ())
            assert permission.possible_runs(pid)[:-1].count(run_pid) == 1  # the last is always the asker
