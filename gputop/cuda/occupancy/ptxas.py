"""Reads kernels from the output of `ptxas -v`."""

import json
import re

from gputop.cuda.names import MAX_SYMBOL_LENGTH
from gputop.cuda.occupancy.compiled import CompiledKernel
from gputop.text import storable

_ENTRY = re.compile(r"Compiling entry function '(?P<symbol>.+)' for 'sm_(?P<capability>\d{2,3})")
_REGISTERS = re.compile(r"Used (\d{1,9}) registers")
_SHARED_BYTES = re.compile(r" (\d{1,9}) bytes smem")
_BARRIERS = re.compile(r"used (\d{1,2}) barriers")
_ERROR = re.compile(r"\b(?:error|fatal) *:", re.ASCII)
_ERROR_SEARCH_LENGTH = 65536  # a compiler that fails says so early


def read_kernels(log: bytes) -> list[CompiledKernel]:
    """One line names a kernel, and a later one says what it uses."""
    kernels = []
    entry = None
    for line in _decode(log).splitlines():
        if new_entry := _ENTRY.search(line):
            entry = new_entry
        elif entry and _REGISTERS.search(line):
            kernels.append(_kernel(entry, line))
            entry = None
    return kernels


def first_error(log: bytes) -> str | None:
    """The first line in which the compiler reports an error."""
    for line in _decode(log)[:_ERROR_SEARCH_LENGTH].splitlines():
        if _ERROR.search(line):
            return storable(line)
    return None


def _decode(log: bytes) -> str:
    # PowerShell's `>` writes UTF-16, and some editors add a byte order mark.
    return log.decode(json.detect_encoding(log), errors="replace")


def _kernel(entry: re.Match[str], usage_line: str) -> CompiledKernel:
    return CompiledKernel(
        symbol=storable(entry["symbol"], MAX_SYMBOL_LENGTH),
        capability=int(entry["capability"]),
        registers=_number(_REGISTERS, usage_line),
        shared_bytes=_number(_SHARED_BYTES, usage_line),
        barriers=_number(_BARRIERS, usage_line, default=1),  # older compilers don't say
    )


def _number(pattern: re.Pattern[str], line: str, default: int = 0) -> int:
    match = pattern.search(line)
    return int(match.group(1)) if match else default
