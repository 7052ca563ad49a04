"""Puts the tracer into a job: compiles it, keeps the library in the user's cache, and has the CUDA driver load it."""

import hashlib
import os
import platform
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from gputop import injected
from gputop.cuda.cupti import driver_major, find_cupti
from gputop.errors import GputopError

_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-Wl,-z,nodelete")


def has_a_driver() -> bool:
    """Whether the tracer could work here at all."""
    try:
        return sys.platform == "linux" and bool(driver_major())
    except GputopError:
        return False


def environment(program: str, fallback: Path) -> dict[str, str]:
    """The variables that put the tracer into each Python process of a job. `fallback` is as for `build`.

    It records nothing unless the job also gets GPUTOP_TRACE_STRETCHES or GPUTOP_TRACE_KERNELS, as tracer.c describes.
    CUDA_INJECTION64_PATH is left to each Python process, since a tool such as `ncu` won't start where that is set.
    """
    if sys.platform != "linux":
        raise GputopError("the tracer works on Linux only")
    if other := os.environ.get("CUDA_INJECTION64_PATH"):
        raise GputopError(f"another tool already traces CUDA here ({other}): unset CUDA_INJECTION64_PATH")
    cupti = find_cupti(driver_major(), program)
    library = str(build(fallback))
    variables = {"GPUTOP_TRACER": library, "GPUTOP_TRACE_CUPTI": cupti}
    return variables | injected.python_environment()


def build(fallback: Path) -> Path:
    """The path of the compiled tracer. It goes into `fallback` where there is no safe cache."""
    folder = _private_cache() or fallback
    library = folder / _library_name()
    if not library.exists():
        compiler = find_compiler()
        # It is built aside and then renamed, so that no job loads half a file.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch, library.name)
            _compile(compiler, built)
            built.replace(library)
    return library


def _library_name() -> str:
    """One name for each version of the source and each kind of machine, since homes are often shared."""
    machine = repr((platform.machine(), platform.libc_ver()))
    source = b"".join(path.read_bytes() for path in sorted(injected.FOLDER.glob("*.[ch]")))
    digest = hashlib.sha256(source + machine.encode()).hexdigest()
    return f"tracer-{digest[:16]}.so"


def find_compiler() -> list[str]:
    """The words that start it: CC may have several, as in `ccache gcc`."""
    for words in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if words and shutil.which(words[0]):
            return words
    raise GputopError("no C compiler to build the tracer with, once: install gcc or clang, or set CC")


def _compile(compiler: list[str], output: Path) -> None:
    sources = sorted(map(str, injected.FOLDER.glob("*.c")))
    command = [*compiler, *_FLAGS, *sources, "-o", str(output), "-ldl"]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit code {done.returncode}"]
        errors = [line for line in lines if "error" in line]
        cause = errors[0] if errors else lines[-1]
        raise GputopError(f"{compiler[0]} can't build the tracer ({cause}): install libc's headers, or set CC")


def _private_cache() -> Path | None:
    """None unless only this user can write there, since what lies in it is loaded into their jobs."""
    if sys.platform != "linux":
        return None
    try:
        cache = platformdirs.user_cache_path("gputop")
        if not cache.is_absolute():  # there is no home, or an old platformdirs took a relative XDG_CACHE_HOME
            return None
        cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = cache.stat()
        forbids_libraries = os.statvfs(cache).f_flag & os.ST_NOEXEC
    except (OSError, RuntimeError):
        return None
    if forbids_libraries or not os.access(cache, os.W_OK):
        return None
    others_can_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if status.st_uid != os.getuid() or others_can_write:
        return None
    return cache
