"""The notes under a trace: what it missed, and why."""

from collections import Counter

from gputop.cuda.figures import count
from gputop.cuda.trace.model import Kernel
from gputop.cuda.trace.totals import Totals
from gputop.text import storable
from gputop.units import precise_duration

# Utilization overstates tiny kernels, but not by more than this factor and this margin.
_MAX_OVERSTATEMENT = 4
_BUSY_MARGIN_S = 1


def notes_on(totals: Totals, kernels: list[Kernel], driver_busy_s: float) -> list[str]:
    notes = _notes_on_processes(totals)
    if totals.dropped_records:
        dropped = count(totals.dropped_records, "record")
        notes.append(f"Dropped, or unfinished at exit: {dropped}. They are in none of these figures.")
    traced_s = totals.busy_s + totals.copy_s
    if driver_busy_s > _BUSY_MARGIN_S + _MAX_OVERSTATEMENT * traced_s:
        notes.append(
            f"The GPU was busy for {precise_duration(driver_busy_s)}, "
            f"but the trace holds {precise_duration(traced_s)}. It misses "
            "graphics, memory fills, and processes that run their own profiler or drop the job's environment."
        )
    if totals.late_records:
        late = count(totals.late_records, "record")
        notes.append(f"{late} came too late for the time line: overlap and busy time are lower bounds.")
    if shapeless := sum(shape.launches for kernel in kernels for shape in kernel.shapes if not shape.grid):
        notes.append(f"There were too many shapes to keep: {shapeless:,} launches are counted without theirs.")
    if _processes_shared_a_gpu(totals):
        notes.append("Several processes used one GPU. Overlap is within each; times include waiting for the others.")
    return notes


def _notes_on_processes(totals: Totals) -> list[str]:
    noun = "process" if len(totals.processes) == 1 else "processes"
    of_all = f"of {len(totals.processes)} CUDA {noun}"
    notes = []
    errors = Counter(storable(process.error) for process in totals.processes if process.error)
    for error, number in errors.items():
        notes.append(f"The trace of {number} {of_all} is incomplete: {_with_remedy(error)}")
    if unflushed := totals.unflushed_processes:
        notes.append(
            f"{unflushed} {of_all} did not flush (killed, _exit, or still running): the last launches are missing."
        )
    return notes


def _with_remedy(error: str) -> str:
    """The error as a whole sentence, and what to do about it where that is known."""
    if "MULTIPLE_SUBSCRIBERS" in error:
        return f"{error}. Run the job without its own profiler."
    if "PRIVILEGES" in error:
        return f"{error}. The driver keeps profiling for administrators (NVreg_RestrictProfilingToAdminUsers)."
    if "CUPTI_ERROR" in error or "libcupti" in error:
        return f"{error}. Set GPUTOP_CUPTI to a libcupti.so that suits this driver and GPU."
    if error.endswith("?"):
        return error
    return f"{error}."


def _processes_shared_a_gpu(totals: Totals) -> bool:
    # Each process has a line of its own for every GPU that it used.
    uuids = [device.uuid for device in totals.devices if device.busy_ns and device.uuid]
    return len(set(uuids)) < len(uuids)
