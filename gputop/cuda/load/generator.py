"""Runs loads on one GPU, from a thread, in slices short enough to stop at any moment."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from ctypes import c_size_t, c_uint64, sizeof
from functools import cached_property, partial
from itertools import cycle
from typing import NamedTuple

from gputop.cuda.driver import CudaDevice, CudaError
from gputop.cuda.load.context import Context, Stream, Unavailable
from gputop.cuda.load.patterns import TO_GPU, Chip, Load
from gputop.units import MIB

SLICE_S = 0.02  # no kernel runs longer: far from Windows' 2 s watchdog, and a desktop still gets its frames
_MAX_LAG_S = 0.25  # time lost beyond this, as to a suspend, is not made up for
_MAX_TURNS = 500  # with more, starting the blocks would take a good part of a slice

# The grid that the tensor, FP32 and DRAM kernels are written for. This much fits on every SM.
_FILL_THREADS = 256
_FILL_BLOCKS_PER_SM = 4

# The kernels add their work and their cycles to two counters on the GPU, and keep a result behind them.
_TALLY_BYTES = 32
_COUNTER_RANGE = 2**64

# The DRAM kernel's buffer is so much larger than the L2 cache that its reads miss the cache.
_DRAM_TIMES_CACHE = 16
_MIN_DRAM_BYTES = 256 * MIB
_PAGE_BYTES = 2 * MIB

_COPY_BYTES = 32 * MIB
_MIN_COPY_S = 1e-4  # bounds the number of copies in a slice, should the timed one read as almost 0

_Step = Callable[[Stream, float], None]
"""Queues about so many seconds of work."""


class Tally(NamedTuple):
    """What a load did, by its own count: `work` is FLOP or bytes, and `sm_cycles` is summed over the SMs."""

    seconds: float = 0.0
    work: int = 0
    sm_cycles: float = 0.0

    @property
    def rate(self) -> float:
        return self.work / self.seconds if self.seconds else 0.0


class _StreamWork(NamedTuple):
    """A stream, and the steps that take turns on it without end."""

    stream: Stream
    steps: Iterator[_Step]


class _Counters(NamedTuple):
    """Running totals over all loads. `block_cycles` is summed over the blocks."""

    work: int
    block_cycles: int


class _Buffer(NamedTuple):
    address: int
    size: int


class _CopyBuffers(NamedTuple):
    gpu_address: int
    host_address: int


class Generator:
    """Call `prepare`, `start` and `stop` for each load. The GPU sees nothing of it until a load needs a context."""

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self.chip = Chip.of(device)
        self._context: Context | None = None
        self._worker = ThreadPoolExecutor(1)
        self._stopping = threading.Event()
        self._running: Future[Tally] | None = None
        self._streams: list[Stream] = []
        self._feeds: list[_StreamWork] = []
        self._load: Load | None = None
        self._held_bytes = 0
        self._copied_bytes = 0

    @property
    def context(self) -> Context:
        """The context, made on first use, and current in the calling thread."""
        if self._context is None:
            self._context = Context(self.device)
        self._context.enter()
        return self._context

    def prepare(self, load: Load) -> None:
        """Compile and allocate. Raises Unavailable where this GPU can't run the load."""
        self._load = None
        self._feeds = []
        if load.memory_bytes > self._held_bytes:
            self.context.allocate(load.memory_bytes - self._held_bytes)
            self._held_bytes = load.memory_bytes
        if load.runs:
            self._feeds = self._make_feeds(load)
            self._load = load

    def start(self) -> None:
        self._stopping.clear()
        self._running = self._worker.submit(self._run, self._load) if self._load else None

    def check(self) -> None:
        """Raise what ended the load early, if anything did."""
        if self._running and self._running.done():
            self._running.result()

    def stop(self) -> Tally:
        self._stopping.set()
        running = self._running
        self._running = None
        return running.result() if running else Tally()

    def close(self) -> None:
        """Stop and free everything, without blocking: Python waits for the worker at its exit."""
        self._stopping.set()
        self._worker.submit(self._free)
        self._worker.shutdown(wait=False)

    # Preparing a load, in the caller's thread

    def _make_feeds(self, load: Load) -> list[_StreamWork]:
        while len(self._streams) < max(load.streams, len(load.copies)):
            self._streams.append(Stream(self.context))
        if load.copies:
            steps = [self._copy_step(direction) for direction in load.copies]
            return [_StreamWork(stream, cycle([step])) for stream, step in zip(self._streams, steps, strict=False)]
        steps = [self._kernel_step(name, load) for name in load.kernels]
        return [_StreamWork(stream, cycle(steps)) for stream in self._streams[: load.streams]]

    @cached_property
    def _tally_address(self) -> int:
        return self.context.allocate(_TALLY_BYTES)

    @cached_property
    def _dram_buffer(self) -> _Buffer:
        pages = math.ceil(_DRAM_TIMES_CACHE * self.chip.cache_bytes / _PAGE_BYTES)
        size = max(_MIN_DRAM_BYTES, pages * _PAGE_BYTES)
        return _Buffer(self.context.allocate(size), size)

    @cached_property
    def _copy_buffers(self) -> _CopyBuffers:
        """The first half of each is for copies to the GPU, and the second for copies from it."""
        gpu_address = self.context.allocate(2 * _COPY_BYTES)
        host_pointer = self.context.create("cuMemAllocHost_v2", c_size_t(2 * _COPY_BYTES))
        return _CopyBuffers(gpu_address, host_pointer.value or 0)

    def _kernel_step(self, name: str, load: Load) -> _Step:
        self._require_support(name, load)
        if name == "spin":
            blocks = load.blocks
            threads = load.threads
            turns = load.turns(self.chip)
        else:
            blocks = _FILL_BLOCKS_PER_SM * self.chip.sm_count
            threads = _FILL_THREADS
            turns = 1
        kernel = self.context.kernel(name)
        tally_address = self._tally_address
        data = self._dram_buffer if name == "dram" else _Buffer(address=0, size=0)

        def step(stream: Stream, seconds: float) -> None:
            turn_ns = round(seconds * 1e9 / turns)
            stream.launch(kernel, blocks, threads, turn_ns, tally_address, data.address, data.size)

        return step

    def _require_support(self, kernel: str, load: Load) -> None:
        if kernel == "tensor" and not self.chip.has_tensor_cores:
            major, minor = self.chip.capability
            raise Unavailable(f"the tensor kernel needs compute capability 7.0, and this GPU has {major}.{minor}")
        if kernel == "spin" and load.turns(self.chip) > _MAX_TURNS:
            most = _MAX_TURNS * self.chip.resident_blocks(load.threads) // load.streams
            raise Unavailable(f"{load.blocks} blocks would make too long a kernel on this GPU: ask for {most} or fewer")

    def _copy_step(self, direction: str) -> _Step:
        queue_copy = self._copy_call(direction)
        # Time one copy, to know how many fill a slice. The very first is slower, so it doesn't count.
        probe = self._streams[0]
        queue_copy(probe.handle)
        probe.start_clock()
        queue_copy(probe.handle)
        copy_s = max(probe.finish(), _MIN_COPY_S)

        def step(stream: Stream, seconds: float) -> None:
            for _ in range(math.ceil(seconds / copy_s)):
                queue_copy(stream.handle)
                self._copied_bytes += _COPY_BYTES

        return step

    def _copy_call(self, direction: str) -> Callable[[object], None]:
        """The driver's call for one copy, with every argument but the last: the stream's handle."""
        offset = 0 if direction == TO_GPU else _COPY_BYTES
        gpu = c_uint64(self._copy_buffers.gpu_address + offset)
        host = c_uint64(self._copy_buffers.host_address + offset)
        size = c_size_t(_COPY_BYTES)
        if direction == TO_GPU:
            return partial(self.context.call, "cuMemcpyHtoDAsync_v2", gpu, host, size)
        return partial(self.context.call, "cuMemcpyDtoHAsync_v2", host, gpu, size)

    # Running a load, in the worker's thread

    def _run(self, load: Load) -> Tally:
        context = self.context
        before = self._read_counters()
        for feed in self._feeds:
            feed.stream.start_clock()
        self._feed_until_stopped(load)
        seconds = max(feed.stream.finish() for feed in self._feeds)
        context.call("cuCtxSynchronize")
        after = self._read_counters()
        work = (after.work - before.work) % _COUNTER_RANGE
        block_cycles = (after.block_cycles - before.block_cycles) % _COUNTER_RANGE
        return Tally(seconds, work, sm_cycles=block_cycles / _FILL_BLOCKS_PER_SM)

    def _read_counters(self) -> _Counters:
        values = (c_uint64 * 2)()
        self.context.call("cuMemcpyDtoH_v2", values, c_uint64(self._tally_address), c_size_t(sizeof(values)))
        kernel_work, block_cycles = values
        return _Counters(kernel_work + self._copied_bytes, block_cycles)

    def _feed_until_stopped(self, load: Load) -> None:
        """Start each period's work on a fixed schedule, so that a late start doesn't change the duty."""
        started = time.perf_counter()
        due = started
        while not self._stopping.is_set():
            duty = load.duty_at(due - started)
            burst_s = duty * load.period_s
            slices = math.ceil(burst_s / SLICE_S)
            for _ in range(slices):
                self._queue_slice(burst_s / slices)
                if self._stopping.is_set():
                    return
            due = max(due + load.period_s, time.perf_counter() - _MAX_LAG_S)
            if duty < 1:
                self._stopping.wait(due - time.perf_counter())

    def _queue_slice(self, seconds: float) -> None:
        # Every stream gets its work before any is waited for, so that they run side by side.
        for feed in self._feeds:
            step = next(feed.steps)
            step(feed.stream, seconds)
        for feed in self._feeds:
            feed.stream.end_slice()

    def _free(self) -> None:
        if self._context:
            with suppress(CudaError):  # a broken context goes with the process
                self._context.close()
