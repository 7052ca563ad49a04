"""Keeps a whole job's start-up and its winding down out of its evidence.

Loading, compiling and tuning once are no mistakes, and nor are saving the model and exiting.
"""

from collections import deque
from collections.abc import Callable
from math import inf

from gputop.why.evidence import JobEvidence

_LONGEST_START_UP_S = 300.0
_LONGEST_WINDING_DOWN_S = 20.0  # a longer lull is a part of the job
_TICKS_AVERAGED = 3
_NOISE_PCT = 5
_WITHIN_A_TICK_S = 0.5  # the job gets going at some time in the tick that shows it

Observation = Callable[[JobEvidence], None]


class StartUp:
    def __init__(self) -> None:
        self._began_at: float | None = None
        self._latest_pct: deque[float] = deque([0.0] * _TICKS_AVERAGED, maxlen=_TICKS_AVERAGED)
        self._latest_means_pct: deque[float] = deque()
        self._highest_earlier_pct = 0.0
        self._ticks_of_the_rise = 0
        """Those that are left of it."""

    def has_just_ended(self, at: float, util_pct: float) -> bool:
        """That is when the GPU is more than twice as busy as it has been. It may happen again, with a later phase."""
        if self._began_at is None:
            self._began_at = at
        self._latest_pct.append(util_pct)
        mean_pct = sum(self._latest_pct) / _TICKS_AVERAGED
        self._latest_means_pct.append(mean_pct)
        if len(self._latest_means_pct) > _TICKS_AVERAGED:
            self._highest_earlier_pct = max(self._highest_earlier_pct, self._latest_means_pct.popleft())

        # The mean is against stray ticks. But it lags, so the rest of a rise goes by each tick.
        is_rising = self._ticks_of_the_rise > 0
        has_doubled = (util_pct if is_rising else mean_pct) > 2 * self._highest_earlier_pct + _NOISE_PCT
        if has_doubled or is_rising:
            self._highest_earlier_pct = max(self._highest_earlier_pct, *self._latest_pct)
            self._ticks_of_the_rise = _TICKS_AVERAGED if has_doubled else self._ticks_of_the_rise - 1
        return has_doubled and at - self._began_at <= _LONGEST_START_UP_S


class SteadyPhase:
    """What is seen of a whole job enters `evidence` only once the job is seen to have worked on after it."""

    def __init__(self, is_whole_job: bool) -> None:
        self.evidence = JobEvidence()
        self.since = -inf
        self._start_up = StartUp() if is_whole_job else None
        self._counts_until = -inf if is_whole_job else inf
        self._held: list[tuple[float, Observation]] = []

    def add_tick(self, end: float, util_pct: float | None) -> bool:
        """Returns whether the job has just got going, so that the evidence begins anew."""
        if self._start_up is None:
            return False
        has_got_going = util_pct is not None and self._start_up.has_just_ended(end, util_pct)
        if has_got_going:
            self.evidence, self.since, self._held = JobEvidence(), end, []
        usual_pct = self.evidence.means.get("util_pct") or 0
        is_at_work = util_pct is None or util_pct >= usual_pct / 2 - _NOISE_PCT
        self._counts_until = max(self._counts_until, end if is_at_work else end - _LONGEST_WINDING_DOWN_S)
        self._release()
        return has_got_going

    def count_its_end(self) -> None:
        """For a job that hung, and so was not winding down."""
        self._counts_until = inf
        self._release()

    def add(self, start: float, end: float, observation: Observation) -> None:
        if start >= self.since - _WITHIN_A_TICK_S:
            self._held.append((end, observation))
            self._release()

    def _release(self) -> None:
        held, self._held = self._held, []
        for end, observation in held:
            if end <= self._counts_until:
                observation(self.evidence)
            else:
                self._held.append((end, observation))
