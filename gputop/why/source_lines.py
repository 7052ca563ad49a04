"""Reads the text of the lines at which a job was seen. It may block, as the files may be on a network."""

import linecache
import os
import stat
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import PurePath
from typing import NamedTuple, TypeVar

import psutil
from msgspec import Struct
from msgspec.structs import asdict, replace

from gputop.host.process_stat import read_stat
from gputop.masking.source import masked_source
from gputop.why.notebooks import find_cells
from gputop.why.stacks import CELL_FILE, Frame, place_of

Answer = TypeVar("Answer", bound=Struct)

_MOST_LINES = 2000
_LARGEST_FILE_BYTES = 2**22
_LONGEST_LINE = 200
_START_RESOLUTION_S = 0.01


class SourceOrigin(NamedTuple):
    """What it takes to find a process's files. It is read beforehand, since the process may end in any stretch."""

    root: str
    directory: str
    started_at: float
    pid: int


def origin_of(pid: int) -> SourceOrigin | None:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        root = f"/proc/{pid}/root"
        has_files_of_its_own = sys.platform == "linux" and not os.path.samefile(root, "/")  # as in a container
        first = _first_of_its_forks(process)
        started_at = time.time() - read_stat(first.pid).run_time_s  # psutil's can be a second early
        return SourceOrigin(root if has_files_of_its_own else "", process.cwd(), started_at, first.pid)
    return None


def _first_of_its_forks(process: psutil.Process) -> psutil.Process:
    """A fork runs the code that its parent had read."""
    with suppress(psutil.Error):
        while (parent := process.parent()) and parent.cmdline() == process.cmdline():
            process = parent
    return process


class SourceLines:
    def __init__(self, words: Collection[str] = ()) -> None:
        """The user's files are also searched for the `words`, which are settings that no stack shows."""
        self._words = words
        self._lines_with: defaultdict[str, list[Frame]] = defaultdict(list)
        self._texts: dict[Frame, str | None] = {}
        self._in_cells: dict[tuple[str, int], tuple[int | None, int]] = {}
        """The cell's number and the editor's line, for a file and line as Python has them."""

    def text_of(self, frame: Frame) -> str | None:
        return self._texts.get(frame)

    def line_with(self, word: str) -> Frame | None:
        """None unless just one has it. Its function isn't known."""
        return self._lines_with[word][0] if len(self._lines_with[word]) == 1 else None

    def read(self, frames: Iterable[Frame], origin: SourceOrigin) -> None:
        new = list(dict.fromkeys(frame for frame in frames if frame not in self._texts))
        del new[max(_MOST_LINES - len(self._texts), 0) :]
        own_files = {frame.file for frame in new if place_of([frame]).is_own}
        for file in own_files - {frame.file for frame in self._texts}:
            new += self._search(file, origin)
        cells = find_cells({frame.file for frame in new}, origin.pid, origin.started_at)
        for frame in new:
            if cell := cells.get(frame.file):
                line, text = cell.line(frame.line)
                self._in_cells[frame.file, frame.line] = (cell.number, line)
            else:
                text = "".join(_lines_of(frame.file, origin)[frame.line - 1 : frame.line])
            self._texts[frame] = masked_source(text.strip(), _LONGEST_LINE) or None
        linecache.clearcache()

    def _search(self, file: str, origin: SourceOrigin) -> Iterator[Frame]:
        for number, text in enumerate(_lines_of(file, origin), start=1):
            code, _, _ = text.partition("#")
            for word in self._words:
                if word in code:
                    self._lines_with[word].append(Frame(file, number, ""))
                    yield Frame(file, number, "")

    def named(self, file: str, line: int) -> tuple[str, int]:
        """As an answer has them: a notebook's cell is `<cell 7>`, or `<cell>` where its number isn't known."""
        if not (found := CELL_FILE.search(file)):
            return file, line
        number, line = self._in_cells.get((file, line), (found["number"], line))
        return f"<cell {number}>" if number else "<cell>", line

    def with_cells_named(self, answer: Answer) -> Answer:
        """In each of its lists whose items have a file and a line."""

        def renamed(item: Struct) -> Struct:
            if not (isinstance(item, Struct) and (fields := asdict(item)).get("file")):
                return item
            file, line = self.named(fields["file"], fields["line"])
            return replace(item, file=file, line=line)

        lists = {name: list(map(renamed, items)) for name, items in asdict(answer).items() if isinstance(items, list)}
        return replace(answer, **lists)


def _lines_of(file: str, origin: SourceOrigin) -> list[str]:
    """Empty if the file can't be read, or has changed since the process started and may now have other lines."""
    path = os.path.join(origin.directory, file)
    try:
        status = os.stat(origin.root + path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > _LARGEST_FILE_BYTES:
            return []
        lines = linecache.getlines(origin.root + path)
        return [] if _changed_at(path, origin.root) > origin.started_at + _START_RESOLUTION_S else lines
    except (OSError, ValueError, LookupError):  # the last is for a file that declares a codec which is not for text
        return []


def _changed_at(path: str, root: str) -> float:
    """`cp -p`, `mv` and `rsync` keep a file's mtime, but can't keep its ctime. A link on the way may be new too."""
    status = os.stat(root + path)
    steps = [os.lstat(f"{root}{step}") for step in (path, *PurePath(path).parents[:-1])]
    return max(status.st_mtime, status.st_ctime, *(step.st_ctime for step in steps if stat.S_ISLNK(step.st_mode)))
