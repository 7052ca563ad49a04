"""What a snapshot says about the health of each GPU. It names no process or user."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from gputop.analysis.no_readings import why_silent
from gputop.catalog.codes import REASONS, STATUSES, UNIDENTIFIED, WARNINGS
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.doctor.report import Diagnosis
from gputop.model import Gpu, Snapshot, Unknown
from gputop.outputs import phrases
from gputop.outputs.phrases import LOCKS_OUT, could_be_profiled, profiler_error

_NAMED_FIRST = ("utilization", "counters", "memory", "processes")
_PROBLEMS = (Unknown.INVALID.value, Unknown.ERROR.value, Unknown.TIMEOUT.value)


def title(gpu: Gpu) -> str:
    facts = [f"GPU {gpu.index}", gpu.name, gpu.pci_bus_id]
    if gpu.driver_version:
        facts.append(f"driver {gpu.driver_version}")
    if gpu.cuda_version:
        facts.append(f"CUDA {gpu.cuda_version}")
    return "  ".join(fact for fact in facts if fact)


def findings(gpu: Gpu, snapshot: Snapshot, counter_source: str) -> Iterator[Diagnosis]:
    if gpu.status == "ok":
        yield from _readings(gpu, has_own_row_for_counters=profiler_error(snapshot, gpu) is not None)
        yield from _special_cases(gpu)
        yield from _counters(gpu, snapshot, counter_source)
    else:
        yield _silence(gpu)
    for warning in gpu.warnings:
        if remedy := WARNINGS[warning.code].remedy:
            yield Diagnosis("Warning", warning.text, remedy, is_problem=True)
    for code, count in Counter(process.unidentified for process in gpu.processes or ()).items():
        if code in UNIDENTIFIED:
            why = UNIDENTIFIED[code]
            yield Diagnosis("Unnamed", f"{count} of its processes: {why.text}", why.remedy)


def _silence(gpu: Gpu) -> Diagnosis:
    remedy = STATUSES[gpu.status].remedy
    if gpu.why_missing("util_pct") == Unknown.DENIED.value:
        remedy = REASONS[Unknown.DENIED.value].remedy
    return Diagnosis(gpu.status.capitalize(), why_silent(gpu), remedy, is_problem=gpu.status != "asleep")


def _readings(gpu: Gpu, has_own_row_for_counters: bool) -> Iterator[Diagnosis]:
    names_by_reason: defaultdict[str, list[str]] = defaultdict(list)
    readable = []
    reasons = _why_missing(gpu)
    if has_own_row_for_counters:
        del reasons["counters"]
    for name, reason in reasons.items():
        if reason is None:
            readable.append(name)
        else:
            names_by_reason[reason].append(name)
    yield Diagnosis("Reads", ", ".join(readable) or "nothing")
    for reason, names in names_by_reason.items():
        why = REASONS[reason]
        yield Diagnosis("Lacks", f"{', '.join(names)}: {why.text}", why.remedy, is_problem=reason in _PROBLEMS)


def _why_missing(gpu: Gpu) -> dict[str, str | None]:
    """By the name of each thing that the doctor checks. None is for what was read."""
    reasons: dict[str, str | None] = dict.fromkeys(_NAMED_FIRST)
    reasons["processes"] = gpu.why_missing("processes")
    for reading in GPU_READINGS.values():
        if reading.in_doctor:
            reasons[reading.in_doctor] = gpu.why_missing(reading.path)
    for reading in PROCESS_READINGS.values():
        if reading.in_doctor and gpu.processes:
            reasons[reading.in_doctor] = gpu.processes[0].missing.get(reading.path)
    if "mig" in gpu.missing:
        reasons["MIG slices"] = gpu.missing["mig"]
    if gpu.activity.source is None:
        del reasons["TFLOP/s"]  # it goes with the counters
    if gpu.memory.unified and gpu.memory.total_bytes is None:
        del reasons["memory"]
    return reasons


def _special_cases(gpu: Gpu) -> Iterator[Diagnosis]:
    if gpu.shows_host_memory:
        yield Diagnosis("Memory", "shared with the host, so its figures are the whole host's")
    elif gpu.memory.unified:
        figures = "it has no figure of its own" if gpu.memory.total_bytes is None else "the host may take what is free"
        yield Diagnosis("Memory", f"shared with the host, so {figures}")
    if gpu.mig:
        names = [phrases.slice_name(mig_slice).removeprefix("MIG ") for mig_slice in gpu.mig]
        yield Diagnosis("MIG", f"{', '.join(names)}; the readings of work are each slice's, not the whole GPU's")


def _counters(gpu: Gpu, snapshot: Snapshot, counter_source: str) -> Iterator[Diagnosis]:
    if error := profiler_error(snapshot, gpu):
        yield Diagnosis("Profiler", error.message, is_problem=True)
    elif gpu.activity.source == "profiler":
        yield Diagnosis("Profiler", f"works, and {LOCKS_OUT} while it runs")
    elif counter_source == "off":
        yield Diagnosis("Verdicts", "estimates, since the counters are turned off")
    elif could_be_profiled(snapshot, gpu):
        remedy = (
            f"Run `gputop --counters profiler`, which {LOCKS_OUT}. Try it with `gputop doctor --counters profiler`."
        )
        yield Diagnosis("Verdicts", "estimates, since this GPU gives its counters only to a profiler", remedy)
    elif not gpu.mig and gpu.why_missing("activity.sm_pct") == Unknown.UNSUPPORTED.value:
        needs = "an NVIDIA GPU from Hopper on, or on Linux from Turing on"
        yield Diagnosis("Verdicts", f"estimates, for lack of counters, which need {needs}")
