"""Reads the CPU quota of a process's cgroup (v1 or v2). Containers and batch jobs have one, and affinity hides it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gputop.host.activity.model import Quota

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")


def quota_of(pid: int) -> Quota | None:
    """The tightest one, since a cgroup is also bound by those above it. None where there is none to be seen."""
    quotas = []
    with suppress(OSError, ValueError):
        for folder, is_v2 in _cgroups_of(pid):
            with suppress(OSError, ValueError, KeyError):
                if quota := _read_quota(folder, is_v2):
                    quotas.append(quota)
    return min(quotas, default=None)


def _cgroups_of(pid: int) -> Iterator[tuple[Path, bool]]:
    """In a container only the outermost may exist, as the container's own cgroup is mounted there."""
    for line in (PROC / str(pid) / "cgroup").read_text(errors="replace").splitlines():
        _number, controllers, name = line.split(":", 2)
        is_v2 = not controllers
        path = PurePosixPath(name.lstrip("/"))
        if (is_v2 or "cpu" in controllers.split(",")) and ".." not in path.parts:
            mount = CGROUPS if is_v2 else CGROUPS / "cpu"
            for level in (path, *path.parents):
                yield mount / level, is_v2


def _read_quota(folder: Path, is_v2: bool) -> Quota | None:
    if is_v2:
        quota_us, period_us = (folder / "cpu.max").read_text().split()
    else:
        quota_us = (folder / "cpu.cfs_quota_us").read_text().strip()
        period_us = (folder / "cpu.cfs_period_us").read_text()
    if quota_us in ("max", "-1"):
        return None
    counts = dict(line.split() for line in (folder / "cpu.stat").read_text().splitlines())
    return Quota(int(quota_us) / int(period_us), int(counts["nr_periods"]), int(counts["nr_throttled"]))
