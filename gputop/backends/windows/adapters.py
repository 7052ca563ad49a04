"""Asks the graphics kernel (D3DKMT) and DXCore for each adapter's LUID, name, PCI address and memory."""

import ctypes
import logging
import struct
import sys
import uuid
from contextlib import ExitStack
from ctypes import (
    POINTER,
    addressof,
    byref,
    c_bool,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    cast,
    create_string_buffer,
    sizeof,
)
from functools import cache
from typing import Any, NamedTuple

from gputop.backends.windows import system_library
from gputop.model import Unknown
from gputop.text import storable
from gputop.units import GIB, MIB

if sys.platform == "win32":
    from ctypes import WINFUNCTYPE as METHOD_TYPE
else:
    from ctypes import CFUNCTYPE as METHOD_TYPE

logger = logging.getLogger(__name__)

_ADAPTER_INFO = struct.Struct("=IQ8x")  # D3DKMT_ADAPTERINFO: a 32-bit handle, then the LUID, low half first
_OPEN_FROM_LUID = struct.Struct("=QI")  # D3DKMT_OPENADAPTERFROMLUID: the LUID goes in, and the handle comes out

# The bits of D3DKMT_ADAPTERTYPE.
_RENDERS = 1 << 0
_SOFTWARE = 1 << 2
_HYBRID_DISCRETE = 1 << 4
_HYBRID_INTEGRATED = 1 << 5
_INDIRECT = 1 << 6
_COMPUTES = 1 << 11

_VENDORS = {0x10DE: "nvidia", 0x1002: "amd", 0x8086: "intel", 0x4D4F4351: "qualcomm", 0x1414: "microsoft"}

# Integrated GPUs claim some video memory too. These amounts are less than any card has whose driver gives counters.
_INTEL_INTEGRATED_BYTES = 2 * GIB
_AMD_INTEGRATED_BYTES = 512 * MIB


_FACTORY_INTERFACE = uuid.UUID("78ee5945-c36e-4b13-a669-005dd11c0f06").bytes_le
_ADAPTER_INTERFACE = uuid.UUID("f0db4c7f-fe5a-42a2-bd62-f2a6cf6fc83e").bytes_le
_IS_INTEGRATED = 12  # a DXCoreAdapterProperty

# The places of methods in their interfaces' tables.
_RELEASE = 2
_GET_ADAPTER_BY_LUID = 4
_GET_PROPERTY = 6


class _Query(NamedTuple):
    kind: int
    """Its KMTQUERYADAPTERINFOTYPE."""
    answer: struct.Struct
    """Unpacks only the fields that matter here."""


_SEGMENT_SIZES = _Query(3, struct.Struct("=QQQ"))  # dedicated video, dedicated system and shared system memory
_ADDRESS = _Query(6, struct.Struct("=III"))  # bus, device, function
_REGISTRY_NAME = _Query(8, struct.Struct("=520s1560x"))
_TYPE_FLAGS = _Query(15, struct.Struct("=I"))
_VENDOR_ID = _Query(31, struct.Struct("=4xI20x"))
_TEMPERATURE = _Query(62, struct.Struct("=56xI4x"))  # in tenths of a degree
_DESCRIPTION = _Query(65, struct.Struct("=8192s"))


class _EnumAdapters(ctypes.Structure):
    _fields_ = (("count", c_uint32), ("adapters", c_void_p))


class _QueryAdapterInfo(ctypes.Structure):
    _fields_ = (("handle", c_uint32), ("kind", c_uint32), ("data", c_void_p), ("size", c_uint32))


class Adapter(NamedTuple):
    luid: int
    """Changes with every restart of the driver."""
    name: str | None
    vendor: str
    address: str | None
    """Bus, device and function, as `3b:00.0`. Windows leaves out the domain."""
    dedicated_bytes: int | None
    shareable_bytes: int | None
    """The most system RAM that it may use besides."""
    integrated: bool


def list_adapters() -> list[Adapter]:
    """The real GPUs, in the order of their addresses. Those without one come last."""
    request = _EnumAdapters()
    if not _call("D3DKMTEnumAdapters2", byref(request)):  # without a buffer, it gives the most there can be
        return []
    buffer = create_string_buffer(request.count * _ADAPTER_INFO.size)
    request.adapters = addressof(buffer)
    if not _call("D3DKMTEnumAdapters2", byref(request)):
        return []
    adapters = []
    for handle, luid in _ADAPTER_INFO.iter_unpack(buffer.raw[: request.count * _ADAPTER_INFO.size]):
        if adapter := _describe(handle, luid):
            adapters.append(adapter)
        _close(handle)
    return sorted(adapters, key=lambda adapter: (adapter.address is None, adapter.address))


def celsius(luid: int) -> float | Unknown:
    """The temperature that Task Manager shows."""
    request = create_string_buffer(_OPEN_FROM_LUID.pack(luid, 0), _OPEN_FROM_LUID.size)
    if not _call("D3DKMTOpenAdapterFromLuid", request):
        return Unknown.UNSUPPORTED
    _luid, handle = _OPEN_FROM_LUID.unpack(request.raw)
    tenths: int = _query_one(handle, _TEMPERATURE, default=0)
    _close(handle)
    return tenths / 10 if tenths else Unknown.UNSUPPORTED


