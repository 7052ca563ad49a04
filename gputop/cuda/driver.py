"""The CUDA driver API through ctypes. It comes with the NVIDIA driver, so no toolkit is needed."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int
from dataclasses import dataclass
from enum import IntEnum
from uuid import UUID

from gputop.errors import GputopError
from gputop.text import storable

_NAME_BYTES = 256
_UUID_BYTES = 16
_REMEDIES = {
    "CUDA_ERROR_NO_DEVICE": "check CUDA_VISIBLE_DEVICES, or run `gputop doctor`",
    "CUDA_ERROR_STUB_LIBRARY": "take the toolkit's stubs folder off the library path",
    "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH": "reboot to finish the driver's upgrade",
    "CUDA_ERROR_SYSTEM_NOT_READY": "start NVIDIA's fabric manager",
    "CUDA_ERROR_JIT_COMPILER_NOT_FOUND": "install the driver's libnvidia-ptxjitcompiler",
    "CUDA_ERROR_UNSUPPORTED_PTX_VERSION": "upgrade the NVIDIA driver",
    "CUDA_ERROR_DEVICE_UNAVAILABLE": "its compute mode may allow only one process, or none",
}


class CudaError(GputopError):
    """A driver call failed. `name` is CUDA's own, such as CUDA_ERROR_OUT_OF_MEMORY."""

    def __init__(self, function: str, name: str, text: str) -> None:
        message = f"CUDA's {function} failed with {name} ({text})"
        if name in _REMEDIES:
            message += f": {_REMEDIES[name]}"
        super().__init__(message, "cuda")
        self.name = name


class Attribute(IntEnum):
    """From CUdevice_attribute in cuda.h."""

    SM_COUNT = 16
    MEMORY_CLOCK_KHZ = 36
    MEMORY_BUS_BITS = 37
    L2_BYTES = 38
    MAX_THREADS_PER_SM = 39
    CAPABILITY_MAJOR = 75
    CAPABILITY_MINOR = 76
    MAX_BLOCKS_PER_SM = 106


@dataclass(frozen=True)
class CudaDevice:
    """`ordinal` is CUDA's number, which is not NVML's; `uuid` is spelled as NVML spells it."""

    driver: Driver
    ordinal: int
    handle: int
    uuid: str
    name: str

    def attribute(self, which: int) -> int:
        return self.driver.get(c_int, "cuDeviceGetAttribute", int(which), self.handle)

    @property
    def capability(self) -> tuple[int, int]:
        """The compute capability: (8, 6) for 8.6."""
        return self.attribute(Attribute.CAPABILITY_MAJOR), self.attribute(Attribute.CAPABILITY_MINOR)

    @property
    def sm_count(self) -> int:
        return self.attribute(Attribute.SM_COUNT)


class Driver:
    """The loaded and initialized library. Nothing here makes a context, so it takes no memory on any GPU."""

    def __init__(self) -> None:
        try:
            if sys.platform == "win32":
                self._library = ctypes.WinDLL("nvcuda.dll")
            else:
                self._library = ctypes.CDLL("libcuda.so.1")
        except OSError as error:
            raise GputopError(f"no CUDA driver ({error}): install NVIDIA's driver", "no_cuda_driver") from None
        self.call("cuInit", 0)

    def call(self, function: str, *arguments: object) -> None:
        """Call a function by its exported name (`cuMemAlloc_v2`). A bare int goes as 32 bits: wrap wider ones."""
        try:
            status = getattr(self._library, function)(*arguments)
        except AttributeError:
            raise CudaError(function, "CUDA_ERROR_NOT_FOUND", "this driver is too old to have it") from None
        if status:
            name = self._error_text("cuGetErrorName", status) or f"error {status}"
            description = self._error_text("cuGetErrorString", status) or "no description"
            raise CudaError(function, name, description)

    def get(self, kind: type[ctypes._SimpleCData[int]] | type[ctypes.c_void_p], function: str, *rest: object) -> int:
        """Call a function that answers through its first argument."""
        answer = kind()
        self.call(function, byref(answer), *rest)
        return answer.value or 0

    def devices(self) -> list[CudaDevice]:
        """Those that CUDA_VISIBLE_DEVICES lets through, in CUDA's order."""
        count = self.get(c_int, "cuDeviceGetCount")
        return [self._device(ordinal) for ordinal in range(count)]

    def _device(self, ordinal: int) -> CudaDevice:
        handle = self.get(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(_NAME_BYTES)
        uuid = ctypes.create_string_buffer(_UUID_BYTES)
        self.call("cuDeviceGetName", name, len(name), handle)
        self.call("cuDeviceGetUuid", uuid, handle)  # for a MIG slice this gives its GPU, where _v2 gives the slice
        return CudaDevice(self, ordinal, handle, uuid=f"GPU-{UUID(bytes=uuid.raw)}", name=storable(name.value))

    def _error_text(self, function: str, status: int) -> str:
        text = c_char_p()
        getattr(self._library, function)(status, byref(text))
        return storable(text.value or b"")
