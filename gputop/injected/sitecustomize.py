"""Prepares each Python process of a job for `gputop run --why` and `--kernels`.

It lets gputop read the stacks under Yama, shows the tracer how to read this Python's frames, and tells the tracer when
a profiler of the job's own is about to start. The job's Python runs this as it starts, whatever its version and
packages. So it imports nothing of gputop, and nothing that fails here may touch the job.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow each start
if TYPE_CHECKING:
    from ctypes import CDLL
    from typing import Any

_PR_SET_PTRACER = 0x59616D61
_START_TICKS = 19  # in /proc/PID/stat, counted from the field after the title

# The fields of `FrameLayout` in frames.h. Those of a code object are found by looking at one.
_ABSENT = -1
_MOST_FRAMES = 256
_FRAME_OFFSETS = {
    # cframe, current_frame, previous, code, instruction, owner
    (3, 10): (_ABSENT, 24, 24, 32, 96, _ABSENT),
    (3, 11): (56, 8, 48, 32, 56, 69),
    (3, 12): (56, 0, 8, 0, 56, 70),
    (3, 13): (_ABSENT, 72, 8, 0, 56, 70),
    (3, 14): (_ABSENT, 72, 8, 0, 56, 74),
}

# By module, the functions that are called before a profiler takes CUPTI. Where there are none, the import itself tells.
_PROFILERS = {
    "torch.autograd.profiler": ["_prepare_profiler"],
    "jax._src.profiler": ["start_trace", "start_server"],
    "tensorflow.python.profiler.profiler_v2": ["start", "start_server"],
    "triton.profiler": [],
    "cupti": [],
}
# These switch on a profiler that can start with no call from Python.
_PROFILER_VARIABLES = ("KINETO_USE_DAEMON", "JAX_ENABLE_PGLE")


# --- Yama


def _name_the_reader() -> None:
    """That allows the reader and its descendants, which are only py-spy."""
    try:
        import ctypes

        pid, start_ticks = os.environ["GPUTOP_READER"].split()
        with open("/proc/" + pid + "/stat", "rb") as file:
            fields = file.read().rpartition(b") ")[2].split()
        if int(fields[_START_TICKS]) == int(start_ticks):  # or else the reader has ended, and its PID is another's
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(int(pid)), 0, 0, 0)
    except Exception:
        pass


# --- Frames


def _prove_frames(tracer: "CDLL") -> None:
    """A wrong offset would crash the job, so the tracer gets a layout only once that has given the true frames here."""
    import ctypes

    # Without the GIL each thread runs its own copy of the bytecode, which a proof on one thread wouldn't show.
    has_a_gil = "t" not in getattr(sys, "abiflags", "")
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in _FRAME_OFFSETS or not has_a_gil:
        return
    offsets = _FRAME_OFFSETS[sys.version_info[:2]] + _code_offsets()
    layout = (ctypes.c_int * len(offsets))(*offsets)

    def read_frames() -> "list[list[int]]":
        frames = (ctypes.c_ssize_t * 2 * _MOST_FRAMES)()
        count = tracer.gputop_try_layout(layout, frames)
        return [list(frame) for frame in frames[1:count]]  # this function's own frame moves on

    def gives_the_true_frames(_: object) -> bool:
        seen = read_frames()
        true = []
        frame: Any = sys._getframe()
        while frame:
            true.append([id(frame.f_code), frame.f_lasti])
            frame = frame.f_back
        return seen[1:] == true[1:]  # so does this one

    # A generator and a call from C each put another kind of frame on the stack.
    if all(all(map(gives_the_true_frames, [None])) for _ in [None]):
        tracer.gputop_use_layout(layout)


def _code_offsets() -> "tuple[int, int, int]":
    """Those of the bytecode, the file's name and the function's. Raises ValueError."""
    import ctypes

    code = _ProfilerWatch.find_spec.__code__  # a method, so that its qualified name is not its name
    size = type(code).__basicsize__
    word_bytes = ctypes.sizeof(ctypes.c_void_p)
    words = list((ctypes.c_void_p * (size // word_bytes)).from_address(id(code)))
    file = words.index(id(code.co_filename)) * word_bytes
    function = words.index(id(getattr(code, "co_qualname", code.co_name))) * word_bytes
    return (size if sys.version_info >= (3, 11) else _ABSENT), file, function


# --- Other profilers


class _ProfilerWatch:
    """An import hook that makes each profiler call `announce` before it starts. It loads no module itself."""

    def __init__(self, announce: "Any") -> None:
        self._announce = announce

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _PROFILERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        finders = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            self._watch_after_loading(spec.loader)
        return spec

    def _watch_after_loading(self, loader: "Any") -> None:
        load = loader.exec_module

        def load_and_watch(module: "Any") -> None:
            load(module)
            if module.__name__ in _PROFILERS:  # one loader may serve many modules
                self._watch(module)

        loader.exec_module = load_and_watch

    def _watch(self, module: "Any") -> None:
        names = _PROFILERS[module.__name__]
        if names and all(hasattr(module, name) for name in names):
            for name in names:
                setattr(module, name, self._announcing(getattr(module, name)))
        else:
            self._announce()  # also for a version that starts in some other way

    def _announcing(self, start: "Any") -> "Any":
        import functools

        @functools.wraps(start)
        def announce_and_start(*arguments: "Any", **keywords: "Any") -> "Any":
            self._announce()
            return start(*arguments, **keywords)

        return announce_and_start


def _prepare_the_tracer() -> None:
    try:
        import atexit
        import ctypes

        tracer = ctypes.CDLL(os.environ["GPUTOP_TRACER"])
        atexit.register(tracer.gputop_python_exits)
        if any(name in os.environ for name in _PROFILER_VARIABLES) or any(name in sys.modules for name in _PROFILERS):
            tracer.gputop_stand_aside()
        sys.meta_path.insert(0, _ProfilerWatch(tracer.gputop_stand_aside))
        tracer.gputop_will_announce_profilers()
        _prove_frames(tracer)
    except Exception:
        pass


def _run_the_module_that_this_one_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # if there is none, Python expects just that ImportError
    finally:
        sys.modules.setdefault("sitecustomize", this)


if "GPUTOP_READER" in os.environ:
    _name_the_reader()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_name_the_reader)  # a child doesn't inherit the naming
if "GPUTOP_TRACER" in os.environ:
    _prepare_the_tracer()
_run_the_module_that_this_one_hides()
