"""Known loads against the sampler's readings. No expected value comes from NVML."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct

from gputop.cuda.load import patterns
from gputop.cuda.load.context import Unavailable
from gputop.cuda.load.generator import Generator, Tally
from gputop.cuda.load.patterns import FROM_GPU, TO_GPU, Chip, Load
from gputop.errors import GputopError
from gputop.model import Gpu, Process
from gputop.sampler.config import SamplerConfig
from gputop.sources.live import Live
from gputop.units import GIB, MIB

SETTLE_S = 2.5  # a sampler's first snapshot averages 2 s of the driver's samples, and those lag a little
WINDOW_S = 1.0

POINTS = 2.0
PIPE_POINTS = 5.0  # these rest on the chip's nominal peak, and DRAM also carries refresh and ECC traffic
MEMORY_SLACK_BYTES = 2 * MIB  # one page of GPU memory
PCIE_SHARE = 0.25  # the link's counters include packet headers, which the load's count of bytes does not

# FLOP a cycle on one SM, from NVIDIA's architecture papers.
_FP32_PEAK = 256  # every chip that has counters
_TENSOR_PEAKS = {(9, 0): 4096}  # dense FP16

_FIRST_BYTES = 2 * MIB
_HELD_BYTES = GIB
_CANT_MEASURE = {"unsupported": "this GPU or driver doesn't report it", "denied": "no permission to read it"}


class Check(Struct, frozen=True):
    """`reading` is a dotted name from the snapshot, and `result` is pass, fail or skipped."""

    load: str
    reading: str
    result: str
    expected: float | str | None = None
    read: float | str | None = None
    tolerance: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class Trial:
    """One load as it ran and as it was read. `before` is the reading of the stage before it."""

    name: str
    load: Load
    chip: Chip
    tally: Tally
    gpu: Gpu
    before: Gpu

    def compare(self, reading: str, expected: float, tolerance: float) -> Check:
        return self.judge(reading, expected, attrgetter(reading)(self.gpu), tolerance, self.gpu.why_missing(reading))

    def judge(self, reading: str, expected: float, read: float | None, tolerance: float, why: str | None) -> Check:
        if read is not None:
            result = "pass" if abs(read - expected) <= tolerance else "fail"
            return Check(self.name, reading, result, expected, read, tolerance)
        if why in _CANT_MEASURE:
            return Check(self.name, reading, "skipped", expected, None, tolerance, _CANT_MEASURE[why])
        return Check(self.name, reading, "fail", expected, None, tolerance, f"no reading ({why or 'error'})")

    def skip(self, reading: str, reason: str, expected: float | str | None = None) -> Check:
        return Check(self.name, reading, "skipped", expected, reason=reason)


Checker = Callable[[Trial], Iterator[Check]]


@dataclass(frozen=True)
class Stage:
    """With `tick`, the readings are a running sampler's, as on the screen; else a first snapshot's, as for --once."""

    name: str
    load: Load
    checkers: Sequence[Checker] = ()
    tick: bool = False


def stages(chip: Chip) -> list[Stage]:
    few, block, full = patterns.small_grid(chip), patterns.SMALL_BLOCK, patterns.steady(chip)
    spin = (_utilization, _grid)
    return [
        Stage("idle", patterns.IDLE),
        Stage("context", patterns.hold(_FIRST_BYTES), [_pid]),
        Stage("hold 1 GiB", patterns.hold(_FIRST_BYTES + _HELD_BYTES), [_memory]),
        *(Stage(f"duty {duty}%", full.paced(duty / 100), spin, tick=duty in (25, 75)) for duty in (25, 50, 75, 100)),
        Stage("half the SMs", patterns.sm_share(chip, 0.5), spin),
        Stage("4 warps an SM", patterns.grid(chip, chip.sm_count, 4 * patterns.WARP), spin),
        Stage("one thread", patterns.grid(chip, 1, 1), spin),
        Stage("1 stream", patterns.grid(chip, few, block), spin),
        Stage("4 streams", patterns.grid(chip, few, block, 4), spin),
        Stage("copy to GPU", patterns.copy(TO_GPU), [_pcie]),
        Stage("copy from GPU", patterns.copy(FROM_GPU), [_pcie]),
        Stage("tensor", patterns.tensor(chip), [_tensor]),
        Stage("fp32", patterns.FP32, [_fp32]),
        Stage("dram", patterns.DRAM, [_dram]),
        Stage("mixed", patterns.mixed(chip)),
    ]


def validate(generator: Generator, before: Gpu, config: SamplerConfig) -> Iterator[Check]:
    reader = _Reader(before.uuid, config)
    for stage in stages(generator.chip):
        try:
            generator.prepare(stage.load)
        except Unavailable as error:
            yield Check(stage.name, "all", "skipped", reason=str(error))
            continue
        generator.start()
        gpu = reader.read(stage)
        trial = Trial(stage.name, stage.load, generator.chip, generator.stop(), gpu, before)
        for checker in (*stage.checkers, _verdict):
            yield from checker(trial)
        before = gpu


class _Reader:
    """Starts a new sampler for each stage: a running one is slow to change its verdict, so as not to flicker."""

    def __init__(self, uuid: str, config: SamplerConfig) -> None:
        self._uuid, self._config = uuid, config._replace(interval_s=WINDOW_S, first_window_s=WINDOW_S)
        self._first_snapshot_s: list[float] = []

    def read(self, stage: Stage) -> Gpu:
        if not stage.load.memory_bytes:  # holding follows idle, so there is no earlier work to wait out
            time.sleep(max(0, SETTLE_S - min(self._first_snapshot_s, default=WINDOW_S)))
        began = time.monotonic()
        with Live(self._config) as live:
            snapshots = iter(live)
            snapshot = next(snapshots)
            self._first_snapshot_s.append(time.monotonic() - began)
            if stage.tick:
                snapshot = next(snapshots)
        gpu = next((gpu for gpu in snapshot.gpus if gpu.uuid == self._uuid), None)
        if gpu is None or gpu.status != "ok":
            cause = snapshot.errors[0].message if snapshot.errors else gpu.status if gpu else "it is gone"
            raise GputopError(f"the GPU stopped answering during '{stage.name}': {cause}")
        return gpu


def _utilization(trial: Trial) -> Iterator[Check]:
    yield trial.compare("util_pct", 100 * trial.load.duty, POINTS)


def _grid(trial: Trial) -> Iterator[Check]:
    yield trial.compare("activity.sm_pct", round(trial.load.sm_pct(trial.chip), 2), POINTS)
    yield trial.compare("activity.occupancy_pct", round(trial.load.occupancy_pct(trial.chip), 2), POINTS)


def _own_process(gpu: Gpu) -> Process | None:
    """In a container the driver may give the host's PID, which we can't know: then it is the only stranger."""
    processes = gpu.processes or ()
    own = [process for process in processes if process.pid == os.getpid()]
    own = own or [process for process in processes if process.unidentified == "other_namespace"]
    return own[0] if len(own) == 1 else None


def _pid(trial: Trial) -> Iterator[Check]:
    listed, pid = trial.gpu.processes, os.getpid()
    if listed is None:
        yield trial.judge("processes.pid", pid, None, 0, trial.gpu.why_missing("processes"))
    elif any(process.pid == pid for process in listed):
        yield trial.judge("processes.pid", pid, pid, 0, None)
    elif any(process.unidentified == "other_namespace" for process in listed):
        yield trial.skip("processes.pid", "the driver gives PIDs from outside this container", pid)
    else:
        yield trial.judge("processes.pid", pid, listed[-1].pid if listed else None, 0, "no process is listed")


def _memory(trial: Trial) -> Iterator[Check]:
    """By growth, since only NVML knows how much a context takes."""

    def growth(reading: str, old: int | None, new: int | None, why: str | None) -> Check:
        read = None if old is None or new is None else new - old
        return trial.judge(reading, _HELD_BYTES, read, MEMORY_SLACK_BYTES, why)

    before, gpu, used = trial.before, trial.gpu, "memory.used_bytes"
    yield growth(used, before.memory.used_bytes, gpu.memory.used_bytes, gpu.why_missing(used))
    old, new = _own_process(before), _own_process(gpu)
    if old and new:
        yield growth("processes.memory_bytes", old.memory_bytes, new.memory_bytes, new.missing.get("memory_bytes"))
    else:
        yield trial.skip("processes.memory_bytes", "this process can't be picked from the list", _HELD_BYTES)


def _pcie(trial: Trial) -> Iterator[Check]:
    reading = "pcie.rx_bytes_per_s" if trial.load.copies == (TO_GPU,) else "pcie.tx_bytes_per_s"
    yield trial.compare(reading, round(trial.tally.rate), round(PCIE_SHARE * trial.tally.rate))


def _share_of_peak(trial: Trial, reading: str, peak: float | None) -> Check:
    if not peak:
        return trial.skip(reading, "this chip's peak rate is not known")
    return trial.compare(reading, round(100 * trial.tally.work / peak, 2), PIPE_POINTS)


def _tensor(trial: Trial) -> Iterator[Check]:
    peak = _TENSOR_PEAKS.get(trial.chip.capability, 0) * trial.tally.sm_cycles
    yield _share_of_peak(trial, "activity.tensor_pct", peak)


def _fp32(trial: Trial) -> Iterator[Check]:
    yield _share_of_peak(trial, "activity.fp32_pct", _FP32_PEAK * trial.tally.sm_cycles)


def _dram(trial: Trial) -> Iterator[Check]:
    yield _share_of_peak(trial, "activity.dram_pct", trial.chip.dram_bytes_per_s * trial.tally.seconds)


def _verdict(trial: Trial) -> Iterator[Check]:
    expected, verdict = trial.load.verdict, trial.gpu.verdict
    if expected is None:
        return
    if verdict.code == expected:
        yield Check(trial.name, "verdict.code", "pass", expected, verdict.code)
    elif trial.gpu.why_missing("util_pct") in _CANT_MEASURE:
        yield trial.skip("verdict.code", "this GPU reports no utilization", expected)
    elif verdict.basis != "counters" and expected not in patterns.PLAIN_VERDICTS:
        reason = "without counters it is only an estimate"
        yield Check(trial.name, "verdict.code", "skipped", expected, verdict.code, reason=reason)
    else:
        yield Check(trial.name, "verdict.code", "fail", expected, verdict.code, reason=verdict.text)
