"""Running totals of what a GPU or a MIG slice does.

A job's share is the difference between two readings of the meter, so a tick costs the same for any number of jobs.
"""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from operator import add, attrgetter, sub
from typing import NamedTuple

from gputop.analysis.timeline import Moment
from gputop.analysis.warnings.memory import is_near_full
from gputop.model import Activity, Gpu, MigSlice, Verdict

ACTIVITY_FIELDS = tuple(field for field in Activity.__struct_fields__ if field not in ("window_s", "source"))
_FIGURES = ("util_pct", "power_w", *ACTIVITY_FIELDS)
_activity_of = attrgetter(*ACTIVITY_FIELDS)

UPPER_BOUND = "tensor_tflops_is_upper_bound"

Finding = tuple[str, str | None]
"""The code of a verdict, and its cause."""


def mean_activity(mean: Callable[[str], float | None]) -> dict[str, float | None]:
    """By field. The mean of the tensor work is an upper bound if a part of it is."""
    activity = {field: mean(field) for field in ACTIVITY_FIELDS}
    if (bounded_share := activity[UPPER_BOUND]) is not None:
        activity[UPPER_BOUND] = bounded_share > 0
    return activity


class Totals(NamedTuple):
    """Over some time. The lists have an entry for each figure."""

    seconds: float = 0.0
    shared_s: float = 0.0
    """The time in which there were several jobs."""
    sums: Sequence[float] = (0.0,) * len(_FIGURES)
    known_s: Sequence[float] = (0.0,) * len(_FIGURES)
    findings_s: Mapping[Finding, float] = {}

    def since(self, earlier: "Totals") -> "Totals":
        findings_s = {key: seconds - earlier.findings_s.get(key, 0.0) for key, seconds in self.findings_s.items()}
        return Totals(
            self.seconds - earlier.seconds,
            self.shared_s - earlier.shared_s,
            list(map(sub, self.sums, earlier.sums)),
            list(map(sub, self.known_s, earlier.known_s)),
            {key: seconds for key, seconds in findings_s.items() if seconds > 0},
        )

    def plus(self, other: "Totals") -> "Totals":
        keys = {**self.findings_s, **other.findings_s}
        return Totals(
            self.seconds + other.seconds,
            self.shared_s + other.shared_s,
            list(map(add, self.sums, other.sums)),
            list(map(add, self.known_s, other.known_s)),
            {key: self.findings_s.get(key, 0.0) + other.findings_s.get(key, 0.0) for key in keys},
        )

    def mean(self, figure: str) -> float | None:
        """Over the time in which it was known."""
        position = _FIGURES.index(figure)
        known_s = self.known_s[position]
        return round(self.sums[position] / known_s, 2) if known_s > 0 else None


class Meter:
    def __init__(self) -> None:
        self._seconds = 0.0
        self._shared_s = 0.0
        self._sums = [0.0] * len(_FIGURES)
        self._known_s = [0.0] * len(_FIGURES)
        self._findings_s: dict[Finding, float] = {}
        self._last_verdict = Verdict()
        self.examples: dict[Finding, Verdict] = {}
        """The last verdict but one of each kind, since the very last may already show the work ending."""
        self.full_at = -inf
        """When its memory was last nearly full."""

    def add(self, place: Gpu | MigSlice, moment: Moment, is_shared: bool) -> None:
        seconds = moment.covered_s
        self._seconds += seconds
        if is_shared:
            self._shared_s += seconds
        of_the_card = (place.util_pct, place.power.draw_w) if isinstance(place, Gpu) else (None, None)
        for position, value in enumerate(of_the_card + _activity_of(place.activity)):
            if value is not None:
                self._sums[position] += value * seconds
                self._known_s[position] += seconds
        self._add_verdict(place.verdict, seconds)
        full_in_s = place.memory.full_in_s
        if is_near_full(place.memory) or (full_in_s is not None and full_in_s <= seconds):
            self.full_at = moment.elapsed_s

    def _add_verdict(self, verdict: Verdict, seconds: float) -> None:
        last, self._last_verdict = self._last_verdict, verdict
        finding = (verdict.code, verdict.cause)
        self._findings_s[finding] = self._findings_s.get(finding, 0.0) + seconds
        self.examples[finding] = last if (last.code, last.cause) == finding else verdict

    def read(self) -> Totals:
        return Totals(self._seconds, self._shared_s, self._sums.copy(), self._known_s.copy(), self._findings_s.copy())
