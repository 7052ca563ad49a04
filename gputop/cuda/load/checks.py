"""Each reading held against what a known load should give. No expected value comes from NVML."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import replace

from gputop.catalog.chips import tensor_cores
from gputop.cuda.load.generator import Tally
from gputop.cuda.load.patterns import TO_GPU, VERDICTS_WITHOUT_COUNTERS, Chip, Load
from gputop.model import Gpu, Process, Unknown
from gputop.units import GIB, MIB

EXPECTED_GROWTH_BYTES = GIB  # what the stage that checks memory allocates

# How far a reading may be off.
_TOLERANCE_POINTS = 2.0
_PEAK_TOLERANCE_POINTS = 5.0  # these rest on the chip's nominal peak, and DRAM also carries refresh and ECC traffic
_MEMORY_TOLERANCE_BYTES = 2 * MIB  # one page of GPU memory
_PCIE_TOLERANCE_SHARE = 0.25  # the link's counters include packet headers, which the load's count of bytes does not
_RATE_TOLERANCE_SHARE = 0.03
_MOST_HIDDEN_SLOWDOWN = 0.15  # with its tensor cores full, an H200 runs 10% below the clock that it reports

# A reading that is missing for any other reason fails its check.
_REASONS_TO_SKIP = {
    Unknown.UNSUPPORTED.value: "this GPU or driver doesn't report it",
    Unknown.DENIED.value: "no permission to read it",
}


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
        """Judge one of the GPU's readings, given by its dotted name."""
        read = attrgetter(reading)(self.gpu)
        return self.judge(reading, expected, read, tolerance=tolerance, why_missing=self.gpu.why_missing(reading))

    def judge(
        self, reading: str, expected: float, read: float | None, tolerance: float = 0, why_missing: str | None = None
    ) -> Check:
        reason = None
        if read is not None:
            result = "pass" if abs(read - expected) <= tolerance else "fail"
        elif why_missing in _REASONS_TO_SKIP:
            result = "skipped"
            reason = _REASONS_TO_SKIP[why_missing]
        else:
            result = "fail"
            reason = f"no reading ({why_missing or Unknown.ERROR.value})"
        return Check(self.name, reading, result, expected=expected, read=read, tolerance=tolerance, reason=reason)

    def skip(self, reading: str, reason: str, expected: float | str | None = None) -> Check:
        return Check(self.name, reading, "skipped", expected=expected, reason=reason)


Checker = Callable[[Trial], Iterator[Check]]


def utilization(trial: Trial) -> Iterator[Check]:
    yield trial.compare("util_pct", 100 * trial.load.duty, _TOLERANCE_POINTS)


def sms_and_occupancy(trial: Trial) -> Iterator[Check]:
    yield trial.compare("activity.sm_pct", round(trial.load.sm_pct(trial.chip), 2), _TOLERANCE_POINTS)
    yield trial.compare("activity.occupancy_pct", round(trial.load.occupancy_pct(trial.chip), 2), _TOLERANCE_POINTS)


def own_pid(trial: Trial) -> Iterator[Check]:
    reading = "processes.pid"
    pid = os.getpid()
    processes = trial.gpu.processes
    if processes is None:
        yield trial.judge(reading, pid, None, why_missing=trial.gpu.why_missing("processes"))
    elif not processes:
        yield trial.judge(reading, pid, None, why_missing="no process is listed")
    elif any(process.pid == pid for process in processes):
        yield trial.judge(reading, pid, pid)
    elif any(process.unidentified == "other_namespace" for process in processes):
        yield trial.skip(reading, "the driver gives PIDs from outside this container", pid)
    else:
        yield trial.judge(reading, pid, processes[-1].pid)


def gpu_memory(trial: Trial) -> Iterator[Check]:
    reading = "memory.used_bytes"
    if trial.gpu.shows_host_memory:
        yield trial.skip(reading, "the memory is the host's, which other programs use too", EXPECTED_GROWTH_BYTES)
        return
    old_bytes = trial.before.memory.used_bytes
    new_bytes = trial.gpu.memory.used_bytes
    yield _judge_growth(trial, reading, old_bytes, new_bytes, trial.gpu.why_missing(reading))


def process_memory(trial: Trial) -> Iterator[Check]:
    reading = "processes.memory_bytes"
    old = _own_process(trial.before)
    new = _own_process(trial.gpu)
    if old and new:
        yield _judge_growth(trial, reading, old.memory_bytes, new.memory_bytes, new.missing.get("memory_bytes"))
    else:
        yield trial.skip(reading, "this process can't be picked from the list", EXPECTED_GROWTH_BYTES)


