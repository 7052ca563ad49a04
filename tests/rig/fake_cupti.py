"""Build fake_cupti.c, and act as a CUDA job on it. Times are in microseconds."""

import ctypes
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_suffix(".c")
JOB = f"import sys; sys.path.insert(0, {str(SOURCE.parent)!r}); from fake_cupti import Job; job = Job()\n"


def build(folder):
    for name, flags in (("libcuda.so.1", ["-DDRIVER"]), ("libcupti.so.13", [])):
        link = ["-shared", "-fPIC", "-pthread", f"-Wl,-soname,{name}"]
        subprocess.run(["cc", "-O1", *flags, *link, SOURCE, "-o", folder / name, "-ldl"], check=True)
    return folder


def _numbers(*values):
    return (ctypes.c_uint64 * len(values))(*values)


class Job:
    def __init__(self):
        ctypes.CDLL("libcuda.so.1").cuInit(0)
        self.cupti = ctypes.CDLL("libcupti.so.13")

    def kernel(self, name=b"work", at=0, us=100, count=1, every=None, gpu=0, stream=7, grid=2640, step=0, block=256,
               registers=32, static=0, dynamic=0):  # fmt: skip
        times = at * 1000, us * 1000, count, (every or us) * 1000
        self.cupti.fake_kernel(name, _numbers(*times, gpu, stream, grid, step, block, registers, static, dynamic))

    def copy(self, at, us, direction, size, pageable=False):
        self.cupti.fake_copy(_numbers(at * 1000, us * 1000, direction, size, pageable))

    def call(self, name=b"cuLaunchKernel", at=0, us=5):
        """Work that this thread records next is joined to it."""
        self.cupti.fake_set_clock(ctypes.c_uint64(at * 1000))
        self.cupti.fake_call(name, ctypes.c_uint64(us * 1000))
