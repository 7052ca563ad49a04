"""How one GPU spent a job's time, by verdict.

The screen's verdict looks seconds back and changes reluctantly, so it would smear a job's start-up over its work.
Here each tick is judged by its own readings, with the same rules.
"""

from collections import defaultdict

from gputop.analysis.holders import holder_of
from gputop.analysis.reading import Reading, mean, reading_of
from gputop.analysis.thresholds import PAUSE_S
from gputop.analysis.verdict import Circumstances, judge
from gputop.model import Gpu

NOT_WORKING = {
    "idle": "The job left the GPU unused: that time went to start-up, or to work on the host.",
    "holding": "The job held GPU memory but ran nothing: that time went to work on the host, or to waiting.",
}


class Phases:
    def __init__(self) -> None:
        self._means: dict[str, Reading] = {}
        self._pause: dict[str, Reading] = {}  # the stillness since the last work, whose meaning is still open
        self._texts = dict(NOT_WORKING)
        self._worked = self._has_peers = False

    def add(self, gpu: Gpu, span_s: float, has_peers: bool) -> None:
        reading = reading_of(gpu, float(span_s))
        self._has_peers |= has_peers
        code, text = judge(reading, Circumstances(holder=holder_of(gpu), has_peers=has_peers))
        if code in NOT_WORKING:
            _fold(self._pause, code, reading)
            return
        if code != "unknown":
            between_bursts = self._worked and sum(still.seconds for still in self._pause.values()) < PAUSE_S
            for still_code, still in self._pause.items():
                _fold(self._means, "waiting" if between_bursts else still_code, still)
            self._pause, self._worked = {}, True
        _fold(self._means, code, reading)
        self._texts[code] = text

    def seconds(self) -> dict[str, float]:
        total: defaultdict[str, float] = defaultdict(float)
        for code, reading in (*self._means.items(), *self._pause.items()):
            total[code] += reading.seconds
        return dict(total)

    def explain(self, code: str) -> tuple[str, str]:
        """The basis, and the sentence for the mean of all the time under this verdict."""
        reading = self._means.get(code) or self._pause[code]
        found = judge(reading, Circumstances(holder="process", has_peers=self._has_peers), standing=code)
        text = self._texts.get(code, "The GPU stood still between bursts of work: feed it faster.")
        fits = found.code == code and code not in NOT_WORKING
        return "estimate" if reading.sm is None else "counters", found.text if fits else text


def _fold(means: dict[str, Reading], code: str, reading: Reading) -> None:
    means[code] = mean([means[code], reading]) if code in means else reading
