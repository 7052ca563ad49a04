"""Under `gputop run --why`, has many short processes ask for stretches while they create a context and load modules.

python loading_modules.py SECONDS

During each stretch they launch again what they were loading as it began, and after it CUPTI is detached.
It prints their exit statuses. One that was not traced fails, since it shows nothing.
"""

import ctypes
import faulthandler
import json
import os
import random
import signal
import sys
import threading
import time
from ctypes import byref, c_void_p

from gputop.cuda.trace.client import StretchRequest, ask_to_detach

AT_ONCE = 10
STRETCHES = 4
LATEST_S = 1.0
PTX = b".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry nothing() { ret; }\n"
driver = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, (name, status)


def launch(kernel):
    call("cuLaunchKernel", kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)


def launch_a_new_kernel():
    """The driver loads its module within the launch, as it does with those of PyTorch."""
    library, kernel = c_void_p(), c_void_p()
    call("cuLibraryLoadData", byref(library), PTX, None, None, 0, None, None, 0)
    call("cuLibraryGetKernel", byref(kernel), library, b"nothing")
    launch(kernel)
    return kernel


def trace_while_loading(request):
    answered = threading.Thread(target=request.wait_until_recording)
    answered.start()
    kernels = [launch_a_new_kernel()]
    while answered.is_alive():
        kernels.append(launch_a_new_kernel())
    assert request.wait_until_recording() is None, request.wait_until_recording()
    for kernel in kernels:
        launch(kernel)
    call("cuCtxSynchronize")
    request.finish()


def detach():
    ask_to_detach(os.getpid())
    time.sleep(0.1)
    call("cuCtxSynchronize")


def trial():
    call("cuInit", 0)
    requests, context = [], c_void_p()
    asker = threading.Timer(random.uniform(0, LATEST_S), lambda: requests.append(StretchRequest(os.getpid())))
    asker.start()
    call("cuDevicePrimaryCtxRetain", byref(context), 0)
    call("cuCtxSetCurrent", context)
    while not requests:
        launch_a_new_kernel()
    trace_while_loading(requests[0])
    for _ in range(STRETCHES - 1):
        detach()
        trace_while_loading(StretchRequest(os.getpid()))


def start_a_trial():
    if not os.fork():
        signal.alarm(20)
        trial()
        os._exit(0)


if __name__ == "__main__":
    faulthandler.enable()
    end, statuses = time.monotonic() + float(sys.argv[1]), []
    for _ in range(AT_ONCE):
        start_a_trial()
    while time.monotonic() < end:
        statuses.append(os.wait()[1])
        start_a_trial()
    print(json.dumps(statuses + [os.wait()[1] for _ in range(AT_ONCE)]))
