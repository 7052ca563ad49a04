"""GPUs that work on one job, and the one that stands out from the rest."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from gputop.analysis import thresholds as limit
from gputop.analysis.health import SLOWDOWNS
from gputop.analysis.holders import is_job
from gputop.analysis.reading import Reading
from gputop.model import Gpu, GpuWarning, Process


def teams(gpus: Iterable[Gpu]) -> list[list[Gpu]]:
    """The GPUs of each job, or lone process, that computes on several."""
    members: dict[str | int, list[tuple[Gpu, Process]]] = {}
    for gpu in gpus:
        for process in gpu.processes or ():
            if process.job or is_job(process):
                members.setdefault(process.job.id if process.job else process.pid, []).append((gpu, process))
    found = ({gpu.uuid: gpu for gpu in _working_together(pairs)} for pairs in members.values() if len(pairs) > 1)
    return list({tuple(team): list(team.values()) for team in found if len(team) > 1}.values())


def _working_together(pairs: Sequence[tuple[Gpu, Process]]) -> list[Gpu]:
    job = pairs[0][1].job
    ranks, pids = ({getattr(process, field) for _, process in pairs} for field in ("rank", "pid"))
    if job and job.kind == "slurm" and len(ranks) == 1 < len(pids):  # independent runs that share an allocation
        return []
    stray = min(max(process.memory_bytes or 0 for _, process in pairs) * limit.STRAY_SHARE, limit.JOB_BYTES * 0.9)
    return [gpu for gpu, process in pairs if process.memory_bytes is None or process.memory_bytes >= stray]


def outliers(team: Sequence[Gpu], means: Mapping[str, Reading], named: Collection[str]) -> dict[str, GpuWarning]:
    """By UUID; `named` are those that stood out last time, and keep doing so in a close call.

    The slow rank often has the lowest utilization, since its peers spin while they wait for it.
    """

    def usual(field: str) -> float:
        values = sorted(value for gpu in team if (value := getattr(means[gpu.uuid], field)) is not None)
        return float(values[len(values) // 2]) if values else 0.0  # the median; of two, the higher

    util, sm, clock = usual("util"), usual("sm"), usual("sm_mhz")
    if util < limit.OUTLIER_PCT:  # most of the job is not running, so there is nothing to keep up with
        return {}
    alike = len({gpu.name for gpu in team}) == 1
    slowed = {gpu.uuid: [each.code for each in gpu.warnings if each.code in SLOWDOWNS] for gpu in team}
    few_slowed = sum(map(bool, slowed.values())) <= len(team) / 2
    found = {}
    for gpu in team:
        own, differences = means[gpu.uuid], []
        margin = limit.MARGIN_PCT * (gpu.uuid in named)
        gap = limit.OUTLIER_PCT - 2 * margin
        if slowed[gpu.uuid] and few_slowed:
            differences.append(f"{slowed[gpu.uuid][0].replace('_', ' ')} throttling")
        if alike and own.sm_mhz is not None and own.sm_mhz < clock * (limit.OUTLIER_CLOCK_SHARE + margin / 100):
            differences.append(f"clock {own.sm_mhz:.0f} MHz against {clock:.0f}")
        if own.util is not None and own.util < util - gap:
            differences.append(f"utilization {own.util:.0f}% against {util:.0f}%")
        elif own.sm is not None and len(team) > 2 and own.seconds >= 1 and abs(own.sm - sm) > gap:
            differences.append(f"SMs {own.sm:.0f}% against {sm:.0f}%")
        if differences:
            text = f"May hold up its job: {', '.join(differences)}."
            found[gpu.uuid] = GpuWarning("job_outlier", text)
    return found
