"""Sums what one GPU did during a job."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gputop.analysis import thresholds
from gputop.analysis.teams import Team
from gputop.analysis.verdicts.case import Finding
from gputop.analysis.verdicts.evidence import gather_evidence
from gputop.jobs.meter import ACTIVITY_FIELDS, mean_activity
from gputop.model import Gpu, Process
from gputop.run.memory import Held, Measure, Peak, PeakTracker
from gputop.run.ownership import Belongs, Ownership
from gputop.run.phases import Caused, Phases
from gputop.run.report import GpuReport, Sharer

_MOST_OTHER_PROCESSES = 64
_SHORTEST_FOR_ENERGY_COUNTER_S = 0.5  # it moves about ten times a second


class _Mean:
    """Weighted by time, over the time in which the value was known."""

    def __init__(self) -> None:
        self._total = 0.0
        self._seconds = 0.0

    def add(self, value: float | None, seconds: float) -> None:
        if value is not None:
            self._total += value * seconds
            self._seconds += seconds

    @property
    def value(self) -> float | None:
        return round(self._total / self._seconds, 2) if self._seconds else None


class _Energy(NamedTuple):
    joules: float | None = None
    basis: str | None = None


class GpuTally:
    """The methods that give results take `ours`, which says which processes count as the job's."""

    def __init__(self, gpu: Gpu, is_before_the_job: bool) -> None:
        self.latest = gpu
        self._before = gpu if is_before_the_job else Gpu(gpu.index, gpu.uuid)

        self._sampled_s = 0.0
        self.counted_s = 0.0
        """The time that the hardware counters covered."""
        self._util_pct = _Mean()
        self._power_w = _Mean()
        self._activity = {field: _Mean() for field in ACTIVITY_FIELDS}
        self._throttled_s: defaultdict[str, float] = defaultdict(float)
        self._read_clock_limits = False
        self._listed_processes = False
        self._phases = Phases()
        self._slice_phases: defaultdict[int, Phases] = defaultdict(Phases)

        self._peak = PeakTracker()
        self._others: dict[int, Sharer] = {}
        self._uncertain_sightings: Counter[int] = Counter()
        """By PID, the number of snapshots that listed it."""
        self._seen_on: defaultdict[Belongs, set[int | None]] = defaultdict(set)
        """The MIG slices on which processes were seen. None is the whole GPU."""

    def add_readings(self, gpu: Gpu, seconds: float, teams: Iterable[Team]) -> None:
        self._sampled_s += seconds
        if gpu.activity.sm_pct is not None:
            self.counted_s += seconds
        self._util_pct.add(gpu.util_pct, seconds)
        self._power_w.add(gpu.power.draw_w, seconds)
        for field, mean in self._activity.items():
            mean.add(getattr(gpu.activity, field), seconds)
        if gpu.processes is not None:
            self._listed_processes = True
        if gpu.clocks.limited_by is not None:
            self._read_clock_limits = True
            for reason in gpu.clocks.limited_by:
                self._throttled_s[reason] += seconds

        evidence = gather_evidence(gpu, seconds, teams)
        if not gpu.mig:
            self._phases.add(evidence, gpu.verdict)
        for mig_slice, own_evidence in zip(gpu.mig, evidence.slices, strict=True):
            self._slice_phases[mig_slice.index].add(own_evidence, mig_slice.verdict)

    def add_processes(self, gpu: Gpu, ownership: Ownership) -> Held:
        """Returns the memory that the job holds on this GPU now."""
        earlier = {(process.pid, process.start_id) for process in self._before.processes or ()}
        held: Held = Counter()
        job_may_be_here = False
        for process in gpu.processes or ():
            belongs = ownership.of(process, predates_the_job=(process.pid, process.start_id) in earlier)
            self._note(process, belongs)
            if belongs is Belongs.TO_ANOTHER:
                continue
            job_may_be_here = True
            if process.memory_bytes is not None:
                measure = Measure.JOBS_PROCESSES if belongs is Belongs.TO_THE_JOB else Measure.UNCERTAIN_PROCESSES
                held[measure] += process.memory_bytes

        growth = self._memory_growth(gpu)
        # A little growth with no process of the job in sight is somebody else's, or a context half made or gone.
        unlisted_job = growth > thresholds.HELD_BYTES and not gpu.processes
        if growth > 0 and (job_may_be_here or unlisted_job):
            held[Measure.GROWTH] = growth
        self._peak.add(held)
        return held

    def _note(self, process: Process, belongs: Belongs) -> None:
        self._seen_on[belongs].add(process.mig_index)
        if belongs is Belongs.TO_ANOTHER and len(self._others) < _MOST_OTHER_PROCESSES:
            self._others.setdefault(process.pid, Sharer(process.pid, process.user, process.name))
        elif belongs is Belongs.UNCERTAIN:
            sightings = self._uncertain_sightings
            if process.pid in sightings or len(sightings) < _MOST_OTHER_PROCESSES:
                sightings[process.pid] += 1

    def _memory_growth(self, gpu: Gpu) -> int:
        if self._before.held_bytes is None:
            return 0
        return (gpu.held_bytes or 0) - self._before.held_bytes

    @property
    def awaits_energy(self) -> bool:
        """Whether the counter was read before the job, but not in the latest snapshot."""
        return bool(self._before.power.energy_j) and self.latest.power.energy_j is None

    def saw_a_process(self, belongs: Belongs) -> bool:
        return bool(self._seen_on[belongs])

    def _jobs_slices(self, ours: Belongs) -> list[Phases]:
        """Those on which the job was seen, or else all of them."""
        used = [phases for index, phases in self._slice_phases.items() if index in self._seen_on[ours]]
        return used or list(self._slice_phases.values())

    def verdicts_s(self, ours: Belongs) -> dict[str, float]:
        """Several slices share the time equally, so that it still adds up to the job's."""
        total = defaultdict(float, self._phases.seconds())
        slices = self._jobs_slices(ours)
        for phases in slices:
            for code, seconds in phases.seconds().items():
                total[code] += seconds / len(slices)
        return total

    def causes(self, ours: Belongs) -> list[Caused]:
        slices = self._jobs_slices(ours)
        of_slices = (caused for phases in slices for caused in phases.causes.values())
        shared_out = [caused._replace(seconds=caused.seconds / len(slices)) for caused in of_slices]
        return [*self._phases.causes.values(), *shared_out]

    def explain(self, code: str, ours: Belongs) -> Finding:
        candidates = [self._phases, *self._jobs_slices(ours)]
        return max(candidates, key=lambda phases: phases.seconds().get(code, 0)).explain(code)

    def report(self, wall_s: float, ours: Belongs, job_has_ended: bool) -> GpuReport:
        peak = self._peak.peak(ours)
        if ours is Belongs.TO_THE_JOB and not self.saw_a_process(ours):
            peak = Peak()
        energy = self._energy(wall_s, job_has_ended)
        return GpuReport(
            index=self.latest.index,
            uuid=self.latest.uuid,
            name=self.latest.name,
            sampled_s=round(self._sampled_s, 3),
            util_pct=self._util_pct.value,
            activity=mean_activity(lambda field: self._activity[field].value),
            peak_memory_bytes=peak.size_bytes,
            peak_memory_basis=peak.basis,
            energy_j=energy.joules,
            energy_basis=energy.basis,
            power_w=self._power_w.value,
            verdicts_s=_longest_first(self.verdicts_s(ours)),
            throttled_s=_longest_first(self._throttled_s) if self._read_clock_limits else None,
            shared_with=self._sharers(ours),
        )

    def _energy(self, wall_s: float, job_has_ended: bool) -> _Energy:
        first = self._before.power.energy_j
        last = self.latest.power.energy_j
        counter_fits = job_has_ended and wall_s >= _SHORTEST_FOR_ENERGY_COUNTER_S
        # The counter starts again from 0 when the driver is reloaded.
        if counter_fits and first is not None and last is not None and last > first:
            return _Energy(round(last - first, 1), "counter")
        if self._power_w.value is not None:
            return _Energy(round(self._power_w.value * wall_s, 1), "estimate")
        return _Energy()

    def _sharers(self, ours: Belongs) -> list[Sharer] | None:
        sharers = list(self._others.values())
        if ours is Belongs.TO_THE_JOB:
            # A single sighting may have been a process of the job that had just ended.
            sharers += [Sharer(pid, None, None) for pid, count in self._uncertain_sightings.items() if count > 1]
        return sharers if sharers or self._listed_processes else None


def _longest_first(seconds: Mapping[str, float]) -> dict[str, float]:
    return {name: round(seconds[name], 3) for name in sorted(seconds, key=seconds.__getitem__, reverse=True)}
