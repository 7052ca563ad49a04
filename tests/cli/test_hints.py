"""Flags that people bring from other monitors, and near misses of gputop's own."""

import shlex
import subprocess
import sys

import pytest

from gputop.cli import COMMANDS, command_module, main
from gputop.cli.hints import COUNTERPARTS, REMARKS, flags_of
from gputop.outputs import query
from tests.conftest import ROOT


@pytest.fixture
def refusal(capsys):
    def run(words):
        with pytest.raises(SystemExit, match="2"):
            main(shlex.split(words))
        out, err = capsys.readouterr()
        assert out == ""
        return err

    return run


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("-i 0", "instead of -i, use --gpu 0 "),
        ("-i0", "--gpu 0 "),
        ("--id=0,1", "--gpu 0,1 "),
        ("-i 0.5", "--interval 0.5 "),
        ("--only 0 1", "--gpu 0,1 "),
        ("-l 1", "--interval 1 "),
        ("-lms 500", "--interval 0.5 "),
        ("-n.5", "--interval .5 "),
        ("-n 0", "--interval SECONDS "),
        ("-d 10", "--interval SECONDS "),
        ("-1", "--once"),
        ("-q", "--json"),
        ("-L", "--query index,name,uuid "),
        ("--query-gpu=name", "--query name "),
        ("--query-gpu=utilization.gpu,memory.used --format=csv", "--query util_pct,memory.used_bytes "),
        ("--query-gpu=vbios_version", "--query FIELD,... "),
        ("--query-compute-apps=pid,name", "--query processes.pid,processes.name "),
        ("--query name --format=csv,noheader", "--csv --no-header"),
        ("-u ana", "--user ana "),
        ("-uana", "--user ana "),
        ("-p 12", "--pid 12 "),
        ("dmon -s pu", "--csv --stream"),
        ("pmon", "--stream"),
        ("-pl 200", "use nvidia-smi"),
        ("--intervall 2", "did you mean --interval?"),
        ("--no_color", "did you mean --no-color?"),
        ("-json", "did you mean --json?"),
        ("—json", "did you mean --json?"),
        ("hellp", "did you mean --help?"),
        ("ocupancy k.cubin --arch sm_90", "did you mean `gputop occupancy`?"),
        ("--json doctor", "a command goes before its flags"),
        ("--gpu 0 1", "--gpu with commas"),
        ("night.jsonl.gz", "--replay"),
        ("-- python train.py", "gputop run --"),
        ("--bogus", "unrecognized arguments: --bogus"),
        ("'--\x1b[2J'", "\\x1b[2J"),
        ("pick -i 0 -- python -u train.py", "gputop pick: instead of -i, use --gpu 0 "),
        ("pick --wiat", "did you mean --wait?"),
        ("pick -n 2", "`gputop pick 2`"),
        ("run -i 0 python train.py", "--gpu 0 "),
        ("load -i 0", "--gpu 0 "),
        ("why -p 12", "`gputop why PID`"),
        ("serve --port 80", "--listen"),
        ("occupancy -arch=sm_90", "did you mean --arch?"),
        ("doctor -u ana", "unrecognized arguments: -u"),
    ],
)
def test_one_line_names_what_to_type(refusal, words, hint):
    (line,) = refusal(words).splitlines()
    assert hint in line


@pytest.mark.parametrize("words", ["--interval -1", "run --interval x python -u t.py", "pick --interval x -- t -u"])
def test_a_bad_value_is_not_blamed_on_another_word(refusal, words):
    assert "argument --interval: " in refusal(words).splitlines()[-1]


def test_every_counterpart_exists():
    parsers = [command_module(name).build_parser() for name in ("monitor", *COMMANDS)]
    flags = {flag for parser in parsers for flag in flags_of(parser)}
    assert not flags_of(parsers[0]).keys() & {*COUNTERPARTS, *REMARKS}
    for counterparts in COUNTERPARTS.values():
        for counterpart in counterparts:
            assert counterpart.flag in flags
            flag, *value = counterpart.words.format(counterpart.example).split()
            if flag == "--query" and value not in (["help"], ["FIELD,..."]):
                query.check(value[0].split(","))


def test_right_usage_does_not_load_the_hints():
    program = "import sys, gputop.cli.monitor as m; m.build_parser().parse_args(['--once']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True, check=True)
    assert not {"gputop.cli.hints", "difflib"} & set(loaded.stdout.split())
