"""The SQLite files of the history, one for each host.

Homes are often on NFS. So the journal stays SQLite's default, since WAL needs shared memory, and a file is open only
for as long as it is used. Any call here may block.
"""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import quote

import msgspec
import platformdirs.unix
from msgspec.structs import replace

from gputop.errors import GputopError
from gputop.events.event import HostEvent
from gputop.history.observations import Observation, merged
from gputop.host.clock import boot_id
from gputop.host.machine import host_name
from gputop.host.process_stat import is_alive
from gputop.host.relatives import own_user
from gputop.jobs.record import JobRecord
from gputop.model import format_time, may_name_gpu, parse_time
from gputop.sources.filters import Filter
from gputop.text.commands import without_arguments
from gputop.units import DAY_S

with suppress(ImportError):  # a Python that was built without it still runs the rest of gputop
    import sqlite3

KEPT_S = 90 * DAY_S
_SCHEMA = 1
# A `record` is the JSON of a job in `report --json`, and an `event` that of an event, so new keys need no new schema.
_DEFINITIONS = """
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    saved_at REAL NOT NULL,  -- in seconds since 1970
    script TEXT,
    record TEXT NOT NULL  -- merged from its observations
);
CREATE TABLE observations (
    id TEXT PRIMARY KEY,
    job_id INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    record TEXT NOT NULL,
    start_s REAL NOT NULL,  -- since the boot
    is_of_run INTEGER NOT NULL
);
CREATE TABLE processes (
    boot_id TEXT NOT NULL,
    pid INTEGER NOT NULL,
    start_id INTEGER NOT NULL,
    job_id INTEGER NOT NULL REFERENCES jobs ON DELETE CASCADE,
    PRIMARY KEY (boot_id, pid, start_id)
) WITHOUT ROWID;
CREATE TABLE warnings (began_at REAL NOT NULL, event TEXT NOT NULL);
CREATE INDEX jobs_by_time ON jobs (saved_at);
CREATE INDEX jobs_by_script ON jobs (script);
CREATE INDEX observations_by_job ON observations (job_id);
CREATE INDEX processes_by_job ON processes (job_id);
CREATE INDEX warnings_by_time ON warnings (began_at)
"""
_WRITER_WAIT_S = 10.0
_READER_WAIT_S = 1.0
_ROWS_AT_A_TIME = 500  # a reader holds the lock only while it fetches these
_STILL_WATCHED_S = 180.0  # a gputop saves every minute, and the hosts' clocks differ
_SAME_WARNING_S = 120.0

_decode_job = msgspec.json.Decoder(JobRecord).decode
_decode_event = msgspec.json.Decoder(HostEvent).decode


def folder() -> Path:
    if sys.platform == "win32":  # as for the settings, the variable counts for more than the Windows shell
        return Path(os.environ.get("LOCALAPPDATA") or platformdirs.user_state_dir(), "gputop")
    return platformdirs.unix.Unix("gputop").user_state_path


def path_of(host: str) -> Path:
    return folder() / f"history-{quote(host, safe='')}.sqlite"


def all_paths() -> list[Path]:
    with _naming_failures(folder()):
        names = os.listdir(folder()) if folder().exists() else []
    return [folder() / name for name in sorted(names) if name.startswith("history-") and name.endswith(".sqlite")]


@contextmanager
def _naming_failures(path: Path) -> Iterator[None]:
    if "sqlite3" not in globals():
        raise GputopError("this Python was built without sqlite3, which the history needs")
    try:
        yield
    except OSError as error:
        raise GputopError(f"{path}: {error.strerror}") from None
    except sqlite3.OperationalError as error:  # it is locked, or the disk is full
        raise GputopError(f"{path}: {error}") from None
    except (sqlite3.Error, msgspec.MsgspecError, ValueError) as error:
        raise GputopError(f"{path} is damaged ({error}): move it away to start a new one") from None


def _has_tables(database: sqlite3.Connection, path: Path) -> bool:
    """It refuses any file that is neither empty nor of this schema."""
    query = "SELECT user_version, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version"
    [(version, tables)] = database.execute(query).fetchall()
    if version > _SCHEMA:
        raise GputopError(f"{path} has schema {version}, which is newer than this gputop reads ({_SCHEMA}): upgrade it")
    if tables and version != _SCHEMA:
        raise sqlite3.DatabaseError("it holds no history")
    return bool(tables)


