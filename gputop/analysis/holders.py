"""Who holds a GPU's memory: nobody, a desktop, a job, or a process that can't be seen."""

from enum import Enum, auto

from gputop.analysis import thresholds
from gputop.model import Gpu, Process

_COMPOSITORS = ("dwm.exe", "csrss.exe")  # they count every window's memory as theirs too


class Holder(Enum):
    NOBODY = auto()
    DESKTOP = auto()
    JOB = auto()
    UNSEEN = auto()


def is_job(process: Process) -> bool:
    """Whether it is there to compute, as opposed to being part of a desktop."""
    if "graphics" not in process.kinds:
        return True
    if "compute" not in process.kinds:
        return False
    # A job that also renders is listed as both kinds, but on Windows so is every window.
    name = (process.name or "").lower()
    if name.startswith("python"):
        return True
    return (process.memory_bytes or 0) > thresholds.JOB_BYTES and name not in _COMPOSITORS


def holder_of(gpu: Gpu) -> Holder:
    used_bytes = gpu.memory.used_bytes or 0
    desktop_bytes = _most_for_a_desktop(gpu)
    if gpu.processes:
        if used_bytes > desktop_bytes or any(is_job(process) for process in gpu.processes):
            return Holder.JOB
        return Holder.DESKTOP
    light_use = thresholds.STILL_PCT <= (gpu.util_pct or 0) < thresholds.DESKTOP_PCT
    if gpu.vendor != "nvidia" and light_use and used_bytes <= desktop_bytes:
        return Holder.DESKTOP  # another user's, which only root may see
    if gpu.memory.reserved_bytes is None or gpu.processes is None:
        # The figure may include the driver's reserve, or a desktop that could not be listed.
        explained_bytes = min(desktop_bytes, thresholds.UNSEEN_BYTES)
    else:
        explained_bytes = thresholds.HELD_BYTES
    return Holder.UNSEEN if used_bytes > explained_bytes else Holder.NOBODY


def _most_for_a_desktop(gpu: Gpu) -> float:
    share_of_card = (gpu.memory.total_bytes or 0) * thresholds.DESKTOP_SHARE
    return max(min(share_of_card, thresholds.DESKTOP_BYTES), thresholds.HELD_BYTES)


def only_draws(gpu: Gpu) -> bool:
    """Whether it has processes, and all of them are graphics alone."""
    if not gpu.processes:
        return False
    return all("graphics" in process.kinds and "compute" not in process.kinds for process in gpu.processes)


def job_rests_beside_desktop(gpu: Gpu) -> bool:
    """Whether the little that runs is the desktop's doing."""
    if not gpu.processes or (gpu.util_pct or 0) >= thresholds.DESKTOP_PCT:
        return False
    jobs = [process for process in gpu.processes if is_job(process)]
    has_both = 0 < len(jobs) < len(gpu.processes)
    return has_both and all(job.util_pct == 0 for job in jobs)
