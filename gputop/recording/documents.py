"""Splits a file's text into JSON documents: a line each, or several lines where `jq` or an editor indented them."""

import codecs
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from gputop.errors import GputopError
from gputop.text import MAX_LINE_BYTES

_PADDING = b" \t\r\0" + codecs.BOM_UTF8  # a power cut can leave zeros


class Location(NamedTuple):
    position: int
    """In bytes of the decoded text."""
    line: int


START = Location(position=0, line=1)


class Passage(Struct):
    """A line or a document."""

    location: Location
    text: bytes
    finished: bool
    """False where the file ends before it does."""


def documents(blocks: Iterable[bytes], start: Location) -> Iterator[Passage]:
    """An indented document runs from a lone `{` to the next unindented `}`. Raises GputopError at one too long."""
    indented = bytearray()  # the one that is being gathered, if any
    indented_at = start
    for line in _lines(blocks, start):
        if indented and not line.text.startswith(b"{"):
            indented += line.text
            _check_size(len(indented), indented_at.line)
            if line.text.startswith(b"}"):
                yield Passage(indented_at, bytes(indented), finished=True)
                indented.clear()
            continue
        text = line.text.strip(_PADDING)
        if not text:
            continue
        if indented:  # it was never closed, and the next document begins
            yield Passage(indented_at, bytes(indented), finished=True)
            indented.clear()
        if text == b"{":
            indented += text
            indented_at = line.location
        else:
            yield Passage(line.location, text, line.finished)
    if indented:
        yield Passage(indented_at, bytes(indented), finished=False)


def _lines(blocks: Iterable[bytes], start: Location) -> Iterator[Passage]:
    location = start
    carried = bytearray()  # the start of a line that goes on in the next block
    for block in blocks:
        line_break = b"\n" if b"\n" in block else b"\r"  # some files have carriage returns alone
        *lines, unfinished = block.split(line_break)
        for line in lines:
            if carried:
                line = bytes(carried + line)
                carried.clear()
            yield Passage(location, line, finished=True)
            location = Location(location.position + len(line) + 1, location.line + 1)
        carried += unfinished
        _check_size(len(carried), location.line)
    yield Passage(location, bytes(carried), finished=False)


def _check_size(size: int, line_number: int) -> None:
    if size > MAX_LINE_BYTES:
        limit = f"{MAX_LINE_BYTES // 2**20} MiB"
        raise GputopError(f"line {line_number} is longer than the limit of {limit}, so reading ends there", "too_long")
