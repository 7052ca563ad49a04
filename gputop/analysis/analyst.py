"""Follows a machine's GPUs from tick to tick, and adds what their readings mean."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from gputop.analysis import thresholds as limit
from gputop.analysis.health import HealthTracker, xid_warning
from gputop.analysis.idleness import IdleTracker
from gputop.analysis.peers import outliers, teams
from gputop.analysis.reading import latest, mean, reading_of
from gputop.analysis.silence import silent_verdict
from gputop.analysis.tracker import VerdictTracker
from gputop.model import Gpu, GpuWarning, MigSlice


class _Followed:
    def __init__(self, rested_s: float | None, first_window_s: float) -> None:
        self.first_window_s = first_window_s
        self.slices: dict[str, VerdictTracker] = {}
        self.verdicts, self.health, self.idleness = VerdictTracker(rested_s), HealthTracker(), IdleTracker()
        self.read_at: float | None = None
        self.last: Gpu | None = None

    def update(self, gpu: Gpu, has_peers: bool, now: float, timestamp: float) -> Gpu:
        warnings = [*gpu.warnings, *xid_warning(gpu, timestamp)]
        if gpu.status != "ok":
            self.verdicts, self.idleness, self.read_at = VerdictTracker(), IdleTracker(), None
            self.health.interrupt()
            verdict, processes = silent_verdict(gpu), None
        elif self.last and self.read_at is not None and now - gpu.age_s < self.read_at + 0.06:
            return replace(self.last, age_s=gpu.age_s)  # the same reading again is no new evidence
        else:
            seconds = (
                gpu.activity.window_s or self.first_window_s if self.read_at is None else now - gpu.age_s - self.read_at
            )
            self.read_at = now - gpu.age_s
            reading = reading_of(gpu, float(seconds))
            verdict, processes = self.verdicts.update(gpu, reading, has_peers), self.idleness.update(gpu, seconds)
            warnings += self.health.update(gpu, reading, timestamp)
            if gpu.mig:
                gpu = replace(gpu, mig=self._judge_slices(gpu, reading.seconds))
                listed = ", ".join(f"{piece.index} {piece.verdict.code.replace('_', '-')}" for piece in gpu.mig)
                verdict = replace(verdict, code="unknown", text=f"Split by MIG, and judged by slice: {listed}.")
        events = tuple(sorted((*gpu.events, *self.health.events), key=lambda event: event.time))
        self.last = replace(gpu, verdict=verdict, processes=processes, warnings=tuple(warnings), events=events)
        return self.last

    def _judge_slices(self, gpu: Gpu, seconds: float) -> tuple[MigSlice, ...]:
        """A slice has no utilization, but its counters' time in kernels comes close."""
        self.slices = {piece.uuid: self.slices.get(piece.uuid) or VerdictTracker() for piece in gpu.mig}
        judged = []
        for piece in gpu.mig:
            own = gpu.processes and tuple(each for each in gpu.processes if each.mig_index == piece.index)
            alone = Gpu(piece.index, piece.uuid, util_pct=piece.activity.kernel_pct, activity=piece.activity,
                        memory=piece.memory, processes=own)  # fmt: skip
            verdict = self.slices[piece.uuid].update(alone, reading_of(alone, seconds), has_peers=False)
            judged.append(replace(piece, verdict=verdict))
        return tuple(judged)


class Analyst:
    def __init__(self, first_window_s: float = 0.0) -> None:
        self._first_window_s = max(first_window_s, 0.1)
        self._followed: dict[int, _Followed] = {}
        self._odd: dict[str, GpuWarning] = {}

    def annotate(
        self, gpus: Sequence[Gpu], now: float, timestamp: float, rested_s: Mapping[int, float | None] | None = None
    ) -> list[Gpu]:
        """`now` is on a monotonic clock. `rested_s` says, by index, how long before the start each last worked."""
        groups = teams(gpus)
        in_a_team = {gpu.uuid for team in groups for gpu in team}
        annotated, means = [], {}
        for gpu in gpus:
            if gpu.index not in self._followed:
                self._followed[gpu.index] = _Followed((rested_s or {}).get(gpu.index), self._first_window_s)
            followed = self._followed[gpu.index]
            # A rank alone on this machine has its peers on others.
            has_peers = gpu.uuid in in_a_team or any(process.rank for process in gpu.processes or ())
            annotated.append(followed.update(gpu, has_peers, now, timestamp))
            if gpu.uuid in in_a_team:
                recent = latest(followed.verdicts.readings, limit.OUTLIER_WINDOW_S)
                means[gpu.uuid] = mean(recent) if recent else reading_of(gpu, 0.0)
        by_uuid, named = {gpu.uuid: gpu for gpu in annotated}, self._odd
        found = (outliers([by_uuid[gpu.uuid] for gpu in team], means, named) for team in groups)
        odd = self._odd = {uuid: warning for each in found for uuid, warning in each.items()}
        return [replace(gpu, warnings=(*gpu.warnings, odd[gpu.uuid])) if gpu.uuid in odd else gpu for gpu in annotated]
