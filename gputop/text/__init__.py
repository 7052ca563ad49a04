"""Other people's text: made storable where it enters, and printable where it leaves."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from gputop.units import UNKNOWN

MAX_TEXT = 256
MAX_MESSAGE = 1000
MAX_COMMAND = 4096
MAX_LINE_BYTES = 32 * 2**20  # of one snapshot, from a pipe or a file
_LABEL_CELLS = 14
_GAP = "  "
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?", re.IGNORECASE)
_INTERPRETER_OPTION = re.compile(r"-[uBEIOsSPqi]+|-[XW].*")
_OTHER_INTERPRETER = re.compile(r"((ba|z)?sh|julia|node|perl|ruby|lua(jit)?|Rscript)(\.exe)?")
_SCRIPT = re.compile(r"\S+\.\w+")
_TITLE = re.compile(r"(?![A-Za-z]:[\\/]|[\\/])(.* |[^/]*[:\[=])")  # no absolute path, and with a space or such a sign
_FIRST_FLAG = re.compile(r" (?=--?\w)")
# A space or a sign that no program's name has. A colon is one too, except in `C:\` and in `a::b`.
_AFTER_THE_PROGRAM = re.compile(r"""[\s=,;@?&|"'(\[{<]|(?<!:):(?!:)(?<!^[A-Za-z]:(?=[\\/]))""")
_SYMBOLS_IN_ASCII = str.maketrans(
    {"…": "~", "–": "-", "°": " ", "·": "|", "↓": "v", "↑": "^", "≥": ">", "≤": "<", "×": "x"}
)
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def storable(text: str | bytes, limit: int = MAX_TEXT) -> str:
    """Valid Unicode of at most `limit` characters."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def printable(text: str) -> str:
    """Spell out what a terminal would obey instead of show: controls, line breaks and direction overrides."""
    if text.isprintable() and (text.isascii() or "\ufe0f" not in text):
        return text
    return "".join(map(_spell, text))


def _spell(character: str) -> str:
    if character == "\ufe0f":  # terminals disagree on whether it widens the character before it
        return ""
    if character.isprintable():
        return character
    return _ESCAPES.get(character) or ascii(character)[1:-1]


def width(text: str) -> int:
    """Terminal cells that printable text takes."""
    if _is_one_cell_each(text):
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def crop(text: str, cells: int, ellipsis: str = "…") -> str:
    if width(text) <= cells:
        return text
    room = cells - len(ellipsis)
    if room < 0:
        return ""
    if _is_one_cell_each(text):
        return text[:room] + ellipsis
    from rich.cells import set_cell_size

    return set_cell_size(text, room).rstrip() + ellipsis  # Rich leaves a space for half of a wide character


def _is_one_cell_each(text: str) -> bool:
    """True of ASCII and of gputop's own symbols, so that most one-shots need not import Rich."""
    return text.isascii() or text.translate(_SYMBOLS_IN_ASCII).isascii()


def to_ascii(text: str) -> str:
    """The same number of cells, in ASCII."""
    if text.isascii():
        return text
    return re.sub(r"[^\x00-\x7f]", lambda match: "?" * width(match[0]), text.translate(_SYMBOLS_IN_ASCII))


def columns(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """Align printable cells. The columns numbered in `right` are set flush right."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    flush_right = set(right)
    lines = []
    for row in rows:
        padded = []
        for number, cell in enumerate(row):
            gap = " " * (widths[number] - width(cell))
            padded.append(gap + cell if number in flush_right else cell + gap)
        lines.append(_GAP.join(padded).rstrip())
    return lines


class Column(NamedTuple):
    """Of a table that has to fit a width."""

    title: str
    rank: int
    """In a narrow terminal the highest goes first, and rank 0 never goes."""
    width: int = 0
    """The least, so that changing values don't move the columns."""
    is_text: bool = False
    """Text is set flush left, and figures flush right."""


def columns_that_fit(widths: Mapping[int, int], table: Sequence[Column], cells: int, gap: int) -> dict[int, int]:
    """The widths, by position, of the columns that stay."""
    kept = dict(widths)
    for position in sorted(widths, key=lambda position: (table[position].rank, position), reverse=True):
        if table[position].rank == 0 or sum(kept.values()) + gap * (len(kept) - 1) <= cells:
            break
        del kept[position]
    return kept


def fitted_table(table: Sequence[Column], rows: Sequence[Sequence[str]], cells: int) -> list[str]:
    """Without the columns that say nothing, and then without those that don't fit."""
    widths = {}
    for position, texts in enumerate(zip(*rows, strict=True)):
        if any(text not in ("", UNKNOWN) for text in texts):
            widths[position] = max(map(width, (table[position].title, *texts)))
    kept = columns_that_fit(widths, table, cells, len(_GAP))
    headings = [column.title for column in table]
    figures = [number for number, position in enumerate(kept) if not table[position].is_text]
    return columns([[row[position] for position in kept] for row in (headings, *rows)], right=figures)


def labelled_lines(rows: Iterable[tuple[str, str]], cells: int) -> list[str]:
    """Each text wrapped beside its label. A row without text is left out."""
    import textwrap

    room = max(30, min(cells, 120) - _LABEL_CELLS)
    lines = []
    for label, text in rows:
        margin = label.ljust(_LABEL_CELLS)
        for line in textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False):
            lines.append(margin + line)
            margin = " " * _LABEL_CELLS
    return lines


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


def _without_interpreter(interpreter: str, arguments: list[str]) -> list[str]:
    while arguments and _INTERPRETER_OPTION.fullmatch(arguments[0]):
        takes_a_value = arguments[0] in ("-X", "-W")
        arguments = arguments[2:] if takes_a_value else arguments[1:]
    match arguments:
        case ["-m" | "-um", module, *rest]:
            return [module, *rest]
        case ["-c", code, *_] if "from multiprocessing." in code:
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