def _describe(handle: int, luid: int) -> Adapter | None:
    """None for what is no real GPU."""
    flags = _query_one(handle, _TYPE_FLAGS, default=_RENDERS)
    if flags & (_SOFTWARE | _INDIRECT):  # a remote desktop's or a dock's display repeats the GPU that draws for it
        return None
    if not flags & (_RENDERS | _COMPUTES):  # a server's management chip only displays
        return None
    name = _query_text(handle, _REGISTRY_NAME) or _query_text(handle, _DESCRIPTION)
    vendor = _vendor_of(handle, name)
    address = _address_of(handle)
    video_bytes, system_bytes, shareable_bytes = _query(handle, _SEGMENT_SIZES) or (None, None, None)
    if vendor == "microsoft":  # its Basic Render Driver
        return None
    return Adapter(
        luid,
        name,
        vendor=vendor,
        address=address,
        dedicated_bytes=None if video_bytes is None else video_bytes + system_bytes,
        shareable_bytes=shareable_bytes,
        integrated=_is_integrated(luid, flags, vendor, video_bytes),
    )


def _is_integrated(luid: int, flags: int, vendor: str, video_bytes: int | None) -> bool:
    """No one sign is always there, so the surest come first."""
    if flags & _HYBRID_INTEGRATED or video_bytes == 0 or vendor == "qualcomm":
        return True
    if flags & _HYBRID_DISCRETE or vendor == "nvidia":
        return False
    if vendor == "intel" and video_bytes is not None and video_bytes <= _INTEL_INTEGRATED_BYTES:
        return True
    answer = _dxcore_says_integrated(luid)
    if answer is not None:
        return answer
    return vendor == "amd" and video_bytes is not None and video_bytes <= _AMD_INTEGRATED_BYTES


def _vendor_of(handle: int, name: str | None) -> str:
    if answer := _query(handle, _VENDOR_ID):
        (vendor_id,) = answer
        return _VENDORS.get(vendor_id, "other")
    for vendor in _VENDORS.values():
        if name and name.lower().startswith(vendor):
            return vendor
    return "other"


def _address_of(handle: int) -> str | None:
    answer = _query(handle, _ADDRESS)
    if not answer or max(answer) > 0xFF:  # an adapter that isn't on a PCI bus has no such numbers
        return None
    bus, device, function = answer
    return f"{bus:02x}:{device:02x}.{function:x}"


def _query_text(handle: int, query: _Query) -> str | None:
    data = _query_one(handle, query, default=b"")
    text, _, _padding = data.decode("utf-16-le", "replace").partition("\0")
    return storable(text.strip()) or None


def _query_one(handle: int, query: _Query, default: Any) -> Any:
    """For a query whose answer is a single value."""
    answer = _query(handle, query)
    return answer[0] if answer else default


def _query(handle: int, query: _Query) -> tuple[Any, ...] | None:
    data = create_string_buffer(query.answer.size)
    request = _QueryAdapterInfo(handle, query.kind, data=addressof(data), size=query.answer.size)
    if not _call("D3DKMTQueryAdapterInfo", byref(request)):
        return None
    return query.answer.unpack(data.raw)


def _close(handle: int) -> None:
    _call("D3DKMTCloseAdapter", byref(c_uint32(handle)))


def _call(function: str, argument: object) -> bool:
    """Whether it succeeded."""
    try:
        status = getattr(_gdi(), function)(argument)
    except (OSError, AttributeError) as error:
        logger.debug("%s: %r", function, error)
        return False
    if status:
        logger.debug("%s: NTSTATUS %#x", function, status & 0xFFFFFFFF)
    return not status


@cache
def _gdi() -> ctypes.CDLL:
    return system_library("gdi32.dll")


def _dxcore_says_integrated(luid: int) -> bool | None:
    """The graphics kernel flags only those that can pair with a card. None before Windows 10 version 2004."""
    try:
        return _ask_dxcore(luid)
    except (OSError, AttributeError) as error:
        logger.debug("DXCore: %r", error)
        return None


def _ask_dxcore(luid: int) -> bool:
    factory = c_void_p()
    adapter = c_void_p()
    answer = c_bool()
    with ExitStack() as references:
        _check_hresult(system_library("dxcore.dll").DXCoreCreateAdapterFactory(_FACTORY_INTERFACE, byref(factory)))
        references.callback(_call_method, factory, _RELEASE)
        _check_hresult(
            _call_method(factory, _GET_ADAPTER_BY_LUID, byref(c_uint64(luid)), _ADAPTER_INTERFACE, byref(adapter))
        )
        references.callback(_call_method, adapter, _RELEASE)
        _check_hresult(
            _call_method(adapter, _GET_PROPERTY, c_uint32(_IS_INTEGRATED), c_size_t(sizeof(answer)), byref(answer))
        )
    return answer.value


def _call_method(instance: c_void_p, place: int, *arguments: Any) -> int:
    """A COM object starts with a pointer to its table of methods."""
    methods = cast(instance, POINTER(POINTER(c_void_p))).contents
    types = [type(each) if isinstance(each, (c_uint32, c_size_t)) else c_void_p for each in arguments]
    method = METHOD_TYPE(c_int32, c_void_p, *types)(methods[place])
    return int(method(instance, *arguments))


def _check_hresult(result: int) -> None:
    if result < 0:
        raise OSError(f"HRESULT {result & 0xFFFFFFFF:#x}")
