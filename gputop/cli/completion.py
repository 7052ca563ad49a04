"""`gputop completion`: scripts for bash and zsh, which shtab makes from the parsers."""

import argparse
from typing import Any

import shtab

from gputop.catalog.fields import FIELDS
from gputop.cli import COMMANDS, HELP_SUMMARY, command_module, options

_EXAMPLES = """examples:
  gputop completion bash > ~/.local/share/bash-completion/completions/gputop
  gputop completion zsh > ~/.zfunc/_gputop    # a folder in $fpath"""

# shtab knows neither a list with commas nor a command after `--`, so each shell gets a function for them.
# In bash, shtab takes what a function gives for file names if the function's name has `_file` in it.
_FUNCTIONS = {
    "bash": """
_gputop_fields() { compgen -P "${1%"${1##*,}"}" -W "@FIELDS@" -- "${1##*,}"; }
_gputop_command_or_file() {
    local word=${COMP_WORDS[COMP_CWORD]}
    if [[ ${COMP_WORDS[COMP_CWORD-1]} == -- ]]; then compgen -c -- "$word"; else compgen -f -- "$word"; fi
}
_gputop_after_count_file() {
    if [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " == *" -- "* ]]; then _gputop_command_or_file; fi
}""",
    "zsh": """
_gputop_fields() { _sequence compadd - @FIELDS@ }
_gputop_command() {
    local dashes=$words[(i)--]
    if ((dashes < CURRENT)); then
        shift $dashes words
        ((CURRENT -= dashes))
    fi
    _normal
}
_gputop_after_count() {
    if (($words[(i)--] < CURRENT)); then _gputop_command; else compadd -- @PICK_FLAGS@; fi
}""",
}
_BY_METAVAR = {
    "FILE": shtab.FILE,
    "OTHER": shtab.FILE,
    "FIELD,...": {"bash": "_gputop_fields", "zsh": "_gputop_fields"},
    "HOST,...": {"zsh": "_sequence _hosts"},
    "CMD": {"bash": "_gputop_command_or_file", "zsh": "_gputop_command"},
}
# pick's count may be left out, and more flags may follow it, so only `--` tells where the command begins.
_PICKS_POSITIONALS = {"bash": "_gputop_after_count_file", "zsh": "_gputop_after_count"}


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("completion", "Print a completion script.", _EXAMPLES)
    parser.add_argument("shell", choices=tuple(_FUNCTIONS))
    return parser


def run(args: argparse.Namespace) -> int:
    root = _parser_of("monitor")
    subparsers = root.add_subparsers(prog=root.prog)
    for name, summary in COMMANDS.items():
        subparsers.add_parser(name, help=summary, parents=[_parser_of(name)], add_help=False)
    subparsers.add_parser("help", help=HELP_SUMMARY).add_argument("topic", choices=COMMANDS)
    functions = _FUNCTIONS[args.shell].replace("@FIELDS@", " ".join(FIELDS))
    pick_flags = [flag for action in _parser_of("pick").arguments for flag in action.option_strings]
    functions = functions.replace("@PICK_FLAGS@", " ".join(pick_flags))
    script = shtab.complete(root, args.shell, preamble=functions)
    # shtab's script for zsh registers itself only under `eval`, and people load ours with `source`.
    print(script.replace("$zsh_eval_context[-1] == eval", "$zsh_eval_context[-1] == (eval|file)"))
    return 0


def _parser_of(command: str) -> options.Parser:
    parser: options.Parser = command_module(command).build_parser()
    if command == "pick":
        parser.add_argument("command", nargs=argparse.REMAINDER)  # its own parser splits this off by hand
    action: Any
    for action in parser.arguments:
        if command == "pick" and not action.option_strings:
            action.complete = _PICKS_POSITIONALS
        elif action.metavar in _BY_METAVAR:
            action.complete = _BY_METAVAR[action.metavar]
    return parser
