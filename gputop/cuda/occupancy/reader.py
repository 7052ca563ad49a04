"""Reads kernels from what the user gives: compiled code, or a compiler's log."""

import io
from collections.abc import Callable
from typing import BinaryIO

from gputop.cuda.kernels import MAX_SYMBOL_LENGTH
from gputop.cuda.occupancy import build_log, cubin, fatbin
from gputop.cuda.occupancy.compiled import CompiledKernel, Findings
from gputop.cuda.occupancy.limits import MAX_BINARY_BYTES, MAX_LOG_BYTES, OverLimit, check_kernel_count
from gputop.cuda.occupancy.nvlink import NvlinkReports
from gputop.cuda.occupancy.ptxas import PtxasReports
from gputop.errors import GputopError
from gputop.text import storable
from gputop.units import MIB

# ELF, a fatbin, a static library, and Windows' programs and objects.
_BINARY_SIGNATURES = (b"\x7fELF", fatbin.SIGNATURE, b"!<arch>\n", b"MZ\x90\x00", b"\x64\x86", b"\0\0\xff\xff")
_ARCHIVE_SIGNATURES = (b"\x1f\x8b", b"PK\x03\x04", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")  # gzip, zip, xz and zstd
_MOST_COMPILER_ERRORS = 10


def read_within_limit(stream: BinaryIO, source: str) -> bytes:
    """It reads in pieces, since one large `read` would reserve memory for the whole limit."""
    piece = stream.read(MIB)
    limit, kind = (MAX_BINARY_BYTES, "compiled code") if is_binary(piece) else (MAX_LOG_BYTES, "a compiler's log")
    data = io.BytesIO()
    while piece:
        if data.tell() + len(piece) > limit:
            raise OverLimit(f"{source} is over the limit of {limit // MIB} MiB for {kind}")
        data.write(piece)
        piece = stream.read(MIB)
    return data.getvalue()


def is_binary(data: bytes) -> bool:
    return data.startswith(_BINARY_SIGNATURES)


def read_kernels(
    data: bytes, source: str, tell_error: Callable[[str], None] | None = None, default_capability: int | None = None
) -> list[CompiledKernel]:
    """At least one kernel. `source` names the data in messages.

    `tell_error` gets each error that leaves some kernels readable. Without it, any error is raised.
    `default_capability` is for the kernels whose target a log doesn't name.
    """
    if data.startswith(_ARCHIVE_SIGNATURES):
        raise GputopError(f"{source} is compressed: unpack it first")
    kernels, errors = _read_binary(data, source) if is_binary(data) else _read_log(data, source, default_capability)
    for error in dict.fromkeys(errors):
        if not kernels or tell_error is None:
            raise GputopError(error)
        tell_error(error)
    if not kernels:
        raise GputopError(f"no kernel in {source}: give a cubin (nvcc -cubin), or pipe `nvcc -Xptxas -v ... 2>&1`")
    return [kernel._replace(symbol=storable(kernel.symbol, MAX_SYMBOL_LENGTH)) for kernel in kernels]


def _read_binary(data: bytes, source: str) -> Findings:
    if cubin.is_cubin(data):
        return Findings(cubin.read_kernels(data, source), errors=[])
    findings = fatbin.read_kernels(data, source)
    if not findings.kernels and not findings.errors:
        raise GputopError(
            f"no kernel in {source} is compiled for a GPU: see what it holds with `cuobjdump -lelf -lptx`, "
            "and compile with -arch, such as sm_90"
        )
    return findings


def _read_log(log: bytes, source: str, default_capability: int | None) -> Findings:
    ptxas, nvlink = PtxasReports(), NvlinkReports()
    failures: list[str] = []
    for message in build_log.messages(log, source):
        if error := build_log.error_in(message.text):
            failure = f"the compiler failed: {error}"
            if len(failures) < _MOST_COMPILER_ERRORS and failure not in failures:
                failures.append(failure)
        else:
            ptxas.take(message)
            nvlink.take(message)
            check_kernel_count(max(len(ptxas), len(nvlink)), source)
    compiled = ptxas.findings()
    linked = nvlink.applied_to(compiled.kernels, default_capability)
    return Findings(linked.kernels, failures + compiled.errors + linked.errors)
