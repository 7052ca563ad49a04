"""Starting NVML, and the one guarded way to call it."""

import logging
import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from gputop.backends.nvml import head_start
from gputop.errors import SYSTEM_LOG, GputopError
from gputop.text import storable

logger = logging.getLogger(__name__)

nv: Any
try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the deprecated `pynvml` distribution warns on import
        import pynvml

    nv, _import_failure = pynvml, None
except Exception as error:  # several packages install this module, and removing one takes the others' too
    nv, _import_failure = None, error
T = TypeVar("T")

NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND, INSUFFICIENT_SIZE, TIMEOUT, FUNCTION_NOT_FOUND = 3, 4, 6, 7, 10, 13
_REASONS = {NOT_SUPPORTED: "unsupported", FUNCTION_NOT_FOUND: "unsupported", 25: "unsupported", 26: "unsupported",
            NO_PERMISSION: "denied", 17: "denied", TIMEOUT: "timeout"}  # fmt: skip
FOREVER = math.inf
RETRY_REFUSED_S = 30.0  # what has never worked stays so, unless MIG mode or permissions change

_START_FAILURES = {
    12: ("library_missing", "NVIDIA's driver library (NVML) was not found. Install the NVIDIA driver; "
         "in a container, start it with GPUs (docker run --gpus all)."),
    9: ("driver_not_loaded", "The NVIDIA driver is installed but not loaded. "
        "Run `sudo modprobe nvidia` or reboot; `dmesg` says why if that fails."),
    18: ("version_mismatch", "The loaded NVIDIA driver and its library differ in version, as after an upgrade. "
         "Reboot, or reload the kernel module."),
    4: ("no_permission", "No permission to open the NVIDIA devices. "
        "Join the group that owns /dev/nvidia*, often `video`."),
    17: ("no_permission", "The operating system blocks access to the GPUs. "
         "In a container or batch job, ask for a GPU."),
    999: ("driver_error", "The NVIDIA driver failed to start with an unknown error. "
          "A container that has lost its devices does this: restart it. Otherwise see `dmesg`."),
}  # fmt: skip


def binding() -> Any:
    """The module that holds the loaded library: some packages provide `pynvml` as a front for another."""
    return sys.modules[nv.nvmlInit.__module__]


def start() -> None:
    try:
        if _import_failure:
            raise _import_failure
        if (outcome := head_start.outcome()) is None:
            nv.nvmlInit()
        elif outcome[1]:
            raise nv.NVMLError(outcome[1])
        else:
            binding().nvmlLib = outcome[0]
    except Exception as error:
        raise start_failure(error) from None


def start_failure(error: Exception) -> GputopError:
    if not hasattr(error, "value"):
        remedy = "Run `pip uninstall pynvml nvidia-ml-py3`, then `pip install --force-reinstall nvidia-ml-py`."
        return GputopError(f"The `pynvml` module failed ({storable(str(error))}). {remedy}", "binding_error")
    other = (
        "driver_error",
        f"The NVIDIA driver failed to start: {describe(error)}. See {SYSTEM_LOG} and `nvidia-smi`.",
    )
    code, message = _START_FAILURES.get(error.value, other)
    return GputopError(message, code)


def describe(error: Exception) -> str:
    """Without str(), which may call into a driver that has just failed."""
    code = getattr(error, "value", None)
    names = (name for name, value in vars(nv).items() if name.startswith("NVML_ERROR_") and value == code)
    return next(names, f"NVML error {code}") if code else f"{type(error).__name__}: {error}"


def raw(name: str, *arguments: object, allow: tuple[int, ...] = ()) -> int:
    """Call the library itself, where the binding would ask twice (once for the size) or lacks a version."""
    function = getattr(binding().nvmlLib, name, None)
    code: int = function(*arguments) if function else FUNCTION_NOT_FOUND
    if code and code not in allow:
        raise nv.NVMLError(code)
    return code


def reason_for(code: int | None) -> str:
    return _REASONS.get(code or 0, "error")


class Asker:
    """Makes one GPU's calls. An answer is the value, or as a string the reason why there is none."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.answered = False
        self.failure: Exception | None = None
        self._kept: dict[str, tuple[float, Any]] = {}
        self._worked: set[str] = set()

    def __call__(self, key: str, call: Callable[[], T], keep_s: float = 0.0) -> T | str:
        """`keep_s` is how long an answer may be used again."""
        now = time.monotonic()
        if (kept := self._kept.get(key)) and now < kept[0]:
            return kept[1]  # type: ignore[no-any-return]
        answer: T | str
        try:
            answer = call()
            self.answered = True
            self._worked.add(key)
        except Exception as error:
            logger.debug("%s %s: %s", self.label, key, describe(error))
            # An AttributeError is a binding too old to have the function.
            answer = "unsupported" if isinstance(error, AttributeError) else reason_for(getattr(error, "value", None))
            if answer != "unsupported":
                self.failure = error
            refused = answer in ("unsupported", "denied") and key not in self._worked
            keep_s = RETRY_REFUSED_S if refused else min(keep_s, 5.0)
        if keep_s:
            self._kept[key] = (now + keep_s, answer)
        return answer

    def first(self, key: str, *calls: Callable[[], T]) -> T | str:
        """The first answer from several versions of one call. A real failure outranks `unsupported`."""
        reason = "unsupported"
        for number, call in enumerate(calls):
            answer = self(f"{key} {number}", call)
            if not isinstance(answer, str):
                return answer
            reason = answer if reason == "unsupported" else reason
        return reason

    def forget(self) -> None:
        self._kept.clear()


def read_fields(handle: object, *fields: int | tuple[int, int]) -> list[float]:
    values = []
    for field in nv.nvmlDeviceGetFieldValues(handle, fields):
        if field.nvmlReturn:
            raise nv.NVMLError(field.nvmlReturn)
        values.append(getattr(field.value, ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal")[field.valueType]))
    return values
