"""Everything that `gputop occupancy` works out, for one launch or for the kernels of a file."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import asdict, replace

from gputop.cuda.limits import MAX_THREADS
from gputop.cuda.names import readable_names
from gputop.cuda.occupancy.advice import Change, best_threads, improvements
from gputop.cuda.occupancy.architectures import Arch, parse_arch
from gputop.cuda.occupancy.calculator import Block, CannotLaunch, Ceiling, Occupancy, ceiling, occupancy
from gputop.cuda.occupancy.compiled import CompiledKernel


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

    def as_json(self) -> dict[str, object]:
        return {"name": self.name, "symbol": self.symbol, **self.answer.as_json()}


class RefusedKernel(NamedTuple):
    """A kernel that CUDA would not launch as asked."""

    name: str
    symbol: str
    arch: Arch
    reason: str

    def as_json(self) -> dict[str, object]:
        return {"name": self.name, "symbol": self.symbol, "arch": self.arch.name, "error": self.reason}


def answer_launch(
    arch: Arch, block: Block, grid_blocks: int | None, sms: int | None, max_threads: int = MAX_THREADS
) -> Answer:
    """`max_threads` bounds the block sizes that may be suggested."""
    result = occupancy(arch, block)
    grid = None
    if grid_blocks and sms:
        grid = ceiling(result, grid_blocks, sms)
    return Answer(arch, block, result, changes=improvements(arch, block, max_threads), grid=grid)


def assign_archs(kernels: Sequence[CompiledKernel], wanted: str | None) -> list[KernelOnArch]:
    """Each kernel with the architecture to work it out for: the wanted one, or else its own."""
    if not wanted:
        return [KernelOnArch(kernel, parse_arch(f"sm_{kernel.capability}")) for kernel in kernels]
    arch = parse_arch(wanted)
    # Registers differ from one target to the next, so take the kernels compiled for this one where there are any.
    matching = [kernel for kernel in kernels if kernel.capability == arch.capability]
    return [KernelOnArch(kernel, arch) for kernel in matching or kernels]


def answer_kernels(
    kernels: Sequence[KernelOnArch], launch: Launch, sm_counts: dict[Arch, int]
) -> list[AnsweredKernel | RefusedKernel]:
    names = readable_names(kernel.symbol for kernel, _ in kernels)
    results: list[AnsweredKernel | RefusedKernel] = []
    for kernel, arch in kernels:
        name = names[kernel.symbol]
        try:
            answer = _answer_kernel(kernel, arch, launch, sm_counts.get(arch))
        except CannotLaunch as error:
            results.append(RefusedKernel(name, kernel.symbol, arch, reason=str(error)))
        else:
            results.append(AnsweredKernel(name, kernel.symbol, answer))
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
