"""The host's own name, CPU and memory."""

import os
import sys

import psutil

from gputop import debug
from gputop.model import Host
from gputop.text import storable

OS = "windows" if sys.platform == "win32" else sys.platform


def host_name() -> str:
    return storable(os.environ.get("COMPUTERNAME", "localhost") if sys.platform == "win32" else os.uname().nodename)


def read_host() -> Host:
    """CPU use is since the last call."""
    try:
        memory, cpu_pct = psutil.virtual_memory(), psutil.cpu_percent()
        return Host(host_name(), OS, "ok", min(cpu_pct, 100), max(memory.total - memory.available, 0), memory.total)
    except Exception as error:  # sandboxes hide or mangle /proc in many ways
        debug.swallowed("host", error)
        unknown = ("cpu_pct", "memory_used_bytes", "memory_total_bytes")
        return Host(host_name(), OS, missing=dict.fromkeys(unknown, "error"))
