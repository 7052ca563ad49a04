"""Prints where NVIDIA's binding and library come from. It runs as its own process, since loading either may crash."""

import sys
from collections.abc import Callable

from gputop.backends.nvml import early_start


def _binding_path() -> str:
    import pynvml  # here, so that a failure is reported

    return str(pynvml.__file__)


def _library_path() -> str:
    if sys.platform == "win32":
        from gputop.backends.nvml.library import binding

        binding()._LoadNvmlLibrary()  # without starting the driver
        return str(binding().nvmlLib._name)
    name = early_start.load()._name
    # That name is a link. The file that was really mapped has the version in its name.
    with open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            if "libnvidia-ml" in line:
                return line[line.index("/") :].strip()
    return name


def _print_origin(label: str, find: Callable[[], str]) -> None:
    try:
        text = find()
    except Exception as error:
        text = f"can't be loaded: {error}"
    one_line = " ".join(text.splitlines())
    sys.stdout.buffer.write(f"{label}\t{one_line}\n".encode(errors="replace"))
    sys.stdout.flush()


def main() -> None:
    _print_origin("Binding", _binding_path)
    _print_origin("Library", _library_path)
