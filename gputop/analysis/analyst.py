"""Follows a machine's GPUs from tick to tick, and adds what their readings mean."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from gputop import units
from gputop.analysis import thresholds as limit
from gputop.analysis.health import HealthTracker, xid_warning
from gputop.analysis.idleness import IdleTracker
from gputop.analysis.peers import outliers, teams
from gputop.analysis.reading import latest, mean, reading_of
from gputop.analysis.tracker import VerdictTracker
from gputop.model import Error, Gpu, Verdict


def silence(gpu: Gpu) -> Verdict:
    """The verdict on a GPU that gave no readings."""
    texts = {"asleep": "Asleep, and left so.", "lost": "It no longer gives readings."}
    return Verdict(text=texts.get(gpu.status, f"No answer from the driver for {units.duration(gpu.age_s)}."))


def errors_of(gpus: Iterable[Gpu]) -> Iterator[Error]:
    for gpu in gpus:
        if gpu.status in ("lost", "unresponsive"):
            cause = next((warning.text for warning in gpu.warnings if warning.code == "gpu_lost"), gpu.verdict.text)
            yield Error(f"gpu_{gpu.status}", f"GPU {gpu.index}: {cause}", gpu.index)


class _Followed:
    def __init__(self, rested_s: float | None) -> None:
        self.verdicts, self.health, self.idleness = VerdictTracker(rested_s), HealthTracker(), IdleTracker()
        self.read_at: float | None = None
        self.last: Gpu | None = None

    def update(self, gpu: Gpu, has_peers: bool, now: float, timestamp: float) -> Gpu:
        warnings = [*gpu.warnings, *xid_warning(gpu, timestamp)]
        if gpu.status != "ok":
            self.verdicts, self.idleness, self.read_at = VerdictTracker(), IdleTracker(), None
            self.health.interrupt()
            verdict, processes = silence(gpu), None
        elif self.last and self.read_at is not None and now - gpu.age_s < self.read_at + 0.06:
            return replace(self.last, age_s=gpu.age_s)  # the same reading again is no new evidence
        else:
            seconds = gpu.activity.window_s or 0.1 if self.read_at is None else now - gpu.age_s - self.read_at
            self.read_at = now - gpu.age_s
            reading = reading_of(gpu, float(seconds))
            verdict, processes = self.verdicts.update(gpu, reading, has_peers), self.idleness.update(gpu, seconds)
            warnings += self.health.update(gpu, reading, timestamp)
        events = tuple(sorted((*gpu.events, *self.health.events), key=lambda event: event.time))
        self.last = replace(gpu, verdict=verdict, processes=processes, warnings=tuple(warnings), events=events)
        return self.last


class Analyst:
    def __init__(self) -> None:
        self._followed: dict[int, _Followed] = {}

    def annotate(
        self, gpus: Sequence[Gpu], now: float, timestamp: float, rested_s: Mapping[int, float | None] | None = None
    ) -> list[Gpu]:
        """`now` is on a monotonic clock. `rested_s` says, by index, how long before the start each last worked."""
        groups = teams(gpus)
        in_a_team = {gpu.uuid for team in groups for gpu in team}
        annotated, means = [], {}
        for gpu in gpus:
            if gpu.index not in self._followed:
                self._followed[gpu.index] = _Followed((rested_s or {}).get(gpu.index))
            followed = self._followed[gpu.index]
            # A rank alone on this machine has its peers on others.
            has_peers = gpu.uuid in in_a_team or any(process.rank for process in gpu.processes or ())
            annotated.append(followed.update(gpu, has_peers, now, timestamp))
            if gpu.uuid in in_a_team:
                recent = latest(followed.verdicts.readings, limit.OUTLIER_WINDOW_S)
                means[gpu.uuid] = mean(recent) if recent else reading_of(gpu, 0.0)
        odd = {uuid: warning for team in groups for uuid, warning in outliers(team, means).items()}
        return [replace(gpu, warnings=(*gpu.warnings, odd[gpu.uuid])) if gpu.uuid in odd else gpu for gpu in annotated]
