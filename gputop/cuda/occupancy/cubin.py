"""Reads kernels from a cubin: a 64-bit ELF file, with NVIDIA's attributes in its `.nv.info` sections."""

import struct
from collections.abc import Iterator
from itertools import islice
from math import prod
from typing import NamedTuple

from gputop.cuda.kernels import MAX_SYMBOL_LENGTH
from gputop.cuda.occupancy.compiled import CompiledKernel, LocalMemory
from gputop.cuda.occupancy.limits import MAX_KERNELS, check_kernel_count
from gputop.errors import GputopError
from gputop.text import storable
from gputop.units import KIB

# From the ELF specification, and NVIDIA's additions to it.
_EM_CUDA = (190).to_bytes(2, "little")
_MACHINE_OFFSET = 18
_ET_EXEC = 2
_SHT_SYMTAB = 2
_STO_CUDA_ENTRY = 0x10  # marks the symbol of a kernel

# The keys of attributes.
_MAX_THREADS = 0x05
_REQUIRED_THREADS = 0x10
_FRAME_SIZE = 0x11
_REGISTERS = 0x2F
_BARRIERS = 0x4C
_FORMAT_WITH_LENGTH = 4

# The fields of the three tuples below, in the file. An `x` skips what isn't needed.
_HEADER_LAYOUT = "<8xB7xH22xQI6xHHH"
_SECTION_LAYOUT = "<IIQ8xQQI"
_SYMBOL_LAYOUT = "<IxBH16x"


class _Header(NamedTuple):
    abi_version: int
    file_type: int
    section_table_offset: int
    flags: int
    section_entry_size: int
    section_count: int
    names_section: int

    @property
    def capability(self) -> int:
        """It is the lowest byte of the flags, and from version 8 of the ABI the next one."""
        if self.abi_version < 8:
            return self.flags & 0xFF
        return (self.flags >> 8) & 0xFF


class _Section(NamedTuple):
    name_offset: int
    kind: int
    flags: int
    offset: int
    size: int
    link: int
    """Of a symbol table: the number of the section that holds its names."""


class _Symbol(NamedTuple):
    name_offset: int
    flags: int
    section: int
    """The number of the section with its code, or 0 if it is defined elsewhere."""


def is_cubin(data: bytes) -> bool:
    return data.startswith(b"\x7fELF") and data.startswith(_EM_CUDA, _MACHINE_OFFSET)


def read_kernels(data: bytes, source: str) -> list[CompiledKernel]:
    try:
        header = _Header(*struct.unpack_from(_HEADER_LAYOUT, data))
        kernels = list(islice(_Cubin(data, header).kernels(), MAX_KERNELS + 1))
    except (struct.error, LookupError, ValueError, OverflowError):
        raise GputopError(f"{source} is damaged or cut short: compile it again") from None
    check_kernel_count(len(kernels), source)
    return kernels


class _Cubin:
    def __init__(self, data: bytes, header: _Header) -> None:
        self._data = data
        self._header = header
        self._sections: list[_Section] = []
        for number in range(header.section_count):
            offset = header.section_table_offset + number * header.section_entry_size
            self._sections.append(_Section(*struct.unpack_from(_SECTION_LAYOUT, data, offset)))
        self._sections_by_name = {
            self._string(header.names_section, section.name_offset): section for section in self._sections
        }

    def kernels(self) -> Iterator[CompiledKernel]:
        registers = self._figures_by_symbol_number(_REGISTERS)
        frame_sizes = self._figures_by_symbol_number(_FRAME_SIZE)
        for table in self._sections:
            if table.kind != _SHT_SYMTAB:
                continue
            for number, fields in enumerate(struct.iter_unpack(_SYMBOL_LAYOUT, self._content(table))):
                symbol = _Symbol(*fields)
                if symbol.flags & _STO_CUDA_ENTRY and symbol.section:
                    name = self._string(table.link, symbol.name_offset)
                    yield self._kernel(name, symbol, registers[number], frame_sizes.get(number))

    def _figures_by_symbol_number(self, wanted_key: int) -> dict[int, int]:
        figures = {}
        for key, value in self._attributes(b".nv.info"):
            if key == wanted_key:
                symbol_number, figure = struct.unpack("<II", value)
                figures[symbol_number] = figure
        return figures

    def _kernel(self, name: bytes, symbol: _Symbol, registers: int, frame_bytes: int | None) -> CompiledKernel:
        attributes = dict(self._attributes(b".nv.info." + name))
        return CompiledKernel(
            symbol=storable(name, MAX_SYMBOL_LENGTH),
            capability=self._header.capability,
            registers=registers,
            shared_bytes=self._shared_bytes(name),
            barriers=self._barriers(symbol, attributes),
            max_threads=_thread_count(attributes.get(_MAX_THREADS)),
            required_threads=_thread_count(attributes.get(_REQUIRED_THREADS)),
            local_memory=LocalMemory(stack_frame_bytes=frame_bytes),
        )

    def _shared_bytes(self, name: bytes) -> int:
        section = self._sections_by_name.get(b".nv.shared." + name)
        if section is None:
            return 0
        # From sm_90 on, a linked cubin counts the driver's own KiB in a kernel's shared memory.
        if self._header.capability >= 90 and self._header.file_type == _ET_EXEC:
            return max(0, section.size - KIB)
        return section.size

    def _barriers(self, symbol: _Symbol, attributes: dict[int, bytes]) -> int:
        if _BARRIERS in attributes:
            return attributes[_BARRIERS][0]  # the value's first byte
        # Without the attribute, the count is in bits 20 to 24 of the code section's flags.
        return (self._sections[symbol.section].flags >> 20) & 0x1F

    def _attributes(self, section_name: bytes) -> Iterator[tuple[int, bytes]]:
        """The keys and values in a section, if the file has it.

        Each is a format, a key and two bytes. Those are the value itself, or the length of the value that follows.
        """
        section = self._sections_by_name.get(section_name)
        if section is None:
            return
        data = self._content(section)
        position = 0
        while position < len(data):
            value_format, key, length = struct.unpack_from("<BBH", data, position)
            if value_format == _FORMAT_WITH_LENGTH:
                start = position + 4
                end = start + length
            else:
                start = position + 2
                end = start + 2
            yield key, data[start:end]
            position = end

    def _content(self, section: _Section) -> bytes:
        return self._data[section.offset : section.offset + section.size]

    def _string(self, section_number: int, offset: int) -> bytes:
        start = self._sections[section_number].offset + offset
        return self._data[start : self._data.index(b"\0", start)]


def _thread_count(attribute: bytes | None) -> int | None:
    """The attribute holds a block's x, y and z."""
    if attribute is None:
        return None
    sides: tuple[int, ...] = struct.unpack("<3I", attribute)
    return prod(sides)
