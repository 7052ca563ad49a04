"""Other people's text: made storable where it enters, and printable where it leaves."""

import re

MAX_TEXT = 256
MAX_MESSAGE = 1000
MAX_COMMAND = 4096
MAX_LINE_BYTES = 32 * 2**20  # of one snapshot, from a pipe or a file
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
