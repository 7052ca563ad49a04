"""Saved snapshots: a recording, or any JSON output as a shell, an editor or `jq` left it."""

import codecs
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from gputop.errors import GputopError
from gputop.model import Error, Snapshot, decode
from gputop.recording.unpack import Unpacked
from gputop.text import MAX_LINE_BYTES, storable

MAX_HOSTS = 1024
_MAX_LEADING_JUNK = 10  # such as "nohup: ignoring input"
_PADDING = b" \t\r\0" + codecs.BOM_UTF8


class Place(NamedTuple):
    position: int = 0
    line: int = 1


_START = Place()


class Tick(NamedTuple):
    """One snapshot of each host."""

    place: Place
    time: float
    snapshots: list[Snapshot]


class Archive:
    def __init__(self, path: str, demo: bool = False) -> None:
        self._path, self._demo = path, demo
        try:
            self._text = Unpacked(path)
        except (OSError, zlib.error) as error:
            raise GputopError(f"can't replay {path}: {_cause(error)}", "unreadable") from None
        try:
            self._check()
        except GputopError as error:
            self.close()
            raise GputopError(f"can't replay {path}: {error}", error.code) from None

    def close(self) -> None:
        self._text.close()

    def _check(self) -> None:
        problems: list[GputopError] = []
        for _, record in self._records(_START):
            if isinstance(record, Snapshot):
                return
            problems.append(record)
            if record.code == "newer_schema" or len(problems) > _MAX_LEADING_JUNK:
                break
        if not problems:
            raise GputopError("it holds no whole snapshot", "not_a_snapshot")
        if problems[-1].code == "newer_schema" or problems[0].code != "not_a_snapshot":
            raise problems[-1]
        raise GputopError(f"{problems[0]}. Only the files of --record and --json replay.", "not_a_snapshot")

    def ticks(self, place: Place = _START) -> Iterator[Tick]:
        """What had to be skipped is told in the `errors` of a snapshot next to it."""
        hosts: dict[str, Snapshot] = {}
        problem, more = "", 0

        def tick() -> Tick:
            snapshots = list(hosts.values())
            if problem:
                also = f", and {more} more line{'s' * (more > 1)}" if more else ""
                error = Error("replay_skipped", storable(f"Skipped in {self._path}: {problem}{also}.", 1000))
                snapshots[-1] = replace(snapshots[-1], errors=(*snapshots[-1].errors, error))
            return Tick(place, max(snapshot.timestamp for snapshot in snapshots), snapshots)

        for here, record in self._records(place):
            if isinstance(record, GputopError):
                problem, more = (problem, more + 1) if problem else (str(record), 0)
                continue
            if record.host.name in hosts or len(hosts) == MAX_HOSTS:
                yield tick()
                hosts, place, problem = {}, here, ""
            source = "demo" if self._demo or record.source == "demo" else "replay"
            hosts[record.host.name] = replace(record, source=source)
        if hosts:
            yield tick()

    def _records(self, start: Place) -> Iterator[tuple[Place, Snapshot | GputopError]]:
        place = start
        try:
            for place, document, ended in self._documents(start):
                try:
                    yield place, decode(document)
                except GputopError as error:
                    cut_short = not ended and error.code == "not_a_snapshot" and _is_cut(document, str(error))
                    if not cut_short:
                        yield place, GputopError(f"line {place.line}: {error}", error.code)
        except GputopError as error:
            yield place, error
        except (OSError, zlib.error) as error:
            yield place, GputopError(f"all after line {place.line} is unreadable: {_cause(error)}", "unreadable")

    def _documents(self, start: Place) -> Iterator[tuple[Place, bytes, bool]]:
        """A line each, or, where JSON was indented, from a lone `{` to the next unindented `}`."""
        opened, gathered = start, bytearray()
        for place, line, ended in self._lines(start):
            if gathered and not line.startswith(b"{"):
                gathered += line
                _check_size(len(gathered), opened)
                if line.startswith(b"}"):
                    yield opened, bytes(gathered), True
                    gathered.clear()
            elif text := line.strip(_PADDING):
                if gathered:
                    yield opened, bytes(gathered), True
                opened, gathered = place, bytearray(text if text == b"{" else b"")
                if not gathered:
                    yield place, text, ended
        if gathered:
            yield opened, bytes(gathered), False

    def _lines(self, start: Place) -> Iterator[tuple[Place, bytes, bool]]:
        (position, number), rest = start, bytearray()
        for block in self._text.read_from(position):
            *lines, last = block.split(b"\n" if b"\n" in block else b"\r")
            for line in lines:
                if rest:
                    line, rest = bytes(rest + line), bytearray()
                yield Place(position, number), line, True
                position, number = position + len(line) + 1, number + 1
            rest += last
            _check_size(len(rest), Place(position, number))
        yield Place(position, number), bytes(rest), False


def _is_cut(document: bytes, complaint: str) -> bool:
    return document.startswith(b"{") and (not document.endswith(b"}") or "truncated" in complaint)


def _check_size(size: int, place: Place) -> None:
    if size > MAX_LINE_BYTES:
        limit = f"{MAX_LINE_BYTES // 2**20} MiB"
        raise GputopError(f"line {place.line} is longer than the limit of {limit}, so reading ends there", "too_long")


def _cause(error: OSError | zlib.error) -> str:
    return error.strerror or str(error) if isinstance(error, OSError) else "its gzip data is damaged"
