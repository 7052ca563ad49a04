"""The text of a line, from a file or from a notebook's history."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from datetime import datetime

import pytest
from msgspec.structs import replace

from gputop.model import Verdict
from gputop.why.answer import JobAnswer, Line
from gputop.why.notebooks import murmur2
from gputop.why.source_lines import SourceLines, origin_of
from gputop.why.stacks import Frame, location, place_of

on_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX system")


def started_now():
    return origin_of(os.getpid())._replace(started_at=time.time())


def shown(file, line, origin):
    source_lines, frame = SourceLines(), Frame(str(file), line, "f")
    source_lines.read([frame], origin)
    return location(*source_lines.named(frame.file, line)), source_lines.text_of(frame)


@on_posix
@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("touch old/checkpoint", "old()"),
        ("cp new/train.py old", None),
        ("cp -p new/train.py old", None),
        ("mv new/train.py old", None),
        ("ln -sf ../new/train.py old", None),
        ("rm current; ln -s new current", None),
    ],
)
def test_a_script_that_was_replaced_since_the_job_started_gives_no_text(tmp_path, command, text):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "train.py").write_text(f"first\n  {name}()\n")
    (tmp_path / "current").symlink_to("old")
    origin = started_now()
    time.sleep(0.03)
    subprocess.run(command, shell=True, cwd=tmp_path, check=True)
    assert shown(tmp_path / "current" / "train.py", 2, origin) == ("train.py:2", text)


FORKS = "import os, time\ntime.sleep(0.1)\nif not os.fork(): print(os.getpid(), flush=True)\nos.read(0, 1)"


@on_posix
def test_a_forks_code_is_as_old_as_its_parent():
    before = time.time()
    with subprocess.Popen([sys.executable, "-c", FORKS], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        after = time.time()
        assert before - 0.05 < origin_of(int(job.stdout.readline())).started_at < after + 0.05


@pytest.mark.parametrize(("codec", "source"), [("latin-1", "café()"), ("rot13", None)])
def test_source_is_read_in_the_codec_that_it_declares(tmp_path, codec, source):
    (tmp_path / "train.py").write_text(f"# coding: {codec}\ncafé()\n", encoding="latin-1")
    assert shown(tmp_path / "train.py", 2, started_now())[1] == source


@on_posix
def test_a_file_name_that_is_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert shown(tmp_path / "pipe", 1, started_now())[1] is None


# --- Notebooks

CODE = "for batch in data:\n    step(batch)"


def cell_file(code):
    return f"/tmp/ipykernel_7/{murmur2(code.encode())}.py"


@pytest.fixture
def kernel(tmp_path):
    """This process holds a history open, as a kernel does. Each session is its delay, and its inputs by number."""
    with closing(sqlite3.connect(tmp_path / "history.sqlite", isolation_level=None)) as history:
        history.execute("PRAGMA synchronous = OFF")
        history.execute("CREATE TABLE sessions (session, start, end)")
        history.execute("CREATE TABLE history (session, line, source, source_raw)")

        def start(*sessions):
            origin = started_now()._replace(pid=os.getpid())
            for session, (later_s, inputs) in enumerate(sessions):
                start = datetime.fromtimestamp(origin.started_at + later_s).isoformat(" ")
                history.execute("INSERT INTO sessions VALUES (?, ?, NULL)", (session, start))
                for number, code in inputs.items():
                    typed, compiled = (code, code) if isinstance(code, str) else code
                    history.execute("INSERT INTO history VALUES (?, ?, ?, ?)", (session, number, compiled, typed))
            history.execute("BEGIN EXCLUSIVE")  # which would keep out a reader that takes locks
            return origin

        yield start


def test_the_hash_is_that_of_ipykernel():
    hashes = {"step()": 3200621010, "train()": 3364925475, "é = 1\n\n": 1183568370, "loss.item": 4167493161}
    assert {code: murmur2(code.encode()) for code in hashes} == hashes


@on_posix
@pytest.mark.parametrize(
    ("sessions", "expected"),
    [
        ([(1, {6: "other()", 7: CODE})], ("cell 7, line 2", "step(batch)")),
        ([(1, {7: CODE, 9: CODE})], ("cell 9, line 2", "step(batch)")),
        ([(1 - 5.5 * 3600, {7: CODE})], ("cell 7, line 2", "step(batch)")),
        ([(-100, {3: CODE}), (1, {7: CODE}), (300, {4: CODE})], ("cell 7, line 2", "step(batch)")),
        ([(1, {7: CODE}), (2, {4: CODE})], ("a notebook's cell, line 2", "step(batch)")),
        ([(1, {7: "other()\nagain()"}), (300, {4: CODE})], ("a notebook's cell, line 2", None)),
    ],
    ids=[
        "once",
        "run again",
        "another time zone",
        "other kernels",
        "a kernel of the same age",
        "not in the history",
    ],
)
def test_a_cell_is_named_only_where_it_is_certain(kernel, sessions, expected):
    assert shown(cell_file(CODE + "\n"), 2, kernel(*sessions)) == expected


@on_posix
@pytest.mark.parametrize(
    ("typed", "compiled", "line", "expected"),
    [
        ("\n\n!ls\nstep()", "get_ipython().system('ls')\nstep()", 1, ("cell 7, line 3", "!ls")),
        ("!ls \\\n -l\nstep()", "get_ipython().system('ls -l')\nstep()", 2, ("cell 7, line 2", "step()")),
        ("%%time\n\nload()\nstep()", "get_ipython().run_cell_magic('time')", 3, ("cell 7, line 4", "step()")),
        ("f(api_key='s3cr3tXyz9')", "f(api_key='s3cr3tXyz9')", 1, ("cell 7, line 1", "f(api_key='***')")),
    ],
)
def test_a_cells_line_is_as_it_was_typed_but_masked(kernel, typed, compiled, line, expected):
    assert shown(cell_file(typed), line, kernel((1, {7: (typed, compiled)}))) == expected


@on_posix
def test_plain_ipython_has_the_number_in_the_name(kernel):
    origin = kernel((1, {7: "step()"}))
    assert shown("<ipython-input-7-4a15014ddc8f>", 1, origin) == ("cell 7, line 1", "step()")
    assert shown("<ipython-input-8-0123456789ab>", 1, origin) == ("cell 8, line 1", None)


def test_a_timed_cell_is_at_the_line_of_its_body():
    magic = Frame("/env/site-packages/IPython/core/interactiveshell.py", 9, "InteractiveShell.run_cell_magic")
    frames = [Frame(cell_file(CODE), 1, "<module>"), magic, Frame("<timed exec>", 4, "<module>")]
    assert place_of(frames).frame == Frame(cell_file(CODE), 5, "<module>")


def test_an_answer_names_a_cell_even_if_no_source_was_read():
    line = Line(cell_file(CODE), 2, "f", None, None, 100.0, None)
    answer = JobAnswer([7], None, [0], Verdict(), "sampled", 90.0, [line], [], [], [], None, ["A note."])
    assert SourceLines().with_cells_named(answer) == replace(answer, lines=[replace(line, file="<cell>")])
