"""How a GPU or a MIG slice spent a job's time, by verdict.

The screen's verdict looks seconds back and changes reluctantly, so it would smear a job's start-up over its work.
Here each tick is judged alone, from the same evidence and by the same rules.
"""

from collections import defaultdict
from typing import NamedTuple

from gputop.analysis import thresholds
from gputop.analysis.levels import Levels, mean
from gputop.analysis.verdicts.case import STILL_VERDICTS, Finding, basis_of
from gputop.analysis.verdicts.evidence import Evidence, Workload
from gputop.analysis.verdicts.rules import judge, judge_gap
from gputop.model import Verdict

# The rules' sentences for these speak of the present moment, which is over when the report is read.
_STILL_IN_HINDSIGHT = {
    "idle": "The job left the GPU unused: that time went to start-up, or to work on the host.",
    "holding": "The job held GPU memory but ran nothing: that time went to work on the host, or to waiting.",
}


class Caused(NamedTuple):
    seconds: float
    latest: Verdict


class _Phase:
    """All of the time under one verdict."""

    def __init__(self, levels: Levels, workload: Workload, finding: Finding) -> None:
        self.mean = levels
        self.seconds_of = defaultdict(float, {workload: levels.seconds})
        self.finding_for = {workload: finding}

    def add(self, other: "_Phase") -> None:
        self.mean = mean([self.mean, other.mean])
        for workload, seconds in other.seconds_of.items():
            self.seconds_of[workload] += seconds
        self.finding_for |= other.finding_for

    @property
    def main_workload(self) -> Workload:
        """Not the last one seen: a job's last snapshot lists none of its processes."""
        return max(self.seconds_of, key=self.seconds_of.__getitem__)


class Phases:
    def __init__(self) -> None:
        self._settled: dict[str, _Phase] = {}
        self._since_last_work: dict[str, _Phase] = {}
        """Still time, which turns out to have been waiting if work follows soon."""
        self._has_worked = False
        self.causes: dict[tuple[str, str], Caused] = {}
        """By the codes of the verdict and of its cause."""

    def add(self, evidence: Evidence, on_screen: Verdict) -> None:
        """A cause takes seconds of watching the host, so it is the one that the sampler gave."""
        if on_screen.cause:
            key = (on_screen.code, on_screen.cause)
            earlier_s = self.causes[key].seconds if key in self.causes else 0.0
            self.causes[key] = Caused(earlier_s + evidence.levels.seconds, on_screen)
        finding = judge(evidence)
        tick = _Phase(evidence.levels, evidence.workload, finding)
        if finding.code in STILL_VERDICTS:
            _merge(self._since_last_work, finding.code, tick)
            return
        if finding.code != "unknown":
            self._settle_still_time(work=evidence)
            self._has_worked = True
        _merge(self._settled, finding.code, tick)

    def _settle_still_time(self, work: Evidence) -> None:
        still_s = sum(phase.mean.seconds for phase in self._since_last_work.values())
        was_a_gap = self._has_worked and still_s < thresholds.PAUSE_S
        for code, phase in self._since_last_work.items():
            if was_a_gap:
                _merge(self._settled, "waiting", _Phase(phase.mean, work.workload, judge_gap(work)))
            else:
                _merge(self._settled, code, phase)
        self._since_last_work = {}

    def seconds(self) -> dict[str, float]:
        total: defaultdict[str, float] = defaultdict(float)
        for code, phase in (*self._settled.items(), *self._since_last_work.items()):
            total[code] += phase.mean.seconds
        return dict(total)

    def explain(self, code: str) -> Finding:
        """The sentence for the mean of all the time under this verdict."""
        phase = self._settled.get(code) or self._since_last_work[code]
        if code in STILL_VERDICTS:
            return Finding(code, _STILL_IN_HINDSIGHT[code], basis_of(phase.mean))
        workload = phase.main_workload
        finding = judge(Evidence(phase.mean, workload), current=code)
        # Ticks with one verdict can have a mean with another, as when two different pipes took turns.
        return finding if finding.code == code else phase.finding_for[workload]


def _merge(phases: dict[str, _Phase], code: str, more: _Phase) -> None:
    if code in phases:
        phases[code].add(more)
    else:
        phases[code] = more
