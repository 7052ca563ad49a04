"""Reads kernels from what the user gives: a cubin, or the output of `ptxas -v`."""

from gputop.cuda.occupancy import cubin, ptxas
from gputop.cuda.occupancy.compiled import CompiledKernel
from gputop.errors import GputopError
from gputop.units import MIB

MAX_INPUT_BYTES = 256 * MIB


def read_kernels(data: bytes, source: str) -> list[CompiledKernel]:
    """At least one kernel. `source` names the data in messages."""
    if len(data) > MAX_INPUT_BYTES:
        raise GputopError(
            f"{source} is over {MAX_INPUT_BYTES // MIB} MiB, too large for a cubin or a compiler's output"
        )
    kernels = cubin.read_kernels(data, source) if cubin.is_elf(data) else ptxas.read_kernels(data)
    if kernels:
        return kernels
    if error := ptxas.first_error(data):
        raise GputopError(f"the compiler failed: {error}")
    raise GputopError(f"no kernel in {source}: give a cubin (nvcc -cubin), or pipe `nvcc -Xptxas -v ... 2>&1`")
