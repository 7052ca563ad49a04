"""The telling parts of command lines, and of the titles that programs give themselves."""

import os
import re
from collections.abc import Collection, Sequence

from gputop.text import printable

TELLING_WORDS = 8  # of a command: the interpreter with its options, the program and its subcommand

_INTERPRETER = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?", re.IGNORECASE)
_INTERPRETER_OPTION = re.compile(r"-[uBEIOsSPqi]+|-[XW].*")
_OTHER_INTERPRETER = re.compile(r"((ba|z)?sh|julia|node|perl|ruby|lua(jit)?|Rscript)(\.exe)?")
_SCRIPT = re.compile(r"\S+\.\w+")
_TITLE = re.compile(r"(?![A-Za-z]:[\\/]|[\\/])(.* |[^/]*[:\[=])")  # no absolute path, and with a space or such a sign
_FIRST_FLAG = re.compile(r" (?=--?\w)")
# A space or a sign that no program's name has. A colon is one too, except in `C:\` and in `a::b`.
_AFTER_THE_PROGRAM = re.compile(r"""[\s=,;@?&|"'(\[{<]|(?<!:):(?!:)(?<!^[A-Za-z]:(?=[\\/]))""")


def short_command(command: Sequence[str]) -> str:
    """The telling part of a command: `train.py --lr 3e-4`, without the interpreter or any folder before it."""
    if not command:
        return ""
    program, arguments = _file_name(command[0]), list(command[1:])
    words = _without_interpreter(program, arguments) if _INTERPRETER.fullmatch(program) else [program, *arguments]
    return printable(" ".join(words))


def program_and_script(command: Sequence[str]) -> str:
    """`python train.py`, with no folder and no argument. A program that is no interpreter has no script."""
    path = command[0] if len(command) > 1 else command[0].partition(" ")[0]  # alone, it may be a title
    program = without_arguments(_file_name(path))
    script = ""
    if _INTERPRETER.fullmatch(program):
        first, *_ = _without_interpreter(program, list(command[1:]))
        script = "" if first == program else first
    elif _OTHER_INTERPRETER.fullmatch(program):
        first = next((word for word in command[1:] if not word.startswith("-")), "")
        script = _file_name(first) if _SCRIPT.fullmatch(first) else ""
    return printable(f"{program} {script}".rstrip())


def flag_among(command: Sequence[str], flags: Collection[str]) -> str | None:
    """The first of them that the command has."""
    return next((flag for flag in map(_as_a_flag, command) if flag in flags), None)


def value_of_flag(command: Sequence[str], spellings: Collection[str]) -> str | None:
    """The last one counts."""
    value = None
    for word, following in zip(command, [*command[1:], "-"], strict=False):
        if _as_a_flag(word) in spellings:
            value = word.partition("=")[2] or (None if following.startswith("-") else following)
    return value


def _as_a_flag(word: str) -> str:
    return word.partition("=")[0].replace("_", "-")


def is_multiprocessing_worker(command: Sequence[str]) -> bool:
    return any(word.startswith("from multiprocessing.") for word in command)


def _without_interpreter(interpreter: str, arguments: list[str]) -> list[str]:
    while arguments and _INTERPRETER_OPTION.fullmatch(arguments[0]):
        takes_a_value = arguments[0] in ("-X", "-W")
        arguments = arguments[2:] if takes_a_value else arguments[1:]
    match arguments:
        case ["-m" | "-um", module, *rest]:
            return [module, *rest]
        case ["-c", *_] if is_multiprocessing_worker(arguments):
            return [interpreter, "(multiprocessing worker)"]
        case [script, *rest] if not script.startswith("-"):
            return [_file_name(script), *rest]
    return [interpreter, *arguments]


def _file_name(path: str) -> str:
    # A program that sets its own title puts it all in the first argument, where a slash means nothing.
    if _TITLE.match(path):
        return path
    program, *arguments = _FIRST_FLAG.split(path, maxsplit=1)
    return " ".join([os.path.basename(program.replace("\\", "/")) or program, *arguments])


def family_name(title: str) -> str | None:
    """What the titles of one program's processes start with, as in "VLLM::Worker" and "gunicorn: worker"."""
    match = re.match(r"(\w{2,}):", title)
    return match[1] if match else None


def without_arguments(title: str) -> str:
    """The program in a process's name or first argument. One that sets its own title may have put anything after it."""
    return _AFTER_THE_PROGRAM.split(title, maxsplit=1)[0]
