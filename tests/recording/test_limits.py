"""A small file can hold gigabytes. Reading ends at a limit that it names, and real files stay far from each."""

import gzip
import json

import pytest

from gputop.codec import decode
from gputop.model import Gpu, Process
from gputop.recording import decoding
from gputop.report import reading
from tests.support import streams
from tests.support.streams import lines, seconds, snapshot

cli = streams.cli
GOOD = lines([snapshot()])


def mebibytes(unit, count):
    return gzip.compress(unit * (2**20 // len(unit)), 1) * count


def packed(*snapshots):
    return gzip.compress(lines(snapshots), 1)


def bare_gpus(indexes):
    return snapshot(gpus=[{"index": index, "uuid": "u"} for index in indexes])


BEYOND = {
    "zeros": (lambda: mebibytes(b"\0", 100), "64 MiB"),
    "a line that is one byte too long": (lambda: mebibytes(b"x", 32) + gzip.compress(b"x\n"), "32 MiB"),
    "other indented JSON": (lambda: gzip.compress(b"{\n") + mebibytes(b'  "%s",\n' % (b"x" * 200), 100), "32 MiB"),
    "a million GPUs": (lambda: packed(snapshot(gpus=[{"index": 0, "uuid": ""}] * 10**6)), "500,000 JSON objects"),
    "GPUs": (lambda: packed(bare_gpus(range(4097))), "4,096 GPUs"),
}


@pytest.mark.parametrize("kind", BEYOND)
def test_a_file_that_starts_beyond_a_limit_is_refused(cli, kind):
    make, limit = BEYOND[kind]
    code, out, err = cli("--json", replay=make() + gzip.compress(GOOD))
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert f"the limit of {limit}" in err


@pytest.mark.parametrize("kind", ["zeros", "GPUs"])
def test_what_came_before_a_limit_is_kept_and_other_damage_does_not_hide_it(cli, kind):
    make, limit = BEYOND[kind]
    code, out, err = cli("--json", "--stream", replay=gzip.compress(GOOD + b"junk\n") + make() + gzip.compress(GOOD))
    assert (code, out.count("\n")) == (0, 1)
    assert all(words in err for words in ("line 2:", "line 3", f"the limit of {limit}", "reading ends there"))


@pytest.mark.parametrize("junk", [b"x\n", b"{\n", b"{}\n"])
def test_other_lines_are_limited_only_before_the_first_snapshot(cli, junk):
    assert "the limit of 10 other lines" in cli("--json", replay=junk * 50 + GOOD).err
    assert cli("--json", "--stream", replay=(GOOD + junk * 90) * 50).out.count("\n") == 50


def test_deep_nesting_costs_only_its_line(cli):
    deep = GOOD[:-2] + b',"later":' + b"[" * 10**6 + b"\n"
    _, out, err = cli("--json", "--stream", replay=GOOD + deep + GOOD)
    assert (out.count("\n"), "recursion limit" in err) == (2, True)


def test_a_report_ends_at_its_limit_of_events(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(reading, "_MOST_EVENTS", 10)
    ticks = [[Gpu(0, "GPU-0", processes=[Process(pid, kinds=("compute",)) for pid in range(n)])] for n in (0, 50)]
    (tmp_path / "saved").write_bytes(packed(*(snapshot(gpus=gpus) for gpus in ticks * 20)))
    code, _, err = cli("report", tmp_path / "saved")
    assert (code, "events for a file of this size" in err) == (0, True)


def test_the_largest_real_machines_and_a_power_cut_open_whole(cli):
    largest = snapshot(1, gpus=[Gpu(index, "GPU", processes=[Process(7)] * 10) for index in range(1024)])
    code, out, err = cli("--json", "--stream", replay=GOOD + bytes(40 * 2**20) + lines([largest]) + bytes(2**20))
    assert (code, seconds(map(decode, out.splitlines())), err) == (0, [0, 1], "")


@pytest.mark.parametrize("block_bytes", [1, 2, 7, 64])
def test_documents_and_their_line_numbers_do_not_depend_on_where_blocks_end(cli, monkeypatch, block_bytes):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", block_bytes)
    indented = json.dumps(json.loads(GOOD), indent=1).encode() + b"\n"
    before = GOOD + b"\n\0 \n" + indented
    _, out, err = cli("--json", "--stream", replay=before + b'{\n "never": "closed",\n' + indented + GOOD)
    assert out.count("\n") == 4
    assert f"line {len(before.splitlines()) + 1}:" in err
