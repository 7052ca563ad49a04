"""Writes values as JSON, and reads snapshots from it."""

import re

import msgspec
from msgspec import Struct

from gputop.errors import GputopError
from gputop.model import SCHEMA, Snapshot


class _Version(Struct):
    schema: int


_LAST_SECOND = 32_503_680_000  # the year 3000, where Windows can no longer format a time


def encode(value: object) -> bytes:
    """One line of JSON, without its newline. Pure ASCII, so that it is safe on any terminal and in any code page."""
    data = msgspec.json.encode(value)
    if data.isascii() and b"\x7f" not in data:
        return data
    return re.sub(r"[^\x00-\x7e]+", _escape, data.decode()).encode()


def _escape(match: re.Match[str]) -> str:
    return "\\u" + match[0].encode("utf-16-be").hex("-", 2).replace("-", "\\u")


def decode(data: bytes | str, kind: type[Snapshot] = Snapshot) -> Snapshot:
    """Read one snapshot, from anywhere. The error's code is `newer_schema` or `not_a_snapshot`."""
    try:
        try:
            snapshot = msgspec.json.decode(data, type=kind)
        except msgspec.ValidationError:
            _check_version(msgspec.json.decode(data, type=_Version).schema)
            raise
        _check_version(snapshot.schema)
        if not 0 <= snapshot.timestamp < _LAST_SECOND:
            raise ValueError(f"the time {snapshot.time} is out of range")
    except RecursionError:
        raise GputopError(
            "not a gputop snapshot: it is nested beyond Python's recursion limit", "not_a_snapshot"
        ) from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise GputopError(f"not a gputop snapshot: {error}", "not_a_snapshot") from None
    return snapshot


def _check_version(schema: int) -> None:
    if schema > SCHEMA:
        raise GputopError(f"schema {schema} is newer than this gputop reads ({SCHEMA}): upgrade it", "newer_schema")
