"""--csv, --query, --line and --check."""

import csv
import io

import pytest

from gputop.model import Clocks, Error, Gpu, GpuWarning, Host, Memory, Owner, Process, Verdict
from gputop.outputs.query import FROM_NVIDIA_SMI
from gputop.units import GIB
from tests.conftest import GPUTOP
from tests.support import streams
from tests.support.streams import snapshot

cli = streams.cli
TRAINING = Process(41, "alice", "python", ("python", "my train.py"), owner=Owner("docker", "c0ffee"))
BUSY = Gpu(
    0, "GPU-a", "H200", util_pct=99.5, memory=Memory(14 * GIB, 0, 126 * GIB, 140 * GIB), verdict=Verdict("busy"),
    clocks=Clocks(limited_by=("power_cap", "thermal")), processes=(TRAINING, Process(42)),
)  # fmt: skip
LOST = Gpu(1, "GPU-b", "H200", status="lost")
DOWN = snapshot(host=Host("far", status="unreachable"), gpus=[], errors=(Error("ssh_failed", "refused"),))


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_csv_has_one_header_and_a_row_a_gpu(cli):
    ticks = [snapshot(second, gpus=[BUSY, LOST], errors=(Error("gpu_lost", "", 1),)) for second in (0, 1)]
    table = rows(cli("--csv", "--stream", replay=ticks).out)
    names = ("time", "host", "index", "util_pct", "memory.reserved_bytes", "clocks.limited_by", "errors.code")
    assert [[row[name] for name in names] for row in table[2:]] == [
        [ticks[1].time, "node", "0", "99.5", "0", "power_cap;thermal", ""],
        [ticks[1].time, "node", "1", "", "", "", "gpu_lost"],
    ]


def test_query_of_a_live_machine(machine):
    result = machine("1 temp 61", gpus=2).run([*GPUTOP, "--query", "index,temperature.gpu_c,source", "--no-header"])
    assert (result.rc, result.stdout, result.stderr) == (0, b"0,55,live\n1,61,live\n", b"")


def test_process_fields_give_a_row_a_process(cli):
    query = "index,processes.pid,processes.command,processes.owner.id"
    _, out, err = cli("--query", query, "--no-header", replay=[snapshot(gpus=[BUSY, LOST])])
    assert out == "0,41,python 'my train.py',c0ffee\n0,42,,\n"
    assert "the processes of GPU 1 can't be listed" in err


def test_every_listed_field_can_be_asked_for(cli):
    names = cli("--query", "help").out.split()
    assert {"memory.free_bytes", "host.cpu_pct", "processes.job.name", "mig.memory.used_bytes"} < set(names)
    assert [list(row) for row in rows(cli("--query", ",".join(names), replay=[snapshot(gpus=[BUSY])]).out)] == [
        names
    ] * 2
    assert set(FROM_NVIDIA_SMI.values()) < set(names)


def test_on_a_terminal_the_list_of_fields_says_what_each_means(cli, monkeypatch):
    monkeypatch.setattr("gputop.terminal.is_there", lambda: True)
    lines = dict(line.split(maxsplit=1) for line in cli("--query", "help").out.splitlines())
    assert lines["memory.free_bytes"] == "Memory that can still be allocated."
    assert lines["mig.memory.free_bytes"] == "The same as memory.free_bytes, for each MIG slice."


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("memory.fre_bytes", "mean memory.free_bytes?"),
        ("memory.used", "mean memory.used_bytes? It is in bytes, not MiB."),
        ("utilization.gpu", "mean util_pct?"),
        ("power.draw", "mean power.draw_w?"),
        ("pci.bus_id", "mean pci_bus_id?"),
        ("pid", "mean processes.pid?"),
        ("gpus.Index", "mean index?"),
        ("__class__", "--query help"),
    ],
)
def test_a_mistyped_field_suggests_the_right_one(cli, typed, hint):
    code, out, err = cli("--query", f"index,{typed}")
    assert (code, out) == (2, "")
    assert hint in err


