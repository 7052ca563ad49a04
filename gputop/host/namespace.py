"""Checks that a PID from the driver means the process that has it here. In a container it may be the host's PID."""

import os
from functools import cache

_FIRST_NAMESPACE = "pid:[4026531836]"  # a constant of the kernel
_GPU_DEVICES = ("/dev/nvidia", "/dev/dri/", "/dev/kfd", "/dev/dxg")


@cache
def in_pid_namespace() -> bool:
    try:
        return os.readlink("/proc/self/ns/pid") != _FIRST_NAMESPACE
    except OSError:
        return False


def _has_gpu_open(pid: int) -> bool:
    try:
        files = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return False
    for file in files:
        try:
            if os.readlink(f"/proc/{pid}/fd/{file}").startswith(_GPU_DEVICES):
                return True
        except OSError:
            continue
    return False


def is_ours(pid: int) -> bool:
    """Inside a PID namespace, only a process that has a GPU open counts as the one that the driver means."""
    if not in_pid_namespace():
        return True
    if pid == os.getpid():
        return False  # the sampler has the GPU open too, and in a young container its small PID is a likely collision
    return _has_gpu_open(pid)
