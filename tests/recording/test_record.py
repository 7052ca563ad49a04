import gzip
import os
import subprocess
import sys
import zlib
from contextlib import contextmanager

import pytest

from gputop.codec import decode
from gputop.errors import GputopError
from gputop.model import Gpu, Process
from gputop.recording.writer import RecordingWriter
from gputop.sources.recorder import Recorder
from gputop.sources.replay import Replay
from tests.conftest import GPUTOP
from tests.support import streams
from tests.support.streams import follow, lines, seconds, snapshot, wait_until

cli = streams.cli
both_forms = pytest.mark.parametrize("name", ["night.jsonl", "night.jsonl.gz"])


def saved(path):
    data = path.read_bytes()
    return [decode(line) for line in (gzip.decompress(data) if path.suffix == ".gz" else data).splitlines()]


@both_forms
def test_the_file_is_whole_after_every_snapshot(tmp_path, name):
    recording = RecordingWriter(str(tmp_path / name))
    for count in range(1, 8):
        recording.add(snapshot(count * 25))
        assert seconds(saved(tmp_path / name)) == [25 * (each + 1) for each in range(count)]
    recording.close()


def test_a_gzip_member_a_minute(cli, tmp_path):
    assert cli("--record", tmp_path / "r.gz", replay=map(snapshot, range(150))) == (0, "", "")
    data, sizes = (tmp_path / "r.gz").read_bytes(), []
    while data:
        inflater = zlib.decompressobj(wbits=31)
        sizes.append(inflater.decompress(data).count(b"\n"))
        data = inflater.unused_data
    assert sizes == [60, 60, 30]


def test_nothing_is_overwritten(cli, tmp_path):
    (tmp_path / "old").write_text("precious")
    code, _, err = cli("--record", tmp_path / "old", replay=[snapshot()])
    assert (code, (tmp_path / "old").read_text()) == (1, "precious")
    assert "exists" in err
    assert "can't record to" in cli("--record", tmp_path / "absent" / "new", replay=[snapshot()]).err


def test_an_empty_recording_is_not_left_behind(tmp_path):
    RecordingWriter(str(tmp_path / "new")).close()
    assert not list(tmp_path.iterdir())


def test_redact_reaches_the_file_and_filters_do_not(cli, tmp_path):
    gpus = [Gpu(index, f"GPU-{index}", processes=(Process(7, command=("app", "--token=s3cret")),)) for index in (0, 1)]
    cli("--record", tmp_path / "r", "--redact", "--gpu", "1", replay=[snapshot(gpus=gpus)])
    assert [gpu.processes[0].command for gpu in saved(tmp_path / "r")[0].gpus] == [("app",), ("app",)]


def test_a_pause_does_not_stop_it(tmp_path):
    (tmp_path / "source").write_bytes(lines(map(snapshot, range(3))))
    source = Replay(str(tmp_path / "source"))
    source.speed = 1000
    with Recorder(source, RecordingWriter(str(tmp_path / "r")), redact=False) as recorder:
        recorder.set_paused(True)
        take = follow(recorder)
        assert seconds([take(), take(), take()]) == seconds(saved(tmp_path / "r")) == [0, 1, 2]


@contextmanager
def no_room_beyond(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@both_forms
def test_a_full_disk_is_reported_and_recording_resumes(tmp_path, name):
    (tmp_path / "source").write_bytes(lines(map(snapshot, range(4))))
    path = tmp_path / name
    recorder = Recorder(Replay(str(tmp_path / "source"), paced=False), RecordingWriter(str(path)), redact=False)
    stream = iter(recorder)
    assert next(stream).errors == ()
    with no_room_beyond(path.stat().st_size + 5):
        unsaved = [next(stream), next(stream)]
    assert [(error.code, error.gpu) for each in unsaved for error in each.errors] == [("record_failed", None)] * 2
    assert seconds(saved(path)) == [0]
    assert next(stream).errors == ()
    with pytest.raises(GputopError, match="2 snapshots could not be saved"):
        recorder.__exit__(None, None, None)
    assert seconds(saved(path)) == [0, 3]


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_a_full_disk_is_told_once_on_stderr_while_the_output_goes_on_and_fails_the_command(tmp_path):
    (tmp_path / "source").write_bytes(lines(map(snapshot, range(50))))
    words = [*GPUTOP, "--replay", tmp_path / "source", "--record", tmp_path / "r", "--line", "--stream"]
    result = subprocess.run(["sh", "-c", 'ulimit -f 8; exec "$@"', "sh", *words], capture_output=True, text=True)
    assert (result.returncode, result.stdout.count("\n"), result.stderr.count("Not recording")) == (1, 50, 1)


def test_without_a_terminal_it_records_privately_until_killed(machine, tmp_path):
    path = tmp_path / "night.gz"
    words = [*GPUTOP, "--record", path, "--interval", "0.1"]
    with subprocess.Popen(words, env=machine(gpus=2).env(), stdout=subprocess.PIPE, umask=0) as process:
        try:
            wait_until(lambda: path.exists() and zlib.decompressobj(31).decompress(path.read_bytes()).count(b"\n") > 2)
        finally:
            process.kill()
        assert process.stdout.read() == b""
    assert os.stat(path).st_mode & 0o777 == 0o600
    with Replay(str(path), paced=False) as source:
        assert [(len(each.gpus), each.errors) for each in source][:3] == [(2, ())] * 3


def test_a_refused_command_leaves_no_file_in_the_way(cli, tmp_path):
    assert cli("--gpu", "9", "--record", tmp_path / "copy", replay=[snapshot(0)]).code == 2
    assert not (tmp_path / "copy").exists()
