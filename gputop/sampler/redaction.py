"""What `--redact` does: a command's arguments can hold secrets, so only its program is kept."""

from msgspec.structs import replace

from gputop.model import Gpu, Process, Snapshot
from gputop.text.commands import without_arguments


def redacted(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, gpus=tuple(_redacted_gpu(gpu) for gpu in snapshot.gpus))


def _redacted_gpu(gpu: Gpu) -> Gpu:
    if not gpu.processes:
        return gpu
    return replace(gpu, processes=tuple(_redacted_process(process) for process in gpu.processes))


def _redacted_process(process: Process) -> Process:
    job = process.job
    if job and job.kind == "launcher":
        job = replace(job, name=without_arguments(job.name))
    return replace(
        process,
        name=process.name and without_arguments(process.name),
        command=process.command and (without_arguments(process.command[0]),),
        job=job,
    )
