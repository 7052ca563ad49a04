"""Runs loads on one GPU, from a thread, in slices short enough to stop at any moment."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from ctypes import c_size_t, c_uint64
from functools import cached_property, partial
from itertools import cycle
from typing import NamedTuple

from gputop.cuda.driver import CudaError, Device
from gputop.cuda.load.context import Context, Stream, Unavailable
from gputop.cuda.load.patterns import TO_GPU, Chip, Load, has_tensor_cores
from gputop.units import MIB

SLICE_S = 0.02  # no kernel runs longer: far from Windows' 2 s watchdog, and a desktop still gets its frames
_MAX_LAG_S = 0.25  # time lost beyond this, as to a suspend, is not made up for
_MAX_TURNS = 500  # with more, starting the blocks would take a good part of a slice
_COPY_BYTES = 32 * MIB
_PAGE_BYTES = 2 * MIB
_FILL_THREADS, _FILL_BLOCKS_PER_SM = 256, 4  # as the working kernels are written: this much fits on every SM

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


class Generator:
    """Call `prepare`, `start` and `stop` for each load. The GPU sees nothing of it until a load needs a context."""

    def __init__(self, device: Device) -> None:
        self.device, self.chip = device, Chip.of(device)
        self._context: Context | None = None
        self._worker = ThreadPoolExecutor(1)
        self._stopping = threading.Event()
        self._running: Future[Tally] | None = None
        self._streams: list[Stream] = []
        self._lanes: list[tuple[Stream, list[_Step]]] = []
        self._load: Load | None = None
        self._held = self._copied = 0

    @property
    def context(self) -> Context:
        self._context = self._context or Context(self.device)
        self._context.enter()
        return self._context

    def prepare(self, load: Load) -> None:
        """Compile and allocate. Raises Unavailable where this GPU can't run the load."""
        self._load, self._lanes = None, []
        if load.memory_bytes > self._held:
            self.context.allocate(load.memory_bytes - self._held)
            self._held = load.memory_bytes
        if load.runs:
            while len(self._streams) < max(load.streams, len(load.copies)):
                self._streams.append(Stream(self.context))
            steps = [[self._copy_step(direction)] for direction in load.copies]
            steps = steps or [[self._kernel_step(name, load) for name in load.kernels]] * load.streams
            self._load, self._lanes = load, list(zip(self._streams, steps, strict=False))

    def start(self) -> None:
        self._stopping.clear()
        self._running = self._worker.submit(self._run, self._load) if self._load else None

    def check(self) -> None:
        """Raise what ended the load early, if anything did."""
        if self._running and self._running.done():
            self._running.result()

    def stop(self) -> Tally:
        self._stopping.set()
        running, self._running = self._running, None
        return running.result() if running else Tally()

    def close(self) -> None:
        """Stop and free everything, without blocking: Python waits for the worker at its exit."""
        self._stopping.set()
        self._worker.submit(self._free)
        self._worker.shutdown(wait=False)

    def _free(self) -> None:
        if self._context:
            with suppress(CudaError):  # a broken context goes with the process
                self._context.close()

    @cached_property
    def _tally(self) -> c_uint64:
        return c_uint64(self.context.allocate(32))

    @cached_property
    def _dram(self) -> tuple[int, int]:
        """Address and size of a buffer so much larger than the L2 cache that reads miss it."""
        size = max(256 * MIB, math.ceil(16 * self.chip.cache_bytes / _PAGE_BYTES) * _PAGE_BYTES)
        return self.context.allocate(size), size

    @cached_property
    def _copy_buffers(self) -> tuple[int, int]:
        """On the GPU and on the host, with room for each direction."""
        on_gpu = self.context.allocate(2 * _COPY_BYTES)
        return on_gpu, self.context.create("cuMemAllocHost_v2", c_size_t(2 * _COPY_BYTES)).value or 0

    def _kernel_step(self, name: str, load: Load) -> _Step:
        if name == "tensor" and not has_tensor_cores(self.chip):
            major, minor = self.chip.capability
            raise Unavailable(f"the tensor kernel needs compute capability 7.0, and this GPU has {major}.{minor}")
        blocks, threads, turns = _FILL_BLOCKS_PER_SM * self.chip.sm_count, _FILL_THREADS, 1
        if name == "spin":
            blocks, threads, turns = load.blocks, load.threads, load.turns(self.chip)
        if turns > _MAX_TURNS:
            most = _MAX_TURNS * self.chip.resident_blocks(threads) // load.streams
            raise Unavailable(f"{blocks} blocks would make too long a kernel on this GPU: ask for {most} or fewer")
        kernel = self.context.kernel(name)
        arguments = (self._tally.value, *(self._dram if name == "dram" else (0, 0)))
        return lambda stream, seconds: stream.launch(kernel, blocks, threads, round(seconds * 1e9 / turns), *arguments)

    def _copy_step(self, direction: str) -> _Step:
        offset = 0 if direction == TO_GPU else _COPY_BYTES
        gpu, host = (c_uint64(address + offset) for address in self._copy_buffers)
        call = ("cuMemcpyHtoDAsync_v2", gpu, host) if direction == TO_GPU else ("cuMemcpyDtoHAsync_v2", host, gpu)
        copy = partial(self.context.call, *call, c_size_t(_COPY_BYTES))
        probe = self._streams[0]
        copy(probe.handle)  # the first is slower
        probe.start_clock()
        copy(probe.handle)
        each_s = max(probe.finish(), 1e-4)

        def step(stream: Stream, seconds: float) -> None:
            for _ in range(math.ceil(seconds / each_s)):
                copy(stream.handle)
                self._copied += _COPY_BYTES

        return step

    def _run(self, load: Load) -> Tally:
        context, before = self.context, self._counts()
        for stream, _ in self._lanes:
            stream.start_clock()
        self._feed(load)
        seconds = max(stream.finish() for stream, _ in self._lanes)
        context.call("cuCtxSynchronize")
        work, cycles = ((new - old) % 2**64 for new, old in zip(self._counts(), before, strict=True))
        return Tally(seconds, work, cycles / _FILL_BLOCKS_PER_SM)

    def _counts(self) -> tuple[int, int]:
        counts = (c_uint64 * 2)()
        self.context.call("cuMemcpyDtoH_v2", counts, self._tally, c_size_t(16))
        return counts[0] + self._copied, counts[1]

    def _feed(self, load: Load) -> None:
        """Start each period's work on a fixed schedule, so that a late start doesn't change the duty."""
        lanes = [(stream, cycle(steps)) for stream, steps in self._lanes]
        begin = due = time.perf_counter()
        while not self._stopping.is_set():
            duty = load.duty_at(due - begin)
            slices = math.ceil(duty * load.period_s / SLICE_S)
            for _ in range(slices):
                for stream, steps in lanes:
                    next(steps)(stream, duty * load.period_s / slices)
                for stream, _ in lanes:
                    stream.end_slice()
                if self._stopping.is_set():
                    return
            due = max(due + load.period_s, time.perf_counter() - _MAX_LAG_S)
            if duty < 1:
                self._stopping.wait(due - time.perf_counter())
