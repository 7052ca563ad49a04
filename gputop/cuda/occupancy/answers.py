"""Everything that `gputop occupancy` works out, for one launch or for the kernels of a file."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import asdict, replace

from gputop.cuda.kernels import MAX_THREADS, readable_names
from gputop.cuda.occupancy.advice import Change, best_threads, improvements
from gputop.cuda.occupancy.architectures import ARCHS, Arch
from gputop.cuda.occupancy.calculator import Block, CannotLaunch, Ceiling, Occupancy, ceiling, occupancy
from gputop.cuda.occupancy.compiled import CompiledKernel, LocalMemory


class Answer(NamedTuple):
    arch: Arch
    block: Block
    occupancy: Occupancy
    changes: list[Change]
    grid: Ceiling | None

    def as_json(self) -> dict[str, object]:
        return {
            "arch": self.arch.name,
            **asdict(self.block),
            **asdict(self.occupancy),
            "changes": self.changes,
            "grid": self.grid,
        }


class Launch(NamedTuple):
    """What a file doesn't say about how its kernels are launched."""

    threads: int | None
    """With None, each kernel gets the block size that it requires, or else its best."""
    dynamic_shared_bytes: int
    grid_blocks: int | None


class KernelOnArch(NamedTuple):
    kernel: CompiledKernel
    arch: Arch


class AnsweredKernel(NamedTuple):
    name: str
    symbol: str
    answer: Answer
    local_memory: LocalMemory

    def as_json(self) -> dict[str, object]:
        return {"name": self.name, "symbol": self.symbol, **self.answer.as_json(), **self.local_memory._asdict()}


class RefusedKernel(NamedTuple):
    """A kernel that CUDA would not launch as asked."""

    name: str
    symbol: str
    arch: Arch
    reason: str
    local_memory: LocalMemory

    def as_json(self) -> dict[str, object]:
        return {
            "name": self.name,
            "symbol": self.symbol,
            "arch": self.arch.name,
            "error": self.reason,
            **self.local_memory._asdict(),
        }


def answer_launch(
    arch: Arch, block: Block, grid_blocks: int | None, sms: int | None, max_threads: int = MAX_THREADS
) -> Answer:
    """`max_threads` bounds the block sizes that may be suggested."""
    result = occupancy(arch, block)
    grid = None
    if grid_blocks and sms:
        grid = ceiling(result, grid_blocks, sms)
    return Answer(arch, block, result, changes=improvements(arch, block, max_threads), grid=grid)


def assign_archs(kernels: Sequence[CompiledKernel], wanted: Arch | None) -> list[KernelOnArch]:
    """Each kernel with the architecture to work it out for: the wanted one, or else its own if that is known."""
    if wanted is None:
        return [KernelOnArch(kernel, ARCHS[kernel.capability]) for kernel in kernels if kernel.capability in ARCHS]
    # Registers differ from one target to the next, so take the kernels compiled for this one where there are any.
    matching = [kernel for kernel in kernels if kernel.capability == wanted.capability]
    return [KernelOnArch(kernel, wanted) for kernel in matching or kernels]


def unknown_archs(kernels: Sequence[CompiledKernel]) -> list[str]:
    capabilities = {kernel.capability for kernel in kernels}
    return [f"sm_{capability}" for capability in sorted(capabilities - ARCHS.keys())]


def answer_kernels(
    kernels: Sequence[KernelOnArch], launch: Launch, sm_counts: dict[Arch, int]
) -> list[AnsweredKernel | RefusedKernel]:
    names = readable_names(kernel.symbol for kernel, _ in kernels)
    answer_once = cache(_answer_kernel)  # in a large build, most kernels ask for the same as some other
    results: list[AnsweredKernel | RefusedKernel] = []
    for kernel, arch in kernels:
        name = names[kernel.symbol]
        try:
            demands = kernel._replace(symbol="", local_memory=LocalMemory())
            answer = answer_once(demands, arch, launch, sm_counts.get(arch))
        except CannotLaunch as error:
            results.append(RefusedKernel(name, kernel.symbol, arch, str(error), kernel.local_memory))
        else:
            results.append(AnsweredKernel(name, kernel.symbol, answer, kernel.local_memory))
    return results


def _answer_kernel(kernel: CompiledKernel, arch: Arch, launch: Launch, sms: int | None) -> Answer:
    shared_bytes = kernel.shared_bytes + launch.dynamic_shared_bytes
    unsized = Block(threads=1, registers=kernel.registers, shared_bytes=shared_bytes, barriers=kernel.barriers)
    max_threads = min(kernel.max_threads or MAX_THREADS, MAX_THREADS)
    threads = launch.threads or kernel.required_threads or best_threads(arch, unsized, max_threads)
    if kernel.required_threads and threads != kernel.required_threads:
        raise CannotLaunch(f"it was compiled for exactly {kernel.required_threads} threads a block, not {threads}")
    if kernel.max_threads and threads > max_threads:
        raise CannotLaunch(f"its launch bounds allow {max_threads} threads a block, not {threads}")
    largest_suggestion = 0 if kernel.required_threads else max_threads  # a required size leaves none to suggest
    return answer_launch(arch, replace(unsized, threads=threads), launch.grid_blocks, sms, largest_suggestion)
