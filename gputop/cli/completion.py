"""`gputop completion`: scripts for bash and zsh, made from the parsers so that they can't fall behind."""

import argparse
import re
from collections.abc import Sequence
from importlib import import_module
from shlex import quote

from gputop.cli import COMMANDS, options

_EXAMPLES = """examples:
  gputop completion bash > ~/.local/share/bash-completion/completions/gputop
  gputop completion zsh > ~/.zfunc/_gputop    # a folder in $fpath"""

_BASH = """_gputop() {
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD-1]} command= words= kind= i
    [[ $word == = ]] && word=
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD-2]}
    for ((i = 1; i < COMP_CWORD; i++)); do
        if [[ ${COMP_WORDS[i]} == -- ]]; then
            if declare -F _command_offset >/dev/null; then _command_offset $((i + 1)); return; fi
            ((i + 1 == COMP_CWORD)) && kind=command || kind=file
        fi
    done
    ((COMP_CWORD > 1)) && case ${COMP_WORDS[1]} in %(commands)s) command=${COMP_WORDS[1]} ;; esac
    [[ $kind ]] || case $command:$previous in
%(cases)s
    esac
    if [[ $kind ]]; then
        compopt -o filenames 2>/dev/null
        mapfile -t COMPREPLY < <(compgen -A "$kind" -- "$word")
    else
        mapfile -t COMPREPLY < <(compgen -P "${word%%"${word##*,}"}" -W "$words" -- "${word##*,}")
    fi
}
complete -F _gputop gputop"""

_ZSH = """#compdef gputop
_gputop() {
    local command=
    if ((CURRENT > 2)) && [[ $words[2] == (%(commands)s) ]]; then
        command=$words[2]
        shift words
        ((CURRENT--))
    fi
    local end=$words[(i)--]
    if ((end < CURRENT)); then
        shift $end words
        ((CURRENT -= end))
        _normal
        return
    fi
    case $command in
%(cases)s
    esac
}
if [[ $zsh_eval_context[-1] == loadautofunc ]]; then _gputop "$@"; else compdef _gputop gputop; fi"""


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("completion", "Print a completion script.", _EXAMPLES)
    parser.add_argument("shell", choices=("bash", "zsh"))
    return parser


def _actions(command: str) -> list[argparse.Action]:
    parser = import_module(f"gputop.cli.{command or 'monitor'}").build_parser()
    return [action for action in parser._actions if action.help != argparse.SUPPRESS]


def _values(action: argparse.Action) -> Sequence[str]:
    from gputop.outputs.fields import FIELDS

    return FIELDS if action.dest == "query" else [str(choice) for choice in action.choices or ()]


def _bash_cases(command: str) -> list[str]:
    cases: list[str] = []
    words: list[str] = []
    for action in _actions(command):
        words += action.option_strings or _values(action)
        if action.option_strings and action.nargs != 0:
            named = "kind=file" if action.metavar == "FILE" else f"words={quote(' '.join(_values(action)))}"
            cases.append(f"{'|'.join(f'{command}:{flag}' for flag in action.option_strings)}) {named} ;;")
    first = "" if command else f"; ((COMP_CWORD == 1)) && words+=' {' '.join(COMMANDS)}'"
    return [*cases, f"{command}:*) words={quote(' '.join(words))}{first} ;;"]


def _zsh_cases(command: str) -> list[str]:
    specifications = []
    for action in _actions(command):
        words = " ".join(_values(action))
        completer = {"FILE": "_files", "HOST,...": "_sequence _hosts", "FIELD,...": f"_sequence compadd - {words}"}
        value = f":{action.dest}:{completer.get(str(action.metavar), f'({words})' if words else ' ')}"
        about = re.sub(r"([\[\]\\])", r"\\\1", (action.help or "") % vars(action))
        takes = action.nargs != 0
        specifications += [f"{flag}{'=' * takes}[{about}]{value * takes}" for flag in action.option_strings]
        if not action.option_strings and words:
            specifications.append(":" * (action.nargs == "?") + value)
    if not command:
        described = " ".join(f'{name}\\:"{summary}"' for name, summary in COMMANDS.items())
        specifications.append(f"::command:(({described}))")
    lines = [f"{quote(command)}) _arguments", *(f"    {quote(each)}" for each in specifications)]
    return [f"{line} \\" for line in lines[:-1]] + [f"{lines[-1]} ;;"]


def run(args: argparse.Namespace) -> int:
    template, cases_of = (_BASH, _bash_cases) if args.shell == "bash" else (_ZSH, _zsh_cases)
    cases = "\n".join(f"        {line}" for command in ("", *COMMANDS) for line in cases_of(command))
    print(template % {"commands": "|".join(COMMANDS), "cases": cases})
    return 0
