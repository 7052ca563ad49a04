"""Checks that a PID from the driver means the process that has it here. In a container it may be the host's PID."""

import os
from functools import cache

from gputop.host.process_stat import open_files

_FIRST_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_GPU_DEVICES = ("/dev/nvidia", "/dev/dri/", "/dev/kfd", "/dev/dxg")


@cache
def in_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _FIRST_NAMESPACE
    except OSError:
        return False


def _has_gpu_open(pid: int) -> bool:
    return any(name.startswith(_GPU_DEVICES) for _number, name in open_files(pid))


def doubt_about(pid: int) -> str | None:
    """A value for `unidentified`. In a PID namespace, only a process that has a GPU open is the one that is meant."""
    if not in_pid_namespace():
        return None
    try:
        # The sampler has the GPU open too, and in a young container its small PID is a likely collision.
        return None if pid != os.getpid() and _has_gpu_open(pid) else "other_namespace"
    except PermissionError:
        return "denied"
    except OSError:
        return "other_namespace"
