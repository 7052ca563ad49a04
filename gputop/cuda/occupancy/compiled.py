"""What a compiled kernel asks of an SM."""

from typing import NamedTuple


class CompiledKernel(NamedTuple):
    """`shared_bytes` is the static part. The bounds on threads are known from a cubin only."""

    symbol: str
    capability: int
    registers: int
    shared_bytes: int
    barriers: int
    max_threads: int | None = None
    required_threads: int | None = None