def _judge_growth(trial: Trial, reading: str, old: int | None, new: int | None, why_missing: str | None) -> Check:
    """Memory is judged by its growth, since only NVML knows how much a context takes."""
    growth = None
    if old is not None and new is not None:
        growth = new - old
    return trial.judge(reading, EXPECTED_GROWTH_BYTES, growth, _MEMORY_TOLERANCE_BYTES, why_missing)


def _own_process(gpu: Gpu) -> Process | None:
    """In a container the driver may give the host's PID, which we can't know: then ours is the only one like that."""
    processes = gpu.processes or ()
    candidates = [process for process in processes if process.pid == os.getpid()]
    if not candidates:
        candidates = [process for process in processes if process.unidentified == "other_namespace"]
    return candidates[0] if len(candidates) == 1 else None


def pcie(trial: Trial) -> Iterator[Check]:
    reading = "pcie.rx_bytes_per_s" if trial.load.copies == (TO_GPU,) else "pcie.tx_bytes_per_s"
    yield trial.compare(reading, round(trial.tally.rate), round(_PCIE_TOLERANCE_SHARE * trial.tally.rate))


def tensor(trial: Trial) -> Iterator[Check]:
    known = tensor_cores("{}.{}".format(*trial.chip.capability), trial.gpu.name)
    flop_per_cycle = known.flop_per_sm_cycle if known else 0  # the load's FP16 runs at the rate of BF16
    yield _compare_with_peak(trial, "activity.tensor_pct", flop_per_cycle * trial.tally.sm_cycles)


def tensor_rate(trial: Trial) -> Iterator[Check]:
    tflops = trial.tally.rate / 1e12
    check = trial.compare("activity.tensor_tflops", round(tflops, 1), round(_RATE_TOLERANCE_SHARE * tflops, 1))
    if check.result == "fail" and (reason := _slower_than_reported(trial, tflops)):
        check = replace(check, result="skipped", reason=reason)
    yield check


def _slower_than_reported(trial: Trial, true_tflops: float) -> str | None:
    """GPM counts no cycles, so its rate rests on the driver's clock. This tells if that alone explains its error."""
    activity, reported_mhz, tally = trial.gpu.activity, trial.gpu.clocks.sm_mhz, trial.tally
    if activity.source != "gpm" or activity.tensor_tflops is None or not reported_mhz or not tally.seconds:
        return None
    counted_mhz = tally.sm_cycles / trial.chip.sm_count / tally.seconds / 1e6
    slowdown = 1 - counted_mhz / reported_mhz
    error_tflops = abs(activity.tensor_tflops * (1 - slowdown) - true_tflops)
    if not 0 < slowdown <= _MOST_HIDDEN_SLOWDOWN or error_tflops > _RATE_TOLERANCE_SHARE * true_tflops:
        return None
    clocks = f"the SMs ran at {counted_mhz:.0f} MHz, and the driver reported {reported_mhz}"
    return f"{clocks}; --counters profiler doesn't depend on that"


def dram_rate(trial: Trial) -> Iterator[Check]:
    rate = trial.tally.rate
    yield trial.compare("activity.dram_bytes_per_s", round(rate), round(_RATE_TOLERANCE_SHARE * rate))


def fp32(trial: Trial) -> Iterator[Check]:
    yield _compare_with_peak(trial, "activity.fp32_pct", trial.chip.fp32_flop_per_sm_cycle * trial.tally.sm_cycles)


def dram(trial: Trial) -> Iterator[Check]:
    yield _compare_with_peak(trial, "activity.dram_pct", trial.chip.dram_bytes_per_s * trial.tally.seconds)


def _compare_with_peak(trial: Trial, reading: str, peak_work: float) -> Check:
    """`peak_work` is the most that the chip could have done while the load ran, or 0 where that is not known."""
    if not peak_work:
        return trial.skip(reading, "this chip's peak rate is not known")
    return trial.compare(reading, round(100 * trial.tally.work / peak_work, 2), _PEAK_TOLERANCE_POINTS)


def verdict(trial: Trial) -> Iterator[Check]:
    reading = "verdict.code"
    expected = trial.load.verdict
    given = trial.gpu.verdict
    if expected is None:
        return
    if given.code == expected:
        yield Check(trial.name, reading, "pass", expected=expected, read=given.code)
    elif trial.gpu.why_missing("util_pct") in _REASONS_TO_SKIP:
        yield trial.skip(reading, "this GPU reports no utilization", expected)
    elif given.basis != "counters" and expected not in VERDICTS_WITHOUT_COUNTERS:
        reason = "without counters it is only an estimate"
        yield Check(trial.name, reading, "skipped", expected=expected, read=given.code, reason=reason)
    else:
        yield Check(trial.name, reading, "fail", expected=expected, read=given.code, reason=given.text)
