"""Finds the job that a process belongs to, and its rank in it."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from gputop.host.vitals import read_vitals
from gputop.model import Job, Owner
from gputop.text import short_command, storable, storable_command

# Of each, the first that is set counts.
_RANK_KEYS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_LOCAL_RANK_KEYS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_JOB_KEYS = (*_RANK_KEYS, *_LOCAL_RANK_KEYS, "SLURM_PROCID", "SLURM_JOB_ID")

_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.launch)?|deepspeed(\.launcher\.\w+)?"
    r"|horovodrun|mpi(run|exec)(\.\w+)?|orterun|prterun|orted|prted|hydra_pmi_proxy"
)
_MAX_ANCESTORS = 6


class Ranks(NamedTuple):
    rank: int | None
    local_rank: int | None


class _Ancestor(NamedTuple):
    job: Job
    """The one that it would lead."""
    command: tuple[str, ...]
    parent_pid: int | None


def job_variables(environment: Mapping[str, str]) -> dict[str, int]:
    """All that is ever kept of an environment, since it holds secrets: a few variables, if they are whole numbers."""
    variables = {}
    for key in _JOB_KEYS:
        value = environment.get(key, "")
        if re.fullmatch(r"[0-9]{1,15}", value):
            variables[key] = int(value)
    return variables


def ranks_in(variables: Mapping[str, int]) -> Ranks:
    rank = _first_set(variables, _RANK_KEYS)
    # Slurm's number is a task's, and says nothing of ranks that the task then started itself.
    started_by_a_task = "LOCAL_RANK" in variables and variables["LOCAL_RANK"] != variables.get("SLURM_LOCALID")
    if rank is None and not started_by_a_task:
        rank = variables.get("SLURM_PROCID")
    return Ranks(rank, _first_set(variables, _LOCAL_RANK_KEYS))


def _first_set(variables: Mapping[str, int], keys: Sequence[str]) -> int | None:
    return next((variables[key] for key in keys if key in variables), None)


class JobFinder:
    """Remembers ancestors, which a batch of new processes mostly shares."""

    def __init__(self) -> None:
        self._known: dict[int, _Ancestor] = {}

    def find(
        self, process: psutil.Process, command: Sequence[str], variables: Mapping[str, int], owner: Owner | None
    ) -> Job | None:
        ancestors = self._ancestors(process)
        for ancestor in ancestors:
            if _LAUNCHER.fullmatch(ancestor.job.name):
                return ancestor.job
        return _script_job(ancestors, command, variables) or _slurm_job(variables, owner)

    def _ancestors(self, process: psutil.Process) -> list[_Ancestor]:
        """The nearest first, as far as they can be read."""
        ancestors: list[_Ancestor] = []
        parent_pid = _parent_pid(process)
        while parent_pid and len(ancestors) < _MAX_ANCESTORS:
            if parent_pid not in self._known:
                try:
                    self._known[parent_pid] = _read_ancestor(parent_pid)
                except (psutil.Error, OSError):
                    break
            ancestor = self._known[parent_pid]
            ancestors.append(ancestor)
            parent_pid = ancestor.parent_pid
        return ancestors


def _parent_pid(process: psutil.Process) -> int | None:
    try:
        return process.ppid() or None
    except (psutil.Error, OSError):
        return None


def _read_ancestor(pid: int) -> _Ancestor:
    process = psutil.Process(pid)
    command = storable_command(process.cmdline())
    start_id = read_vitals(pid).start_id
    program, _, _arguments = short_command(command).partition(" ")
    name = storable(program.removesuffix(".exe"))
    job = Job(f"launcher:{pid}", kind="launcher", name=name, launcher_pid=pid, launcher_start_id=start_id)
    return _Ancestor(job, command, _parent_pid(process))


def _script_job(ancestors: Sequence[_Ancestor], command: Sequence[str], variables: Mapping[str, int]) -> Job | None:
    """torch.multiprocessing, Lightning and the like have no launcher but the Python script that starts the ranks."""
    script = next((ancestor for ancestor in ancestors if not _is_multiprocessing_worker(ancestor.command)), None)
    if script is None or not _is_python(script.command):
        return None
    if _is_multiprocessing_worker(command):
        return script.job
    is_parent = script is ancestors[0]
    if is_parent and _started_as_a_rank(script, command, variables):
        return script.job
    return None


def _slurm_job(variables: Mapping[str, int], owner: Owner | None) -> Job | None:
    job_id = owner.id if owner and owner.kind == "slurm" else variables.get("SLURM_JOB_ID")
    if job_id is None:
        return None
    return Job(f"slurm:{job_id}", kind="slurm", name=f"slurm job {job_id}")


def _is_python(command: Sequence[str]) -> bool:
    return len(command) > 0 and "python" in command[0].lower()


def _is_multiprocessing_worker(command: Sequence[str]) -> bool:
    return any(word.startswith("from multiprocessing.") for word in command)


def _started_as_a_rank(parent: _Ancestor, command: Sequence[str], variables: Mapping[str, int]) -> bool:
    """Whether the parent forked this process or gave it a rank. An inherited rank, as in a pod, is no sign."""
    if parent.command == tuple(command):
        return True
    if "RANK" not in variables and "LOCAL_RANK" not in variables:
        return False
    try:
        return job_variables(psutil.Process(parent.job.launcher_pid).environ()) != variables
    except (psutil.Error, OSError):
        return False
