"""Decides when to look at the host, and keeps a GPU's cause from flickering."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputop.analysis import thresholds
from gputop.analysis.causes import rules
from gputop.analysis.causes.rules import Cause, Turns, Wait
from gputop.analysis.causes.servers import CAUSES_ON_THE_HOST, ServerCauseTracker, Serving, server_among
from gputop.analysis.holders import is_job, only_serves
from gputop.analysis.levels import Swing, lasts, latest, mean, swing_of
from gputop.analysis.programs import may_be_python, offload_of, split_model_pct
from gputop.analysis.verdicts.evidence import Evidence
from gputop.analysis.verdicts.tracker import VerdictTracker
from gputop.catalog.codes import VERDICTS
from gputop.host.activity.model import (
    CpuLoad,
    JobActivity,
    JobReading,
    WorkerSample,
    activity_between,
    possible_simulators,
)
from gputop.model import PowerSample, Verdict

_SHORTEST_TICK_FOR_A_LOOK_S = 0.5  # a one-shot would only pay for a first reading, and never take a second
_SHOWN_BY_A_BUSY_THREAD = ("main_thread", "launch_bound")


class Probe:
    """What the analysis may ask for beyond a GPU's readings. Each answer costs time, so it asks only when it must.

    This one knows nothing. The sampler's subclass reads the machine, and may also have no answer in time.
    """

    def read_job(self, pid: int) -> JobReading | None:
        return None

    def runs_an_event_loop(self, pid: int) -> bool:
        """Watches its main thread for some hundredths of a second, where `read_job` looks at it only once."""
        return False

    def watch_children(self, pid: int, children: Sequence[int]) -> Sequence[WorkerSample]:
        """Looks at them a few times within some hundredths of a second."""
        return ()

    def framework_of(self, pid: int) -> str | None:
        return None

    def power_samples(self, gpu_index: int) -> Sequence[PowerSample]:
        """Those of the last few seconds, oldest first."""
        return ()


class _WriteRate(NamedTuple):
    bytes_per_s: float
    seen_at_s: float


class CauseTracker:
    """Gives the verdicts on one GPU or MIG slice, each with its cause."""

    def __init__(self, probe: Probe, rested_s: float | None = None) -> None:
        self._verdicts = VerdictTracker(rested_s)
        self._probe = probe
        self._server_causes: dict[int, ServerCauseTracker] = {}
        """Of the server that has the GPU now, by its PID."""
        self._reset(None)

    def _reset(self, subject: object) -> None:
        self._subject = subject
        """What the cause is about: the kind of verdict, and the processes."""
        self._readings: dict[int, list[JobReading]] = {}
        self._moments: dict[int, list[WorkerSample]] = {}
        """The latest, by PID."""
        self._watched_s = 0.0
        self._since_look_s = math.inf
        self._write_rates: dict[int, list[_WriteRate]] = {}
        self._framework: str | None = None
        self._shown: Cause | None = None
        self._has_had_a_cause = False
        self._candidate: str | None = None
        """The code that the last look gave."""
        self._is_steady = False

    def update(self, evidence: Evidence) -> Verdict:
        verdict = self._verdicts.update(evidence)
        is_waiting = verdict.code == "waiting"
        is_holding = verdict.code == "holding"
        works_well = VERDICTS[verdict.code].use == "good"
        pids = _job_pids(evidence)
        if self._subject != (subject := (is_waiting, is_holding, works_well, pids)):
            self._reset(subject)
        self._watched_s += evidence.levels.seconds
        self._since_look_s += evidence.levels.seconds
        if pids and (is_waiting or is_holding):
            self._follow_the_wait(evidence, pids, is_holding)
        elif pids and works_well:
            self._follow_the_work(evidence, pids)
        cause = self._shown
        if cause and cause.code not in CAUSES_ON_THE_HOST and only_serves(evidence.processes):
            cause = None
        if found := server_among(evidence.processes):
            serving = Serving(*found, verdict.code, evidence.levels, evidence.memory)
            own = self._cause_of_a_server(serving)
            if own and own.code == "partly_on_cpu" and verdict.code == "holding" and serving.keeps_cores_busy:
                verdict = replace(verdict, code="waiting")  # the GPU's part of the work is too little to show
            if own and (cause is None or own.code != "few_requests"):
                cause = own
        if cause:
            return replace(verdict, cause=cause.code, evidence=cause.evidence).with_advice(cause.advice)
        return verdict

    def _cause_of_a_server(self, serving: Serving) -> Cause | None:
        pid = serving.process.pid
        tracker = self._server_causes.get(pid) or ServerCauseTracker()
        self._server_causes = {pid: tracker}
        levels = mean(latest(self._verdicts.history, min(thresholds.SHORT_WINDOW_S, self._watched_s)))
        return tracker.update(serving._replace(levels=levels), serving.levels.seconds)

    # --- A GPU that works

    def _follow_the_work(self, evidence: Evidence, pids: Sequence[int]) -> None:
        if self._shown is None and not rules.computes_in_fp32(evidence.levels):
            return
        levels = mean(latest(self._verdicts.history, min(thresholds.WINDOW_S, self._watched_s)))
        if not rules.computes_in_fp32(levels, favoured=self._shown is not None):
            self._shown = None
            return
        if self._framework is None and self._since_look_s >= thresholds.FRAMEWORK_RECHECK_S:
            frameworks = [self._probe.framework_of(pid) for pid in pids]
            self._framework = frameworks[0] if all(frameworks) else None
            self._since_look_s = 0.0
        if self._framework:
            self._shown = rules.tensor_unused(levels, self._framework)

    # --- A GPU that waits

    def _follow_the_wait(self, evidence: Evidence, pids: Sequence[int], is_holding: bool) -> None:
        has_had_a_window = any(len(readings) > 1 for readings in self._readings.values())
        look_every_s = thresholds.FIRST_LOOK_S
        if has_had_a_window:
            look_every_s = thresholds.STEADY_LOOK_EVERY_S if self._is_steady else thresholds.LOOK_EVERY_S
        if is_holding and self._is_steady and not self._shown and self._watched_s > thresholds.PAUSE_S:
            look_every_s = thresholds.HELD_LOOK_EVERY_S
        self._watch_turns(pids, look_every_s)
        if self._watched_s < _SHORTEST_TICK_FOR_A_LOOK_S or not lasts(self._since_look_s, look_every_s):
            return
        activities = self._look_at(pids)
        if len(activities) < len(pids):
            self._consider(None)
            return
        active = _active_on_the_host(activities)
        if is_holding:
            waits = (Wait(evidence.levels, each, turns=self._turns(pid)) for pid, each in active.items())
            causes = list(map(rules.cause_of_holding, waits))
        else:
            swing = self._swing(evidence)
            causes = [self._judge(evidence, pid, each, swing) for pid, each in active.items()]
        agree = len({cause.code if cause else None for cause in causes}) == 1
        self._consider(causes[0] if agree else None)

    def _look_at(self, pids: Sequence[int]) -> dict[int, JobActivity]:
        """The activity of those that could be read, now and before."""
        activities = {}
        for pid in pids:
            if reading := self._probe.read_job(pid):
                self._since_look_s = 0.0  # if the probe had no time left, the next tick tries again
                earlier = [each for each in self._readings.get(pid, ()) if each.start_id == reading.start_id]
                # The activity is that since the look before the last, unless that would be mostly old news.
                kept = 3 if len(earlier) > 1 and reading.at - earlier[-2].at < thresholds.STEADY_LOOK_EVERY_S else 2
                self._readings[pid] = readings = [*earlier, reading][-kept:]
                if earlier:
                    activities[pid] = self._with_unseen_compilers(pid, activity_between(readings[0], reading))
        return activities

    def _with_unseen_compilers(self, pid: int, activity: JobActivity) -> JobActivity:
        """XLA compiles in nameless threads, which start ptxas in bursts that two looks can both miss."""
        if activity.compilers or activity.ended_children_pct < thresholds.COMPILING_PCT:
            return activity
        threads_pct = sum(load.awake_pct for load in activity.other_threads)
        if threads_pct < thresholds.SATURATED_PCT or activity.workers or self._probe.framework_of(pid) != "JAX":
            return activity
        return activity._replace(compilers=[CpuLoad(activity.ended_children_pct, name="XLA")])

    def _watch_turns(self, pids: Sequence[int], look_every_s: float) -> None:
        """On each of the few ticks before a look."""
        if look_every_s - self._since_look_s > thresholds.WINDOW_S:
            return
        for pid in pids:
            if simulators := self._simulators(pid):
                moments = [*self._moments.get(pid, ()), *self._probe.watch_children(pid, simulators)]
                self._moments[pid] = moments[-thresholds.MOMENTS_KEPT :]

    def _simulators(self, pid: int) -> list[int]:
        if pid not in self._readings:
            return []
        *earlier, last = self._readings[pid]
        simulators = possible_simulators(last, earlier[0] if earlier else None)
        return simulators if len(simulators) >= thresholds.LEAST_SIMULATORS else []

    def _turns(self, pid: int) -> Turns | None:
        moments = self._moments.get(pid)
        simulators = self._simulators(pid)
        return Turns(simulators, moments) if simulators and moments else None

    def _swing(self, evidence: Evidence) -> Swing | None:
        if evidence.levels.sm_pct is not None or evidence.gpu_index is None:
            return None
        return swing_of(self._probe.power_samples(evidence.gpu_index))

    def _judge(self, evidence: Evidence, pid: int, activity: JobActivity, swing: Swing | None) -> Cause | None:
        levels = mean(latest(self._verdicts.history, activity.seconds))
        stillness = self._verdicts.stillness(evidence)
        rhythm = stillness.rhythm
        if rhythm and rhythm.period_s >= thresholds.LONG_CYCLE_S:
            activity = activity._replace(written_bytes_per_s=self._highest_write_rate(pid, activity, rhythm.period_s))
        elif rhythm is None and (levels.util_pct or 0) >= thresholds.WAITING_PCT + thresholds.MARGIN_PCT:
            return None  # the verdict is about to change
        if not activity.runs_an_event_loop and _other_threads_do_the_work(activity):
            # A server gets another cause than a job with loader threads, so this is worth a longer look.
            activity = activity._replace(runs_an_event_loop=self._probe.runs_an_event_loop(pid))
        paused_s = stillness.seconds if stillness.is_a_pause else 0.0
        process = next(each for each in evidence.processes if each.pid == pid)
        has_peers = evidence.workload.has_peers
        shown = self._shown.code if self._shown else None
        wait = Wait(levels, activity, swing, rhythm, paused_s, has_peers, shown, self._turns(pid))
        wait = wait._replace(is_python=may_be_python(process))
        if offload := offload_of(process):
            wait = wait._replace(split_model_pct=split_model_pct(process, offload))
        cause = rules.cause_of_waiting(wait)
        if cause and cause.code in _SHOWN_BY_A_BUSY_THREAD and evidence.workload.takes_turns:
            return None  # the thread may only be spinning while another of its GPUs has its turn
        return cause

    def _highest_write_rate(self, pid: int, activity: JobActivity, period_s: float) -> float:
        """Of the last cycle, since most looks fall between two checkpoints."""
        since_s = self._watched_s - period_s - thresholds.STEADY_LOOK_EVERY_S
        rates = [rate for rate in self._write_rates.get(pid, ()) if rate.seen_at_s >= since_s]
        rates.append(_WriteRate(activity.written_bytes_per_s or 0.0, self._watched_s))
        self._write_rates[pid] = rates
        return max(rate.bytes_per_s for rate in rates)

    def _consider(self, cause: Cause | None) -> None:
        """The first cause is shown at once. Another, or none, takes its place when two looks in a row agree on it."""
        code = cause.code if cause else None
        self._is_steady = code == self._candidate and self._watched_s > thresholds.WINDOW_S
        if not self._has_had_a_cause or self._is_steady or (self._shown and code == self._shown.code):
            self._shown = cause
        self._has_had_a_cause |= cause is not None
        self._candidate = code


def _job_pids(evidence: Evidence) -> tuple[int, ...]:
    """The processes whose work the GPU may be doing. There are none unless all of them can be looked at."""
    jobs = [process for process in evidence.processes if is_job(process)]
    if len(jobs) > thresholds.MOST_PROCESSES_JUDGED or any(process.start_id is None for process in jobs):
        return ()
    return tuple(sorted(process.pid for process in jobs))


def _other_threads_do_the_work(activity: JobActivity) -> bool:
    """They would fill a core together with a main thread that does little."""
    if activity.main_thread.awake_pct >= thresholds.SATURATED_PCT:
        return False
    others_pct = sum(load.awake_pct for load in activity.other_threads)
    return others_pct >= thresholds.SATURATED_PCT - thresholds.STEP_WORK_PCT


def _active_on_the_host(activities: dict[int, JobActivity]) -> dict[int, JobActivity]:
    """A notebook that holds memory beside the job does nothing on the host, so it gives the GPU no work."""
    active = {pid: each for pid, each in activities.items() if each.used_cores >= thresholds.FEEDING_CORES}
    return active or activities
