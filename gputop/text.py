"""Other people's text: made storable where it enters, and printable where it leaves."""

import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

MAX_TEXT = 256
MAX_COMMAND = 4096
MAX_LINE_BYTES = 32 * 2**20  # of one snapshot, from a pipe or a file
_LABEL_CELLS = 14
_INTERPRETER = re.compile(r"(python|pypy)[\d.]*w?(\.exe)?", re.IGNORECASE)
_ESCAPES = {"\n": "\\n", "\r": "\\r", "\t": "\\t"}


def storable(text: str | bytes, limit: int = MAX_TEXT) -> str:
    """Valid Unicode of at most `limit` characters."""
    if isinstance(text, bytes):
        text = text.decode(errors="replace")
    if len(text) > limit:
        text = text[: limit - 1] + "…"
    return text if text.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", text)


def storable_command(arguments: Iterable[str | bytes]) -> tuple[str, ...]:
    kept: list[str] = []
    room = MAX_COMMAND
    for argument in arguments:
        if room <= 1:
            return (*kept, "…")
        kept.append(storable(argument, room))
        room -= len(kept[-1]) + 1
    return tuple(kept)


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


@lru_cache(maxsize=4096)
def _cells(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def width(text: str) -> int:
    """Terminal cells that printable text takes."""
    return len(text) if text.isascii() else sum(map(_cells, text))


def crop(text: str, cells: int, ellipsis: str = "…") -> str:
    if width(text) <= cells:
        return text
    room = cells - len(ellipsis)
    if room < 0:
        return ""
    used = 0
    for position, character in enumerate(text):
        used += _cells(character)
        if used > room:
            return text[:position] + ellipsis
    return text


def pad(text: str, cells: int, right: bool = False) -> str:
    gap = " " * (cells - width(text))
    return gap + text if right else text + gap


def columns(rows: Sequence[Sequence[str]], right: Iterable[int] = ()) -> list[str]:
    """Align printable cells; the columns numbered in `right` are set flush right."""
    widths = [max(map(width, column)) for column in zip(*rows, strict=True)]
    flush = set(right)
    return ["  ".join(pad(cell, widths[i], i in flush) for i, cell in enumerate(row)).rstrip() for row in rows]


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
    program, rest = _file_name(command[0]), list(command[1:])
    if _INTERPRETER.fullmatch(program):
        while rest and re.fullmatch(r"-[uBEIOsSPq]+|-[XW].*", rest[0]):
            del rest[: 2 if rest[0] in ("-X", "-W") else 1]
        if len(rest) > 1 and rest[0] == "-m":
            program, rest = rest[1], rest[2:]
        elif rest[:1] == ["-c"] and "from multiprocessing." in "".join(rest[1:2]):
            rest = ["(multiprocessing worker)"]
        elif rest and not rest[0].startswith("-"):
            program, rest = _file_name(rest[0]), rest[1:]
    return printable(" ".join([program, *rest]))


def _file_name(path: str) -> str:
    # A program that sets its own title puts it all in the first argument, where a slash means nothing.
    if " " in path and not re.match(r"/|[A-Za-z]:\\", path):
        return path
    return os.path.basename(path.replace("\\", "/")) or path


_TO_ASCII = str.maketrans({"…": "~", "–": "-", "°": " ", "·": "|", "↓": "v", "↑": "^", "≥": ">", "×": "x"})


def to_ascii(text: str) -> str:
    """The same number of cells, in ASCII."""
    if text.isascii():
        return text
    return "".join(c if c.isascii() else "?" * _cells(c) for c in text.translate(_TO_ASCII))
