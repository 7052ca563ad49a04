"""Imports NVIDIA's binding as `nv`, starts NVML, names its statuses, and says what to do when a start fails."""

import sys
import warnings
from typing import Any, NamedTuple

from gputop.backends.nvml import early_start
from gputop.errors import SYSTEM_LOG, GputopError
from gputop.text import storable

nv: Any = None
_import_failure: Exception | None = None
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the deprecated `pynvml` distribution warns on import
        import pynvml

    nv = pynvml
except Exception as error:  # several packages install this module, and removing one takes the others' too
    _import_failure = error


class Status:
    """The values of nvmlReturn_t that gputop tells apart. An old or broken binding may not name them."""

    SUCCESS = 0
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    INSUFFICIENT_SIZE = 7
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    LIB_RM_VERSION_MISMATCH = 18
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    UNKNOWN = 999


class _Explanation(NamedTuple):
    code: str
    message: str


_START_FAILURES = {
    Status.LIBRARY_NOT_FOUND: _Explanation(
        "library_missing",
        "NVIDIA's driver library (NVML) was not found. Install the NVIDIA driver; "
        "in a container, start it with GPUs (docker run --gpus all).",
    ),
    Status.DRIVER_NOT_LOADED: _Explanation(
        "driver_not_loaded",
        "The NVIDIA driver is installed but not loaded. "
        "Run `sudo modprobe nvidia` or reboot; `dmesg` says why if that fails.",
    ),
    Status.LIB_RM_VERSION_MISMATCH: _Explanation(
        "version_mismatch",
        "The loaded NVIDIA driver and its library differ in version, as after an upgrade. "
        "Reboot, or reload the kernel module.",
    ),
    Status.NO_PERMISSION: _Explanation(
        "no_permission",
        "No permission to open the NVIDIA devices. Join the group that owns /dev/nvidia*, often `video`.",
    ),
    Status.OPERATING_SYSTEM: _Explanation(
        "no_permission",
        "The operating system blocks access to the GPUs. In a container or batch job, ask for a GPU.",
    ),
    Status.UNKNOWN: _Explanation(
        "driver_error",
        "The NVIDIA driver failed to start with an unknown error. "
        "A container that has lost its devices does this: restart it. Otherwise see `dmesg`.",
    ),
}


def binding() -> Any:
    """The module that holds the loaded library: some packages provide `pynvml` as a front for another."""
    return sys.modules[nv.nvmlInit.__module__]


def start() -> None:
    """Start NVML, or take over the library that `early_start` has started. Raises GputopError."""
    try:
        if _import_failure:
            raise _import_failure
        startup = early_start.wait_for_startup()
        if startup is None:
            nv.nvmlInit()
        elif startup.status == Status.SUCCESS:
            binding().nvmlLib = startup.library
        else:
            raise nv.NVMLError(startup.status)
    except Exception as error:
        raise start_failure(error) from None


def start_failure(error: Exception) -> GputopError:
    code = status_of(error)
    if code is None:
        remedy = "Run `pip uninstall pynvml nvidia-ml-py3`, then `pip install --force-reinstall nvidia-ml-py`."
        return GputopError(f"The `pynvml` module failed ({storable(str(error))}). {remedy}", "binding_error")
    if explanation := _START_FAILURES.get(code):
        return GputopError(explanation.message, explanation.code)
    message = f"The NVIDIA driver failed to start: {describe(error)}. See {SYSTEM_LOG} and `nvidia-smi`."
    return GputopError(message, "driver_error")


def status_of(error: Exception | None) -> int | None:
    """The status behind one of the binding's errors. Other exceptions have none."""
    return getattr(error, "value", None)


def describe(error: Exception) -> str:
    """An NVML error is named without str(), which may call into a driver that has just failed."""
    code = status_of(error)
    if not code:
        return f"{type(error).__name__}: {error}"
    for name, value in vars(nv).items():
        if name.startswith("NVML_ERROR_") and value == code:
            return str(name)
    return f"NVML error {code}"
