"""Checks of the machine: what gputop runs in, the GPU drivers, and what it takes to name a job's cause and lines."""

import os
import platform
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from gputop import settings, terminal, units
from gputop.doctor.report import Diagnosis
from gputop.errors import AT_THE_PROCESS_LIMIT, GputopError, UsageError
from gputop.host.activity.reader import scheduler_times
from gputop.host.machine import is_wsl
from gputop.host.namespace import in_pid_namespace
from gputop.ipc.child import ChildEndedError, ChildHungError, ChildProcess, python_command
from gputop.model import Snapshot
from gputop.why import permission
from gputop.why.py_spy import INSTALL_PY_SPY, find_py_spy

_CONTAINER_FILES = {"/.dockerenv": "Docker", "/run/.containerenv": "Podman", "/.singularity.d": "Apptainer"}
_TERMINAL_VARIABLES = ("TERM", "LC_ALL", "LANG", "NO_COLOR")
SLOW_START_S = 5.0
_LOADING_S = 15.0
_OLDEST_CUDA_FOR_WHY = 12  # as in injected/recorder.c
_OTHER_BINDINGS = ("pynvml", "nvidia-ml-py3")


def system_findings() -> Iterator[Diagnosis]:
    yield Diagnosis("Python", ", ".join([platform.python_version(), *_installed("textual", "psutil", "msgspec")]))
    yield Diagnosis("System", f"{platform.system()} {platform.release()} {platform.machine()}")
    if sys.platform == "linux":
        yield _container()
        yield _pids()
        if is_wsl():
            remedy = "Install the driver in Windows only, never a Linux one inside WSL."
            yield Diagnosis("WSL", "the Windows driver serves it, and tells little about processes", remedy)
    yield _terminal()
    yield from _settings()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield Diagnosis("CUDA", f"CUDA_VISIBLE_DEVICES={visible} limits and renumbers GPUs for CUDA; gputop shows all")


def _container() -> Diagnosis:
    kinds = [kind for path, kind in _CONTAINER_FILES.items() if os.path.exists(path)]
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        kinds.append("Kubernetes")
    return Diagnosis("Container", ", ".join(kinds) or "none seen")


def _pids() -> Diagnosis:
    if in_pid_namespace():
        text = "a namespace of their own: only a process that is seen to have a GPU open is named or signalled"
        return Diagnosis("PIDs", text, "To see the host's processes, start the container with --pid=host.")
    if re.search(r" /proc proc \S*hidepid=(?!0|off)", _file_text("/proc/mounts")):
        return Diagnosis("PIDs", "/proc hides other users' processes (hidepid)", "To name them, run it as root.")
    return Diagnosis("PIDs", "the host's own")


def _terminal() -> Diagnosis:
    variables = [f"{name}={os.environ[name]}" for name in _TERMINAL_VARIABLES if name in os.environ]
    facts = ", ".join([sys.stdout.encoding, *variables])
    if not sys.stdout.isatty():
        return Diagnosis("Terminal", f"output is redirected, {facts}")
    size = shutil.get_terminal_size()
    text = f"{size.columns}x{size.lines}, {facts}"
    if terminal.shows_only_ascii():
        remedy = "For smooth graphs, use a UTF-8 terminal and locale, such as LANG=C.UTF-8."
        return Diagnosis("Terminal", f"{text}: drawn in ASCII", remedy)
    return Diagnosis("Terminal", text)


def _settings() -> Iterator[Diagnosis]:
    try:
        if given := settings.load():
            yield Diagnosis("Settings", ", ".join(f"{name} = {value}" for name, value in given.items()))
    except UsageError as error:
        yield Diagnosis("Settings", str(error), "Correct that file, or remove it.", is_problem=True)


def driver_findings() -> Iterator[Diagnosis]:
    """Whether a missing piece is a problem is left to the sampler's start: without NVIDIA GPUs, none is needed."""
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
    others = _installed(*_OTHER_BINDINGS)
    text = ", ".join(_installed("nvidia-ml-py") + others) or "none"
    if not others:
        return Diagnosis("Package", text)
    remedy = "If readings are missing, uninstall all but nvidia-ml-py, then reinstall that: they share one module."
    return Diagnosis("Package", text, remedy)


