"""Who has a GPU's memory: nobody, a desktop, a job, or somebody out of sight."""

from gputop.analysis import thresholds as limit
from gputop.model import Gpu, Process

_COMPOSITORS = ("dwm.exe", "csrss.exe")  # they count every window's memory as theirs too


def is_job(process: Process) -> bool:
    """On Windows every window is listed as compute and graphics; so is a job that renders."""
    if "graphics" not in process.kinds:
        return True
    name = (process.name or "").lower()
    large = (process.memory_bytes or 0) > limit.JOB_BYTES and name not in _COMPOSITORS
    return "compute" in process.kinds and (large or name.startswith("python"))


def holder_of(gpu: Gpu) -> str:
    """none, desktop, process or unseen."""
    used, processes = gpu.memory.used_bytes or 0, gpu.processes or ()
    desktop_bytes = max(min((gpu.memory.total_bytes or 0) * limit.DESKTOP_SHARE, limit.DESKTOP_BYTES), limit.HELD_BYTES)
    if processes:
        return "process" if used > desktop_bytes or any(map(is_job, processes)) else "desktop"
    if gpu.vendor != "nvidia" and limit.STILL_PCT <= (gpu.util_pct or 0) < limit.DESKTOP_PCT and used <= desktop_bytes:
        return "desktop"  # another user's, which only root may see
    # Without its own figure, the driver's reserve counts as used.
    exact = gpu.memory.reserved_bytes is not None and gpu.processes is not None
    return "unseen" if used > (limit.HELD_BYTES if exact else min(desktop_bytes, limit.UNSEEN_BYTES)) else "none"


def only_draws(gpu: Gpu) -> bool:
    return bool(gpu.processes) and all("compute" not in each.kinds and not is_job(each) for each in gpu.processes or ())


def job_rests_beside_desktop(gpu: Gpu) -> bool:
    """Whether the little that runs is the desktop's doing."""
    jobs = [process for process in gpu.processes or () if is_job(process)]
    light = (gpu.util_pct or 0) < limit.DESKTOP_PCT
    return light and 0 < len(jobs) < len(gpu.processes or ()) and all(job.util_pct == 0 for job in jobs)
