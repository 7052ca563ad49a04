"""What is read of a process on every tick. On Linux one read of /proc, at a third of psutil's cost."""

import os
import sys
import time
from typing import NamedTuple


class Vitals(NamedTuple):
    start_id: int
    """Fixed for the life of a process, whatever the wall clock does."""
    run_time_s: float
    title: bytes
    state: str | None
    cpu_s: float | None
    memory_bytes: int | None


if sys.platform == "linux":
    _TICKS, _PAGE = os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")

    def read_vitals(pid: int) -> Vitals:
        """Raises OSError, in particular FileNotFoundError or ProcessLookupError for a process that is gone."""
        file = os.open(f"/proc/{pid}/stat", os.O_RDONLY)
        try:
            title, _, rest = os.read(file, 4096).rpartition(b") ")
        finally:
            os.close(file)
        fields = rest.split(None, 22)
        if len(fields) < 22:
            raise ProcessLookupError(pid)
        try:
            cpu_s = time.clock_gettime(~pid << 3 | 2)  # clock_getcpuclockid: ticks are too coarse for a one-shot
        except OSError:
            cpu_s = (int(fields[11]) + int(fields[12])) / _TICKS
        started = int(fields[19])
        run_time_s = max(time.clock_gettime(time.CLOCK_BOOTTIME) - started / _TICKS, 0)
        return Vitals(started, run_time_s, title, fields[0].decode(), cpu_s, int(fields[21]) * _PAGE)

else:
    import psutil

    def read_vitals(pid: int) -> Vitals:
        try:
            process = psutil.Process(pid)
            started = process.create_time()
        except psutil.NoSuchProcess:
            raise ProcessLookupError(pid) from None
        except psutil.Error:
            raise PermissionError(pid) from None
        cpu_s: float | None
        try:
            cpu_s, memory = sum(process.cpu_times()[:2]), process.memory_info().rss
        except (psutil.Error, OSError):
            cpu_s = memory = None
        return Vitals(int(started * 1000), max(time.time() - started, 0), b"", None, cpu_s, memory)


def is_alive(pid: int, start_id: int | None) -> bool:
    """Whether this very process, and not a later one under its PID, still runs."""
    try:
        vitals = read_vitals(pid)
    except OSError:
        return False
    return vitals.start_id == start_id and vitals.state not in ("Z", "X")
