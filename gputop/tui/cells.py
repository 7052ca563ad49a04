"""Styled text in which one character is one terminal cell, so that plain string operations lay it out."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from gputop import text as plain_text
from gputop.tui.styles import BOLD, DIM, PLAIN

Span = tuple[str, str]
"""Text, and one style for all of it or one for each cell."""
Line = Span
"""A span with a style for each cell."""

FILLER = "\0"  # the second cell of a wide character


def cells(text: str) -> str:
    """Any text, made safe to show."""
    return text if text.isascii() and text.isprintable() else _cells(text)


@lru_cache(maxsize=256)
def _cells(text: str) -> str:
    shown = plain_text.printable(unicodedata.normalize("NFC", text))
    return "".join((character + FILLER)[: plain_text.width(character)] for character in shown)


def crop(text: str, width: int) -> str:
    """With an ellipsis, and never in the middle of a number or of a wide character."""
    if len(text) <= width:
        return text
    if width < 1:
        return ""
    end = width - 1 - (text[width - 1] == FILLER)
    kept = text[:end]
    if text[end] != " ":
        kept = re.sub(r"\d[\d.,:/]*(e-?\d*)?$", "", kept)
    return kept.rstrip() + "…"


def join(spans: Iterable[Span]) -> Line:
    texts = styles = ""
    for text, style in spans:
        texts += text
        styles += style * len(text) if len(style) == 1 else style
    return texts, styles


def line(spans: Iterable[Span], width: int) -> Line:
    """Exactly this wide."""
    text, styles = join(spans)
    if len(text) > width:
        text = crop(text, width) if text[width:].strip() else text[:width]
        styles = styles[: len(text)]
    return text.ljust(width), styles.ljust(width)


def blank(width: int) -> Line:
    return " " * width, PLAIN * width


def restyled(span: Span, style: str) -> Line:
    return span[0], style * len(span[0])


def fitting(items: Iterable[Span], width: int, gap: str = "  ") -> Line:
    """As many as fit whole, from the first on."""
    spans: list[Span] = []
    for item in items:
        if not item[0]:
            continue
        width -= len(item[0]) + len(gap) * bool(spans)
        if width < 0:
            break
        spans += [(gap, PLAIN), item] if spans else [item]
    return join(spans)


@lru_cache(maxsize=4)
def hint_line(hints: tuple[tuple[str, str], ...], width: int, before: tuple[Span, ...] = ()) -> Line:
    """Keys and what they do."""
    shown = [join([(key, BOLD), (" " + meaning, DIM)]) for key, meaning in hints]
    return line([(" ", PLAIN), fitting([*before, *shown], width - 1)], width)


def spread(left: Span, right: Span, width: int, fill: Span = (" ", PLAIN)) -> Line:
    return line([left, (fill[0] * (width - len(left[0]) - len(right[0])), fill[1]), right], width)


def wrap(spans: Iterable[Span], width: int, most: int = 1000) -> list[Line]:
    """Lines broken between words; the last that is allowed is cropped."""
    text, styles = join(spans)
    lines: list[Line] = []
    while len(text) > width > 1 and len(lines) < most - 1:
        end = text.rfind(" ", width // 3, width + 1)
        start = end + 1
        if end <= 0:
            start = end = width - (text[width] == FILLER)
        lines.append(line([(text[:end], styles[:end])], width))
        text, styles = text[start:], styles[start:]
    return [*lines, line([(text, styles)], width)]


def side_by_side(blocks: Sequence[Sequence[Line]]) -> list[Line]:
    return list(blocks[0]) if len(blocks) == 1 else [join(row) for row in zip(*blocks, strict=True)]


def padded(lines: Sequence[Line], width: int, height: int) -> list[Line]:
    return [*lines[: max(height, 0)], *[blank(width)] * (height - len(lines))]


def bar(share: float | None, width: int, style: str) -> Line:
    """`share` is from 0 to 1. Anything above 0 shows."""
    halves = max(round(min(share, 1) * width * 2), 1) if share and share >= 0.005 and width > 0 else 0
    filled = "━" * (halves // 2) + "╸" * (halves % 2)
    return filled.ljust(width, " " if share is None else "─"), (style * len(filled)).ljust(width, DIM)
