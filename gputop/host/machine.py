"""The host's own name, CPU and memory. On Linux without psutil, whose import would delay a one-shot by a tenth."""

import logging
import os
import sys

from gputop.model import Host
from gputop.text import storable

logger = logging.getLogger(__name__)

OS = "windows" if sys.platform == "win32" else sys.platform

if sys.platform == "linux":

    def _head(path: str) -> list[bytes]:
        with open(path, "rb", buffering=0) as file:
            return file.read(256).split()

    def _busy_and_total_time() -> tuple[float, float]:
        ticks = list(map(int, _head("/proc/stat")[1:9]))
        return sum(ticks) - ticks[3] - ticks[4], sum(ticks)

    def _total_and_available_memory() -> tuple[int, int]:
        words = _head("/proc/meminfo")
        return int(words[words.index(b"MemTotal:") + 1]) * 1024, int(words[words.index(b"MemAvailable:") + 1]) * 1024

else:
    import psutil

    def _busy_and_total_time() -> tuple[float, float]:
        times = psutil.cpu_times()
        return times.user + times.system, times.user + times.system + times.idle

    def _total_and_available_memory() -> tuple[int, int]:
        memory = psutil.virtual_memory()
        return memory.total, memory.available


def host_name() -> str:
    if sys.platform == "win32":
        return storable(os.environ.get("COMPUTERNAME", "localhost"))
    return storable(os.uname().nodename)


class HostReader:
    def __init__(self) -> None:
        self._times: tuple[float, float] | None = None
        self.read()

    def read(self) -> Host:
        """CPU use is since the last call."""
        cpu_pct = used = total = None
        missing = {}
        try:
            before, self._times = self._times, _busy_and_total_time()
            if before and (passed := self._times[1] - before[1]) > 0:
                cpu_pct = round(min(max((self._times[0] - before[0]) / passed, 0), 1) * 100, 1)
            else:
                missing["cpu_pct"] = "warming_up"
        except Exception as error:  # sandboxes hide or mangle /proc in many ways
            logger.debug("host CPU: %r", error)
            missing["cpu_pct"] = "error"
        try:
            total, available = _total_and_available_memory()
            used = max(total - available, 0)
        except Exception as error:
            logger.debug("host memory: %r", error)
            missing |= dict.fromkeys(("memory_used_bytes", "memory_total_bytes"), "error")
        return Host(host_name(), OS, "ok", cpu_pct, used, total, missing)
