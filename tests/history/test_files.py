"""What is stored, once, and what becomes of files that are damaged, locked or newer."""

import json
import os
import random
import shutil
import sqlite3
import sys
import time
from contextlib import closing

import pytest

from gputop.errors import GputopError
from gputop.events.event import HostEvent
from gputop.history import files
from gputop.history.observations import merged
from gputop.host.clock import boot_id
from gputop.host.machine import host_name
from gputop.host.process_stat import read_stat
from gputop.model import format_time
from gputop.sources.filters import Filter
from gputop.units import DAY_S
from tests.history.made_up import ORIGIN, WATTS, save, update
from tests.support import streams

cli = streams.cli
NOW = time.time() - ORIGIN


def stored(*updates):
    return list(files.read_jobs(save(*updates)))


def test_any_overlapping_views_count_each_second_once():
    for seed in range(100):
        chance = random.Random(seed)
        spans = [sorted(chance.sample(range(200), 2)) for _ in range(chance.randint(2, 5))]
        job = merged([update(str(number), *span, gpus=(0, 1)).observation for number, span in enumerate(spans)])
        seconds = {second for span in spans for second in range(*span)}
        assert job.wall_s == max(seconds) + 1 - min(seconds)
        assert (job.sampled_s, job.gpu_s) == pytest.approx((len(seconds), 2 * len(seconds)), abs=0.01)
        assert job.energy_j == pytest.approx(2 * WATTS * len(seconds), abs=0.1)
        assert job.verdicts_s == pytest.approx({"busy": len(seconds)}, abs=0.01)


def test_a_restart_keeps_the_earlier_hours():
    before = update("a", 0, 3000, has_ended=False, util_pct=100.0, peak_memory_bytes=9)
    after = update("b", 4000, 5000, started_unseen=True, util_pct=0.0, verdict="holding", peak_memory_bytes=5)
    (job,) = stored(before, after)
    assert (job.start_time, job.end_time) == (before.observation.record.start_time, after.observation.record.end_time)
    assert (job.wall_s, job.sampled_s, job.util_pct, job.peak_memory_bytes) == (5000, 4000, 75, 9)
    assert (job.main_limit.code, job.main_limit.time_pct) == ("busy", 75)
    assert (job.started_unseen, job.ended_unseen, job.is_whole) == (False, False, False)


@pytest.mark.parametrize("order", [1, -1])
def test_run_joins_what_a_screen_took_for_two_jobs_and_its_ending_wins(order):
    of_a_screen = [
        update("a", 0.5, 100.5, [(7, 1)], gpus=[0], ending="finished", steps_per_s=5.0),
        update("b", 0.5, 100.5, [(8, 1)], gpus=[1]),
    ]
    run = update("run", 0, 100, [(7, 1), (8, 1)], is_of_run=True, gpus=[0, 1], ending="failed", command=("sweep",))
    (job,) = stored(*[*of_a_screen, run][::order])
    assert (job.command, job.ending, job.pids, job.steps_per_s) == (("sweep",), "failed", [7, 8], 5)
    assert (job.wall_s, job.gpu_s, job.energy_j) == (100, 200, 200 * WATTS)


def test_the_figures_of_run_count_before_those_of_a_screen():
    (job,) = stored(update("a", 0, 101, verdict="holding"), update("run", 0, 100, is_of_run=True))
    assert (job.main_limit.code, job.main_limit.time_pct) == ("busy", 100)


def test_a_screen_that_was_killed_does_not_keep_a_job_open_that_another_saw_end():
    (job,) = stored(update("a", 0, 100, ending="killed"), update("b", 0, 100.4, has_ended=False))
    assert (job.ending, job.ended_unseen) == ("killed", False)


def test_a_pid_that_is_used_again_is_another_job():
    assert len(stored(update("a"), update("b", processes=[(7, 2)]), update("c", boot_id="next"))) == 3


def test_a_job_whose_end_nobody_saw():
    own, here = (os.getpid(), read_stat(os.getpid()).start_id), {"host": host_name(), "boot_id": boot_id() or ""}
    dead, alive = stored(
        update("a", processes=[own], has_ended=False, **here),
        update("b", processes=[(own[0], own[1] - 1)], has_ended=False, **here),
    )
    elsewhere = {"host": f"not {host_name()}", "has_ended": False}
    stale, fresh = stored(update("c", 0, NOW + 3600, **elsewhere), update("d", processes=[(8, 1)], **elsewhere))
    assert (alive.end_time, fresh.end_time) == (None, None)
    for job in (dead, stale):
        assert (job.end_time is None, job.ended_unseen, job.ending) == (False, True, None)


