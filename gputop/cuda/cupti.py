"""Finds a copy of CUPTI, NVIDIA's library for tracing and profiling, that suits the driver."""

import ctypes
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from glob import escape, glob
from pathlib import Path
from typing import NamedTuple

from gputop.errors import GputopError

# The CUDA versions whose record layouts the tracer is tested against.
_OLDEST_MAJOR = 11
_NEWEST_MAJOR = 13
_TOOLKIT_FOLDERS = ("extras/CUPTI/lib64", "lib64", "lib", "targets/*/lib")
_VERSION_SUFFIX = re.compile(r"\.so\.(?P<major>\d\d)(\.\d+)?$")

TOO_NEW = "cupti_too_new"
"""The code of the error if there is a CUPTI, but the driver is too old for it."""


class Function(NamedTuple):
    """One that older copies lack. A file's name gives only the major version."""

    name: str
    since: str

    def is_in(self, path: str) -> bool:
        return self.name.encode() in Path(path).read_bytes()


def driver_major() -> int:
    """The major version of the newest CUDA that the driver supports."""
    # This doesn't go through `Driver`, since this one call needs no cuInit, which can take seconds or hang.
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        raise GputopError("no CUDA driver (libcuda.so.1): install NVIDIA's driver") from None
    major = version.value // 1000  # 12.8 is given as 12080
    if major < _OLDEST_MAJOR:
        raise GputopError(f"the driver is older than CUDA {_OLDEST_MAJOR}: upgrade it")
    return major


def find_cupti(driver_major: int, program: str, needed: Function | None = None) -> str:
    """The newest that the driver can run; among equals the job's own, so that it is not shadowed by another copy."""
    if chosen := os.environ.get("GPUTOP_CUPTI"):
        _check_chosen(chosen, driver_major, needed)
        return os.path.abspath(chosen)
    majors = _installed_majors(program)
    wanted = min(driver_major, _NEWEST_MAJOR)
    suitable = [path for path, major in majors.items() if _OLDEST_MAJOR <= major <= wanted]
    for path in sorted(suitable, key=lambda path: -majors[path]):
        if needed is None or needed.is_in(path):
            return path

    remedy = f'run `pip install ".[cupti{wanted}]"` in gputop\'s clone, or set GPUTOP_CUPTI to a libcupti.so'
    if needed and wanted < int(float(needed.since)):
        raise GputopError(f"it needs CUDA {needed.since}, and this is a CUDA {driver_major} driver: upgrade that")
    if needed and suitable:
        raise GputopError(f"{suitable[0]} is older than CUDA {needed.since}: {remedy}")
    if too_new := [path for path, major in majors.items() if major > driver_major]:
        raise GputopError(f"{too_new[0]} is too new for this CUDA {driver_major} driver: {remedy}", TOO_NEW)
    only = f" (only {next(iter(majors))})" if majors else ""
    raise GputopError(f"no CUPTI for this CUDA {driver_major} driver{only}: {remedy}")


def _check_chosen(path: str, driver_major: int, needed: Function | None) -> None:
    _require_library(path)
    if needed is None:
        return
    version = _VERSION_SUFFIX.search(path)
    if version and int(version["major"]) > driver_major:
        raise GputopError(
            f"GPUTOP_CUPTI names {path}, which is too new for this driver: choose one of CUDA {driver_major}", TOO_NEW
        )
    if not needed.is_in(path):
        raise GputopError(f"GPUTOP_CUPTI names {path}, which is older than CUDA {needed.since}: choose a newer one")


def _require_library(path: str) -> None:
    if not os.path.isfile(path):
        raise GputopError(f"GPUTOP_CUPTI names {path}, which is no file: point it at a libcupti.so")
    with open(path, "rb") as file:
        if file.read(4) != b"\x7fELF":
            raise GputopError(f"GPUTOP_CUPTI names {path}, which is no library: point it at a libcupti.so")


def _installed_majors(program: str) -> dict[str, int]:
    """The path of every CUPTI found, the job's own first, with its major version."""
    majors = {}
    for folder in _library_folders(program):
        for path in sorted(glob(f"{folder}/libcupti*.so.*")):
            version = _VERSION_SUFFIX.search(path)
            if version and os.path.isfile(path):
                majors[os.path.abspath(path)] = int(version["major"])
    return majors


def _library_folders(program: str) -> Iterator[str]:
    """Glob patterns: Python environments with NVIDIA's wheel or PyTorch, then toolkits, then the system."""
    for packages in _package_folders(program):
        yield f"{packages}/nvidia/cu*/lib"
        yield f"{packages}/torch/lib"
    yield from _folders_in_variables("LD_LIBRARY_PATH")
    toolkits = [
        *_folders_in_variables("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"),
        *_install_prefixes("nvcc"),
        "/usr/local/cuda*",
        "/opt/cuda",
    ]
    for toolkit in toolkits:
        for folder in _TOOLKIT_FOLDERS:
            yield f"{toolkit}/{folder}"
    yield f"/usr/lib/{platform.machine()}-linux-gnu"


def _package_folders(program: str) -> Iterator[str]:
    """Glob patterns for the folders of Python packages: the job's, and last gputop's own."""
    environments = _install_prefixes(program, "python3") + _folders_in_variables("VIRTUAL_ENV", "CONDA_PREFIX")
    for prefix in environments:
        yield f"{prefix}/lib/python3*/*-packages"
    yield from _folders_in_variables("PYTHONPATH")
    for folder in sys.path:
        if folder.endswith("-packages"):
            yield escape(folder)


def _install_prefixes(*programs: str) -> list[str]:
    """The folder above each program's `bin`, escaped for a glob pattern."""
    prefixes = []
    for program in programs:
        if path := shutil.which(program):
            prefixes.append(escape(str(Path(path).parent.parent)))
    return prefixes


def _folders_in_variables(*names: str) -> list[str]:
    """The absolute paths that these environment variables list, escaped for a glob pattern."""
    folders = []
    for name in names:
        for folder in os.environ.get(name, "").split(":"):
            if os.path.isabs(folder):
                folders.append(escape(folder))
    return folders
