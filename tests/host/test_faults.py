"""Processes that are hidden, gone, stuck, or not this namespace's."""

import json
import os
import subprocess
import sys
import threading

import msgspec
import psutil
import pytest
from msgspec.structs import replace

from gputop.host import namespace, processes, signals
from gputop.host.process_stat import read_stat
from gputop.host.processes import ProcessReader
from gputop.model import Gpu, Process
from tests.conftest import GPUTOP
from tests.support.faults import Stream, is_running, leaves, names_processes, reason, sound, unused_pid
from tests.support.streams import snapshot, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these are faults of /proc")


@pytest.fixture(autouse=True)
def _outside_any_namespace(monkeypatch):
    monkeypatch.setattr(namespace, "in_pid_namespace", lambda: False)


def described(table, *pids, budget_s=20):
    table.refresh(pids, budget_s)
    found = [table.complete(Process(pid, memory_bytes=5)) for pid in pids]
    for entry in map(msgspec.to_builtins, found):
        assert entry["memory_bytes"] == 5
        assert all(leaves(entry)[path] is not None or reason(entry, path) for path in processes._FROM_THE_HOST)
    return found


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_zombie_and_a_pid_that_is_gone_keep_their_rows(machine):
    pid = machine().spawn(["trainer"])
    os.kill(pid, 9)
    wait_until(lambda: psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    zombie, gone = described(ProcessReader(), pid, unused_pid())
    assert (zombie.name, zombie.state, zombie.command) == ("trainer", "Z", None)
    assert (gone.unidentified, gone.name) == ("not_found", None)


@pytest.mark.parametrize(
    ("call", "field", "error", "why"),
    [
        ("cmdline", "command", psutil.AccessDenied(), "denied"),
        ("cmdline", "command", psutil.NoSuchProcess(1), "error"),
        ("username", "user", OSError(22, "bare"), "error"),
        ("name", "name", IndexError(), "error"),
        ("environ", "rank", PermissionError(), "denied"),
        ("environ", "rank", UnicodeError(), "error"),
    ],
)
def test_one_field_that_fails_leaves_the_others(machine, monkeypatch, call, field, error, why):
    pid = machine().spawn(["trainer", "--go"])
    monkeypatch.setattr(psutil.Process, call, failing(error))
    (process,) = described(ProcessReader(), pid)
    assert (getattr(process, field), process.missing[field]) == (None, why)
    assert all(getattr(process, other) for other in {"name", "user", "command", "start_id"} - {field})


def test_hidepid_and_a_uid_without_a_name(machine, monkeypatch):
    pid = machine().spawn(["trainer"])
    monkeypatch.setattr("pwd.getpwuid", failing(KeyError()))
    assert described(ProcessReader(), pid)[0].user == str(os.getuid())
    monkeypatch.setattr(processes, "read_stat", failing(PermissionError()))
    (hidden,) = described(ProcessReader(), pid)
    assert (hidden.unidentified, hidden.missing["name"]) == ("denied", "denied")


def test_command_lines_that_block_stall_neither_the_tick_nor_the_others(machine, monkeypatch):
    rig, release, cmdline = machine(), threading.Event(), psutil.Process.cmdline
    stuck, fine = [rig.spawn(["stuck"], None) for _ in range(2)], rig.spawn(["fine"], None)
    monkeypatch.setattr(psutil.Process, "cmdline", lambda it: (it.pid in stuck and release.wait(), cmdline(it))[1])
    table = ProcessReader()

    def commands():
        return [each.command or each.missing["command"] for each in described(table, *stuck, fine, budget_s=0.1)]

    try:
        wait_until(lambda: commands() == ["timeout", "timeout", ("fine",)])
        threads = threading.active_count()
        assert [each.name for each in described(table, *stuck, fine)] == ["stuck", "stuck", "fine"]
        assert threading.active_count() <= threads
    finally:
        release.set()
    wait_until(lambda: commands() == [("stuck",), ("stuck",), ("fine",)])


def test_a_job_that_is_not_read_yet_is_not_passed_off_as_none(machine, monkeypatch):
    pid, table, release = machine().spawn(["rank"]), ProcessReader(), threading.Event()
    monkeypatch.setattr(psutil.Process, "environ", lambda _: (release.wait(), {})[1])
    try:
        wait_until(lambda: described(table, pid, budget_s=0.1)[0].command)
        assert described(table, pid, budget_s=0.1)[0].missing["job"] == "warming_up"
    finally:
        release.set()
    wait_until(lambda: "job" not in described(table, pid)[0].missing)


def test_a_reused_pid_is_described_anew_and_never_signalled(machine, monkeypatch):
    pid, table = machine().spawn(["second"]), ProcessReader()
    with monkeypatch.context() as earlier:
        earlier.setattr(processes, "read_stat", lambda pid: replace(read_stat(pid), start_id=1))
        earlier.setattr(psutil.Process, "cmdline", lambda _: ["first"])
        (first,) = described(table, pid)
    (second,) = described(table, pid)
    assert (first.command, second.command, second.cpu_pct) == (("first",), ("second",), None)
    assert signals.send(signals.SignalTarget(pid, first.start_id, ""), "KILL") == "had already ended"
    assert is_running(psutil.Process(pid))


def test_a_signal_follows_its_process_when_the_list_is_sorted_anew(open_screen, machine):
    rig, screen = machine(), open_screen()
    chosen, other = described(ProcessReader(), rig.spawn(["chosen"]), rig.spawn(["other"]))
    victim, bystander = psutil.Process(chosen.pid), psutil.Process(other.pid)
    for key, sizes in (("down", (9, 1)), ("x", (1, 9)), ("y", (2, 30))):
        listed = tuple(replace(each, memory_bytes=size) for each, size in zip((chosen, other), sizes, strict=True))
        screen.show(snapshot(gpus=[Gpu(0, "GPU-0", processes=listed)]))
        screen.press(key)
    wait_until(lambda: not is_running(victim))
    assert is_running(bystander)


@names_processes
def test_a_job_that_is_killed_mid_run(machine):
    rig = machine()
    pid = rig.spawn(["trainer", *["x" * 100_000] * 10], mem="2G")
    with Stream(rig) as stream:
        (process,) = stream.until(lambda each: each["gpus"][0]["processes"][0]["command"])["gpus"][0]["processes"]
        assert len(json.dumps(process["command"])) < 5000
        os.kill(pid, 9)
        os.waitpid(pid, 0)
        ghost = stream.until(lambda each: each["gpus"][0]["processes"][0]["unidentified"])["gpus"][0]["processes"][0]
        assert (ghost["memory_bytes"], ghost["name"], ghost["start_id"]) == (2 * 2**30, None, None)


# PID 1 is the shell, 2 a bystander that has a host process's number, and 3 has a GPU device open.
INSIDE = """
sleep 60 & (until [ -e /dev/nvidia0 ]; do :; done; exec sleep 61 </dev/nvidia0) &
mkdir ~/dev && touch ~/dev/null ~/dev/nvidia0 && mount --bind /dev/null ~/dev/null && mount --rbind ~/dev /dev || exit
until grep -qa 61 /proc/3/cmdline && [ "$(cat /proc/3/comm)" = sleep ]; do :; done
"$@"
"""


def test_in_a_pid_namespace_only_a_verified_user_of_the_gpu_is_named(machine):
    rig = machine("0 proc 2 mem=2G", "0 proc 3 mem=3G", f"0 proc {unused_pid()} mem=4G")
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run(["env", *unshare, "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no new namespaces")
    result = rig.run([*unshare, "sh", "-c", INSIDE, "sh", *GPUTOP, "--json"])
    assert result.rc == 0, result.stderr
    found = [
        (each["memory_bytes"] // 2**30, each["command"], each["unidentified"], each["start_id"] is not None)
        for each in sound(result.stdout)["gpus"][0]["processes"]
    ]
    assert found == [
        (2, None, "other_namespace", False),
        (3, ["sleep", "61"], None, True),
        (4, None, "other_namespace", False),
    ]


def test_another_users_process_in_this_container_is_denied(monkeypatch):
    def forbidden(path):
        raise PermissionError(path)

    monkeypatch.setattr(namespace, "in_pid_namespace", lambda: True)
    monkeypatch.setattr(namespace.os, "listdir", lambda path: ["3"])
    monkeypatch.setattr(namespace.os, "readlink", forbidden)  # as for root in a container, which may list them
    assert namespace.doubt_about(os.getpid() + 1) == "denied"
    monkeypatch.setattr(namespace.os, "listdir", forbidden)
    assert namespace.doubt_about(os.getpid() + 1) == "denied"
