"""`gputop doctor`: what works on this machine, what doesn't, and the remedy."""

import argparse
import os
import platform
import re
import shutil
import sys
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from queue import Empty, SimpleQueue

from gputop import __version__, units
from gputop.cli import complain, options, settings
from gputop.doctor import diagnosis
from gputop.doctor.diagnosis import Finding
from gputop.errors import UsageError
from gputop.host.namespace import in_pid_namespace
from gputop.sampler.config import STARTUP_TIMEOUT_S
from gputop.sources.live import Live
from gputop.sources.pipe import LinePipe
from gputop.sources.starter import python_command
from gputop.text import printable, to_ascii

_SLOW_START_S = 5.0
_LOADING_S = 15.0
_INDENT = " " * 16
_OTHER_BINDINGS = ("pynvml", "nvidia-ml-py3")
_CONTAINER_FILES = {"/.dockerenv": "Docker", "/run/.containerenv": "Podman", "/.singularity.d": "Apptainer"}


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser(
        "doctor",
        "Says what works on this machine, what doesn't, and the remedy.",
        "The report names no user, host or command, so it can go into a bug report.\nIt exits with 1 on a problem.",
    )
    options.add_sampling(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    began = time.monotonic()
    with Live(options.sampler_config(args)._replace(first_window_s=args.interval or 0.0)) as source:
        problems = _section(f"gputop {__version__}", _system()) + _section("Drivers", _drivers())
        notice = threading.Timer(
            _SLOW_START_S, complain, [f"waiting up to {STARTUP_TIMEOUT_S:.0f} s for the driver to start"]
        )
        notice.start()
        try:
            snapshot = next(iter(source))
        finally:
            notice.cancel()
    start = [
        Finding("Failed", error.message, _remedy(error.code), True) for error in snapshot.errors if error.gpu is None
    ]
    took_s = time.monotonic() - began
    if took_s > _SLOW_START_S and not snapshot.errors:
        remedy = "On Linux, turn persistence mode on: `sudo nvidia-smi -pm 1`."
        start.append(Finding("Slow", f"the first reading took {units.duration(took_s)}", remedy))
    problems += _section("Start-up", start)
    problems += sum(_section(diagnosis.title(gpu), diagnosis.findings(gpu)) for gpu in snapshot.gpus)
    print(f"{problems} problem{'s' * (problems > 1)}, marked with !" if problems else "No problems found.")
    return 1 if problems else 0


def _remedy(code: str) -> str:
    """The drivers' own failures carry theirs."""
    return "Reinstall or update the driver. If it recurs, send this report." if code.startswith("sampler_") else ""


def _section(title: str, findings: Iterable[Finding]) -> int:
    """Print it at once, as what follows may be slow. Returns the number of problems."""
    found, lines = list(findings), [_shareable(title)]
    for each in found:
        label = f"{'!' if each.is_problem else ' '} {each.label}".ljust(len(_INDENT))
        for first, text in ((label, each.text), (_INDENT, each.remedy and f"Remedy: {each.remedy}")):
            lines += textwrap.wrap(_shareable(text), 100, initial_indent=first, subsequent_indent=_INDENT,
                                   break_long_words=False, break_on_hyphens=False)  # fmt: skip
    if found:
        print(*lines, "", sep="\n", flush=True)
    return sum(each.is_problem for each in found)


def _shareable(text: str) -> str:
    """Paths are where a user's name would slip in."""
    home = os.path.expanduser("~")
    for folder in (home, os.path.realpath(home)):
        text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?=[/\\])", "~", text) if len(folder) > 3 else text
    text = re.sub(r"(/home/|[/\\]Users[/\\])[^/\\]+", r"\1USER", text)
    for name in filter(None, map(os.environ.get, ("USER", "LOGNAME", "USERNAME", "SUDO_USER"))):
        text = re.sub(rf"(?<=[/\\]){re.escape(name)}(?![A-Za-z])", "USER", text)
    return to_ascii(printable(text))


def _installed(*names: str) -> list[str]:
    found = []
    for name in names:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def _text_of(path: str) -> str:
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""


