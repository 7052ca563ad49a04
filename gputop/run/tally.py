"""Sums a command's snapshots into the parts of its report, in memory that does not grow with its length.

The job's figures are the tracker's, as in `gputop report`. What is added here is what only `run` knows: which processes
it started, how the GPUs stood before, and the exact start and end.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from enum import Enum, auto

from msgspec.structs import asdict, replace

from gputop.analysis import thresholds
from gputop.analysis.causes.rules import AT_THE_LINES, with_advice_in_place_of_why
from gputop.analysis.timeline import Moment, steady_time
from gputop.analysis.verdicts.evidence import STILL_VERDICTS
from gputop.events.warnings import WarningEvents
from gputop.jobs.figures import Totals, longest_first, side_by_side
from gputop.jobs.record import Limit
from gputop.jobs.tracker import JobTracker, TrackedJob
from gputop.model import Gpu, Process, Snapshot, Verdict
from gputop.run.report import GpuReport, JobWarning, Sharer
from gputop.units import precise_duration

Owns = Callable[[int], bool | None]
"""Says whether the command started the process with this PID, or gives None if it can't tell."""

_TIME_RESOLUTION_S = 0.001  # of a snapshot's time
_MOST_WARNINGS = 1000
_MOST_SHARERS = 64
# A job that is seen in fewer snapshots may have done most of its work before the first of them, or after the last.
_FEWEST_TICKS = 3
_SHORTEST_FOR_ENERGY_COUNTER_S = 0.5  # it moves about ten times a second
# The verdicts' own sentences for these speak of the present moment, which is over when the report is read.
_STILL_IN_HINDSIGHT = {
    "idle": "The job left the GPU unused: that time went to start-up, or to work on the host.",
    "holding": "The job held GPU memory but ran nothing: that time went to work on the host, or to waiting.",
}


class _Belongs(Enum):
    TO_THE_JOB = auto()
    TO_ANOTHER = auto()
    UNCERTAIN = auto()
    """It appeared while the command ran, but can't be identified, as in a container."""


class _GpuTally:
    """What the tracker's meter leaves out, over the whole command."""

    def __init__(self, gpu: Gpu, is_before_the_job: bool) -> None:
        self.before = gpu if is_before_the_job else Gpu(gpu.index, gpu.uuid)
        self.latest = gpu
        self.throttled_s: defaultdict[str, float] | None = None
        self.has_listed_processes = False
        self.most_growth_bytes: int | None = None
        self.others: dict[int, Sharer] = {}
        self.uncertain_sightings: Counter[int] = Counter()
        """By PID, the number of snapshots that listed it."""

    def add(self, gpu: Gpu, seconds: float, others: list[Process], uncertain: list[Process]) -> int:
        """Returns by how much the memory in use has grown, as far as the job may be the cause."""
        self.has_listed_processes |= gpu.processes is not None
        if gpu.clocks.limited_by is not None and seconds:
            self.throttled_s = self.throttled_s or defaultdict(float)
            for reason in gpu.clocks.limited_by:
                self.throttled_s[reason] += seconds
        for process in others:
            if len(self.others) < _MOST_SHARERS:
                self.others.setdefault(process.pid, Sharer(process.pid, process.user, process.name))
        for process in uncertain:
            if process.pid in self.uncertain_sightings or len(self.uncertain_sightings) < _MOST_SHARERS:
                self.uncertain_sightings[process.pid] += 1

        growth = 0 if self.before.held_bytes is None else (gpu.held_bytes or 0) - self.before.held_bytes
        # A little growth with no process of the job in sight is somebody else's, or a context half made or gone.
        job_may_be_here = len(gpu.processes) > len(others) if gpu.processes else growth > thresholds.HELD_BYTES
        if growth <= 0 or not job_may_be_here:
            return 0
        self.most_growth_bytes = max(growth, self.most_growth_bytes or 0)
        return growth

    @property
    def awaits_energy(self) -> bool:
        """Whether the counter was read before the job, but not in the latest snapshot."""
        return bool(self.before.power.energy_j) and self.latest.power.energy_j is None

    @property
    def counted_joules(self) -> float | None:
        """The counter starts again from 0 when the driver is reloaded."""
        first, last = self.before.power.energy_j, self.latest.power.energy_j
        return last - first if first is not None and last is not None and last > first else None


