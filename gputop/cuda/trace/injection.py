"""Find a CUPTI that suits the driver, build the tracer, and say how a job's environment must name them."""

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from glob import escape, glob
from pathlib import Path

from gputop.errors import GputopError

SOURCE = Path(__file__).with_name("tracer.c")
_OLDEST, _NEWEST = 11, 13  # the CUDA versions whose record layouts tracer.c is tested against
_TOOLKIT_FOLDERS = ("extras/CUPTI/lib64", "lib64", "lib", "targets/*/lib")


def environment(program: str, folder: Path) -> dict[str, str]:
    """The variables that make each CUDA process of a job leave its totals in `folder`."""
    if sys.platform != "linux":
        raise GputopError("--kernels works on Linux only")
    if other := os.environ.get("CUDA_INJECTION64_PATH"):
        raise GputopError(f"another tool already traces CUDA here ({other}): unset CUDA_INJECTION64_PATH")
    cupti = find_cupti(_driver_major(), program)
    return {"CUDA_INJECTION64_PATH": str(build(folder)), "GPUTOP_TRACE_CUPTI": cupti, "GPUTOP_TRACE_DIR": str(folder)}


def _driver_major() -> int:
    # Not through `Driver`: this one call needs no cuInit, which can take seconds or hang.
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        raise GputopError("no CUDA driver (libcuda.so.1): install NVIDIA's driver") from None
    if version.value < _OLDEST * 1000:
        raise GputopError(f"the driver is older than CUDA {_OLDEST}: upgrade it")
    return version.value // 1000


def find_cupti(driver_major: int, program: str) -> str:
    """The newest that the driver can run; among equals the job's own, so that it is not shadowed by another copy."""
    if chosen := os.environ.get("GPUTOP_CUPTI"):
        if not os.path.isfile(chosen):
            raise GputopError(f"GPUTOP_CUPTI names {chosen}, which is no file: point it at a libcupti.so")
        with open(chosen, "rb") as file:
            if file.read(4) != b"\x7fELF":
                raise GputopError(f"GPUTOP_CUPTI names {chosen}, which is no library: point it at a libcupti.so")
        return os.path.abspath(chosen)
    majors = {
        os.path.abspath(path): int(version[1])
        for folder in _library_folders(program)
        for path in sorted(glob(f"{folder}/libcupti*.so.*"))
        if (version := re.search(r"\.so\.(\d\d)(\.\d+)?$", path)) and os.path.isfile(path)
    }
    wanted = min(driver_major, _NEWEST)
    if suitable := [path for path, major in majors.items() if _OLDEST <= major <= wanted]:
        return max(suitable, key=majors.__getitem__)
    found = f" (only {next(iter(majors))})" if majors else ""
    raise GputopError(
        f"no CUPTI for this CUDA {driver_major} driver{found}: "
        f'run `pip install ".[cupti{wanted}]"` in gputop\'s clone, or set GPUTOP_CUPTI to a libcupti.so'
    )


def _library_folders(program: str) -> Iterator[str]:
    """Glob patterns: Python environments with NVIDIA's wheel or PyTorch, then toolkits, then the system."""

    def prefixes(*programs: str) -> list[str]:
        return [escape(str(Path(found).parent.parent)) for name in programs if (found := shutil.which(name))]

    def variables(*names: str) -> list[str]:
        return [escape(part) for name in names for part in os.environ.get(name, "").split(":") if os.path.isabs(part)]

    environments = prefixes(program, "python3") + variables("VIRTUAL_ENV", "CONDA_PREFIX")
    own = [escape(folder) for folder in sys.path if folder.endswith("-packages")]
    for packages in [f"{prefix}/lib/python3*/*-packages" for prefix in environments] + variables("PYTHONPATH") + own:
        yield from (f"{packages}/nvidia/cu*/lib", f"{packages}/torch/lib")
    yield from variables("LD_LIBRARY_PATH")
    toolkits = [
        *variables("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"),
        *prefixes("nvcc"),
        "/usr/local/cuda*",
        "/opt/cuda",
    ]
    yield from (f"{toolkit}/{folder}" for toolkit in toolkits for folder in _TOOLKIT_FOLDERS)
    yield f"/usr/lib/{platform.machine()}-linux-gnu"


def build(fallback: Path) -> Path:
    """The tracer, compiled once for each version of its source and kind of machine: homes are often shared."""
    key = hashlib.sha256(SOURCE.read_bytes() + repr((platform.machine(), platform.libc_ver())).encode())
    library = (_private_cache() or fallback) / f"tracer-{key.hexdigest()[:16]}.so"
    if library.exists():
        return library
    choices = (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"])
    compiler = next((words for words in choices if words and shutil.which(words[0])), None)
    if not compiler:
        raise GputopError("no C compiler to build the tracer with, once: install gcc or clang, or set CC")
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        flags = ["-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-Wl,-z,nodelete"]
        command = [*compiler, *flags, str(SOURCE), "-o", str(built), "-ldl"]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode:
            lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise GputopError(f"{compiler[0]} can't build the tracer ({cause}): install libc's headers, or set CC")
        built.replace(library)
    return library


def _private_cache() -> Path | None:
    """None unless only this user can write there, since what lies in it is loaded into their jobs."""
    if sys.platform != "linux":
        return None
    try:
        base = os.environ.get("XDG_CACHE_HOME", "")
        cache = Path(base if os.path.isabs(base) else Path.home() / ".cache", "gputop")
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = cache.stat()
        usable = os.access(cache, os.W_OK) and not os.statvfs(cache).f_flag & os.ST_NOEXEC
    except (OSError, RuntimeError):
        return None
    return cache if usable and status.st_uid == os.getuid() and not status.st_mode & 0o022 else None
