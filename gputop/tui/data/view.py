"""The user's choices of what to show, which all pages share."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")

LAYOUTS = ("auto", "panels", "grid", "lines")
SORTS = ("gpu", "memory", "util", "cpu", "time", "pid", "user")
GRAPHS = ("activity", "units", "memory", "power", "traffic")
SPANS = {"1m": 60, "2m": 120, "5m": 300, "15m": 900, "1h": 3600, "6h": 21600, "24h": 86400}


@dataclass
class View:
    layout: str = "auto"
    sort: str = "gpu"
    reverse: bool = False
    graph: str = "activity"
    span: str = "2m"
    only_user: str | None = None

    @property
    def span_s(self) -> int:
        return SPANS[self.span]


def following(current: T, choices: Iterable[T]) -> T:
    """The next choice. The first follows the last, and also one that is not among them."""
    listed = list(choices)
    if current not in listed[:-1]:
        return listed[0]
    return listed[listed.index(current) + 1]


def stepped(current: T, choices: Iterable[T], step: int) -> T:
    """The choice so many places on, stopping at either end."""
    listed = list(choices)
    return listed[min(max(listed.index(current) + step, 0), len(listed) - 1)]
