"""Sum a job's snapshots into its report, in memory that does not grow with the job's length."""

from collections import defaultdict
from collections.abc import Callable, Collection

from gputop.analysis.peers import teams
from gputop.analysis.thresholds import HELD_BYTES
from gputop.jobs.phases import NOT_WORKING, Phases
from gputop.jobs.report import GpuReport, Limit, Sharer
from gputop.model import Activity, Gpu, Process, Snapshot
from gputop.units import precise_duration

_ACTIVITY = [field for field in Activity.__struct_fields__ if field != "window_s"]
_MAX_SHARERS = 64

Owns = Callable[[int], bool | None]
_Owners = dict[int, tuple[int | None, bool | None]]  # by PID: its start_id, and whether it is the job's


class _Peak:
    """The most memory held at once by the job's processes, by those and unidentified new ones, and on the GPU."""

    def __init__(self) -> None:
        self.bytes: dict[str, int] = {}

    def add(self, held: dict[str, int]) -> None:
        self.bytes |= {kind: max(amount, self.bytes.get(kind, 0)) for kind, amount in held.items()}


class _GpuTally:
    def __init__(self, gpu: Gpu, before_job: bool) -> None:
        self.latest = gpu
        self.before = gpu if before_job else Gpu(gpu.index, gpu.uuid)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.sums: defaultdict[str, float] = defaultdict(float)
        self.throttled: defaultdict[str, float] = defaultdict(float)
        self.phases = Phases()
        self.peak = _Peak()
        self.others: dict[int, Sharer] = {}
        self.strangers: dict[int, int] = {}  # unidentified new PIDs, and in how many snapshots each stood
        self.has_job = False

    def add(self, gpu: Gpu, span_s: float, has_peers: bool) -> None:
        readings = {field: getattr(gpu.activity, field) for field in _ACTIVITY}
        readings |= {"util_pct": gpu.util_pct, "power_w": gpu.power.draw_w, "sampled": 0}
        readings |= {
            "clocks": None if gpu.clocks.limited_by is None else 0,
            "listed": None if gpu.processes is None else 0,
        }
        for name, value in readings.items():
            if value is not None:
                self.seconds[name] += span_s
                self.sums[name] += value * span_s
        for reason in gpu.clocks.limited_by or ():
            self.throttled[reason] += span_s
        self.phases.add(gpu, span_s, has_peers or any(process.rank for process in gpu.processes or ()))

    def mean(self, name: str) -> float | None:
        return round(self.sums[name] / self.seconds[name], 2) if self.seconds[name] else None

    def energy(self, wall_s: float, ended: bool) -> tuple[float | None, str | None]:
        first, last = self.before.power.energy_j, self.latest.power.energy_j
        # The counter moves about ten times a second, too seldom for a brief job, and starts again with the driver.
        if ended and wall_s >= 0.5 and first is not None and last is not None and last > first:
            return round(last - first, 1), "counter"
        power = self.mean("power_w")
        return (None, None) if power is None else (round(power * wall_s, 1), "estimate")


