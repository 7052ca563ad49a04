"""Tells a job's compilers and loaders from its other threads and children, by their names and commands."""

import re
from collections.abc import Sequence

from gputop.host.activity.model import Role

# `make` and `cmake` are left out, since they run anything. The compilers that they start are seen themselves.
_COMPILER = re.compile(
    r"((\w+-){3,4})?"  # a target, such as x86_64-linux-gnu
    r"(ptxas|nvcc|cicc|cudafe\+\+|fatbinary|nvlink|tileiras|hipcc|cc1|cc1plus|lto1|collect2|gcc|g\+\+|cc|c\+\+"
    r"|clang|clang\+\+|llc|as|ld|ld\.\w+|lld|cl|ninja|ccache|sccache)(-[\d.]+)?(\.exe)?"
)
_INDUCTOR_WORKER = re.compile(r"_inductor[/\\.]compile_worker")
_MULTIPROCESSING_WORKER = re.compile(r"^from multiprocessing\.(spawn|forkserver) |\.popen_loky_")
_PYTORCH_WORKER = "pt_data_worker"

# Linux cuts a thread's name after 15 characters.
_COMPILER_THREAD = re.compile(r"llvm|compil|codegen", re.IGNORECASE)
_LOADER_THREAD = re.compile(r"loader|prefetch|^tf_data", re.IGNORECASE)
_PYTHON_THREAD = re.compile(r"Thread-\d|ThreadPoolExec")  # before Python 3.14, a thread has its process's name


def role_of_child(name: str, command: Sequence[str], job_command: Sequence[str], parent_role: Role) -> Role:
    """What a loader starts is a part of it, and what another program starts is none of the job's loaders."""
    if compiler_name(name, command):
        return Role.COMPILER
    if parent_role is not Role.OWN:
        return parent_role
    if name == _PYTORCH_WORKER:
        return Role.LOADER
    is_a_fork = bool(command) and command == job_command
    return Role.OWN if is_a_fork or any(map(_MULTIPROCESSING_WORKER.search, command)) else Role.OTHER


def compiler_name(name: str, command: Sequence[str]) -> str | None:
    if any(map(_INDUCTOR_WORKER.search, command)):
        return "torch.compile's workers"
    return next(filter(_COMPILER.fullmatch, (program_of(command), name)), None)


def role_of_thread(name: str, main_name: str) -> Role:
    if name == main_name or _PYTHON_THREAD.match(name):
        return Role.OWN
    if _COMPILER_THREAD.search(name):
        return Role.COMPILER
    return Role.LOADER if _LOADER_THREAD.search(name) else Role.OTHER


def program_of(command: Sequence[str]) -> str:
    return re.split(r"[/\\]", command[0])[-1] if command else ""
