"""A snapshot as plain text."""

import time

from gputop import units
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.model import Gpu, MigSlice, Process, Snapshot
from gputop.outputs import phrases
from gputop.text import columns, crop, printable

_COMMAND_CELLS = 200
_NOTABLE_SHARED_BYTES = 256 * units.MIB  # any desktop has a little

_UTIL = GPU_READINGS["util_pct"]
_COUNTERS = [GPU_READINGS[path] for path in ("activity.sm_pct", "activity.tensor_pct", "activity.dram_pct")]
_MEMORY = GPU_READINGS["memory.used_bytes"]
_TEMPERATURE = GPU_READINGS["temperature.gpu_c"]
_POWER = GPU_READINGS["power.draw_w"]
_OF_A_PROCESS = [PROCESS_READINGS[path] for path in ("memory_bytes", "util_pct", "cpu_pct", "host_memory_bytes")]
_RUN_TIME = PROCESS_READINGS["run_time_s"]


def render(snapshot: Snapshot) -> str:
    blocks = [[_heading(snapshot)]]
    if snapshot.gpus:
        remarks = [f"GPU {gpu.index}: {printable(text)}" for gpu in snapshot.gpus for text in _remarks(gpu)]
        blocks += [_gpu_table(snapshot), remarks, _process_table(snapshot)]
    blocks.append([f"Error: {printable(error.message)}" for error in snapshot.errors if error.gpu is None])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _heading(snapshot: Snapshot) -> str:
    local_time = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(snapshot.timestamp))
    parts = [printable(snapshot.host.name), *phrases.host_facts(snapshot), local_time]
    if mark := phrases.source_mark(snapshot):
        parts.insert(0, f"{mark} (recorded, not live)")
    return "  ".join(part for part in parts if part)


def _gpu_table(snapshot: Snapshot) -> list[str]:
    figures = [reading.heading for reading in (_UTIL, *_COUNTERS, _MEMORY, _TEMPERATURE, _POWER)]
    rows = [["GPU", "NAME", *figures, "STATE"]]
    for gpu in snapshot.gpus:
        rows.append(_gpu_row(gpu))
        rows += [_slice_row(gpu, mig_slice) for mig_slice in gpu.mig]
    return columns(rows, right=[rows[0].index(heading) for heading in ("GPU", *figures)])


def _gpu_row(gpu: Gpu) -> list[str]:
    state = phrases.state(gpu)
    if gpu.age_s and gpu.status == "ok":
        state += f" ({gpu.age_s:.1f} s old)"
    return [
        str(gpu.index),
        f"{phrases.gpu_name(gpu)} {phrases.cuda_mark(gpu)}".strip(),
        _UTIL.text(gpu),
        *(reading.text(gpu) for reading in _COUNTERS),
        phrases.memory(gpu),
        _TEMPERATURE.text(gpu),
        phrases.power(gpu),
        state,
    ]


def _slice_row(gpu: Gpu, mig_slice: MigSlice) -> list[str]:
    """A slice has no utilization, and its temperature and power are the GPU's."""
    return [
        f"{gpu.index}.{mig_slice.index}",
        phrases.slice_name(mig_slice),
        units.UNKNOWN,
        *(reading.text(mig_slice) for reading in _COUNTERS),
        phrases.memory(mig_slice),
        "",
        "",
        phrases.state(mig_slice),
    ]


def _remarks(gpu: Gpu) -> list[str]:
    remarks = [gpu.verdict.text, *(f"Warning: {warning.text}" for warning in gpu.warnings)]
    if gpu.memory.unified:
        remarks.append("Its memory is shared with the host.")
    elif (gpu.memory.shared_bytes or 0) >= _NOTABLE_SHARED_BYTES:
        remarks.append(f"It also uses {units.size(gpu.memory.shared_bytes)} of system RAM.")
    if gpu.processes is None and gpu.status == "ok":
        remarks.append(f"Its processes can't be listed: {phrases.reason(gpu.why_missing('processes'))}.")
    return remarks


def _process_table(snapshot: Snapshot) -> list[str]:
    rows = [_process_row(gpu, process) for gpu in snapshot.gpus for process in gpu.processes or ()]
    if not rows:
        all_were_listed = all(gpu.processes is not None for gpu in snapshot.gpus)
        return [phrases.no_processes(snapshot.gpus)] if all_were_listed else []
    figures = [reading.heading for reading in (*_OF_A_PROCESS, _RUN_TIME)]
    headings = ["GPU", "PID", "USER", *figures, "COMMAND"]
    lines = columns([headings, *rows], right=[headings.index(heading) for heading in ("GPU", "PID", *figures)])
    if len(snapshot.usage) > 1:
        lines.append(f"Memory held: {', '.join(phrases.total(usage) for usage in snapshot.usage)}")
    return lines


def _process_row(gpu: Gpu, process: Process) -> list[str]:
    return [
        phrases.place(gpu, process),
        str(process.pid),
        phrases.who(process),
        *(reading.text(process) for reading in _OF_A_PROCESS),
        units.run_time(process.run_time_s),
        phrases.rank(process) + crop(phrases.command(process), _COMMAND_CELLS),
    ]
