"""Parses /proc/PID/fdinfo/FD, in which a DRM driver tells what one opening of a GPU has used."""

import re
from collections import defaultdict
from typing import NamedTuple

from gputop.backends.drm.files import MAX_DIGITS
from gputop.units import GIB, KIB, MIB

Lines = dict[bytes, tuple[bytes, bytes]]
"""By key, the value and its unit."""

_LINE = re.compile(rb"^(drm-[^:\s]+|pasid):[ \t]*(\S+)[ \t]*(\w*)", re.MULTILINE)
# A statistic, then the engine or memory region that it is about. Longer names come before those that they start with.
_KEY = re.compile(r"drm-(engine-capacity|engine|total-cycles|cycles|resident|memory)-(.+)")
_UNITS = {b"KiB": KIB, b"kB": KIB, b"MiB": MIB, b"GiB": GIB}
_OWN_REGION = re.compile(r"(vram|local)\d*")
_HOST_REGION = re.compile(r"gtt|system\d*")


class Usage(NamedTuple):
    pasid: int
    """The number of its address space, or 0."""
    own_bytes: int | None
    """In the GPU's own memory. It is None, like `host_bytes`, where the driver tells nothing of memory."""
    host_bytes: int | None
    busy: dict[str, int]
    """By engine, running totals of nanoseconds, or of cycles where `total_cycles` has the engine."""
    total_cycles: dict[str, int]
    capacity: dict[str, int]
    """By engine, how many of that kind there are."""


def split_lines(content: bytes) -> Lines:
    return {key: (value, unit) for key, value, unit in _LINE.findall(content)}


def value_of(lines: Lines, key: bytes) -> bytes | None:
    if key not in lines:
        return None
    value, _unit = lines[key]
    return value


def parse_usage(lines: Lines) -> Usage:
    pasid = 0
    statistics: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for key, (value, unit) in lines.items():
        if not value.isdigit() or len(value) > MAX_DIGITS:
            continue
        if key == b"pasid":
            pasid = int(value)
        elif match := _KEY.fullmatch(key.decode(errors="replace")):
            statistic, subject = match.groups()
            statistics[statistic][subject] = int(value) * _UNITS.get(unit, 1)
    # `memory` is the older name of `resident`. It stands in for that, and is never added to it.
    regions = statistics["memory"] | statistics["resident"]
    total_cycles = statistics["total-cycles"]
    cycles = {engine: count for engine, count in statistics["cycles"].items() if engine in total_cycles}
    return Usage(
        pasid,
        own_bytes=_bytes_in(regions, _OWN_REGION),
        host_bytes=_bytes_in(regions, _HOST_REGION),
        busy=statistics["engine"] | cycles,
        total_cycles=total_cycles,
        capacity=statistics["engine-capacity"],
    )


def _bytes_in(regions: dict[str, int], names: re.Pattern[str]) -> int | None:
    if not regions:
        return None
    return sum(size for name, size in regions.items() if names.fullmatch(name))
