"""The screen and `run` save their jobs."""

import json
import os
import re
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gputop.history import files, savers
from gputop.host.machine import host_name
from gputop.host.relatives import own_user
from gputop.host.scripts import script_of
from gputop.model import format_time
from gputop.run import text
from gputop.sources.filters import Filter
from gputop.tui.data.log import EventLog
from gputop.units import DAY_S, GIB
from tests.conftest import GPUTOP
from tests.history.made_up import ORIGIN, save, update
from tests.run.test_run import USES_GPU
from tests.support import scenes
from tests.support.scenes import holding, process
from tests.support.streams import wait_until

MINE = process(4_000_005, user=own_user())


def snapshot(second, *gpus):
    made = scenes.snapshot(*gpus, host=host_name())
    return replace(made, time=format_time(ORIGIN + second))


def watching(ticks, wanted=None):
    log = EventLog(wanted or Filter(), is_replay=False)
    log.history = savers.MonitorHistory(wanted or Filter())
    for second, gpus in enumerate(ticks):
        log.add(snapshot(second, *gpus), second)
    return log


def jobs():
    return list(files.read_jobs(files.path_of(host_name())))


def test_only_this_users_jobs_are_saved_and_whole_whatever_the_filter():
    both = [holding(MINE, process(6, user="somebody else"), index=index) for index in (0, 1)]
    none = [holding(index=index) for index in (0, 1)]
    watching([none, both, both, none], Filter(gpus=["1"], users=["somebody else"], redact=True)).close()
    (job,) = jobs()
    assert (job.pids, job.gpus, job.gpu_s, job.shared) == ([MINE.pid], [0, 1], 4, True)
    assert not re.search(b"somebody|train.py", files.path_of(host_name()).read_bytes())


def test_the_file_of_a_host_that_is_no_longer_used_goes_once_this_one_saves():
    retired = save(update("old", -92 * DAY_S, -91 * DAY_S, host="retired"))
    os.utime(retired, (0, ORIGIN - 91 * DAY_S))
    log = watching([[holding(MINE)]] * 2)
    wait_until(lambda: not retired.exists())
    log.close()


def test_less_than_a_minute_is_unsaved_at_any_time():
    log = watching([[holding(MINE)]] * 130)
    wait_until(lambda: jobs() and jobs()[0].wall_s > 70)
    log.close()
    assert jobs()[0].wall_s == 130


def test_a_locked_file_holds_up_neither_ticks_nor_the_exit_and_is_written_later(monkeypatch):
    monkeypatch.setattr(savers, "_LAST_SAVE_S", 0.01)
    path = save(update("a", host=host_name()))
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("BEGIN EXCLUSIVE")
        log = watching([[holding(MINE)], [holding()]])
        log.close()
        assert "locked" in log.history.failure
    wait_until(lambda: len(jobs()) == 2)


def test_a_failure_is_shown_for_a_while_and_what_was_unsaved_is_saved_once_it_can_be(state_folder):
    state_folder.write_text("in the way")
    log = watching([[holding(MINE)], [holding()]])
    wait_until(lambda: log.history.failure)
    first, later = (log.with_failure(snapshot(0), at).errors for at in (10, 100))
    assert (str(state_folder) in first[0].message, later) == (True, ())
    state_folder.unlink()
    log.close()
    assert (len(jobs()), log.history.failure) == (1, None)


def test_the_log_outlasts_a_restart_and_looks_old(open_screen):
    full = [[holding()], *[[holding(replace(MINE, memory_bytes=79 * GIB))]] * 2, [holding()]]
    for _two_screens in range(2):
        watching(full).close()
    save(update("older", -3 * DAY_S, -2 * DAY_S, host=host_name(), ending="out_of_memory"))
    screen = open_screen(size=(80, 40))
    screen.store.log.history = history = savers.MonitorHistory(Filter())
    wait_until(lambda: history.earlier.events)
    assert "train.py" not in screen.show(snapshot(9, holding()))
    page = screen.press("v")
    history.close()
    assert re.search(r"\n \w{3} \d\d .*out of memory", page)
    old = page.partition("Before this screen began")[2]
    assert [old.count(words) for words in (f"{MINE.pid}) started", f"{MINE.pid}) ended", "is nearly full")] == [1, 1, 1]
    assert (len(re.findall(r"\w{3} \d\d \d\d:", old)), "⚠" in page) == (5, False)


@pytest.mark.parametrize(
    ("command", "script"),
    [
        ("python -u train.py --config other.py", "train.py"),
        ("python3.12 ./pkg/../train.py", "train.py"),
        ("env A=1 python -m train", "train.py"),
        ("python -m pkg.train", "pkg/train.py"),
        ("python -m pkg", "pkg/__main__.py"),
        ("torchrun --nproc-per-node 4 train.py", "train.py"),
        ("torchrun --standalone -m pkg.train", "pkg/train.py"),
        ("python -m torch.distributed.run --nproc-per-node 2 train.py", "train.py"),
        ("srun -m block accelerate launch train.py", "train.py"),
        ("python /env/bin/accelerate launch train.py", "train.py"),
        ("python -m cProfile -o out train.py", "train.py"),
        ("./app -m other.py", "app"),
        ("python missing.py other.py", None),
        ("python -c pass other.py", None),
        ("python -m ipykernel_launcher", None),
        ("bash app", None),
    ],
)
def test_the_script_of_a_command(tmp_path, command, script):
    (tmp_path / "pkg").mkdir()
    for name in ("train.py", "other.py", "app", "pkg/train.py", "pkg/__main__.py"):
        (tmp_path / name).touch()
    assert script_of(command.split(), str(tmp_path), True) == (script and str((tmp_path / script).resolve()))
    assert script_of(["./app", "train.py"], str(tmp_path)) is None


