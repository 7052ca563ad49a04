"""What kind of program a process is, as far as that changes what its readings mean."""

import re
from functools import lru_cache

from gputop.analysis import thresholds
from gputop.catalog.servers import LLAMA_CPP_OFFLOAD, Offload, kind_by_name
from gputop.model import Process, Server, Unknown
from gputop.text.commands import TELLING_WORDS, short_command

_SERVERS = re.compile(
    r"streamlit|gradio|comfyui|webui|text-generation|trtllm|tritonserver|uvicorn|gunicorn|servereplica"
    r"|(?<![a-z])serv(e|er|ing)(?![a-z])",
    re.IGNORECASE,
)
_NOTEBOOKS = re.compile(r"ipykernel|ipython|jupyter|marimo|colab", re.IGNORECASE)
_FLAGS_OF_A_SERVER = ("--port", "--listen")
_PYTHON = re.compile(r"python[\d.]*w?(\.exe)?", re.IGNORECASE)


def is_a_server(process: Process) -> bool:
    """Whether it is a part of an inference server, or of its engine."""
    return bool(process.server or kind_by_name(process))


def is_partly_on_cpu(server: Server) -> bool:
    """By its own word."""
    return server.on_gpu_pct is not None and server.on_gpu_pct < thresholds.ALL_ON_GPU_PCT


def takes_requests(process: Process) -> bool:
    """Between two requests, such a program has the very readings of a job that has stopped."""
    if is_a_server(process):
        return True
    if _is_training(process):  # which may export metrics on a port, or have any name
        return False
    command = process.command or ()
    if process.listens and not "".join(command[:1]).startswith("ray::"):  # each of Ray's workers listens
        return True
    is_hidden = process.missing.get("listens") == Unknown.DENIED.value
    if is_hidden and any(word.partition("=")[0] in _FLAGS_OF_A_SERVER for word in command):
        return True  # of another user's process, the flags are all that there is
    return _is_named(_SERVERS, process.name, command[:TELLING_WORDS])


def _is_training(process: Process) -> bool:
    """Whether it is in the middle of a long progress bar. Those of a web app are short."""
    progress = process.progress
    if progress is None or progress.step == progress.total:
        return False
    return max(progress.step or 0, progress.total or 0) >= thresholds.TRAINING_STEPS


def offload_of(process: Process) -> Offload | None:
    """For llama.cpp's other programs, and those that are built on it."""
    runs_a_gguf_model = any(
        word.endswith(".gguf") or word in LLAMA_CPP_OFFLOAD.layer_flags for word in process.command or ()
    )
    return LLAMA_CPP_OFFLOAD if runs_a_gguf_model else None


def split_model_pct(
    process: Process, offload: Offload, memory_is_full: bool = False, has_many_requests: bool = False
) -> float:
    """The utilization below which its busy threads show that a part of its model is on the CPU.

    llama.cpp's threads spin between tokens even with all layers on the GPU, which also waits more under a batch of
    requests. So the less else speaks for a split model, the more nearly idle the GPU must be.
    """
    layers = offload.layers_in(process.command or ())
    if offload.flag_in(process.command or ()):
        return thresholds.WAITING_PCT
    if layers is not None and layers >= thresholds.ALL_LAYERS:
        return 0.0
    if memory_is_full and not has_many_requests:
        return thresholds.WAITING_PCT
    if layers is not None and not has_many_requests:
        return thresholds.STARVED_PCT
    return thresholds.SPLIT_MODEL_PCT


def is_interactive(process: Process) -> bool:
    """Whether it is a notebook, a prompt or a program with a window."""
    if "graphics" in process.kinds and not _PYTHON.fullmatch(process.name or ""):
        return True
    command = (process.command or ())[:TELLING_WORDS]
    return bool(_PYTHON.fullmatch(short_command(command))) or _is_named(_NOTEBOOKS, process.name, command)


@lru_cache(maxsize=1024)  # it is asked about each job on each tick
def _is_named(names: re.Pattern[str], name: str | None, command: tuple[str, ...]) -> bool:
    words = short_command(command).split()
    subcommand = [word for word in words[1:2] if word.isalpha()]  # a path or a flag's value may hold any name
    return any(names.search(each) for each in (name or "", *words[:1], *subcommand))


def may_be_python(process: Process) -> bool:
    """A title stands alone in the command, and hides what the program is."""
    if not process.command:
        return True
    program, *arguments = process.command
    is_a_path = re.match(r"\.{0,2}/|[A-Za-z]:\\", program)
    is_a_title = not is_a_path and (not arguments or ":" in program)
    return is_a_title or bool(re.search("python|pypy", f"{program} {process.name}", re.IGNORECASE))
