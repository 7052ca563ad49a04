"""`gputop run --report` replaces nothing but an older report, and never leaves half of one."""

import errno
import json
import os
import subprocess
import sys

import pytest

from gputop.errors import UsageError
from gputop.run import report
from tests.conftest import GPUTOP
from tests.support.faults import patched

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files and a shell")
OLD_REPORT = json.dumps({"schema": 1, "command": ["old"], "exit_code": 0, "gpus": []})


def run(path, code="print('ran')", gputop=GPUTOP, **options):
    words = [*gputop, "run", "--report", path, "--", sys.executable, "-S", "-c", code]
    return subprocess.run(words, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options)


def test_a_script_is_refused_before_the_job_starts(tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")
    result = run(tmp_path / "train.py")
    assert (result.returncode, result.stdout, b"train.py is not a report" in result.stderr) == (2, b"", True)
    assert (tmp_path / "train.py").read_text() == "import torch\n"


@pytest.mark.parametrize("content", [b'{"lr": 0.1}', b"[1]", b"\x80\x04pickle", b'{"schema": 1, "gpus": []}\n' * 2])
def test_nor_is_any_other_file_taken_for_a_report(tmp_path, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(UsageError, match="not a report"):
        report.check_writable(str(tmp_path / "file"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_empty_file_or_an_older_report_may_be_replaced(tmp_path, encoding):
    for content in (b"", f"{OLD_REPORT}\r\n".encode(encoding)):
        (tmp_path / "file").write_bytes(content)
        report.check_writable(str(tmp_path / "file"))
        assert (tmp_path / "file").read_bytes() == content


@posix
def test_an_older_report_is_replaced_with_a_private_one_also_through_a_link(tmp_path):
    (tmp_path / "old").write_text(OLD_REPORT)
    (tmp_path / "old").chmod(0o644)
    (tmp_path / "link").symlink_to("old")
    assert run(tmp_path / "link").returncode == 0
    assert json.loads((tmp_path / "old").read_text())["command"][-1] == "print('ran')"
    assert ((tmp_path / "old").stat().st_mode & 0o777, sorted(os.listdir(tmp_path))) == (0o600, ["link", "old"])


@posix
def test_on_a_full_disk_the_old_report_stays(tmp_path):
    (tmp_path / "old").write_text(OLD_REPORT)
    no_room = patched("import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))")
    result = run(tmp_path / "old", "raise SystemExit(5)", no_room)
    assert (result.returncode, b"File too large" in result.stderr) == (5, True)
    assert ((tmp_path / "old").read_text(), os.listdir(tmp_path)) == (OLD_REPORT, ["old"])


def test_what_the_job_wrote_under_that_name_stays(tmp_path):
    result = run(tmp_path / "out", f"open({str(tmp_path / 'out')!r}, 'w').write('weights')")
    assert (result.returncode, (tmp_path / "out").read_text()) == (0, "weights")
    assert b"something else was written there" in result.stderr


@posix
def test_stdout_keeps_the_jobs_output_whether_it_is_a_pipe_or_a_file(tmp_path):
    outputs = [run("/dev/stdout").stdout]
    for path in ("/dev/stdout", tmp_path / "log"):
        with open(tmp_path / "log", "wb") as log:
            run(path, stdout=log)
        outputs.append((tmp_path / "log").read_bytes())
    for output in outputs:
        own, report = output.splitlines()
        assert (own, json.loads(report)["exit_code"]) == (b"ran", 0)


@posix
@pytest.mark.parametrize("path", ["{folder}/new/", "{folder}", "/dev/fd/999"])
def test_what_could_not_be_written_after_the_job_is_refused_before_it(tmp_path, path):
    with pytest.raises(UsageError, match="can't write the report"):
        report.check_writable(path.format(folder=tmp_path))
    assert os.listdir(tmp_path) == []


def test_a_file_that_is_mounted_by_itself_is_written_in_place(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(os, "replace", busy)
    report._replace(str(tmp_path / "mounted"), b"new")
    assert ((tmp_path / "mounted").read_bytes(), os.listdir(tmp_path)) == (b"new", ["mounted"])