def _loaded_files() -> Iterator[Diagnosis]:
    """Another process loads the binding and the library, since either may hang or crash."""
    try:
        child = ChildProcess(python_command("gputop.backends.nvml.origin"))
    except BlockingIOError:
        yield Diagnosis("Loading", f"was not tried: {AT_THE_PROCESS_LIMIT}", is_problem=True)
        return
    try:
        while line := child.receive(_LOADING_S):
            label, _, text = line.text.decode(errors="replace").partition("\t")
            if label in ("Binding", "Library"):  # the rest is what they print themselves
                yield Diagnosis(label, text)
    except ChildEndedError as end:
        if end.status:
            text = f"crashed with status {end.status}"
            yield Diagnosis("Loading", text, "Reinstall the NVIDIA driver.", is_problem=True)
    except ChildHungError:
        text = f"did not end within {_LOADING_S:.0f} s"
        yield Diagnosis("Loading", text, "Reboot, or reinstall the driver.", is_problem=True)
    finally:
        child.stop()


def _kernel_drivers() -> Iterator[Diagnosis]:
    from gputop.backends import drm

    version = _file_text(f"{drm.sysfs_root()}/module/nvidia/version")
    yield Diagnosis("Kernel module", f"nvidia {version}" if version else "no nvidia module is seen")
    for card in drm.cards():
        remedy = "nouveau offers no readings: install NVIDIA's driver." if card.driver == "nouveau" else ""
        yield Diagnosis("Card", f"{card.address} [{card.pci_id}], driven by {card.driver or 'nothing'}", remedy)


def job_findings() -> Iterator[Diagnosis]:
    if scheduler_times(os.getpid(), os.getpid()):
        yield Diagnosis("Causes", "the kernel counts the time that threads queue for a core")
    else:
        yield Diagnosis("Causes", "this system does not count the time that threads queue, so fewer causes are named")
    if py_spy := find_py_spy():
        yield Diagnosis("Stacks", ", ".join([*_installed("py-spy"), py_spy]))
    else:
        yield Diagnosis("Stacks", "py-spy was not found, so `gputop why` names no lines", INSTALL_PY_SPY)
    if sys.platform == "linux":
        yield _ptrace()


def _ptrace() -> Diagnosis:
    scope = permission.ptrace_scope()
    setting = f"Yama's ptrace_scope is {scope}"
    with_sudo = f"run {permission.WHY_AS_ROOT.format(pid='PID')}"
    if scope == permission.NOBODY:
        return Diagnosis("Ptrace", f"{setting}: nobody can read stacks", "Restart the machine with a lower value.")
    if scope == 0 or permission.is_root():
        return Diagnosis("Ptrace", "Yama does not keep this user from reading the stacks of a job")
    if scope == permission.ONLY_ROOT:
        return Diagnosis("Ptrace", f"{setting}: only root can read stacks", f"For the lines, {with_sudo}.")
    remedy = f"For the lines, start the job with `gputop run --why -- CMD`, or {with_sudo}."
    return Diagnosis("Ptrace", f"{setting}: `gputop why` gives lines only for a job of `run --why`", remedy)


def tracer_findings(first: Snapshot) -> Iterator[Diagnosis]:
    """What `run --why` and `--kernels` need to look inside a job. It loads and compiles nothing."""
    from gputop.cuda.cupti import find_cupti
    from gputop.cuda.trace.tracer import find_compiler

    cuda_version = next((gpu.cuda_version for gpu in first.gpus if gpu.cuda_version), None)
    if sys.platform != "linux" or not cuda_version:
        return
    major = int(float(cuda_version))
    try:
        yield Diagnosis("Compiler", shlex.join(find_compiler()))
    except GputopError as error:
        yield Diagnosis("Compiler", str(error))
    try:
        yield Diagnosis("CUPTI", find_cupti(major, "python"))
    except GputopError as error:
        yield Diagnosis("CUPTI", str(error), "None is needed if the job's own Python has one, as with PyTorch.")
    if major < _OLDEST_CUDA_FOR_WHY:
        text = f"the driver is for CUDA {cuda_version}, so `run --why` gives only stacks"
        yield Diagnosis("Driver", text, f"Upgrade it to CUDA {_OLDEST_CUDA_FOR_WHY} or newer.")
    if other := os.environ.get("CUDA_INJECTION64_PATH"):
        yield Diagnosis("Other tool", f"{other} already traces CUDA here", "Unset CUDA_INJECTION64_PATH.")


def _installed(*distributions: str) -> list[str]:
    """The name and version of each that is installed."""
    found = []
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def _file_text(path: str) -> str:
    """Empty if it can't be read."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