def test_what_is_older_than_90_days_is_removed():
    path = save(update("old", -91 * DAY_S, -90 * DAY_S), update("new", -89 * DAY_S, -88 * DAY_S, [(8, 1)]))
    with closing(sqlite3.connect(path)) as database:
        for table in ("jobs", "observations", "processes"):
            assert database.execute(f"SELECT count(*) FROM {table}").fetchall() == [(1,)]


def test_only_a_readable_file_with_nothing_left_to_keep_is_removed():
    paths = {host: save(update(host, -92 * DAY_S, -91 * DAY_S, host=host)) for host in ("retired", "damaged", "used")}
    paths["copied"] = save(update("copied", host="copied"))
    paths["damaged"].write_bytes(b"no database" * 100)
    for host in ("retired", "damaged", "copied"):
        os.utime(paths[host], (0, time.time() - 91 * DAY_S))
    files.remove_expired_files()
    assert [host for host, path in paths.items() if not path.exists()] == ["retired"]


def test_a_warning_is_stored_once_however_many_tell_of_it():
    path = files.path_of("node1")
    for at, stood_at_start in ((0, False), (1, False), (3000, True), (6000, False)):
        files.save(path, [], [(HostEvent(format_time(ORIGIN + at), "thermal", "Hot.", "node1", 0), stood_at_start)])
    assert [event.time for event in files.read_warnings(path)] == [format_time(ORIGIN + at) for at in (0, 6000)]


@pytest.mark.parametrize("host", ["node1", "../../x", "..", "a?mode=rw#%41", "名前"])
def test_the_file_is_private_and_in_its_folder_whatever_the_host_is_called(host, state_folder):
    path = save(update("a", host=host))
    assert list((state_folder / "gputop").iterdir()) == files.all_paths() == [path]
    assert [job.host for job in files.read_jobs(path)] == [host]
    if sys.platform != "win32":
        path.chmod(0o644)
        save(update("b", host=host))
        assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)


@pytest.mark.skipif(sys.platform == "win32" or os.geteuid(), reason="needs root")
def test_root_leaves_another_users_history_alone():
    os.chown(save(update("a")), 12345, -1)
    with pytest.raises(GputopError, match="belongs to another user"):
        save(update("b"))


def execute(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute(statement)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.write_bytes(b"no database" * 99), "is damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "is damaged"),
        (lambda path: execute(path, "PRAGMA user_version = 0"), "holds no history"),
        (lambda path: execute(path, "PRAGMA user_version = 2"), "newer than this gputop"),
    ],
)
def test_a_bad_file_is_named_and_left_alone_and_the_other_hosts_are_listed(cli, harm, cause):
    path = save(update("a"))
    harm(path)
    before = path.read_bytes()
    assert cli("report").code == 1
    with pytest.raises(GputopError, match=cause):
        save(update("b"))
    save(update("c", host="node2"))
    code, out, err = cli("report", "--json")
    assert (code, [job["host"] for job in json.loads(out)["jobs"]]) == (0, ["node2"])
    assert (str(path) in err, cause in err, path.read_bytes() == before) == (True, True, True)


def test_a_file_whose_writer_died_in_a_change_is_read_and_not_touched():
    path, crashed = save(update("a")), files.path_of("crashed")
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("PRAGMA cache_size = 1; BEGIN; UPDATE jobs SET record = zeroblob(500000)")
        for suffix in ("", "-journal"):
            shutil.copy(f"{path}{suffix}", f"{crashed}{suffix}")
    before = crashed.read_bytes()
    assert [job.pids for job in files.read_jobs(crashed)] == [[7]]
    assert crashed.read_bytes() == before


def test_a_reader_holds_no_lock_between_its_rows(monkeypatch):
    monkeypatch.setattr(files, "_ROWS_AT_A_TIME", 2)
    monkeypatch.setattr(files, "_WRITER_WAIT_S", 0)
    jobs = files.read_jobs(save(*(update(str(pid), processes=[(pid, 1)]) for pid in range(5))))
    first = next(jobs)
    save(update("later", processes=[(9, 1)]))
    assert [job.pids[0] for job in (first, *jobs)] == [4, 3, 2, 1, 0]


def test_a_filter_for_jobs_narrows_their_stalls_and_no_other_warning():
    events = [HostEvent("", code, "", "node1", gpu=0, pid=5) for code in ("job_stalled", "thermal")]
    filters = (Filter(pids=[5]), Filter(pids=[6]), Filter(users=["nobody at all"]))
    assert [len(files.narrowed_warnings(events, each)) for each in filters] == [2, 1, 1]
