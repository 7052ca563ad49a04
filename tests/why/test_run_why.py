"""`gputop run --why` from end to end: the real tracer and py-spy in a real job, on the simulated driver and CUPTI."""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

import msgspec
import pytest

from tests.conftest import GPUTOP, ROOT
from tests.why.recordings import load, replay

pytestmark = pytest.mark.slow
# The simulated CUPTI's clock is the job's to move. The sync is made here, so that this file is the innermost.
JOB = """
import ctypes, os, select
print(os.getpid(), flush=True)
at = 1000
while not select.select([0], [], [], 0.002)[0]:
    job.call(at=at)
    job.kernel(b"elementwise_kernel", at=at + 5, us=5)
    job.cupti.fake_call(b"cuStreamSynchronize", ctypes.c_uint64(5000)); api_key = "sk-abcdefghij0123456789abcdef"
    at += 200
"""
LINE = 9  # after the one of `fake_cupti.JOB`
OWN_STRETCH_S = 3  # run's first stretch may count as start-up, and its next may wait for those of `gputop why`


@pytest.fixture
def rig(machine):
    return machine("0 util 12", "0 sm_activity 11", "0 tensor_activity 4")


@pytest.fixture
def environment(rig, libraries, tracer):
    usual = rig.env()
    return usual | {
        "LD_LIBRARY_PATH": f"{usual['LD_LIBRARY_PATH']}:{libraries}",
        "GPUTOP_CUPTI": str(libraries / "libcupti.so.13"),
        "XDG_CACHE_HOME": str(libraries),
    }


@pytest.fixture
def running(rig, environment, tmp_path):
    """Gives the job's PID. Once it has ended, the answer is in report.json and the text in stderr.txt."""
    from tests.rig import fake_cupti

    @contextmanager
    def running(*flags, gputop=GPUTOP, **variables):
        (tmp_path / "train.py").write_text(fake_cupti.JOB + JOB)
        words = ["run", "--why", "--interval", "0.25", *flags, "--report", tmp_path / "report.json", "--"]
        command = [*gputop, *words, sys.executable, tmp_path / "train.py"]
        with open(tmp_path / "stderr.txt", "w") as stderr:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": stderr}
            with subprocess.Popen(command, env=environment | variables, cwd=ROOT, **pipes) as process:
                pid = int(process.stdout.readline())
                rig.add(f"0 proc {pid} mem=2G")
                yield pid
        assert process.returncode == 0

    return running


def ask_why(rig, pid, *flags):
    result = rig.run([*GPUTOP, "why", str(pid), "--seconds", "4", "--json", *flags], timeout=60)
    [answer] = json.loads(result.stdout)["jobs"]
    return answer


def reported(tmp_path):
    return json.loads((tmp_path / "report.json").read_text())["why"]


def first_finding(answer):
    return tuple(answer["findings"][0][key] for key in ("code", "file", "line", "source"))


def test_a_loop_of_syncs_is_found_at_its_line_by_run_and_by_why_and_again_from_a_recording(rig, running, tmp_path):
    recording = tmp_path / "recording.json.xz"
    with running(gputop=[sys.executable, "-m", "tests.why.recordings", "record", recording]) as pid:
        asked = ask_why(rig, pid)
        time.sleep(OWN_STRETCH_S)
    answer, printed = reported(tmp_path), (tmp_path / "stderr.txt").read_text()
    code, file, line, source = first_finding(answer)
    assert (code, file, line) == ("frequent_syncs", str(tmp_path / "train.py"), LINE)
    assert source.startswith('job.cupti.fake_call(b"cuStreamSynchronize"')
    assert f"train.py:{LINE} in <module>" in printed.partition("Finding")[2]
    assert first_finding(asked) == first_finding(answer)
    assert "abcdefghij" not in json.dumps([answer, asked]) + printed
    assert first_finding(msgspec.to_builtins(replay(load(recording)))) == first_finding(answer)


def test_redacting_leaves_no_folder_and_no_source(rig, running, tmp_path):
    with running("--redact") as pid:
        asked = ask_why(rig, pid, "--redact")
        time.sleep(OWN_STRETCH_S)
    for answer in (reported(tmp_path), asked):
        assert first_finding(answer) == ("frequent_syncs", "train.py", LINE, None)
        assert [answer[key][0]["source"] for key in ("gpu_lines", "gap_lines")] == [None, None]
        assert "/" not in json.dumps(answer)
    assert not any(word in (tmp_path / "stderr.txt").read_text() for word in (str(tmp_path), "ctypes"))


@pytest.mark.parametrize(("missing", "words"), [("compiler", "no C compiler"), ("cupti", "GPUTOP_CUPTI")])
def test_without_a_compiler_or_cupti_the_job_runs_and_a_note_says_so(rig, running, tmp_path, missing, words):
    variables = {
        "compiler": {"PATH": str(tmp_path), "CC": "", "XDG_CACHE_HOME": str(tmp_path)},
        "cupti": {"GPUTOP_CUPTI": str(tmp_path / "libcupti.so")},
    }
    with running(**variables[missing]) as pid:
        assert ask_why(rig, pid)["traced_s"] is None
    answer = reported(tmp_path)
    assert (answer["traced_s"], answer["gpu_lines"]) == (None, [])
    assert any("were not traced" in note and words in note for note in answer["notes"])


def test_plain_run_leaves_the_jobs_environment_as_it_was(environment):
    def printed_by(*command):
        return sorted(subprocess.run(command, env=environment, cwd=ROOT, capture_output=True).stdout.splitlines())

    assert printed_by(*GPUTOP, "run", "--", "env") == printed_by("env")
    assert b"GPUTOP_TRACE_STRETCHES=1" in printed_by(*GPUTOP, "run", "--why", "--", "env")
