"""Template matching with NPP, a prebuilt library: a 640x33 template over a 1278x33 image, again and again.

Needs libnppist from a CUDA toolkit or NVIDIA's wheel on the library path. Usage: npp_match.py [CALLS]
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_void_p

from gputop.cuda.driver import Attribute, Driver


class Size(ctypes.Structure):
    _fields_ = (("width", c_int), ("height", c_int))


class StreamContext(ctypes.Structure):
    _fields_ = (("stream", c_void_p), ("gpu", c_int * 4), ("shared_bytes", c_size_t), ("capability", c_int * 4))


def load_npp():
    for major in (13, 12, 11):
        try:
            return ctypes.CDLL(f"libnppist.so.{major}")
        except OSError:
            continue
    return None


def main(calls):
    npp, driver = load_npp() or sys.exit("no libnppist on the library path"), Driver()
    device = driver.devices()[0]
    driver.call("cuCtxSetCurrent", c_void_p(driver.get(c_void_p, "cuDevicePrimaryCtxRetain", device.handle)))
    gpu = (0, device.sm_count, device.attribute(Attribute.MAX_THREADS_PER_SM), 1024)
    context = StreamContext(None, gpu, 49152, device.capability)

    def allocate(size):
        pointer = c_void_p(driver.get(c_void_p, "cuMemAlloc_v2", c_size_t(size)))
        driver.call("cuMemcpyHtoD_v2", pointer, bytes(i % 61 for i in range(size)), c_size_t(size))
        return pointer

    scratch_bytes = c_size_t()
    npp.nppiValidNormLevelGetBufferHostSize_32f_C1R_Ctx(Size(1278, 33), byref(scratch_bytes), context)
    image = allocate(1278 * 33 * 4), 1278 * 4, Size(1278, 33)
    template = allocate(640 * 33 * 4), 640 * 4, Size(640, 33)
    result, scratch = (allocate(639 * 4), 639 * 4), allocate(scratch_bytes.value)
    for _ in range(calls):
        if status := npp.nppiCrossCorrValid_NormLevel_32f_C1R_Ctx(*image, *template, *result, scratch, context):
            sys.exit(f"NPP failed with {status}")
    driver.call("cuCtxSynchronize")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