class Tally:
    """Feed it the snapshot from before the job, call `begin`, feed it the rest, and call `end` before the last."""

    def __init__(self, longest_span_s: float) -> None:
        self._longest_span_s = longest_span_s
        self._gpus: dict[str, _GpuTally] = {}
        self._owns: Owns | None = None
        self._owned: _Owners = {}
        self._peak = _Peak()
        self._start = self._covered_until = 0.0
        self._end = float("inf")
        self._first, self._past_end = True, False
        self._errors: dict[str, str] = {}
        self.complete = False
        """A snapshot from after the job's end has come."""

    def begin(self, start_time: float, owns: Owns) -> None:
        self._start, self._owns = start_time, owns

    def end(self, end_time: float) -> None:
        self._end = end_time

    def add(self, snapshot: Snapshot) -> None:
        now, first = snapshot.timestamp, self._first
        during = self._owns is not None and now > self._start
        span_s = min(min(now, self._end) - max(self._covered_until, self._start), self._longest_span_s)
        self._covered_until, self._first = now, first and not snapshot.gpus
        self._errors |= {error.code: error.message for error in snapshot.errors}
        known, self._owned = self._owned, {}
        in_a_team = {gpu.uuid for team in teams(snapshot.gpus) for gpu in team}
        together: defaultdict[str, int] = defaultdict(int)
        for gpu in snapshot.gpus:
            if gpu.uuid not in self._gpus:
                self._gpus[gpu.uuid] = _GpuTally(gpu, before_job=not during and gpu.status == "ok")
            tally = self._gpus[gpu.uuid]
            tally.latest = gpu
            if not during or gpu.status != "ok":
                continue
            if span_s > 0 and not first:  # a first snapshot's readings cover the time before it
                tally.add(gpu, span_s, gpu.uuid in in_a_team)
            held = self._sort_processes(tally, gpu, known)
            tally.peak.add(held)
            for kind, amount in held.items():
                together[kind] += amount
        self._peak.add(together)
        # A regular tick may cross the job's end; the snapshot with the energy counter then comes right after it.
        lacks_energy = any(t.before.power.energy_j and t.latest.power.energy_j is None for t in self._gpus.values())
        was_past_end, self._past_end = self._past_end, now >= self._end - 0.001  # times are cut to milliseconds
        self.complete = self._past_end and (was_past_end or not lacks_energy)

    def _sort_processes(self, tally: _GpuTally, gpu: Gpu, known: _Owners) -> dict[str, int]:
        earlier = {(p.pid, p.start_id) for p in tally.before.processes or ()}
        held: defaultdict[str, int] = defaultdict(int)
        in_sight = False
        for process in gpu.processes or ():
            key = process.pid, process.start_id
            start_id, owned = known.get(process.pid, (None, None))
            if owned is None or process.start_id not in (None, start_id):  # a process that is ending has no start_id
                start_id, owned = process.start_id, False if key in earlier else self._ask(process)
            self._owned[process.pid] = start_id, owned
            if owned is False:
                if len(tally.others) < _MAX_SHARERS:
                    tally.others.setdefault(process.pid, Sharer(process.pid, process.user, process.name))
                continue
            in_sight = True
            if owned:
                tally.has_job = True
            elif process.pid in tally.strangers or len(tally.strangers) < _MAX_SHARERS:
                tally.strangers[process.pid] = tally.strangers.get(process.pid, 0) + 1
            if process.memory_bytes is not None:
                held["job" if owned else "strangers"] += process.memory_bytes
        used_before = tally.before.memory.used_bytes
        growth = 0 if used_before is None else (gpu.memory.used_bytes or 0) - used_before
        # A little growth with no process of the job in sight is somebody else's, or a context half made or gone.
        if growth > 0 and (in_sight or (growth > HELD_BYTES and not gpu.processes)):
            held["growth"] = growth
        return held

    def _ask(self, process: Process) -> bool | None:
        return self._owns(process.pid) if self._owns and process.unidentified != "other_namespace" else None

    @property
    def _identified(self) -> bool:
        """If not, as in a container, processes that appeared while the job ran are taken for its own."""
        return any(tally.has_job for tally in self._gpus.values())

    def used_gpus(self) -> list[str]:
        identified = self._identified
        return [uuid for uuid, tally in self._gpus.items() if (tally.has_job if identified else tally.strangers)]

    def visible_gpus(self) -> list[str]:
        return [uuid for uuid, tally in self._gpus.items() if tally.latest.cuda_visible is not False]

    def _memory(self, peak: _Peak) -> tuple[int | None, str | None]:
        for kind in ("job", "growth") if self._identified else ("strangers", "growth"):
            if kind in peak.bytes:
                return peak.bytes[kind], "processes" if kind == "job" else "estimate"
        return None, None

    def peak_memory(self, gpus: list[GpuReport]) -> int | None:
        """Held at one moment, so it can be less than the sum of each GPU's peak."""
        peaks = [gpu.peak_memory_bytes for gpu in gpus if gpu.peak_memory_bytes is not None]
        return min(sum(peaks), self._memory(self._peak)[0] or sum(peaks)) if peaks else None

    def gpu_reports(self, uuids: Collection[str], wall_s: float) -> list[GpuReport]:
        return [self._gpu_report(tally, wall_s) for uuid, tally in self._gpus.items() if uuid in uuids]

    def _gpu_report(self, tally: _GpuTally, wall_s: float) -> GpuReport:
        others = list(tally.others.values())
        if self._identified:  # one sighting may be a process of the job that had just ended
            others += [Sharer(pid, None, None) for pid, sightings in tally.strangers.items() if sightings > 1]
        gpu = tally.latest
        return GpuReport(
            gpu.index,
            gpu.uuid,
            gpu.name,
            round(tally.seconds["sampled"], 3),
            tally.mean("util_pct"),
            {field: tally.mean(field) for field in _ACTIVITY},
            *self._memory(tally.peak if tally.has_job or not self._identified else _Peak()),
            *tally.energy(wall_s, self.complete),
            tally.mean("power_w"),
            _longest_first(tally.phases.seconds()),
            _longest_first(tally.throttled) if tally.seconds["clocks"] else None,
            others if tally.seconds["listed"] or others else None,
        )

    def limit(self, uuids: Collection[str], working: bool) -> Limit | None:
        """The verdict with the most time on these GPUs; with `working`, among those that mean work."""
        tallies = [tally for uuid, tally in self._gpus.items() if uuid in uuids]
        total: defaultdict[str, float] = defaultdict(float)
        for tally in tallies:
            for code, amount in tally.phases.seconds().items():
                total[code] += amount
        codes = [code for code in total if code != "unknown" and not (working and code in NOT_WORKING)]
        if not codes:
            return None
        code = max(codes, key=total.__getitem__)
        basis, text = max(tallies, key=lambda tally: tally.phases.seconds().get(code, 0)).phases.explain(code)
        time_pct = round(100 * total[code] / sum(total.values()), 1)
        return Limit(code, basis, time_pct, text)

    def notes(self, gpus: list[GpuReport], wall_s: float) -> list[str]:
        notes = list(self._errors.values())
        notes += [
            f"GPU {gpu.index} was read for only {precise_duration(gpu.sampled_s)} of the job; "
            "its figures cover that time."
            for gpu in gpus
            if gpu.sampled_s < 0.9 * wall_s - 0.1
        ]
        if any(gpu.peak_memory_basis == "estimate" for gpu in gpus):
            notes.append(
                "Memory (~) is an estimate: the driver did not tie it to the job, so all that was added counts."
            )
        if any(gpu.energy_basis == "estimate" for gpu in gpus):
            notes.append("Energy (~) is an estimate, from the power readings.")
        return notes


def _longest_first(amounts: dict[str, float]) -> dict[str, float]:
    return {name: round(amounts[name], 3) for name in sorted(amounts, key=amounts.__getitem__, reverse=True)}
