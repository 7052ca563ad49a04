"""Short forms that the screen and the text outputs share."""

import re
from collections import Counter
from collections.abc import Iterable

from gputop import units
from gputop.analysis.thresholds import HELD_BYTES
from gputop.model import Gpu, MigSlice, Process, Snapshot, Usage
from gputop.text import printable, short_command

_REASONS = {
    "unsupported": "not offered by this GPU or driver",
    "denied": "no permission",
    "warming_up": "not measured yet",
    "invalid": "the driver's value was impossible",
    "timeout": "no answer in time",
    "error": "the driver reported an error",
}
_UNIDENTIFIED = {
    "other_namespace": "(outside this container's PID namespace)",
    "not_found": "(ended, or hidden from this user)",
    "denied": "(hidden from this user)",
}


def reason(code: str | None) -> str:
    """Why a value is missing, in words."""
    return _REASONS.get(code or "unsupported") or printable(code or "")


def slice_name(piece: MigSlice) -> str:
    return "MIG " + printable((piece.name or "").rpartition("MIG ")[2])


def place(gpu: Gpu, process: Process) -> str:
    """`2`, or `2.1` on a MIG slice."""
    return str(gpu.index) if process.mig_index is None else f"{gpu.index}.{process.mig_index}"


def gpu_name(gpu: Gpu) -> str:
    """Without the maker and other words that every card carries."""
    return printable(re.sub(r"^(NVIDIA |Tesla |AMD |Intel(\(R\))? )?(GeForce |Radeon (?=RX))?", "", gpu.name or "GPU"))


def state(gpu: Gpu | MigSlice) -> str:
    if isinstance(gpu, Gpu) and (gpu.status != "ok" or gpu.mig):
        return printable(gpu.status) if gpu.status != "ok" else "MIG"
    return printable(gpu.verdict.code.replace("_bound", "-bound"))


def memory(gpu: Gpu | MigSlice) -> str:
    return "host-shared" if gpu.memory.unified else units.size_of(gpu.memory.used_bytes, gpu.memory.total_bytes)


def power(gpu: Gpu) -> str:
    draw, limit = gpu.power.draw_w, gpu.power.limit_w
    return units.quantity(draw, " W") if draw is None or limit is None else f"{draw:.0f}/{limit:.0f} W"


def cuda_mark(gpu: Gpu) -> str:
    return "" if not gpu.cuda_visible else "visible" if gpu.cuda_index is None else f"cuda:{gpu.cuda_index}"


def who(process: Process) -> str:
    """In a container everyone is root, so the container says more than the user."""
    if process.owner and process.owner.kind != "slurm":
        return printable(process.owner.name or process.owner.id)
    return printable(process.user.rpartition("\\")[2]) if process.user else units.UNKNOWN


def users(gpu: Gpu) -> list[str]:
    """Who uses it, the one with the most memory first."""
    held: Counter[str] = Counter()
    for process in gpu.processes or ():
        held[who(process)] += process.memory_bytes or 0
    return [name for name, _ in held.most_common()]


def command(process: Process) -> str:
    if process.command:
        return short_command(process.command)
    return printable(process.name or _UNIDENTIFIED.get(process.unidentified or "", units.UNKNOWN))


def rank(process: Process) -> str:
    """With a space after it, or empty."""
    number = process.local_rank if process.rank is None else process.rank
    return "" if number is None else f"{'local ' * (process.rank is None)}rank {number} "


def idleness(process: Process) -> str:
    """Empty until it has lasted long enough to mean something."""
    if process.idle_s is None or process.idle_s < 10:
        return ""
    length = f"{process.idle_s // 10 * 10:.0f}s" if process.idle_s < 60 else units.run_time(process.idle_s)
    return "≥" * process.idle_is_lower_bound + length


def total(usage: Usage) -> str:
    return printable(f"{'' if usage.kind == 'user' else usage.kind + ':'}{usage.name} {units.size(usage.memory_bytes)}")


def index_ranges(indexes: Iterable[int]) -> str:
    """`0-3,6`."""
    runs: list[list[int]] = []
    for index in sorted(indexes):
        if runs and runs[-1][-1] == index - 1:
            runs[-1][1:] = [index]
        else:
            runs.append([index])
    return ",".join("-".join(map(str, run)) for run in runs)


def host_facts(snapshot: Snapshot) -> list[str]:
    host = snapshot.host
    driver = next((gpu.driver_version for gpu in snapshot.gpus if gpu.driver_version), None)
    facts = [f"RAM {units.size_of(host.memory_used_bytes, host.memory_total_bytes)}"]
    return [f"CPU {units.percent(host.cpu_pct):4}", *facts, *[f"driver {printable(driver or '')}"] * bool(driver)]


def no_processes(gpus: Iterable[Gpu]) -> str:
    """In a container the driver lists only the container's own."""
    gpus = list(gpus)
    if any(gpu.why_missing("memory.used_bytes") == "denied" for gpu in gpus):
        return "No process is visible to this user."
    unseen = sum(size for gpu in gpus if (size := gpu.memory.unattributed_bytes or 0) > HELD_BYTES)
    return f"No process is visible from here, though {units.size(unseen)} is in use." if unseen else "No processes."


def source_mark(snapshot: Snapshot) -> str:
    """Empty for live data only."""
    return "" if snapshot.source == "live" else printable(snapshot.source.upper())
