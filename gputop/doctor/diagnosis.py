"""What a snapshot says about the health of a machine's GPUs, for `gputop doctor`. It names no process or user."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from gputop.analysis.silence import why_silent
from gputop.model import Gpu
from gputop.outputs import phrases


class Finding(NamedTuple):
    label: str
    text: str
    remedy: str = ""
    is_problem: bool = False


_READINGS = {
    "utilization": "util_pct", "counters": "activity.sm_pct", "memory": "memory.used_bytes", "processes": "processes",
    "temperature": "temperature.gpu_c", "memory temperature": "temperature.memory_c", "power": "power.draw_w",
    "power limit": "power.limit_w", "clocks": "clocks.sm_mhz", "throttling": "clocks.limited_by", "fan": "fan_pct",
    "encoder": "encoder_pct", "decoder": "decoder_pct", "PCIe link": "pcie.generation",
    "PCIe traffic": "pcie.rx_bytes_per_s", "NVLink": "nvlink.links", "ECC": "ecc.enabled",
}  # fmt: skip
_OF_A_PROCESS = {"memory by process": "memory_bytes", "utilization by process": "util_pct"}
_FOR_REASON = {
    "denied": "Run it as root or administrator, or ask for that access in the container or batch job.",
    "invalid": "A newer driver may mend it; `gputop doctor --debug` shows the values.",
    "error": "`gputop doctor --debug` shows the driver's errors; the kernel's log may say more.",
    "timeout": "`gputop doctor --debug` shows which calls ran out of time.",
}
_FOR_STATUS = {
    "lost": "See the kernel's log. Reset the GPU or reboot; if it recurs, check its power and cooling.",
    "unresponsive": "If the driver is only slow, raise --driver-timeout. Else see the kernel's log, and reboot.",
}
_FOR_WARNING = {
    "xid": "The kernel's log names the process. If it recurs with other programs, suspect the GPU.",
    "ecc_errors": "Reset the GPU, so that the bad memory is retired. If it recurs, have the card replaced.",
    "process_list_suspect": "`gputop doctor --debug` shows why. A newer driver may mend it.",
    "thermal": "Check the fans and the airflow.",
    "hardware_slowdown": "Check the cooling and the power cables.",
    "power_brake": "Check the power supply.",
}
_UNNAMED = {
    "other_namespace": ("outside this PID namespace", "Start the container with --pid=host."),
    "not_found": ("ended, or hidden from this user", "If /proc is mounted with hidepid, run it as root."),
    "denied": ("hidden from this user", "Run it as root or administrator."),
}


def title(gpu: Gpu) -> str:
    facts = (f"GPU {gpu.index}", gpu.name, gpu.pci_bus_id, gpu.driver_version and f"driver {gpu.driver_version}")
    return "  ".join(filter(None, facts))


def findings(gpu: Gpu) -> Iterator[Finding]:
    if gpu.status == "ok":
        yield from _readings(gpu)
    else:
        denied = gpu.why_missing("util_pct") == "denied"
        remedy = _FOR_REASON["denied"] if denied else _FOR_STATUS.get(gpu.status, "")
        yield Finding(gpu.status.capitalize(), why_silent(gpu), remedy, gpu.status != "asleep")
    for warning in gpu.warnings:
        if warning.code in _FOR_WARNING:
            yield Finding("Warning", warning.text, _FOR_WARNING[warning.code], True)
    for why, count in Counter(each.unidentified for each in gpu.processes or ()).items():
        if why in _UNNAMED:
            yield Finding("Unnamed", f"{count} of its processes: {_UNNAMED[why][0]}", _UNNAMED[why][1])


def _readings(gpu: Gpu) -> Iterator[Finding]:
    reasons = {name: gpu.why_missing(path) for name, path in _READINGS.items()}
    if gpu.processes:
        reasons |= {name: gpu.processes[0].missing.get(field) for name, field in _OF_A_PROCESS.items()}
    if "mig" in gpu.missing:
        reasons["MIG slices"] = gpu.missing["mig"]
    if gpu.memory.unified:
        del reasons["memory"]
    by_reason: dict[str | None, list[str]] = {None: []}
    for name, reason in reasons.items():
        by_reason.setdefault(reason, []).append(name)
    yield Finding("Reads", ", ".join(by_reason.pop(None)) or "nothing")
    for reason, names in by_reason.items():
        text = f"{', '.join(names)}: {phrases.reason(reason)}"
        yield Finding("Lacks", text, _FOR_REASON.get(reason or "", ""), reason in ("invalid", "error", "timeout"))
    if gpu.memory.unified:
        yield Finding("Memory", "shared with the host, so it has no figure of its own")
    if gpu.mig:
        names = [re.sub("^MIG ", "", phrases.slice_name(piece)) for piece in gpu.mig]
        yield Finding("MIG", f"{', '.join(names)}; the readings of work are each slice's, not the whole GPU's")
    elif reasons["counters"] == "unsupported":
        yield Finding("Verdicts", "estimates, for lack of counters, which need an NVIDIA GPU from Hopper on")
