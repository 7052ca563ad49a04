"""The graphics kernel's list of adapters (D3DKMT): what ties a counter's LUID to a name and a PCI address."""

import ctypes
import logging
import struct
from ctypes import addressof, byref, c_uint32, c_void_p, create_string_buffer
from functools import cache
from typing import Any, NamedTuple

from gputop.backends.windows import system_library
from gputop.text import storable

logger = logging.getLogger(__name__)

# By KMTQUERYADAPTERINFOTYPE, the fields of its answer that matter here.
_SEGMENTS = (3, struct.Struct("=QQ8x"))
_ADDRESS = (6, struct.Struct("=III"))
_REGISTRY = (8, struct.Struct("=520s1560x"))
_TYPE = (15, struct.Struct("=I"))
_IDS = (31, struct.Struct("=4xII16x"))
_PERFORMANCE = (62, struct.Struct("=56xI4x"))
_DESCRIPTION = (65, struct.Struct("=8192s"))
_LISTED = struct.Struct("=IQ8x")  # D3DKMT_ADAPTERINFO: a 32-bit handle, then the LUID, low half first
_RENDERS, _SOFTWARE, _INTEGRATED, _INDIRECT, _COMPUTES = 1, 1 << 2, 1 << 5, 1 << 6, 1 << 11
_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x4D4F4351: "qualcomm", 0x1414: "microsoft"}


class _Enumeration(ctypes.Structure):
    _fields_ = (("count", c_uint32), ("adapters", c_void_p))


class _Question(ctypes.Structure):
    _fields_ = (("handle", c_uint32), ("kind", c_uint32), ("data", c_void_p), ("size", c_uint32))


class Adapter(NamedTuple):
    luid: int
    """Changes with every restart of the driver."""
    name: str | None
    vendor: str
    address: str | None
    """Bus, device and function, as `3b:00.0`. Windows leaves out the domain."""
    dedicated_bytes: int | None
    integrated: bool


@cache
def _gdi() -> ctypes.CDLL:
    return system_library("gdi32.dll")


def _call(function: str, argument: object) -> bool:
    try:
        status = getattr(_gdi(), function)(argument)
    except (OSError, AttributeError) as error:
        logger.debug("%s: %r", function, error)
        return False
    if status:
        logger.debug("%s: NTSTATUS %#x", function, status & 0xFFFFFFFF)
    return not status


def _ask(handle: int, question: tuple[int, struct.Struct]) -> tuple[Any, ...]:
    """Empty where there is no answer."""
    kind, layout = question
    data = create_string_buffer(layout.size)
    answered = _call("D3DKMTQueryAdapterInfo", byref(_Question(handle, kind, addressof(data), layout.size)))
    return layout.unpack(data.raw) if answered else ()


def _close(handle: int) -> None:
    _call("D3DKMTCloseAdapter", byref(c_uint32(handle)))


def list_adapters() -> list[Adapter]:
    """The real GPUs, in the order of their addresses."""
    listing = _Enumeration()
    if not _call("D3DKMTEnumAdapters2", byref(listing)):  # this gives the most there can be
        return []
    room = create_string_buffer(listing.count * _LISTED.size)
    listing.adapters = addressof(room)
    if not _call("D3DKMTEnumAdapters2", byref(listing)):
        return []
    found = []
    for handle, luid in _LISTED.iter_unpack(room.raw[: listing.count * _LISTED.size]):
        found.append(_describe(handle, luid))
        _close(handle)
    return sorted(filter(None, found), key=lambda adapter: adapter.address or "~")


def _describe(handle: int, luid: int) -> Adapter | None:
    (flags,) = _ask(handle, _TYPE) or (_RENDERS,)
    # A remote desktop's or a dock's indirect display repeats the GPU that draws for it. A server's management chip
    # only displays.
    if flags & (_SOFTWARE | _INDIRECT) or not flags & (_RENDERS | _COMPUTES):
        return None
    name = _text(_ask(handle, _REGISTRY)) or _text(_ask(handle, _DESCRIPTION))
    ids, place, sizes = _ask(handle, _IDS), _ask(handle, _ADDRESS), _ask(handle, _SEGMENTS)
    named = (vendor for vendor in _VENDORS.values() if (name or "").lower().startswith(vendor))
    vendor = _VENDORS.get(ids[0], "other") if ids else next(named, "other")
    if vendor == "microsoft":  # its Basic Render Driver
        return None
    address = "{:02x}:{:02x}.{:x}".format(*place) if place and max(place) < 256 else None
    return Adapter(luid, name, vendor, address, sum(sizes) if sizes else None, bool(flags & _INTEGRATED))


def _text(answer: tuple[bytes, ...]) -> str | None:
    return storable(b"".join(answer).decode("utf-16-le", "replace").partition("\0")[0].strip()) or None


def celsius(luid: int) -> float | str:
    """The temperature that Task Manager shows, or the reason why there is none."""
    opening = create_string_buffer(struct.pack("=QI", luid, 0), 12)
    if not _call("D3DKMTOpenAdapterFromLuid", opening):
        return "unsupported"
    (handle,) = struct.unpack("=8xI", opening.raw)
    (tenths,) = _ask(handle, _PERFORMANCE) or (0,)
    _close(handle)
    return tenths / 10 if tenths else "unsupported"