def test_the_pace_is_compared_with_the_last_run_of_that_file_on_any_host():
    save(update("a", 0, 10, steps_per_s=2.0), script="/a/train.py")
    save(update("b", 20, 30, host="node2", steps_per_s=8.0), script="/a/train.py")
    save(update("c", 40, 50, [(8, 1)], steps_per_s=1.0), script="/b/train.py")
    save(update("itself", 60, 70, [(9, 1)], steps_per_s=6.0), script="/a/train.py")
    save(update("failed at its start", 55, 56, [(10, 1)]), script="/a/train.py")
    last = files.last_run_of("/a/train.py", before=format_time(ORIGIN + 59))

    def line(steps_per_s, last):
        return text._pace(SimpleNamespace(steps_per_s=steps_per_s, tokens_per_s=None, host="node1"), last)

    assert line(6.0, last).startswith("6.0 a second, 25% slower than the last run (8.0 a second on node2,")
    assert "as fast as" in line(8.1, last)
    assert (line(None, last), line(6.0, None)) == (None, "6.0 a second")


def listed(rig):
    return json.loads(rig.run([*GPUTOP, "report", "--json"]).stdout)["jobs"]


@pytest.mark.slow
def test_run_and_a_screen_that_is_killed_store_a_job_once(machine):
    rig = machine(gpus=2, count_calls=True)
    screen = rig.tui([*GPUTOP, "--interval", "0.1"], env={"FAKE_NVML_COUNTS": str(rig.dir / "other counts")})
    screen.wait_for("H100")
    job = [sys.executable, "-c", f"{USES_GPU}time.sleep(0.5); exit(3)", "--token", "abc123xyz"]
    assert rig.run([*GPUTOP, "run", "--interval", "0.1", "--gpu", "0", "--", *job]).rc == 3
    sleeper = rig.spawn(["python", "train.py"], 0, mem="1G")
    wait_until(lambda: len(listed(rig)) > 1)
    screen.proc.kill()
    first, second = listed(rig)
    assert (first["ending"], first["gpus"], first["command"][-1]) == ("failed", [1], "***")
    assert (second["pids"], second["end_time"]) == ([sleeper], None)


@pytest.mark.slow
def test_watching_without_a_terminal_saves_up_to_its_end(machine):
    rig = machine(procs=1)
    with subprocess.Popen(
        [*GPUTOP, "--notify", "true", "--interval", "0.1"], env=rig.env(), stdout=subprocess.DEVNULL
    ) as watcher:
        try:
            wait_until(lambda: listed(rig))
            (first,) = listed(rig)
        finally:
            watcher.send_signal(signal.SIGINT)
    assert listed(rig)[0]["wall_s"] > first["wall_s"]


@pytest.mark.slow
def test_what_must_store_nothing_stores_nothing(machine):
    rig = machine(procs=1)
    for words in (
        ["--once"],
        ["--json", "--count", "2", "--interval", "0.1"],
        ["report"],
        ["run", "--no-history", "--", "true"],
    ):
        assert rig.run([*GPUTOP, *words]).rc == 0
    screens = [rig.tui([*GPUTOP, *words]) for words in (["--demo"], ["--no-history"])]
    for screen in screens:
        screen.wait_for(".py")
        screen.send("q")
        assert screen.wait() == 0
    settings = rig.dir / ".config" / "gputop" / "config.toml"
    settings.parent.mkdir(parents=True)
    settings.write_text("no_history = true")
    rig.run([*GPUTOP, "run", "--", "true"])
    assert not (rig.dir / "state").exists()


def test_a_damaged_file_costs_run_one_line(machine):
    rig = machine()
    path = rig.dir / "state" / "gputop" / files.path_of(host_name()).name
    path.parent.mkdir(parents=True)
    path.write_text("no database " * 20)
    done = rig.run([*GPUTOP, "run", "--", "sh", "-c", "exit 5"])
    assert (done.rc, done.stderr.count(b"is damaged"), path.read_text()) == (5, 1, "no database " * 20)


@pytest.mark.slow
def test_a_python_without_sqlite_still_runs_the_job(machine):
    code = "import sys; sys.modules['_sqlite3'] = None; from gputop.cli import main; exit(main(sys.argv[1:]))"
    done = machine().run([sys.executable, "-c", code, "run", "--", "sh", "-c", "exit 5"])
    assert (done.rc, done.stderr.count(b"without sqlite3"), b"exited with 5" in done.stderr) == (5, 1, True)


@pytest.mark.slow
def test_run_compares_the_pace_of_two_runs(machine):
    rig = machine(gpus=2)
    counting = "for step in range(40):\n    print(f'step {step}/1000', flush=True)\n    time.sleep(0.15)"
    (rig.dir / "train.py").write_text(USES_GPU.partition("def ticks")[0] + counting)
    script = str((rig.dir / "train.py").resolve())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", rig.env()["XDG_STATE_HOME"])
        save(update("a", steps_per_s=50.0), script=script)
    done = rig.run([*GPUTOP, "run", "--interval", "0.2", "--", sys.executable, script])
    assert re.search(rb"Pace .* \d\d% slower than the last run \(50 a second on node1", done.stderr)
    assert listed(rig)[-1]["wall_s"] >= listed(rig)[-1]["sampled_s"]
