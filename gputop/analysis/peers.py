"""GPUs that work on one job, and the one that stands out from the rest."""

from collections.abc import Iterable, Mapping, Sequence

from gputop.analysis import thresholds as limit
from gputop.analysis.health import SLOWDOWNS
from gputop.analysis.reading import Reading
from gputop.model import Gpu, GpuWarning


def teams(gpus: Iterable[Gpu]) -> list[list[Gpu]]:
    """The GPUs of each job, or lone process, that computes on several."""
    members: dict[str | int, dict[str, Gpu]] = {}
    for gpu in gpus:
        for process in gpu.processes or ():
            if "graphics" not in process.kinds or process.job:
                members.setdefault(process.job.id if process.job else process.pid, {})[gpu.uuid] = gpu
    return list({tuple(team): list(team.values()) for team in members.values() if len(team) > 1}.values())


def outliers(team: Sequence[Gpu], means: Mapping[str, Reading]) -> dict[str, GpuWarning]:
    """By UUID. The slow rank often has the lowest utilization, since its peers spin while they wait for it."""

    def usual(field: str) -> float:
        values = sorted(value for gpu in team if (value := getattr(means[gpu.uuid], field)) is not None)
        return float(values[len(values) // 2]) if values else 0.0  # the median; of two, the higher

    util, sm, clock = usual("util"), usual("sm"), usual("sm_mhz")
    if util < limit.OUTLIER_PCT:  # most of the job is not running, so there is nothing to keep up with
        return {}
    alike = len({gpu.name for gpu in team}) == 1
    slowed = {gpu.uuid: [cause for cause in SLOWDOWNS if cause in (gpu.clocks.limited_by or ())] for gpu in team}
    few_slowed = sum(map(bool, slowed.values())) <= len(team) / 2
    found = {}
    for gpu in team:
        own, differences = means[gpu.uuid], []
        if slowed[gpu.uuid] and few_slowed:
            differences.append(f"{slowed[gpu.uuid][0].replace('_', ' ')} throttling")
        if alike and own.sm_mhz is not None and own.sm_mhz < clock * limit.OUTLIER_CLOCK_SHARE:
            differences.append(f"clock {own.sm_mhz:.0f} MHz against {clock:.0f}")
        if own.util is not None and own.util < util - limit.OUTLIER_PCT:
            differences.append(f"utilization {own.util:.0f}% against {util:.0f}%")
        elif own.sm is not None and len(team) > 2 and own.seconds >= 1 and abs(own.sm - sm) > limit.OUTLIER_PCT:
            differences.append(f"SMs {own.sm:.0f}% against {sm:.0f}%")
        if differences:
            text = f"May hold up its job: {', '.join(differences)}."
            found[gpu.uuid] = GpuWarning("job_outlier", text)
    return found
