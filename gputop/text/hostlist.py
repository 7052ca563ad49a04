"""Hostlists as Slurm and pdsh write them, such as `node[01-04,07],login`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice

MOST_HOSTS = 256
"""Each takes a process and two threads. A larger fleet is better served by Prometheus."""

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_BRACKETS = re.compile(r"\[([^\[\]:]*)\]")  # those with a colon hold an IPv6 address
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)")
_MOST_BRACKETS = 8


def expand(hostlist: str) -> list[str]:
    """Raises ValueError, also for more than MOST_HOSTS."""
    patterns = [pattern.strip() for pattern in _COMMA_OUTSIDE_BRACKETS.split(hostlist)]
    if not all(patterns):
        raise ValueError("it has an empty item")
    if any(pattern.count("[") != pattern.count("]") for pattern in patterns):
        raise ValueError("its brackets don't match")
    if any(pattern.count("[") > _MOST_BRACKETS for pattern in patterns):
        raise ValueError(f"a name has more than the limit of {_MOST_BRACKETS} brackets")
    names = list(islice((name for pattern in patterns for name in _names(pattern)), MOST_HOSTS + 1))
    if len(names) > MOST_HOSTS:
        raise ValueError(f"it has more than the limit of {MOST_HOSTS} hosts")
    return names


def _names(pattern: str) -> Iterator[str]:
    brackets = _BRACKETS.search(pattern)
    if brackets is None:
        yield pattern
        return
    for number in _numbers(brackets[1]):
        for rest in _names(pattern[brackets.end() :]):
            yield pattern[: brackets.start()] + number + rest


def _numbers(ranges: str) -> Iterator[str]:
    for text in ranges.split(","):
        found = _RANGE.fullmatch(text.strip())
        if found is None:
            raise ValueError(f"{text!r} is not a number or a range, as in node[01-04,07]")
        first, last = found[1], found[2] or found[1]
        if int(first) > int(last):
            raise ValueError(f"the range {text} runs backwards")
        for number in range(int(first), int(last) + 1):
            yield str(number).zfill(len(first))


@cache  # the hosts are sorted anew for each one that joins
def natural_order(name: str) -> str:
    """Sorted by this, node2 comes before node10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)


def compress(names: Iterable[str]) -> str:
    """A hostlist that expands to these names, each once."""
    numbers: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    patterns = []
    for name in set(names):
        if found := _LAST_NUMBER.fullmatch(name):
            numbers[found[1], found[3]].append(found[2])
        else:
            patterns.append(name)
    for (before, after), own in numbers.items():
        patterns.append(f"{before}{own[0]}{after}" if len(own) == 1 else f"{before}[{_ranges(own)}]{after}")
    return ",".join(sorted(patterns))


def _ranges(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda number: (len(number), number)):
        if runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)
