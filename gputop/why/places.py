"""Reduces a stack to the one line that the user can change."""

import re
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple

from gputop.why.chrometrace import Frame

# Installed packages, the standard library on Linux and on Windows, and code that PyTorch's compiler wrote.
_LIBRARY_FOLDER = re.compile(
    r".*(?:[/\\](?:site|dist)-packages|/lib(?:64)?/python\d[\d.]*t?|\\Lib|/torchinductor_[^/]*)[/\\]"
)
_INSTALLED_COMMAND = re.compile(r"(.*[/\\])(?:bin/[^/.]+|Scripts\\[^\\]+\.exe\\__main__\.py)")
_PACKAGES = re.compile(r"[/\\](?:site|dist)-packages[/\\]")
_WRAPPER = re.compile(r"<locals>|_call_impl$")  # decorators, and what stands between a PyTorch module and its forward
_FETCHES_A_BATCH = re.compile(r"torch.utils.data._utils.fetch\.py$")
_TYPED_IN = ("<stdin>", "<ipython-input", "<python-input")
_FILES_THAT_WAIT = ("threading.py", "queue.py", "queues.py", "selectors.py", "connection.py", "synchronize.py")


class Place(NamedTuple):
    frame: Frame
    is_own: bool
    """If none of the user's own code is on the stack, the frame is the innermost one."""
    calls: str | None = None
    inside: str | None = None
    """The innermost function of an installed package, where that lies deeper than the one called."""


def place_of(frames: Sequence[Frame]) -> Place:
    frames = _since_fork(frames)
    for position in reversed(range(len(frames))):
        frame, called = frames[position], frames[position + 1 :]
        if _is_own(frame.file) and not _only_starts_a_package(frame, called):
            return _own_place(frame, called)
    return Place(_with_short_name(frames[-1]), is_own=False)


def _own_place(frame: Frame, called: Sequence[Frame]) -> Place:
    if not called:
        return Place(_with_short_name(frame), is_own=True)
    telling = [each for each in called if not _WRAPPER.search(each.function)] or [_with_short_name(called[0])]
    in_packages = [each.function for each in telling[1:] if _PACKAGES.search(each.file)]
    return Place(_with_short_name(frame), True, telling[0].function, in_packages[-1] if in_packages else None)


def _with_short_name(frame: Frame) -> Frame:
    return frame._replace(function=frame.function.rpartition("<locals>.")[2])


def _since_fork(frames: Sequence[Frame]) -> Sequence[Frame]:
    """A forked worker's stack begins with the frames that its parent had at the time."""
    for position in reversed(range(len(frames))):
        frame = frames[position]
        if frame.function.endswith("_bootstrap") and file_name(frame.file) == "process.py":
            return frames[position:]
    return frames


def _is_own(file: str) -> bool:
    if file.startswith("<"):  # frozen modules, and generated code such as a dataclass's methods
        return file.startswith(_TYPED_IN)
    return bool(file) and not _LIBRARY_FOLDER.match(file)


def _only_starts_a_package(frame: Frame, called: Sequence[Frame]) -> bool:
    """Pip writes such a script for each command, into the environment that holds the package."""
    command = _INSTALLED_COMMAND.fullmatch(frame.file)
    return bool(command and called and called[0].file.startswith(command[1]) and _PACKAGES.search(called[0].file))


def waits_for_others(frames: Sequence[Frame]) -> bool:
    """Whether it stands in a queue, a pipe or a lock of the standard library."""
    innermost = frames[-1].file
    return file_name(innermost) in _FILES_THAT_WAIT and not _is_own(innermost)


def loads_data(frames: Sequence[Frame]) -> bool:
    """Whether it does what the workers of PyTorch's DataLoader would do."""
    return any(_FETCHES_A_BATCH.search(frame.file) for frame in frames)


def file_name(path: str) -> str:
    return PureWindowsPath(path).name  # which takes either kind of slash


def short_path(path: str) -> str:
    """A library's file with its package, and the user's own by its name alone."""
    return _LIBRARY_FOLDER.sub("", path) if _LIBRARY_FOLDER.match(path) else file_name(path)
