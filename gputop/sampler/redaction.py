"""What `--redact` does: a command's arguments can hold secrets, so only its program is kept."""

import re

from msgspec.structs import replace

from gputop.model import Gpu, Process, Snapshot


def redacted(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, gpus=tuple(_redacted_gpu(gpu) for gpu in snapshot.gpus))


def _redacted_gpu(gpu: Gpu) -> Gpu:
    if not gpu.processes:
        return gpu
    return replace(gpu, processes=tuple(_without_arguments(process) for process in gpu.processes))


def _without_arguments(process: Process) -> Process:
    if not process.command:
        return process
    # A program that sets its own title has its arguments inside the first one.
    program = re.split(r"\s", process.command[0])[0]
    return replace(process, command=(program,))
