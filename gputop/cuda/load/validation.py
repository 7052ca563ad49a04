"""`gputop validate`: each stage runs a known load, reads the GPU through the sampler, and checks that reading."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gputop.cuda.kernels import WARP
from gputop.cuda.load import checks, patterns
from gputop.cuda.load.checks import Check, Checker, Trial
from gputop.cuda.load.context import Unavailable
from gputop.cuda.load.generator import Generator
from gputop.cuda.load.patterns import FROM_GPU, TO_GPU, Chip, Load
from gputop.cuda.load.targets import LoadTarget
from gputop.errors import GputopError
from gputop.model import Gpu, Snapshot
from gputop.outputs.phrases import profiler_error
from gputop.sampler.config import SamplerConfig
from gputop.sources.live import Live
from gputop.text import printable
from gputop.units import GIB, MIB

SETTLE_S = 2.5  # a sampler's first snapshot averages 2 s of the driver's samples, and those lag a little
WINDOW_S = 1.0
_FIRST_BYTES = 2 * MIB  # holding any memory makes the context
_SCHEMA = 1
_ROW = "{:<13}  {:<25}  {:>15}  {:>15}  {}"  # fixed, so that rows can be printed as they come


@dataclass(frozen=True)
class Stage:
    """A load, and what to check under it besides the verdict."""

    name: str
    load: Load
    checkers: Sequence[Checker] = ()
    second_snapshot: bool = False
    """Whether to read a running sampler, as the screen does, and not its first snapshot, as --once does."""


def stages(chip: Chip) -> list[Stage]:
    steady = patterns.steady(chip)
    grid_checks = [checks.utilization, checks.sms_and_occupancy]
    memory_checks = [checks.gpu_memory, checks.process_memory]
    return [
        Stage("idle", patterns.IDLE),
        Stage("context", patterns.hold(_FIRST_BYTES), [checks.own_pid]),
        Stage("hold 1 GiB", patterns.hold(_FIRST_BYTES + checks.EXPECTED_GROWTH_BYTES), memory_checks),
        Stage("duty 25%", steady.paced(0.25), grid_checks, second_snapshot=True),
        Stage("duty 50%", steady.paced(0.5), grid_checks),
        Stage("duty 75%", steady.paced(0.75), grid_checks, second_snapshot=True),
        Stage("duty 100%", steady, grid_checks),
        Stage("half the SMs", patterns.sm_share(chip, 0.5), grid_checks),
        Stage("4 warps an SM", patterns.grid(chip, blocks=chip.sm_count, threads=4 * WARP), grid_checks),
        Stage("one thread", patterns.grid(chip, blocks=1, threads=1), grid_checks),
        Stage("1 stream", patterns.small_grid(chip), grid_checks),
        Stage("4 streams", patterns.small_grid(chip, streams=4), grid_checks),
        Stage("copy to GPU", patterns.copy(TO_GPU), [checks.pcie]),
        Stage("copy from GPU", patterns.copy(FROM_GPU), [checks.pcie]),
        Stage("tensor", patterns.tensor(chip), [checks.tensor, checks.tensor_rate]),
        Stage("fp32", patterns.FP32, [checks.fp32]),
        Stage("dram", patterns.DRAM, [checks.dram, checks.dram_rate]),
        Stage("mixed", patterns.mixed(chip)),
    ]


def validate(generator: Generator, before: Gpu, config: SamplerConfig) -> Iterator[Check]:
    """Run every stage, and give each check as it is made. `before` is the GPU as it was read with no load."""
    reader = _StageReader(before.uuid, config)
    for stage in stages(generator.chip):
        try:
            generator.prepare(stage.load)
        except Unavailable as error:
            yield Check(stage.name, "all", "skipped", reason=str(error))
            continue
        generator.start()
        gpu = reader.read(stage)
        tally = generator.stop()
        trial = Trial(stage.name, stage.load, generator.chip, tally=tally, gpu=gpu, before=before)
        for checker in (*stage.checkers, checks.verdict):
            yield from checker(trial)
        before = gpu


class _StageReader:
    """Starts a new sampler for each stage: a running one is slow to change its verdict, so as not to flicker."""

    def __init__(self, uuid: str, config: SamplerConfig) -> None:
        self._uuid = uuid
        self._config = config._replace(interval_s=WINDOW_S, first_window_s=WINDOW_S)
        self._startup_times_s: list[float] = []

    def read(self, stage: Stage) -> Gpu:
        if not stage.load.memory_bytes:  # holding follows idle, so there is no earlier work to wait out
            self._let_load_settle()
        snapshot = self._take_snapshot(stage)
        gpu = next((gpu for gpu in snapshot.gpus if gpu.uuid == self._uuid), None)
        if gpu is None or gpu.status != "ok":
            raise GputopError(f"the GPU stopped answering during '{stage.name}': {_why_silent(snapshot, gpu)}")
        if error := profiler_error(snapshot, gpu):
            raise GputopError(error.message, error.code)
        return gpu

    def _let_load_settle(self) -> None:
        """The time that the sampler will take to its first snapshot counts towards the wait."""
        startup_s = min(self._startup_times_s, default=WINDOW_S)
        time.sleep(max(0, SETTLE_S - startup_s))

    def _take_snapshot(self, stage: Stage) -> Snapshot:
        started = time.monotonic()
        with Live(self._config) as live:
            snapshots = iter(live)
            snapshot = next(snapshots)
            self._startup_times_s.append(time.monotonic() - started)
            if stage.second_snapshot:
                snapshot = next(snapshots)
        return snapshot


def _why_silent(snapshot: Snapshot, gpu: Gpu | None) -> str:
    if snapshot.errors:
        return snapshot.errors[0].message
    if gpu is None:
        return "it is gone"
    return gpu.status


# --- The results, as the lines of a table and as JSON


class ResultCounts(NamedTuple):
    passed: int
    failed: int
    skipped: int


def count_results(made: Sequence[Check]) -> ResultCounts:
    results = Counter(check.result for check in made)
    return ResultCounts(passed=results["pass"], failed=results["fail"], skipped=results["skipped"])


def heading(target: LoadTarget) -> str:
    driver = printable(target.gpu.driver_version or "unknown")
    column_names = _ROW.format("LOAD", "READING", "EXPECTED", "READ", "RESULT")
    return f"Validating {target.label}, driver {driver}\n\n{column_names}"


def row(check: Check, previous: Check | None) -> str:
    """A load is named only in the first of its rows."""
    load = "" if previous and previous.load == check.load else check.load
    expected = _value(check.reading, check.expected)
    read = _value(check.reading, check.read)
    return printable(_ROW.format(load, check.reading, expected, read, _result(check)))


def footer(totals: ResultCounts, seconds: float) -> str:
    return f"\n{totals.passed} passed, {totals.failed} failed, {totals.skipped} skipped in {seconds:.0f} s"


def as_json(gpu: Gpu, made: Sequence[Check], seconds: float) -> dict[str, object]:
    return {
        "schema": _SCHEMA,
        "gpu": {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name, "driver_version": gpu.driver_version},
        "duration_s": seconds,
        **count_results(made)._asdict(),
        "checks": made,
    }


def _result(check: Check) -> str:
    word = "FAIL" if check.result == "fail" else check.result
    if check.reason:
        return f"{word}: {check.reason}"
    if check.result == "fail" and check.tolerance:
        tolerance = _value(check.reading, check.tolerance).lstrip("+")
        return f"{word}: off by more than {tolerance}"
    return word


def _value(reading: str, value: float | str | None) -> str:
    """With more digits than the screen gives, so that a small error shows."""
    if value is None:
        return "-"
    if isinstance(value, str):  # a verdict's code
        return value
    if reading.endswith("_pct"):
        return f"{value:.1f}%"
    if reading.endswith("_bytes"):  # memory is checked by its growth, hence the sign
        return f"{value / MIB:+.1f} MiB"
    if reading.endswith("_tflops"):
        return f"{value:.1f} TFLOP/s"
    if reading.endswith("_per_s"):
        return f"{value / GIB:.2f} GiB/s"
    return str(value)
