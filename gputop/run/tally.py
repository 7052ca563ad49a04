"""Sums a job's snapshots into the parts of its report, in memory that does not grow with the job's length."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection

from msgspec.structs import asdict

from gputop.analysis import thresholds
from gputop.analysis.causes.rules import ASK_WHY, AT_THE_LINES
from gputop.analysis.teams import find_teams
from gputop.analysis.timeline import steady_time
from gputop.analysis.verdicts.case import STILL_VERDICTS
from gputop.catalog.codes import JOB_EVENTS
from gputop.events.tracker import EventTracker
from gputop.jobs.record import Limit
from gputop.model import Process, Snapshot
from gputop.run.gpu_tally import GpuTally
from gputop.run.memory import Held, PeakTracker
from gputop.run.ownership import Belongs, Ownership, Owns
from gputop.run.phases import Caused
from gputop.run.report import GpuReport, JobWarning
from gputop.units import precise_duration

_TIME_RESOLUTION_S = 0.001  # of a snapshot's time
_MOST_WARNINGS = 1000
_WORTH_TELLING_SHARE = 0.1  # of the job's time


class Tally:
    """Add the snapshot from before the job, call `begin`, add the rest, and call `end` before adding the last.

    All times are on the clock of the snapshots' `steady_time`.
    """

    def __init__(self, longest_span_s: float, has_stacks: bool = False) -> None:
        """One snapshot stands for at most `longest_span_s`, so that time in which nothing was read is not made up."""
        self._longest_span_s = longest_span_s
        self._advice_on_lines = AT_THE_LINES if has_stacks else "`gputop run --why` finds the line"
        self._gpus: dict[str, GpuTally] = {}
        self._ownership: Ownership | None = None
        self._peak = PeakTracker()
        self._errors: dict[str, str] = {}
        self._tracker = EventTracker()
        self._warnings: list[JobWarning] = []
        self._start_time = 0.0
        self._end_time = math.inf
        self._latest_time = 0.0
        self._latest_was_past_the_end = False
        self.complete = False
        """The snapshot that closes the job has come."""

    def begin(self, start_time: float, owns: Owns) -> None:
        self._start_time = start_time
        self._ownership = Ownership(owns)

    def end(self, end_time: float) -> None:
        self._end_time = end_time

    def add(self, snapshot: Snapshot) -> None:
        time = steady_time(snapshot)
        ownership = self._ownership if time > self._start_time else None
        # The first readings of all cover the time before they were asked for.
        span_s = self._span_s(time) if self._gpus else 0.0
        for gpu in snapshot.gpus:
            if gpu.uuid not in self._gpus:
                self._gpus[gpu.uuid] = GpuTally(gpu, is_before_the_job=ownership is None and gpu.status == "ok")
            self._gpus[gpu.uuid].latest = gpu
        if ownership:
            self._add_during_the_job(snapshot, span_s, ownership)
            self._add_warnings(snapshot, after_s=round(time - self._start_time, 3))
        self._errors |= {error.code: error.message for error in snapshot.errors}

        # A regular tick may cross the job's end. The snapshot with the energy counter then comes right after it.
        awaits_energy = any(tally.awaits_energy for tally in self._gpus.values())
        is_past_the_end = time >= self._end_time - _TIME_RESOLUTION_S
        self.complete = is_past_the_end and (self._latest_was_past_the_end or not awaits_energy)
        self._latest_was_past_the_end = is_past_the_end
        self._latest_time = time

    def _span_s(self, time: float) -> float:
        """How much of the job lies between the latest snapshot and this time."""
        start = max(self._latest_time, self._start_time)
        end = min(time, self._end_time)
        return min(end - start, self._longest_span_s)

    def _add_during_the_job(self, snapshot: Snapshot, span_s: float, ownership: Ownership) -> None:
        teams = find_teams(snapshot.gpus)
        ownership.next_snapshot()
        on_all_gpus: Held = Counter()
        for gpu in snapshot.gpus:
            if gpu.status != "ok":
                continue
            tally = self._gpus[gpu.uuid]
            if span_s > 0:
                tally.add_readings(gpu, span_s, teams)
            on_all_gpus.update(tally.add_processes(gpu, ownership))
        self._peak.add(on_all_gpus)

    def _add_warnings(self, snapshot: Snapshot, after_s: float) -> None:
        for event in self._tracker.follow(snapshot).events:
            if event.code not in JOB_EVENTS:
                self._warnings.append(JobWarning(**asdict(event), after_s=after_s))
        del self._warnings[_MOST_WARNINGS:]

    @property
    def _ours(self) -> Belongs:
        """Which processes count as the job's. If none was identified, as in a container, the uncertain ones do."""
        if any(tally.saw_a_process(Belongs.TO_THE_JOB) for tally in self._gpus.values()):
            return Belongs.TO_THE_JOB
        return Belongs.UNCERTAIN

    def is_the_jobs(self, process: Process) -> bool:
        return self._ownership is not None and self._ownership.latest(process.pid) is self._ours

    def _tallies(self, uuids: Collection[str]) -> list[GpuTally]:
        return [tally for uuid, tally in self._gpus.items() if uuid in uuids]

    def used_gpus(self) -> list[str]:
        ours = self._ours
        return [uuid for uuid, tally in self._gpus.items() if tally.saw_a_process(ours)]

    def visible_gpus(self) -> list[str]:
        return [uuid for uuid, tally in self._gpus.items() if tally.latest.cuda_visible is not False]

    def gpu_reports(self, uuids: Collection[str], wall_s: float) -> list[GpuReport]:
        return [tally.report(wall_s, self._ours, self.complete) for tally in self._tallies(uuids)]

    def peak_memory(self, gpus: list[GpuReport]) -> int | None:
        """The most that was held at one moment, which can be less than the sum of each GPU's peak."""
        peaks = [gpu.peak_memory_bytes for gpu in gpus if gpu.peak_memory_bytes is not None]
        if not peaks:
            return None
        at_one_moment = self._peak.peak(self._ours).size_bytes
        return min(sum(peaks), at_one_moment) if at_one_moment else sum(peaks)

    def limit(self, uuids: Collection[str], working: bool) -> Limit | None:
        """The verdict with the most time on these GPUs. With `working`, only verdicts that mean work count."""
        total_s = self._verdicts_s(uuids)
        left_out = ("unknown", *STILL_VERDICTS) if working else ("unknown",)
        codes = [code for code in total_s if code not in left_out]
        return self._limit(uuids, max(codes, key=total_s.__getitem__)) if codes else None

    def explained_limit(self, uuids: Collection[str]) -> Limit | None:
        """A job that stops for checkpoints has another main limit, but the stops are what can be mended."""
        total_s = self._verdicts_s(uuids)
        for caused in self._causes(uuids):
            code = caused.latest.code
            if code in total_s and caused.seconds >= sum(total_s.values()) * _WORTH_TELLING_SHARE:
                limit = self._limit(uuids, code)
                return limit if limit.cause else None
        return None

    def _verdicts_s(self, uuids: Collection[str]) -> dict[str, float]:
        total_s: defaultdict[str, float] = defaultdict(float)
        for tally in self._tallies(uuids):
            for code, seconds in tally.verdicts_s(self._ours).items():
                total_s[code] += seconds
        return total_s

    def _causes(self, uuids: Collection[str]) -> list[Caused]:
        """Summed over these GPUs, the longest first."""
        total: dict[tuple[str, str | None], Caused] = {}
        for tally in self._tallies(uuids):
            for seconds, verdict in tally.causes(self._ours):
                key = (verdict.code, verdict.cause)
                total[key] = Caused(seconds + (total[key].seconds if key in total else 0), verdict)
        return sorted(total.values(), key=lambda caused: caused.seconds, reverse=True)

    def _limit(self, uuids: Collection[str], code: str) -> Limit:
        total_s = self._verdicts_s(uuids)
        time_pct = round(100 * total_s[code] / sum(total_s.values()), 1)
        for seconds, verdict in self._causes(uuids):
            if verdict.code == code and seconds >= total_s[code] * thresholds.EXPLAINING_SHARE:
                if verdict.advice == ASK_WHY:
                    verdict = verdict.with_advice(self._advice_on_lines)
                return Limit(code, verdict.basis, time_pct, verdict.text, verdict.cause)
        most_affected = max(self._tallies(uuids), key=lambda tally: tally.verdicts_s(self._ours).get(code, 0))
        finding = most_affected.explain(code, self._ours)
        return Limit(code, finding.basis, time_pct, finding.text)

    def warnings(self, gpus: list[GpuReport]) -> list[JobWarning]:
        indexes = {gpu.index for gpu in gpus}
        return [event for event in self._warnings if event.gpu in indexes]

    def notes(self, gpus: list[GpuReport], wall_s: float) -> list[str]:
        notes = list(self._errors.values())
        for gpu in gpus:
            if gpu.sampled_s < 0.9 * wall_s - 0.1:  # a little is always lost at the job's two ends
                sampled = precise_duration(gpu.sampled_s)
                notes.append(f"GPU {gpu.index} was read for only {sampled} of the job; its figures cover that time.")
            counted_s = sum(tally.counted_s for tally in self._tallies([gpu.uuid]))
            if 0 < counted_s < 0.9 * gpu.sampled_s - 0.1:
                notes.append(f"The activity and rates of GPU {gpu.index} cover only {precise_duration(counted_s)}.")
        if any(gpu.peak_memory_basis == "estimate" for gpu in gpus):
            notes.append(
                "Memory (~) is an estimate: the driver did not tie it to the job, so all that was added counts."
            )
        if any(gpu.energy_basis == "estimate" for gpu in gpus):
            notes.append("Energy (~) is an estimate, from the power readings.")
        return notes
