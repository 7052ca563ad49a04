"""What each kernel asks for, read from a cubin or from the output of `ptxas -v`."""

import re
import struct
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from gputop.errors import GputopError
from gputop.text import storable
from gputop.units import KIB

MAX_NAME = 4096
_EM_CUDA, _ET_EXEC, _SHT_SYMTAB, _IS_KERNEL = 190, 2, 2, 0x10
# Attributes in the .nv.info sections.
_MAX_THREADS, _REQUIRED_THREADS, _REGISTERS, _BARRIERS = 0x05, 0x10, 0x2F, 0x4C


class CompiledKernel(NamedTuple):
    """`shared_bytes` is the static part. The bounds on threads are known from a cubin only."""

    symbol: str
    capability: int
    registers: int
    shared_bytes: int
    barriers: int
    max_threads: int | None = None
    required_threads: int | None = None


def read_kernels(data: bytes, source: str) -> list[CompiledKernel]:
    try:
        kernels = list(_from_cubin(data, source) if data.startswith(b"\x7fELF") else _from_ptxas(data))
    except (struct.error, LookupError, ValueError, OverflowError):
        raise GputopError(f"{source} is damaged or cut short: compile it again") from None
    if not kernels and (failure := re.search(rb"^.*\b(?:error|fatal) *:.*", data[:65536], re.MULTILINE)):
        raise GputopError(f"the compiler failed: {storable(failure[0])}")
    if not kernels:
        raise GputopError(f"no kernel in {source}: give a cubin (nvcc -cubin), or pipe `nvcc -Xptxas -v ... 2>&1`")
    return kernels


def _from_ptxas(data: bytes) -> Iterator[CompiledKernel]:
    entry = None
    for line in data.decode(errors="replace").splitlines():
        if started := re.search(r"Compiling entry function '(.+)' for 'sm_(\d{2,3})", line):
            entry = storable(started[1], MAX_NAME), int(started[2])
        elif entry and (used := re.search(r"Used (\d{1,9}) registers", line)):
            shared = re.search(r" (\d{1,9}) bytes smem", line)
            barriers = re.search(r"used (\d{1,2}) barriers", line)  # older compilers don't say
            yield CompiledKernel(
                *entry, int(used[1]), int(shared[1]) if shared else 0, int(barriers[1]) if barriers else 1
            )
            entry = None


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int


def _from_cubin(data: bytes, source: str) -> Iterator[CompiledKernel]:
    abi, kind, machine, table, flags, entry_size, count, names = struct.unpack_from("<8xB7xHH20xQI6xHHH", data)
    if machine != _EM_CUDA:
        raise GputopError(f"{source} is host code, not a cubin: take its cubins out with `cuobjdump -xelf all`")
    capability = (flags if abi < 8 else flags >> 8) & 0xFF
    # From sm_90 on, a linked cubin counts the driver's own KiB in a kernel's shared memory.
    reserved = KIB if capability >= 90 and kind == _ET_EXEC else 0
    listed = [_Section(*struct.unpack_from("<IIQ8xQQI", data, table + i * entry_size)) for i in range(count)]

    def name_at(strings: int, offset: int) -> bytes:
        start = listed[strings].offset + offset
        return data[start : data.index(0, start)]

    sections = {name_at(names, section.name): section for section in listed}

    def content(section: _Section | None) -> bytes:
        return data[section.offset : section.offset + section.size] if section else b""

    registers = dict(
        struct.unpack("<II", value)
        for key, value in _attributes(content(sections.get(b".nv.info")))
        if key == _REGISTERS
    )
    for symbols in (section for section in listed if section.kind == _SHT_SYMTAB):
        for index, (name_offset, other, home) in enumerate(struct.iter_unpack("<IxBH16x", content(symbols))):
            if not (other & _IS_KERNEL and home):
                continue
            name = name_at(symbols.link, name_offset)
            own = dict(_attributes(content(sections.get(b".nv.info." + name))))
            shared = sections.get(b".nv.shared." + name)
            bounds = (
                prod(struct.unpack("<3I", own[k])) if k in own else None for k in (_MAX_THREADS, _REQUIRED_THREADS)
            )
            yield CompiledKernel(
                storable(name, MAX_NAME),
                capability,
                registers[index],
                max(0, shared.size - reserved) if shared else 0,
                own[_BARRIERS][0] if _BARRIERS in own else listed[home].flags >> 20 & 0x1F,
                *bounds,
            )


def _attributes(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each is a format, a key and two bytes: the value itself or, in format 4, the length of the value that follows."""
    position = 0
    while position < len(data):
        form, key, length = struct.unpack_from("<BBH", data, position)
        end = position + 4 + (length if form == 4 else 0)
        yield key, data[position + (4 if form == 4 else 2) : end]
        position = end
