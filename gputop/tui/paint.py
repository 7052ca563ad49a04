"""From one frame to the next in few bytes.

Textual repaints a changed line from its left edge, which over SSH costs kilobytes for a ticking clock.
"""

import re
from collections.abc import Iterator, Sequence

from gputop.text import to_ascii
from gputop.tui.cells import FILLER, Line
from gputop.tui.styles import PLAIN, STYLES

_SGR = {"bold": 1, "dim": 2, "reverse": 7, "red": 31, "green": 32, "yellow": 33, "blue": 34, "magenta": 35, "cyan": 36}
_RUNS = re.compile(r"(.)\1*")
# Changed cells, of four bytes each. Rewriting a few unchanged ones is cheaper than a jump over them.
_CHANGES = re.compile(rb"[^\0](?:\0{0,20}[^\0])*")


def _braille_as_ascii(dots: int) -> str:
    top, middle, bottom = dots & 0x09, dots & 0x36, dots & 0xC0
    return "|" if top and bottom else "-" if middle else "_" if bottom else "'" if top else " "


_ASCII = str.maketrans(
    "╭╮╰╯│─━╸┤└├▁▂▃▄▅▆▇█▸▾●▲▼←→" + FILLER + "".join(map(chr, range(0x2800, 0x2900))),
    "++''|-==|`|__..oo##>v*^v<>?" + "".join(map(_braille_as_ascii, range(256))),
)


class Painter:
    def __init__(self, ascii_only: bool, color: bool) -> None:
        self.ascii_only = ascii_only
        self.styles = {
            code: " ".join(word for word in words.split() if color or _SGR[word] < 30) for code, words in STYLES.items()
        }
        self._sgr = {
            code: f"\x1b[{''.join(f';{_SGR[word]}' for word in words.split())}m".replace("[;", "[0;")
            for code, words in self.styles.items()
        }

    def runs(self, line: Line) -> Iterator[tuple[str, str]]:
        """Text as the terminal gets it, a piece for each stretch of one style."""
        text, styles = line
        if self.ascii_only:
            text = text.translate(_ASCII)
            text = text if text.isascii() else "".join(to_ascii(character)[:1] for character in text)
        for run in _RUNS.finditer(styles):
            yield text[run.start() : run.end()].replace(FILLER, ""), run[1]

    def changes(self, old: Sequence[Line], new: Sequence[Line]) -> str:
        """Escape sequences that turn one frame into another of the same size."""
        parts, current = [], PLAIN
        for row, (before, after) in enumerate(zip(old, new, strict=True), 1):
            if before == after:
                continue
            text, styles = after
            column = None
            for start, end in _changed(before, after):
                start -= text[start] == FILLER
                end += text[end : end + 1] == FILLER
                parts.append(f"\x1b[{row};{start + 1}H" if column is None else f"\x1b[{start + 1}G")
                column = end
                for piece, style in self.runs((text[start:end], styles[start:end])):
                    # A space looks the same in any style that isn't reversed.
                    if style != current and (piece.strip() or "reverse" in self.styles[style] + self.styles[current]):
                        parts.append(self._sgr[style])
                        current = style
                    parts.append(piece)
        return "".join(parts) + self._sgr[PLAIN] * (current != PLAIN)


def _changed(before: Line, after: Line) -> Iterator[tuple[int, int]]:
    """Compared as big numbers, which is far quicker than cell by cell."""
    difference = 0
    for old, new in zip(before, after, strict=True):
        if old != new:
            difference |= _number(old) ^ _number(new)
    for run in _CHANGES.finditer(difference.to_bytes(len(after[0]) * 4, "little")):
        yield run.start() // 4, (run.end() + 3) // 4


def _number(text: str) -> int:
    return int.from_bytes(text.encode("utf-32-le"), "little")