class RunTally:
    """Add the snapshot from before the job, call `begin`, add the rest, and call `end` before adding the last.

    All times are on the clock of the snapshots' `steady_time`. GPUs go by their indexes.
    """

    def __init__(self, longest_span_s: float, has_stacks: bool = False) -> None:
        """One snapshot stands for at most `longest_span_s`, so that time in which nothing was read is not made up."""
        self.complete = False
        """The snapshot that closes the job has come."""
        self.host = ""
        self.latest_span_s = 0.0
        self._longest_span_s = longest_span_s
        self.revise: Callable[[Verdict], Verdict] = lambda verdict: verdict
        """For where more is known of the job than its snapshots show."""
        self._advice_on_lines = AT_THE_LINES if has_stacks else "`gputop run --why` finds the line"
        self._owns: Owns | None = None
        self._tracker = JobTracker(self._belonging_of)
        self._gpus: dict[int, _GpuTally] = {}
        self._earlier_processes: set[tuple[int, int | None]] = set()
        self._ticks_listed = 0
        self._most_growth_bytes = 0
        self._errors: dict[str, str] = {}
        self._warning_events = WarningEvents()
        self._warnings: list[JobWarning] = []
        self._start_time = 0.0
        self._end_time = math.inf
        self._latest_time: float | None = None
        self._latest_was_past_the_end = False

    # --- Snapshots

    def begin(self, start_time: float, owns: Owns) -> None:
        self._start_time = start_time
        self._owns = owns

    def end(self, end_time: float) -> None:
        self._end_time = end_time

    def add(self, snapshot: Snapshot) -> None:
        time = steady_time(snapshot)
        has_begun = self._owns is not None and time > self._start_time
        self.latest_span_s = span_s = self._span_s(time)
        self.host = snapshot.host.name
        for gpu in snapshot.gpus:
            if gpu.index not in self._gpus:
                self._gpus[gpu.index] = _GpuTally(gpu, is_before_the_job=not has_begun and gpu.status == "ok")
                if not has_begun:
                    self._earlier_processes |= {(each.pid, each.start_id) for each in gpu.processes or ()}
            self._gpus[gpu.index].latest = gpu
        if has_begun:
            self._add_during_the_job(snapshot, Moment(snapshot.timestamp, time - self._start_time, span_s, gap_s=0.0))
        self._errors |= {error.code: error.message for error in snapshot.errors}

        # A regular tick may cross the job's end. The snapshot with the energy counter then comes right after it.
        awaits_energy = any(tally.awaits_energy for tally in self._gpus.values())
        is_past_the_end = time >= self._end_time - _TIME_RESOLUTION_S
        self.complete = is_past_the_end and (self._latest_was_past_the_end or not awaits_energy)
        self._latest_was_past_the_end = is_past_the_end
        self._latest_time = time if self._gpus else None

    def _span_s(self, time: float) -> float:
        """How much of the command lies between the latest snapshot and this time."""
        if self._latest_time is None:
            return 0.0  # the first readings of all cover the time before they were asked for
        span_s = min(time, self._end_time) - max(self._latest_time, self._start_time)
        return max(min(span_s, self._longest_span_s), 0.0)

    def _add_during_the_job(self, snapshot: Snapshot, moment: Moment) -> None:
        if uncertain_group := self._tracker.groups.get(_Belongs.UNCERTAIN):
            self._tracker.regroup(uncertain_group)  # a look-up also fails if one of its ancestors ends just then
        self._tracker.update(snapshot, moment)
        if self.job and self.job.members and moment.covered_s:
            self._ticks_listed += 1
        growth_bytes = 0
        for gpu in snapshot.gpus:
            if gpu.status == "ok":
                others, uncertain = (
                    self._listed(gpu, belongs) for belongs in (_Belongs.TO_ANOTHER, _Belongs.UNCERTAIN)
                )
                growth_bytes += self._gpus[gpu.index].add(gpu, moment.covered_s, others, uncertain)
        self._most_growth_bytes = max(growth_bytes, self._most_growth_bytes)
        for event in self._warning_events.update(snapshot, snapshot, moment):
            self._warnings.append(JobWarning(**asdict(event), after_s=round(moment.elapsed_s, 3)))
        del self._warnings[_MOST_WARNINGS:]

    def _belonging_of(self, process: Process) -> _Belongs:
        assert self._owns
        if (process.pid, process.start_id) in self._earlier_processes:
            return _Belongs.TO_ANOTHER
        owned = None if process.unidentified == "other_namespace" else self._owns(process.pid)
        if owned is None:
            return _Belongs.UNCERTAIN
        return _Belongs.TO_THE_JOB if owned else _Belongs.TO_ANOTHER

    def _listed(self, gpu: Gpu, belongs: _Belongs) -> list[Process]:
        group = self._tracker.groups.get(belongs)
        return [member.process for member in group.members if member.gpu is gpu] if group else []

    # --- Results

    @property
    def job(self) -> TrackedJob | None:
        """If none of its processes was identified, as in a container, the uncertain ones are taken for it."""
        groups = self._tracker.groups
        return groups.get(_Belongs.TO_THE_JOB) or groups.get(_Belongs.UNCERTAIN)

    @property
    def _is_identified(self) -> bool:
        return _Belongs.TO_THE_JOB in self._tracker.groups

    def used_gpus(self) -> list[int]:
        return self.job.gpus if self.job else []

    def visible_gpus(self) -> list[int]:
        return [index for index, tally in self._gpus.items() if tally.latest.cuda_visible is not False]

    def _over_the_command(self, index: int) -> Totals:
        return self._tracker.meters[index, None].read()

    def _over_the_job(self, index: int) -> Totals:
        """The totals of the job's time on this GPU or its slices, or of the whole command if it was hardly seen."""
        by_place = self.job.totals_by_place() if self.job else {}
        own = {place: totals for place, totals in by_place.items() if place[0] == index}
        if own and self._ticks_listed >= _FEWEST_TICKS:
            return side_by_side(own.values())
        slices = [place for place in self._tracker.meters if place[0] == index and place[1] is not None]
        places = list(own) or slices or [(index, None)]
        return side_by_side([self._tracker.meters[place].read() for place in places])

    def off_gpu_s(self, gpus: list[GpuReport]) -> float:
        """The time in which the GPUs were read, but which the job's figures leave out."""
        read_s = max((self._over_the_command(gpu.index).seconds for gpu in gpus), default=0.0)
        return round(max(read_s - max((gpu.sampled_s for gpu in gpus), default=0.0), 0.0), 2)

    def busy_alone_s(self) -> float:
        """For how long the GPUs that only the job used were busy, in all."""
        alone = [self._over_the_command(index) for index in self.used_gpus() if not self._sharers(index)]
        return sum((totals.mean("util_pct") or 0) / 100 * totals.seconds for totals in alone)

    def gpu_report(self, index: int, wall_s: float) -> GpuReport:
        tally, totals = self._gpus[index], self._over_the_job(index)
        power_w = self._over_the_command(index).mean("power_w")
        peak_bytes, peak_basis = self._peak_on(index)
        joules, energy_basis = None, None
        if self.complete and wall_s >= _SHORTEST_FOR_ENERGY_COUNTER_S and tally.counted_joules:
            joules, energy_basis = round(tally.counted_joules, 1), "counter"
        elif power_w is not None:
            joules, energy_basis = round(power_w * wall_s, 1), "estimate"
        throttled_s = None
        if tally.throttled_s is not None:
            throttled_s = {reason: round(seconds, 3) for reason, seconds in longest_first(tally.throttled_s).items()}
        return GpuReport(
            index=index,
            uuid=tally.latest.uuid,
            name=tally.latest.name,
            sampled_s=round(totals.seconds, 3),
            util_pct=totals.mean("util_pct"),
            activity=totals.activity(),
            peak_memory_bytes=peak_bytes,
            peak_memory_basis=peak_basis,
            energy_j=joules,
            energy_basis=energy_basis,
            power_w=power_w,
            verdicts_s=totals.verdicts_s(),
            throttled_s=throttled_s,
            shared_with=self._sharers(index),
        )

    def _peak_on(self, index: int) -> tuple[int | None, str | None]:
        """With its basis. Where the driver gives no figure for a process, the growth of the GPU's memory stands in."""
        if self.job and index in self.job.peak_bytes_on:
            return self.job.peak_bytes_on[index], "processes" if self._is_identified else "estimate"
        growth_bytes = self._gpus[index].most_growth_bytes
        if growth_bytes is None or (self._is_identified and index not in self.used_gpus()):
            return None, None
        return growth_bytes, "estimate"

    def _sharers(self, index: int) -> list[Sharer] | None:
        tally = self._gpus[index]
        sharers = list(tally.others.values())
        if self._is_identified:
            # A single sighting may have been a process of the job that had just ended.
            sharers += [Sharer(pid, None, None) for pid, count in tally.uncertain_sightings.items() if count > 1]
        return sharers if sharers or tally.has_listed_processes else None

    def peak_memory(self, gpus: list[GpuReport]) -> int | None:
        """The most that was held at one moment, which can be less than the sum of each GPU's peak."""
        peaks = [gpu.peak_memory_bytes for gpu in gpus if gpu.peak_memory_bytes is not None]
        if not peaks:
            return None
        at_one_moment = (self.job and self.job.peak_bytes) or self._most_growth_bytes
        return min(sum(peaks), at_one_moment) if at_one_moment else sum(peaks)

    def limits(self, indexes: Collection[int]) -> tuple[Limit | None, ...]:
        """The report's `main_limit`, `working_limit` and `explained_limit`."""
        totals = side_by_side([self._over_the_job(index) for index in indexes])
        verdicts = totals.main_verdict(), totals.main_verdict(apart_from=STILL_VERDICTS), totals.explained_verdict()
        return tuple(totals.limit(verdict and self._in_hindsight(verdict)) for verdict in verdicts)

    def _in_hindsight(self, verdict: Verdict) -> Verdict:
        if verdict.code in STILL_VERDICTS:
            return replace(verdict, text=_STILL_IN_HINDSIGHT[verdict.code])
        return with_advice_in_place_of_why(self.revise(verdict), self._advice_on_lines)

    def warnings(self, indexes: Collection[int]) -> list[JobWarning]:
        return [event for event in self._warnings if event.gpu in indexes]

    def notes(self, gpus: list[GpuReport], wall_s: float) -> list[str]:
        notes = list(self._errors.values())
        for gpu in gpus:
            read_s = self._over_the_command(gpu.index).seconds
            if _falls_short(read_s, wall_s):
                read = precise_duration(read_s)
                notes.append(f"GPU {gpu.index} was read for only {read} of the job; its figures cover that time.")
            counted_s = self._over_the_job(gpu.index).means.known_s.get("sm_pct")
            if counted_s and _falls_short(counted_s, gpu.sampled_s):
                notes.append(f"The activity and rates of GPU {gpu.index} cover only {precise_duration(counted_s)}.")
        if any(gpu.peak_memory_basis == "estimate" for gpu in gpus):
            notes.append(
                "Memory (~) is an estimate: the driver did not tie it to the job, so all that was added counts."
            )
        if any(gpu.energy_basis == "estimate" for gpu in gpus):
            notes.append("Energy (~) is an estimate, from the power readings.")
        return notes


def _falls_short(part_s: float, whole_s: float) -> bool:
    """A little is always lost at the job's two ends."""
    return part_s < 0.9 * whole_s - 0.1
