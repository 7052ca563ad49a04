"""A snapshot as plain text."""

import time

from gputop import units
from gputop.model import Gpu, Snapshot
from gputop.outputs import phrases
from gputop.text import columns, crop, printable

_COMMAND_CELLS = 200
_NOTABLE_SHARED_BYTES = 256 * units.MIB  # any desktop has a little


def render(snapshot: Snapshot) -> str:
    blocks = [[_heading(snapshot)]]
    if snapshot.gpus:
        blocks += [_gpus(snapshot), [line for gpu in snapshot.gpus for line in _remarks(gpu)], _processes(snapshot)]
    blocks.append([f"Error: {printable(error.message)}" for error in snapshot.errors if error.gpu is None])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _heading(snapshot: Snapshot) -> str:
    host, mark = snapshot.host, phrases.source_mark(snapshot)
    parts = (
        mark and f"{mark} (recorded, not live)",
        printable(host.name),
        *phrases.host_facts(snapshot),
        time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(snapshot.timestamp)),
    )
    return "  ".join(filter(None, parts))


def _gpus(snapshot: Snapshot) -> list[str]:
    rows = [["GPU", "NAME", "UTIL", "SMs", "TENSOR", "DRAM", "MEMORY", "TEMP", "POWER", "STATE"]]
    for gpu in snapshot.gpus:
        shares = (gpu.util_pct, gpu.activity.sm_pct, gpu.activity.tensor_pct, gpu.activity.dram_pct)
        name = f"{phrases.gpu_name(gpu)} {phrases.cuda_mark(gpu)}".strip()
        state = phrases.state(gpu) + (f" ({gpu.age_s:.1f} s old)" if gpu.age_s and gpu.status == "ok" else "")
        heat = units.quantity(gpu.temperature.gpu_c, "°C")
        rows.append(
            [str(gpu.index), name, *map(units.percent, shares), phrases.memory(gpu), heat, phrases.power(gpu), state]
        )
        for piece in gpu.mig:
            shares = (None, piece.activity.sm_pct, piece.activity.tensor_pct, piece.activity.dram_pct)
            rows.append(
                [
                    f"{gpu.index}.{piece.index}",
                    phrases.slice_name(piece),
                    *map(units.percent, shares),
                    phrases.memory(piece),
                    "",
                    "",
                    phrases.state(piece),
                ]
            )
    return columns(rows, right=(0, *range(2, 9)))


def _remarks(gpu: Gpu) -> list[str]:
    texts = [gpu.verdict.text, *(f"Warning: {warning.text}" for warning in gpu.warnings)]
    if gpu.memory.unified:
        texts.append("Its memory is shared with the host.")
    elif (gpu.memory.shared_bytes or 0) >= _NOTABLE_SHARED_BYTES:
        texts.append(f"It also uses {units.size(gpu.memory.shared_bytes)} of system RAM.")
    if gpu.processes is None and gpu.status == "ok":
        texts.append(f"Its processes can't be listed: {phrases.reason(gpu.why_missing('processes'))}.")
    return [f"GPU {gpu.index}: {printable(text)}" for text in texts]


def _processes(snapshot: Snapshot) -> list[str]:
    rows = [["GPU", "PID", "USER", "GPU MEM", "GPU%", "CPU%", "RAM", "TIME", "COMMAND"]]
    for gpu in snapshot.gpus:
        for each in gpu.processes or ():
            rows.append([
                phrases.place(gpu, each), str(each.pid), phrases.who(each), units.size(each.memory_bytes),
                units.percent(each.util_pct), units.percent(each.cpu_pct), units.size(each.host_memory_bytes),
                units.run_time(each.run_time_s),
                phrases.rank(each) + crop(phrases.command(each), _COMMAND_CELLS),
            ])  # fmt: skip
    if len(rows) == 1:
        return [phrases.no_processes(snapshot.gpus)] if all(gpu.processes is not None for gpu in snapshot.gpus) else []
    totals = [f"Memory held: {', '.join(map(phrases.total, snapshot.usage))}"] if len(snapshot.usage) > 1 else []
    return columns(rows, right=(0, 1, 3, 4, 5, 6, 7)) + totals
