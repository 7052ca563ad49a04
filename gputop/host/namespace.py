"""Whether a PID from the driver means the process that has it here. In a container it may be the host's PID."""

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


def has_gpu_open(pid: int) -> bool:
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
    # The sampler has the GPU open too, and in a young container its small PID is a likely collision.
    return not in_pid_namespace() or (pid != os.getpid() and has_gpu_open(pid))