@pytest.mark.parametrize(
    ("name", "cell"),
    [("=1+1", "'=1+1"), (" @x", "' @x"), ("-2", "'-2"), ('a,"b"', 'a,"b"'), ("a\n\x1b[2J", "a\\n\\x1b[2J")],
)
def test_text_stays_text_in_csv(cli, name, cell):
    assert rows(cli("--query", "name", replay=[snapshot(gpus=[Gpu(0, "u", name)])]).out) == [{"name": cell}]


def test_rows_of_several_hosts_say_whose_they_are(cli):
    tick = [snapshot(gpus=[BUSY]), DOWN]
    table = rows(cli("--csv", replay=tick).out)
    assert [(row["host"], row["host.status"], row["index"]) for row in table] == [
        ("node", "ok", "0"),
        ("far", "unreachable", ""),
    ]
    _, out, err = cli("--query", "index", replay=tick)
    assert out == "host,index\nnode,0\n"
    assert "far: refused" in err


def test_gpu_needs_to_fit_only_one_host(cli):
    tick = [snapshot(host="small", gpus=[BUSY]), snapshot(host="large", gpus=[BUSY, Gpu(1, "u", "H200")])]
    assert cli("--query", "index", "--gpu", "1", replay=tick).out == "host,index\nlarge,1\n"
    assert cli("--query", "index", "--gpu", "2", replay=tick).code == 2


HOT = Gpu(2, "GPU-c", util_pct=0, memory=Memory(0, 0, 0, 140 * GIB), warnings=(GpuWarning("thermal", ""),))


@pytest.mark.parametrize(
    ("tick", "flags", "line"),
    [
        ([snapshot(gpus=[BUSY, LOST])], [], "GPU0 100% 14/140 GiB busy | GPU1 lost"),
        ([snapshot(gpus=[Gpu(0, "u")])], ["--ascii"], "GPU0 - - unknown"),
        ([snapshot(gpus=[BUSY, LOST, HOT])], [], "GPU █–▁ 50% 14/280 GiB 1:lost 2:thermal!"),
        ([snapshot(gpus=[BUSY, LOST, HOT])], ["--ascii"], "3 GPUs 50% 14/280 GiB 1:lost 2:thermal!"),
        ([snapshot(host="#[bg=red]\n", gpus=[BUSY]), DOWN], [], "?[bg=red]\\n GPU █ 100% 14/140 GiB | far unreachable"),
    ],
)
def test_line(cli, tick, flags, line):
    assert cli("--line", *flags, replay=tick).out == f"REPLAY {line}\n"


@pytest.mark.parametrize(
    ("ticks", "flags", "complaint"),
    [
        ([snapshot(gpus=[BUSY])], [], None),
        ([snapshot(gpus=[BUSY, LOST])], [], "GPU 1 is lost"),
        ([snapshot(gpus=[BUSY, LOST])], ["--gpu", "0"], None),
        ([snapshot(gpus=[BUSY]), DOWN], [], "far: ssh_failed"),
        ([snapshot(gpus=[BUSY], errors=(Error("driver_not_loaded", ""),))], [], "driver_not_loaded"),
        ([snapshot(0, gpus=[BUSY, LOST]), snapshot(1, gpus=[BUSY])], ["--count", "2"], "GPU 1 is lost"),
    ],
)
def test_check(cli, ticks, flags, complaint):
    assert cli("--json", *flags, replay=ticks).code == 0
    code, out, err = cli("--check", "--json", *flags, replay=ticks)
    assert (code, out.count("\n")) == (bool(complaint), len(ticks))
    assert (f"check failed: {complaint}" in err) == bool(complaint)


@pytest.mark.parametrize(
    "words",
    ["--query index --json", "--no-header", "--remote-command x", "--csv --line", "--demo --ssh a", "--record="],
)
def test_flags_that_make_no_sense_together(cli, words):
    assert cli(*words.split())[:2] == (2, "")
