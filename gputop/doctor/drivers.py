"""Checks of the GPU drivers and of NVIDIA's Python binding.

Whether a missing piece is a problem is left to the sampler's start: a machine without NVIDIA GPUs needs none of them.
"""

import sys
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from gputop import units
from gputop.doctor.lookup import file_text, installed
from gputop.doctor.report import Diagnosis
from gputop.ipc.child import LinePipe, python_command
from gputop.model import Snapshot

SLOW_START_S = 5.0
_LOADING_S = 15.0
_OTHER_BINDINGS = ("pynvml", "nvidia-ml-py3")


def findings() -> Iterator[Diagnosis]:
    yield _packages()
    yield from _loaded_files()
    if sys.platform == "linux":
        yield from _kernel_drivers()


def start_up_findings(first: Snapshot, took_s: float) -> Iterator[Diagnosis]:
    for error in first.errors:
        if error.gpu is not None:
            continue
        remedy = ""  # a driver's own failure has its remedy in its message
        if error.code.startswith("sampler_"):
            remedy = "Reinstall or update the driver. If it recurs, send this report."
        yield Diagnosis("Failed", error.message, remedy, is_problem=True)
    if took_s > SLOW_START_S and not first.errors:
        remedy = "On Linux, turn persistence mode on: `sudo nvidia-smi -pm 1`."
        yield Diagnosis("Slow", f"the first reading took {units.duration(took_s)}", remedy)


def _packages() -> Diagnosis:
    others = installed(*_OTHER_BINDINGS)
    text = ", ".join(installed("nvidia-ml-py") + others) or "none"
    if not others:
        return Diagnosis("Package", text)
    remedy = "If readings are missing, uninstall all but nvidia-ml-py, then reinstall that: they share one module."
    return Diagnosis("Package", text, remedy)


def _loaded_files() -> Iterator[Diagnosis]:
    """Another process loads the binding and the library, since either may hang or crash."""
    messages: SimpleQueue[bytes | int] = SimpleQueue()
    pipe = LinePipe(python_command("gputop.backends.nvml.origin"), messages.put, messages.put)
    try:
        while isinstance(message := messages.get(timeout=_LOADING_S), bytes):
            label, _, text = message.decode(errors="replace").partition("\t")
            if label in ("Binding", "Library"):  # the rest is what they print themselves
                yield Diagnosis(label, text)
        if message:
            yield Diagnosis(
                "Loading", f"crashed with status {message}", "Reinstall the NVIDIA driver.", is_problem=True
            )
    except Empty:
        text = f"did not end within {_LOADING_S:.0f} s"
        yield Diagnosis("Loading", text, "Reboot, or reinstall the driver.", is_problem=True)
    finally:
        pipe.kill()


def _kernel_drivers() -> Iterator[Diagnosis]:
    from gputop.backends import drm

    version = file_text(f"{drm.sysfs_root()}/module/nvidia/version")
    yield Diagnosis("Kernel module", f"nvidia {version}" if version else "no nvidia module is seen")
    for card in drm.cards():
        remedy = "nouveau offers no readings: install NVIDIA's driver." if card.driver == "nouveau" else ""
        yield Diagnosis("Card", f"{card.address} [{card.pci_id}], driven by {card.driver or 'nothing'}", remedy)