def is_repeat(event: HostEvent, earlier: HostEvent, stood_at_start: bool) -> bool:
    """Whether two gputops have told of one warning. One that is restarted tells again of those that still stand."""
    if (event.code, event.gpu, event.pid) != (earlier.code, earlier.gpu, earlier.pid):
        return False
    is_another_fault = event.code == "xid" and event.text != earlier.text
    apart_s = abs(parse_time(event.time) - parse_time(earlier.time))
    return not is_another_fault and apart_s <= (DAY_S if stood_at_start else _SAME_WARNING_S)


# --- Writing


class JobUpdate(NamedTuple):
    id: str
    """It replaces what was saved under this before."""
    observation: Observation
    saved_at: float
    processes: Sequence[tuple[str, int, int]]
    """Each has its boot, PID and `start_id`. Updates that have one in common are of one job."""
    script: str | None


def save(path: Path, jobs: Iterable[JobUpdate], warnings: Iterable[tuple[HostEvent, bool]] = ()) -> None:
    """All of it is saved, or nothing. Each warning comes with whether it stood when its gputop started."""
    with _naming_failures(path):
        _create_if_missing(path)
        with closing(sqlite3.connect(path, timeout=_WRITER_WAIT_S, isolation_level=None)) as database:
            database.execute("PRAGMA foreign_keys = ON")
            database.execute("BEGIN IMMEDIATE")
            if not _has_tables(database, path):
                for definition in _DEFINITIONS.split(";"):  # `executescript` would give up the lock
                    database.execute(definition)
                database.execute(f"PRAGMA user_version = {_SCHEMA}")
            for each, mode in ((path.parent, 0o700), (path, 0o600)):  # a copy may have come with others
                each.chmod(mode)
            for job in jobs:
                _add_job(database, job)
            for warning in warnings:
                _add_warning(database, *warning)
            database.execute("DELETE FROM jobs WHERE saved_at < ?", [time.time() - KEPT_S])
            database.execute("DELETE FROM warnings WHERE began_at < ?", [time.time() - KEPT_S])
            database.execute("COMMIT")


def remove_expired_files() -> None:
    """Those of hosts that are no longer used, whose old jobs no save removes. One that can't be read stays."""
    for path in all_paths():
        with suppress(OSError, GputopError):
            if path.stat().st_mtime < time.time() - KEPT_S and not (any(read_jobs(path)) or read_warnings(path)):
                path.unlink()


def _add_job(database: sqlite3.Connection, update: JobUpdate) -> None:
    execute = database.execute
    found = execute("SELECT job_id FROM observations WHERE id = ?", [update.id]).fetchall()
    for process in update.processes:
        found += execute("SELECT job_id FROM processes WHERE (boot_id, pid, start_id) = (?, ?, ?)", process)
    ids = sorted({job_id for (job_id,) in found})
    job_id = ids[0] if ids else execute("INSERT INTO jobs VALUES (NULL, 0, NULL, '')").lastrowid
    for other in ids[1:]:  # a screen took them for several jobs, but `run` started them all
        execute("UPDATE observations SET job_id = ? WHERE job_id = ?", (job_id, other))
        execute("UPDATE processes SET job_id = ? WHERE job_id = ?", (job_id, other))
        execute("DELETE FROM jobs WHERE id = ?", [other])
    for process in update.processes:
        execute("INSERT OR IGNORE INTO processes VALUES (?, ?, ?, ?)", (*process, job_id))
    record, start_s, is_of_run = update.observation
    execute("REPLACE INTO observations VALUES (?, ?, ?, ?, ?)", (update.id, job_id, _json(record), start_s, is_of_run))
    rows = execute("SELECT record, start_s, is_of_run FROM observations WHERE job_id = ?", [job_id])
    record = merged([Observation(_decode_job(text), *rest) for text, *rest in rows])
    script = "coalesce(?, script)" if is_of_run else "coalesce(script, ?)"
    execute(
        f"UPDATE jobs SET saved_at = max(saved_at, ?), script = {script}, record = ? WHERE id = ?",
        (update.saved_at, update.script, _json(record), job_id),
    )


def _add_warning(database: sqlite3.Connection, event: HostEvent, stood_at_start: bool) -> None:
    began_at = parse_time(event.time)
    recent = database.execute("SELECT event FROM warnings WHERE began_at >= ?", [began_at - DAY_S]).fetchall()
    if not any(is_repeat(event, _decode_event(text), stood_at_start) for (text,) in recent):
        database.execute("INSERT INTO warnings VALUES (?, ?)", (began_at, _json(event)))


def _create_if_missing(path: Path) -> None:
    if not path.is_absolute():
        raise GputopError("there is no home folder, and XDG_STATE_HOME names no other")
    if sys.platform != "win32" and os.geteuid() == 0:
        nearest = next(each for each in (path, *path.parents) if each.exists())
        if nearest.stat().st_uid != 0:  # as under `sudo -E`: root must neither lock the user out nor add its own jobs
            raise GputopError(f"{nearest} belongs to another user")
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.touch(mode=0o600)  # SQLite gives the journal the same mode


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


