"""Finding one's way from the command line, and from Python's prompt."""

import re

import pytest

import gputop
from gputop.cli import COMMANDS
from tests.support import streams

cli = streams.cli


def test_the_commands_come_before_the_flags_on_the_first_screen(cli):
    text = cli("--help").out
    first_screen = "\n".join(text[: text.index("\noptions:")].splitlines()[:24])
    assert re.findall(r"^  gputop (\w+)", first_screen, re.MULTILINE) == [*COMMANDS, "help"]


@pytest.mark.parametrize("command", [[], *([name] for name in COMMANDS)], ids=str)
def test_help_is_another_spelling_of_the_flag(cli, command):
    assert cli("help", *command) == cli(*command, "--help")
    assert cli("help", *command).code == 0


def test_help_runs_nothing(cli):
    assert cli("help", "run", "false") == cli("run", "--help")
    assert cli("help", "--once") == cli("help", "help") == cli("--help")


def test_help_on_an_unknown_command_lists_those_that_there_are(cli):
    code, out, err = cli("help", "wyh")
    assert (code, out) == (2, "")
    assert "no command 'wyh'; the commands are why, load," in err


def test_dir_gives_the_public_names():
    assert dir(gputop) == sorted(gputop.__all__)
