"""What is kept of one job while it runs, and the story that this gives."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

from gputop.analysis import thresholds
from gputop.analysis.timeline import Moment
from gputop.jobs.meter import Finding, Meter, Totals, mean_activity
from gputop.jobs.record import JobRecord, Limit
from gputop.model import LARGEST_COUNT, Process, Verdict, format_time

_MOST_PIDS = 4096  # a job may start new workers for as long as it runs
_JUST_BEFORE_S = 10.0  # a job that has failed takes some seconds to end, and gives memory back meanwhile


class Place(NamedTuple):
    gpu: int
    mig_index: int | None


class Start(Enum):
    SEEN = auto()
    IN_A_GAP = auto()
    """While nobody watched, or while its GPU could not be read."""
    BEFORE_WATCHING = auto()


class _Stay(NamedTuple):
    meter: Meter
    on_arrival: Totals


class FollowedJob:
    def __init__(self, host: str, moment: Moment, start: Start) -> None:
        self._host = host
        self._first_listed = moment
        self.start = start
        self._ended_unseen = False
        self._first: Process | None = None
        self._pids: set[int] = set()
        self._processes_on: Counter[Place] = Counter()
        self._stays: dict[Place, _Stay] = {}
        self._totals: dict[Place, Totals] = {}
        """Of the stays that are over."""
        self._examples: dict[Finding, Verdict] = {}
        self._memory_was_full = False
        self.peak_bytes: int | None = None
        self.last_listed = moment
        self.earlier_s: float | None = None
        """For how long it had run when it was first seen, if that is known."""

    @property
    def has_ended(self) -> bool:
        return not self._stays

    def arrive(self, process: Process, place: Place, meter: Meter) -> None:
        """Call this before the meter takes the readings of the first snapshot that lists the process."""
        if self._first is None:
            self._first = process
            self.earlier_s = process.run_time_s
        if len(self._pids) < _MOST_PIDS:
            self._pids.add(process.pid)
        self._processes_on[place] += 1
        if place not in self._stays:
            self._stays[place] = _Stay(meter, meter.read())

    def leave(self, place: Place, was_seen: bool) -> None:
        """Call this before the meter takes the readings of the first snapshot without the process."""
        self._ended_unseen = not was_seen
        self._processes_on[place] -= 1
        if self._processes_on[place] == 0:
            self._totals[place] = self._totals_on(place)
            meter = self._stays.pop(place).meter
            self._examples |= meter.examples
            self._memory_was_full |= meter.full_at >= max(
                self.last_listed.elapsed_s - _JUST_BEFORE_S, self._first_listed.elapsed_s
            )

    def _totals_on(self, place: Place) -> Totals:
        totals = self._totals.get(place, Totals())
        stay = self._stays.get(place)
        return totals.plus(stay.meter.read().since(stay.on_arrival)) if stay else totals

    def story(self, after_last_s: float) -> JobRecord:
        """`after_last_s` is for how long it counts as running after the last snapshot that listed it."""
        assert self._first
        by_place = {place: self._totals_on(place) for place in self._processes_on}
        totals = reduce(Totals.plus, by_place.values())
        sampled_s = max(each.seconds for each in by_place.values())
        examples = self._examples.copy()
        for stay in self._stays.values():
            examples |= stay.meter.examples
        return JobRecord(
            host=self._host,
            pids=sorted(self._pids),
            command=self._first.command,
            gpus=sorted({place.gpu for place in by_place}),
            start_time=format_time(self._first_listed.timestamp),
            end_time=format_time(self.last_listed.timestamp + after_last_s) if self.has_ended else None,
            wall_s=round(self.last_listed.elapsed_s + after_last_s - self._first_listed.elapsed_s, 3),
            util_pct=totals.mean("util_pct"),
            activity=mean_activity(totals.mean),
            peak_memory_bytes=self.peak_bytes and min(self.peak_bytes, LARGEST_COUNT),
            energy_j=_energy_j(by_place),
            # Its GPUs share the time, so that it adds up to the job's.
            verdicts_s={code: round(share * sampled_s, 3) for code, share in _shares_by_code(totals).items()},
            main_limit=_main_limit(totals, examples),
            user=self._first.user,
            name=self._first.name,
            sampled_s=round(sampled_s, 3),
            shared=totals.shared_s > 0,
            started_unseen=self.start is not Start.SEEN,
            ended_unseen=self.has_ended and self._ended_unseen,
            memory_was_full=self.has_ended and self._memory_was_full and not self._ended_unseen,
        )


def _energy_j(by_place: Mapping[Place, Totals]) -> float | None:
    """Unknown if that of any of its GPUs is."""
    joules = 0.0
    for totals in by_place.values():
        if (watts := totals.mean("power_w")) is None:
            return None
        joules += watts * totals.seconds
    return round(joules, 1)


def _shares_by_code(totals: Totals) -> dict[str, float]:
    """The largest comes first."""
    all_s = sum(totals.findings_s.values())
    shares: defaultdict[str, float] = defaultdict(float)
    for (code, _cause), seconds in totals.findings_s.items():
        shares[code] += seconds / all_s
    return dict(sorted(shares.items(), key=lambda item: item[1], reverse=True))


def _main_limit(totals: Totals, examples: Mapping[Finding, Verdict]) -> Limit | None:
    shares = _shares_by_code(totals)
    code = next((code for code in shares if code != "unknown"), None)
    if code is None:
        return None
    seconds_by_cause = {cause: seconds for (own, cause), seconds in totals.findings_s.items() if own == code}
    longest_first = sorted(seconds_by_cause, key=seconds_by_cause.__getitem__, reverse=True)
    least_s = sum(seconds_by_cause.values()) * thresholds.EXPLAINING_SHARE
    cause = next((cause for cause in longest_first if cause and seconds_by_cause[cause] >= least_s), longest_first[0])
    example = examples[code, cause]
    return Limit(code, example.basis, round(100 * shares[code], 1), example.text, cause)
