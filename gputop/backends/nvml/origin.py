"""Where NVIDIA's binding and library come from. A process of its own prints it, since loading either may go wrong."""

import sys
from collections.abc import Callable

from gputop.backends.nvml import head_start


def _binding() -> str:
    import pynvml

    return str(pynvml.__file__)


def _library() -> str:
    if sys.platform == "win32":
        from gputop.backends.nvml.library import binding

        binding()._LoadNvmlLibrary()  # without starting the driver
        return str(binding().nvmlLib._name)
    name = head_start.load()._name
    with open("/proc/self/maps", errors="replace") as maps:  # the file behind the links has the version in its name
        return next((line[line.index("/") :].strip() for line in maps if "libnvidia-ml" in line), name)


def _tell(label: str, find: Callable[[], str]) -> None:
    try:
        text = find()
    except Exception as error:
        text = f"can't be loaded: {error}"
    sys.stdout.buffer.write(f"{label}\t{' '.join(text.splitlines())}\n".encode(errors="replace"))
    sys.stdout.flush()


def main() -> None:
    _tell("Binding", _binding)
    _tell("Library", _library)