# --- Reading


def read_jobs(path: Path, since: float = 0.0, script: str | None = None) -> Iterator[JobRecord]:
    """Those that were there at that time or later. The one that was first saved last comes first."""
    since = max(since, time.time() - KEPT_S)
    query = (
        "SELECT id, saved_at, record FROM jobs WHERE id < :before AND +saved_at >= :since"  # the + keeps it in order
        f"{' AND script = :script' if script else ''} ORDER BY id DESC LIMIT {_ROWS_AT_A_TIME}"
    )
    with _reading(path) as database:
        wanted = {"before": sys.maxsize, "since": since, "script": script}
        while database and (rows := database.execute(query, wanted).fetchall()):
            for job_id, saved_at, text in rows:
                job = _decode_job(text)
                if job.end_time is None and not _still_runs(database, job_id, job.host, saved_at):
                    job = replace(job, end_time=format_time(parse_time(job.start_time) + job.wall_s), ended_unseen=True)
                yield job
            wanted["before"] = job_id


def _still_runs(database: sqlite3.Connection, job_id: int, host: str, saved_at: float) -> bool:
    """Only this machine's processes can be looked at."""
    query = "SELECT pid, start_id FROM processes WHERE job_id = ? AND boot_id = ?"
    if host == host_name():
        return any(is_alive(*process) for process in database.execute(query, (job_id, boot_id() or "")).fetchall())
    return time.time() - saved_at < _STILL_WATCHED_S


def last_run_of(script: str, before: str) -> JobRecord | None:
    """Of those that started before this time, had a pace and have ended, on any host whose file can be read."""
    runs: list[JobRecord] = []
    for path in all_paths():
        with suppress(GputopError):
            runs += (job for job in read_jobs(path, script=script) if job.steps_per_s and job.end_time)
    return max((job for job in runs if job.start_time < before), key=lambda job: job.start_time, default=None)


def read_warnings(path: Path, since: float = 0.0) -> list[HostEvent]:
    """The earliest comes first."""
    query = "SELECT event FROM warnings WHERE began_at >= ?"
    with _reading(path) as database:
        rows = database.execute(query, [max(since, time.time() - KEPT_S)]).fetchall() if database else []
        events = [_decode_event(text) for (text,) in rows]
        return sorted(events, key=lambda event: parse_time(event.time))


@contextmanager
def _reading(path: Path) -> Iterator[sqlite3.Connection | None]:
    """It changes nothing. It gives None if nothing has been saved there yet."""
    with _naming_failures(path), ExitStack() as stack:
        if not path.exists():
            yield None
            return
        address = f"{path.absolute().as_uri()}?mode=ro"
        database = stack.enter_context(closing(sqlite3.connect(address, timeout=_READER_WAIT_S, uri=True)))
        try:
            has_tables = _has_tables(database, path)
        except sqlite3.OperationalError as error:
            if "readonly" not in str(error):
                raise
            # Its writer died in the middle of a change, which only a writer can undo. So that is done in a copy.
            copies = stack.enter_context(TemporaryDirectory(prefix="gputop-"))
            for suffix in ("-journal", ""):
                copy = shutil.copy(f"{path}{suffix}", copies)
            database = stack.enter_context(closing(sqlite3.connect(copy)))
            has_tables = _has_tables(database, path)
        yield database if has_tables else None


def narrowed_jobs(jobs: Iterable[JobRecord], wanted: Filter) -> list[JobRecord]:
    kept = [job for job in jobs if _names_a_gpu(wanted, job.gpus) and wanted.keeps_job(job.user, job.pids)]
    return list(map(_redacted, kept)) if wanted.redact else kept


def narrowed_warnings(events: Iterable[HostEvent], wanted: Filter) -> list[HostEvent]:
    """A stall is about a job, and the history has only this user's."""
    on_the_gpus = (event for event in events if event.gpu is None or _names_a_gpu(wanted, [event.gpu]))
    user = own_user()
    return [each for each in on_the_gpus if each.code != "job_stalled" or wanted.keeps_job(user, [each.pid or 0])]


def _names_a_gpu(wanted: Filter, indexes: Collection[int]) -> bool:
    """The history knows no UUIDs."""
    return not wanted.gpus or any(may_name_gpu(word, index, "") for word in wanted.gpus for index in indexes)


def _redacted(job: JobRecord) -> JobRecord:
    command = job.command and (without_arguments(job.command[0]),)
    return replace(job, command=command, name=job.name and without_arguments(job.name))
