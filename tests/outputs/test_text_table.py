"""The plain table, as `watch gputop` shows it."""

import re

import pytest

from gputop import text
from gputop.model import GpuWarning, Memory
from gputop.outputs import text_table
from gputop.units import GIB, MIB
from tests.conftest import GPUTOP
from tests.support.scenes import follow, gpu, process, snapshot


def crowded():
    command = ("python", "train.py", *["--an-option=訓練"] * 20)
    hot = GpuWarning("thermal", "A sentence that is too long for one line. " * 4)
    cards = [
        gpu(0, name="NVIDIA RTX PRO 6000 Blackwell Workstation Edition", dram=88.0, warnings=(hot,)),
        gpu(1, sm=None, dram=95.0, processes=(process(4_000_000, user="somebody-else", command=command),)),
    ]
    return snapshot(*follow([cards])[0])


@pytest.mark.parametrize("width", [1, 20, 44, 60, 80, 100, 132])
def test_no_line_is_wider_than_the_terminal(width):
    assert max(map(text.width, text_table.render(crowded(), width).splitlines())) <= width


def test_80_columns_keep_what_matters_and_every_word_of_a_warning():
    shown = text_table.render(crowded(), 80)
    assert re.search(r"1  H200 +99% .* 14/140 GiB .*bandwidth-bound \(estimate\)\n", shown)
    assert re.search(r"0  RTX PRO 6000.* 99% +90% .* bandwidth-bound\n", shown)
    assert " ".join(shown.split()).count("A sentence that is too long for one line.") == 4
    assert re.search(r"4000000  somebody-else .* train.py --an-option", shown)


def test_a_column_of_dashes_is_left_out():
    shown = text_table.render(snapshot(gpu(sm=None, processes=(process(util_pct=None),))))
    assert "–" not in shown
    assert not {"SMs", "TENSOR", "DRAM", "GPU%"} & set(shown.split())


def test_a_verdict_that_needs_no_counters_is_no_estimate():
    assert "estimate" not in text_table.render(snapshot(*follow([gpu(util=25.0, sm=None)])))


def test_the_last_free_memory_is_told_to_the_mib():
    memory = Memory(24 * GIB - 184 * MIB, 0, 184 * MIB, 24 * GIB)
    assert "Only 184 MiB of its memory is free." in text_table.render(snapshot(gpu(memory=memory)))


def test_the_width_comes_from_columns_or_the_terminal_and_a_pipe_has_none(machine):
    rig = machine()
    rig.spawn(["python", "train.py", "x" * 150])

    def widest(output):
        return max(map(len, output.decode().splitlines()))

    terminal = rig.tui([*GPUTOP, "--once"], 70, 24)
    assert terminal.wait(30) == 0
    assert widest(terminal.output()) == 70
    assert widest(rig.run(GPUTOP, env={"COLUMNS": "80"}).stdout) == 80
    assert widest(rig.run(GPUTOP).stdout) > 200
