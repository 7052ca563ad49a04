"""The profiler's process. It writes an empty window once it samples, then a window for each byte on stdin.

It ends when stdin closes, or after it has written a failure. The driver then frees the counters.
"""

import os
import sys
import time
from queue import Empty, SimpleQueue
from typing import BinaryIO

import msgspec

from gputop.backends.nvml.counters import protocol
from gputop.backends.nvml.counters.protocol import CounterWindow, Failure, ProfilerOptions
from gputop.cuda import cupti as installed
from gputop.cuda.driver import CudaDevice, CudaError, Driver
from gputop.cuda.profiler import metrics
from gputop.cuda.profiler.library import Cupti, CuptiError
from gputop.cuda.profiler.sampling import Sampling, trigger_for
from gputop.errors import GputopError
from gputop.ipc import parent
from gputop.sampler.config import TRIGGER_VARIABLE

_NEEDED_FUNCTION = installed.Function("cuptiPmSamplingEnable", since="12.6")
_COLLECT_EVERY_S = 2.0  # between requests that are far apart, so that the GPU's buffer never fills
_FIRST_SAMPLE_S = 5.0

_GET_PERMISSION = (
    "Run gputop as root, or with CAP_PERFMON or CAP_SYS_ADMIN, or have the nvidia module loaded with "
    "NVreg_RestrictProfilingToAdminUsers=0."
)
_BUSY = Failure(
    "profiler_busy",
    "Another profiler has the counters, such as Nsight, DCGM or another gputop. End it; for DCGM, run "
    "`dcgmi profile --pause`.",
)
_OVERFLOW = Failure(
    protocol.OVERFLOW,
    "The profiler's buffer overflowed, so it starts again with fewer counters. If this recurs, please report it.",
)
_FAILURES = {
    "HARDWARE_BUSY": _BUSY,
    "MIG_DEVICE_NOT_SUPPORTED": protocol.MIG,
    "VIRTUALIZED_DEVICE_NOT_SUPPORTED": protocol.VGPU,
    "VIRTUALIZED_DEVICE_INSUFFICIENT_PRIVILEGES": protocol.VGPU,
}
_UNKNOWN_CHIP = ("INVALID_CHIP_NAME", "INVALID_PARAMETER", "NOT_SUPPORTED")  # CUPTI's versions differ in which they say
_RULED_OUT = {
    "CMP_DEVICE_NOT_SUPPORTED": "on a mining card",
    "CONFIDENTIAL_COMPUTING_NOT_SUPPORTED": "under confidential computing",
    "SLI_DEVICE_NOT_SUPPORTED": "while SLI is on",
}


def main(options_json: str) -> None:
    output = parent.take_stdout()
    requests = parent.take_stdin()
    options = msgspec.json.decode(options_json, type=ProfilerOptions)
    try:
        _serve(_start(options), options, requests, output)
    except CuptiError as error:
        _write(output, _failure_of(error))
    except GputopError as error:
        _write(output, Failure(error.code, str(error)))
    os._exit(0)  # without CUPTI's clean-up, which could wait for a driver that has just failed


def _start(options: ProfilerOptions) -> Sampling:
    device = _find_device(options.uuid)
    cupti = _load_cupti()
    cupti.call("ProfilerInitialize")
    chip = cupti.call("DeviceGetChipName", device=device.ordinal).chip.decode()
    recipes = metrics.choose(cupti, chip, options.only_essential)
    if not recipes:
        raise GputopError(f"CUPTI offers no counters for the {chip}: upgrade it.", protocol.UNSUPPORTED)
    trigger = trigger_for(chip, options.period_s, os.environ.get(TRIGGER_VARIABLE))
    sampling = Sampling(cupti, device.ordinal, chip, recipes, trigger)
    _wait_for_a_sample(sampling, options.period_s, _FIRST_SAMPLE_S)
    sampling.end_window()  # the first sample's start is not that of its counts
    return sampling


def _find_device(uuid: str) -> CudaDevice:
    """CUDA is shown only this GPU, so that the others, and the user's own choice of GPUs, don't matter."""
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    try:
        devices = Driver().devices()
    except GputopError as error:
        if not (isinstance(error, CudaError) and error.name == "CUDA_ERROR_NO_DEVICE"):
            raise GputopError(f"The profiler needs CUDA, but there is an error: {error}.", protocol.FAILED) from None
        devices = []
    for device in devices:
        if device.uuid == uuid:
            return device
    raise GputopError("The profiler needs CUDA, which doesn't see this GPU. See `nvidia-smi`.", protocol.FAILED)


def _load_cupti() -> Cupti:
    try:
        return Cupti(installed.find_cupti(installed.driver_major(), sys.executable, _NEEDED_FUNCTION))
    except GputopError as error:
        code = "profiler_cupti_too_new" if error.code == installed.TOO_NEW else "profiler_no_cupti"
        raise GputopError(f"The profiler can't start: {error}.", code) from None
    except OSError as error:
        raise GputopError(f"CUPTI can't be loaded ({error}): install it again.", "profiler_no_cupti") from None


def _serve(sampling: Sampling, options: ProfilerOptions, requests: SimpleQueue[bytes], output: BinaryIO) -> None:
    _write(output, CounterWindow())
    while True:
        try:
            requests.get(timeout=_COLLECT_EVERY_S)
        except Empty:
            sampling.collect()
        else:
            _wait_for_a_sample(sampling, options.period_s, protocol.LONGEST_WAIT_FOR_A_SAMPLE_S)
            _write(output, sampling.end_window())


def _wait_for_a_sample(sampling: Sampling, period_s: float, longest_s: float) -> None:
    deadline = time.monotonic() + longest_s
    sampling.collect()
    while not sampling.seconds and time.monotonic() < deadline:
        time.sleep(period_s / 4)
        sampling.collect()


def _failure_of(error: CuptiError) -> Failure:
    if error.name in _FAILURES:
        return _FAILURES[error.name]
    if where := _RULED_OUT.get(error.name):
        return Failure(protocol.UNSUPPORTED, f"The driver allows no profiling {where}. Use --counters auto.")
    if error.name == "INSUFFICIENT_PRIVILEGES":
        remedy = protocol.remedy(_GET_PERMISSION)
        return Failure("profiler_denied", f"The driver lets only administrators profile. {remedy}")
    if (error.function, error.name) == ("PmSamplingDecodeData", "OUT_OF_MEMORY"):
        return _OVERFLOW
    lacks_the_chip = error.function == "ProfilerHostInitialize" and error.name in _UNKNOWN_CHIP
    if lacks_the_chip or error.name.endswith("NOT_SUPPORTED"):
        remedy = "If the GPU is newer than CUPTI, upgrade that. Otherwise use --counters auto."
        if not lacks_the_chip:
            remedy = protocol.remedy(remedy)
        return Failure(protocol.UNSUPPORTED, f"CUPTI can't sample this GPU here ({error}). {remedy}")
    remedy = "Install the CUPTI of the CUDA version that `nvidia-smi` shows, or set GPUTOP_CUPTI to it."
    return Failure(protocol.FAILED, f"The profiler stopped, as {error}. {protocol.remedy(remedy)}")


def _write(output: BinaryIO, message: CounterWindow | Failure) -> None:
    output.write(msgspec.json.encode(message) + b"\n")
    output.flush()
