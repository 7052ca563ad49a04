"""Snapshots as CSV, in columns that carry the JSON's dotted names."""

import csv
import io
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from gputop.catalog.fields import CSV_COLUMNS, SNAPSHOT_FIELDS
from gputop.model import Gpu, Process, Snapshot
from gputop.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


class CsvTable:
    """It has a row for each GPU, or for each process if any field is a process's."""

    def __init__(self, fields: Sequence[str] | None, with_header: bool, several_hosts: bool = False) -> None:
        self._fields = list(fields or CSV_COLUMNS)
        if several_hosts and "host" not in self._fields and "host.name" not in self._fields:
            self._fields.insert(0, "host")
        self._header_is_due = with_header
        self._by_process = any(field.startswith("processes.") for field in self._fields)
        self._tells_of_errors = any(field == "host.status" or field.startswith("errors.") for field in self._fields)

    def render(self, tick: Sequence[Snapshot]) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if self._header_is_due:
            writer.writerow(self._fields)
            self._header_is_due = False
        for snapshot in tick:
            for gpu, process in self._subjects(snapshot):
                writer.writerow(_cell(field, snapshot, gpu, process) for field in self._fields)
        return text.getvalue()

    def _subjects(self, snapshot: Snapshot) -> Iterator[tuple[Gpu | None, Process | None]]:
        """What each row is about."""
        for gpu in snapshot.gpus:
            if self._by_process:
                yield from ((gpu, process) for process in gpu.processes or ())
            else:
                yield gpu, None
        # A host without GPUs gets a row only if that row can say why.
        if not snapshot.gpus and self._tells_of_errors and not self._by_process:
            yield None, None


def _cell(field: str, snapshot: Snapshot, gpu: Gpu | None, process: Process | None) -> str:
    if field == "host":
        return _text(snapshot.host.name)
    if field == "processes.command" and process and process.command:
        return _text(shlex.join(process.command))
    path = field.split(".")
    if path[0] == "processes":
        return _follow(process, path[1:])
    if path[0] == "errors":
        errors = tuple(error for error in snapshot.errors if gpu is None or error.gpu in (None, gpu.index))
        return _follow(errors, path[1:])
    return _follow(snapshot if field in SNAPSHOT_FIELDS else gpu, path)


def _follow(value: Any, path: Sequence[str]) -> str:
    """The value at the end of the path. The items of a list on the way are joined with semicolons."""
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ";".join(_follow(item, path) for item in value)
    if path:
        return _follow(getattr(value, path[0]), path[1:])
    if isinstance(value, str):
        return _text(value)
    return str(value).lower().removesuffix(".0")


def _text(value: str) -> str:
    if value.lstrip(" ").startswith(_FORMULA_STARTS):
        return "'" + printable(value)  # or a spreadsheet would run it
    return printable(value)
