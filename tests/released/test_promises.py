"""What a release offered keeps working. Each release has a folder here, made by it and never edited."""

import argparse
import csv
import gzip
import io
import json
import sys
from pathlib import Path

import msgspec
import pytest

from gputop.cli.monitor import fill_in_settings
from gputop.history import files
from gputop.model import parse_time
from gputop.run.report import RunReport
from tests.history.made_up import save, update
from tests.released import names
from tests.support import streams

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

cli = streams.cli
RELEASES = [path.parent for path in Path(__file__).parent.glob("*/names.json")]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16")


def released(find):
    """By any release."""
    lists = (json.loads((release / "names.json").read_text()).get(find.__name__, ()) for release in RELEASES)
    return {name for of_one_release in lists for name in of_one_release}


def contains(new, old):
    """Whether a JSON value is the old one, perhaps with more keys."""
    if isinstance(old, dict):
        return all(key in new and contains(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(contains, new, old))
    return new == old


@pytest.mark.parametrize("find", names.WITHOUT_A_DRIVER)
def test_no_name_has_gone(find):
    assert released(find) - find() == set()


@pytest.mark.parametrize("find", names.WITH_A_DRIVER)
def test_no_metric_and_no_key_of_a_report_has_gone(find, machine):
    assert released(find) - find(machine()) == set()


@each_release
@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_its_recording_opens_whole(release, cli, encoding):
    packed = (release / "recording.jsonl.gz").read_bytes()
    text = gzip.decompress(packed).decode()
    result = cli("--json", "--stream", replay=text.encode(encoding) if encoding else packed)
    recorded = [json.loads(line) | {"source": "replay"} for line in text.splitlines()]
    assert result.code == 0
    assert contains([json.loads(line) for line in result.out.splitlines()], recorded)


@each_release
def test_csv_keeps_its_columns_their_order_and_their_values(release, cli):
    old = list(csv.DictReader(io.StringIO((release / "recording.csv").read_text())))
    new = list(csv.DictReader(io.StringIO(cli("--csv", "--stream", "--replay", release / "recording.jsonl.gz").out)))
    assert [name for name in new[0] if name in old[0]] == list(old[0])
    assert contains(new, old)


@each_release
def test_its_report_of_a_run_opens_whole(release, cli):
    saved = json.loads((release / "run-report.json").read_text())
    old = {key: value for key, value in saved.items() if key not in ("trace", "why")}  # which only scripts read
    assert contains(json.loads(msgspec.json.encode(msgspec.convert(old, RunReport))), old)
    [job] = json.loads(cli("report", release / "run-report.json", "--json").out)["jobs"]
    assert contains(job, {key: old[key] for key in ("command", "start_time", "wall_s", "energy_j", "main_limit")})


@each_release
def test_replaying_its_report_of_a_run_points_to_the_command_that_opens_it(release, cli):
    result = cli("--once", "--replay", release / "run-report.json")
    assert (result.code, "open it with `gputop report`" in result.err) == (1, True)


@each_release
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_its_settings_open_whole(release, cli, tmp_path, encoding):
    text = (release / "config.toml").read_text()
    (tmp_path / "gputop").mkdir()
    (tmp_path / "gputop" / "config.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    args = argparse.Namespace()
    fill_in_settings(args)
    assert contains(vars(args), {key.replace("-", "_"): value for key, value in tomllib.loads(text).items()})


@pytest.mark.parametrize("saved", list(Path(__file__).parent.glob("history-*")), ids=lambda folder: folder.name)
def test_a_history_of_each_schema_opens_whole_and_takes_more(saved, cli, monkeypatch):
    old = json.loads((saved / "report.json").read_text())
    monkeypatch.setattr("time.time", lambda: parse_time(old["end_time"]))  # or it would be past its 90 days
    files.folder().mkdir(parents=True)
    files.path_of("node1").write_bytes(gzip.decompress((saved / "history-node1.sqlite.gz").read_bytes()))
    assert contains(json.loads(cli("report", "--json").out), old)
    save(update("a later look at its first job", 3000, 3500))
    jobs = json.loads(cli("report", "--json").out)["jobs"]
    assert [job["sampled_s"] for job in jobs] == [3500, 1000]
