"""Loads a snapshot that another gputop wrote, to a file or over SSH, and adds what an older one left undone."""

from functools import lru_cache

from msgspec.structs import replace

from gputop.catalog.chips import may_hide_a_slower_clock
from gputop.codec import decode
from gputop.errors import GputopError
from gputop.masking import masked_command, masked_text
from gputop.model import Gpu, Process, Snapshot
from gputop.text import MAX_COMMAND, MAX_TEXT

TOO_LONG = "too_long"
"""The code of every error about a limit."""

# Both are far above what a machine has.
_MOST_OBJECTS = 500_000  # an object takes up to 50 times its text in memory
_MOST_GPUS = 4096

# The same processes come in snapshot after snapshot.
_masked_command = lru_cache(maxsize=4096)(masked_command)
_masked_text = lru_cache(maxsize=4096)(masked_text)


def load_snapshot(data: bytes) -> Snapshot:
    """Raises GputopError as `decode` does, or with the code TOO_LONG."""
    if len(data) > _MOST_OBJECTS:
        _check_limit(data.count(b"{"), _MOST_OBJECTS, "JSON objects, such as GPUs or processes,")
    snapshot = decode(data)
    _check_limit(len(snapshot.gpus), _MOST_GPUS, "GPUs")
    return replace(snapshot, gpus=tuple(_with_secrets_masked(_with_its_bound_marked(gpu)) for gpu in snapshot.gpus))


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise GputopError(f"more than the limit of {limit:,} {what} in one snapshot", TOO_LONG)


def _with_secrets_masked(gpu: Gpu) -> Gpu:
    return replace(gpu, processes=tuple(map(_masked, gpu.processes))) if gpu.processes else gpu


def _masked(process: Process) -> Process:
    command = process.command
    if command:
        is_worth_caching = len(" ".join(command)) <= MAX_COMMAND
        command = _masked_command(command) if is_worth_caching else masked_command(command)
    name = process.name and _masked_text(process.name[: 2 * MAX_TEXT])
    is_unchanged = command == process.command and name == process.name
    return process if is_unchanged else replace(process, command=command, name=name)


def _with_its_bound_marked(gpu: Gpu) -> Gpu:
    activity = gpu.activity
    if activity.tensor_tflops is None or activity.tensor_tflops_is_upper_bound is not None:
        return gpu
    is_upper_bound = activity.source != "profiler" and may_hide_a_slower_clock(gpu.clocks.limited_by)
    return replace(gpu, activity=replace(activity, tensor_tflops_is_upper_bound=is_upper_bound))