def _system() -> Iterator[Finding]:
    yield Finding("Python", ", ".join([platform.python_version(), *_installed("textual", "psutil", "msgspec")]))
    yield Finding("System", f"{platform.system()} {platform.release()} {platform.machine()}")
    if sys.platform == "linux":
        yield from _confinement()
    yield _terminal()
    try:
        if chosen := settings.load():
            yield Finding("Settings", ", ".join(f"{key} = {value}" for key, value in chosen.items()))
    except UsageError as error:
        yield Finding("Settings", str(error), "Correct that file, or remove it.", True)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        yield Finding("CUDA", f"CUDA_VISIBLE_DEVICES={visible} limits and renumbers GPUs for CUDA; gputop shows all")


def _confinement() -> Iterator[Finding]:
    kinds = [kind for path, kind in _CONTAINER_FILES.items() if os.path.exists(path)]
    yield Finding(
        "Container", ", ".join(kinds + ["Kubernetes"] * ("KUBERNETES_SERVICE_HOST" in os.environ)) or "none seen"
    )
    if in_pid_namespace():
        text = "a namespace of their own: only a process that is seen to have a GPU open is named or signalled"
        yield Finding("PIDs", text, "To see the host's processes, start the container with --pid=host.")
    elif re.search(r" /proc proc \S*hidepid=(?!0|off)", _text_of("/proc/mounts")):
        yield Finding("PIDs", "/proc hides other users' processes (hidepid)", "To name them, run it as root.")
    else:
        yield Finding("PIDs", "the host's own")
    if "microsoft" in platform.release().lower():
        remedy = "Install the driver in Windows only, never a Linux one inside WSL."
        yield Finding("WSL", "the Windows driver serves it, and tells little about processes", remedy)


def _terminal() -> Finding:
    shape = "{}x{}".format(*shutil.get_terminal_size()) if sys.stdout.isatty() else "output is redirected"
    names = (f"{name}={os.environ[name]}" for name in ("TERM", "LC_ALL", "LANG", "NO_COLOR") if name in os.environ)
    text = ", ".join([shape, sys.stdout.encoding, *names])
    if sys.stdout.isatty() and options.wants_ascii(argparse.Namespace(ascii=False)):
        remedy = "For smooth graphs, use a UTF-8 terminal and locale, such as LANG=C.UTF-8."
        return Finding("Terminal", f"{text}: drawn in ASCII", remedy)
    return Finding("Terminal", text)


def _drivers() -> Iterator[Finding]:
    """Whether a missing piece is a problem, the sampler decides: a machine without NVIDIA GPUs needs none of them."""
    others = _installed(*_OTHER_BINDINGS)
    remedy = "If readings are missing, uninstall all but nvidia-ml-py, then reinstall that: they share one module."
    yield Finding("Package", ", ".join(_installed("nvidia-ml-py") + others) or "none", remedy * bool(others))
    yield from _origins()
    if sys.platform == "linux":
        from gputop.backends import drm

        version = _text_of(f"{drm.sysfs_root()}/module/nvidia/version")
        yield Finding("Kernel module", f"nvidia {version}" if version else "no nvidia module is seen")
        for card in drm.cards():
            remedy = "nouveau offers no readings: install NVIDIA's driver." * (card.driver == "nouveau")
            yield Finding("Card", f"{card.address} [{card.pci_id}], driven by {card.driver or 'nothing'}", remedy)


def _origins() -> Iterator[Finding]:
    messages: SimpleQueue[bytes | int] = SimpleQueue()
    pipe = LinePipe(python_command("gputop.backends.nvml.origin"), messages.put, messages.put)
    try:
        while isinstance(message := messages.get(timeout=_LOADING_S), bytes):
            label, _, text = message.decode(errors="replace").partition("\t")
            if label in ("Binding", "Library"):  # the rest is what they print themselves
                yield Finding(label, text)
        if message:
            yield Finding("Loading", f"crashed with status {message}", "Reinstall the NVIDIA driver.", True)
    except Empty:
        yield Finding("Loading", f"did not end within {_LOADING_S:.0f} s", "Reboot, or reinstall the driver.", True)
    finally:
        pipe.kill()
