"""One CUDA context and the few things that a load needs from it. Closing it frees everything that it made."""

from __future__ import annotations

from collections import deque
from ctypes import addressof, byref, c_float, c_size_t, c_uint64, c_void_p
from importlib.resources import files

from gputop import units
from gputop.cuda.driver import CudaDevice, CudaError
from gputop.errors import GputopError

# Memory that a load leaves free: the larger of these two.
HEADROOM_BYTES = 512 * units.MIB  # enough for a desktop to open a window, or another job to make its context
HEADROOM_SHARE = 0.05

# So many slices may be queued on a stream. They bridge a hiccup of the host, and are all that an exit waits for.
_MAX_QUEUED_SLICES = 3

# From cuda.h. With blocking waits the load sleeps instead of spinning a core.
_CONTEXT_BLOCKING_SYNC = 4
_STREAM_NON_BLOCKING = 1
_EVENT_BLOCKING_SYNC = 1


class Unavailable(GputopError):
    """This GPU can't run this load, though nothing is wrong with it."""


class Context:
    """Owns the memory, kernels and streams of the loads on one GPU."""

    def __init__(self, device: CudaDevice) -> None:
        self.call = device.driver.call
        self._driver = device.driver
        self._capability = device.capability
        self._modules: dict[str, c_void_p] = {}
        self._handle = self.create("cuCtxCreate_v2", _CONTEXT_BLOCKING_SYNC, device.handle)

    def enter(self) -> None:
        """Direct this thread's calls to this context."""
        self.call("cuCtxSetCurrent", self._handle)

    def close(self) -> None:
        self.call("cuCtxDestroy_v2", self._handle)

    def create(self, function: str, *arguments: object) -> c_void_p:
        """Call a function that gives a new handle through its first argument."""
        return c_void_p(self._driver.get(c_void_p, function, *arguments))

    def spare_bytes(self) -> int:
        """Free memory less the headroom."""
        free = c_size_t()
        total = c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        headroom = max(HEADROOM_BYTES, int(HEADROOM_SHARE * total.value))
        return max(0, free.value - headroom)

    def allocate(self, size: int) -> int:
        """Gives the address on the GPU."""
        spare = self.spare_bytes()
        if size > spare:
            raise Unavailable(
                f"too little memory: the load needs {units.size(size)}, "
                f"and {units.size(spare)} is free beyond the headroom"
            )
        return self._driver.get(c_uint64, "cuMemAlloc_v2", c_size_t(size))

    def kernel(self, name: str) -> c_void_p:
        """The driver compiles a kernel's file when it is first needed."""
        file = self._file_of(name)
        if file not in self._modules:
            ptx = files("gputop.cuda.load").joinpath("ptx").joinpath(file).read_bytes()
            try:
                self._modules[file] = self.create("cuModuleLoadData", ptx)
            except CudaError as error:
                if name == "tensor" and error.name == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION":
                    raise Unavailable("the tensor kernel needs a newer driver on this GPU: CUDA 12 or later") from None
                raise
        return self.create("cuModuleGetFunction", self._modules[file], name.encode())

    def _file_of(self, kernel: str) -> str:
        if kernel != "tensor":
            return "kernels.ptx"
        if self._capability == (9, 0):  # Hopper reaches its peak only with instructions of its own
            return "tensor_sm90.ptx"
        return "tensor.ptx"


class Stream:
    """A queue of work that never runs far ahead of the GPU, and times itself on the GPU's clock."""

    def __init__(self, context: Context) -> None:
        self._call = context.call
        self.handle = context.create("cuStreamCreate", _STREAM_NON_BLOCKING)
        self._start = context.create("cuEventCreate", _EVENT_BLOCKING_SYNC)
        # These events mark the ends of the latest slices, oldest first.
        self._marks = deque(context.create("cuEventCreate", _EVENT_BLOCKING_SYNC) for _ in range(_MAX_QUEUED_SLICES))

    def launch(self, kernel: c_void_p, blocks: int, threads: int, *arguments: int) -> None:
        """Every argument of the shipped kernels has 64 bits."""
        values = [c_uint64(argument) for argument in arguments]
        pointers = (c_void_p * len(values))(*map(addressof, values))
        grid = (blocks, 1, 1)
        block = (threads, 1, 1)
        shared_bytes = 0
        self._call("cuLaunchKernel", kernel, *grid, *block, shared_bytes, self.handle, pointers, None)

    def end_slice(self) -> None:
        """Mark the work queued so far, and wait until there is room for more."""
        self._call("cuEventRecord", self._marks[0], self.handle)
        self._marks.rotate(-1)
        self._call("cuEventSynchronize", self._marks[0])

    def start_clock(self) -> None:
        self._call("cuEventRecord", self._start, self.handle)

    def finish(self) -> float:
        """Wait for all work, and give the seconds since `start_clock`."""
        milliseconds = c_float()
        end = self._marks[0]
        self._call("cuEventRecord", end, self.handle)
        self._call("cuEventSynchronize", end)
        self._call("cuEventElapsedTime", byref(milliseconds), self._start, end)
        return milliseconds.value / 1000
