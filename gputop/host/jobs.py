"""Which processes are one job, and what rank each has. It is decided here alone, and read as `Process.job_key`."""

import re
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from gputop.host.lineage import (
    LOCAL_RANK_KEYS,
    RANK_KEYS,
    Ancestor,
    Program,
    count_shared_queues,
    count_shared_semaphores,
    share_a_pipe,
)
from gputop.host.owners import slurm_step_of
from gputop.model import Job, Owner
from gputop.text import storable
from gputop.text.commands import family_name, short_command

_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.launch)?|deepspeed(\.launcher\.\w+)?"
    r"|horovodrun|mpi(run|exec)(\.\w+)?|orterun|prterun|orted|prted|hydra_pmi_proxy"
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here on, Slurm numbers the batch script, salloc's shell and ssh logins
_QUEUES_OF_A_POOL = 2  # one for the tasks, and one for their results
_SEMAPHORES_OF_A_POOL = 4  # each queue has a lock for either end


class Identity(NamedTuple):
    owner: Owner | None = None
    job: Job | None = None
    rank: int | None = None
    local_rank: int | None = None
    inherited_from: int | None = None
    """The parent's PID, if the process has only the parent's variables."""
    slurm_task: int | None = None


def identify(own: Program, ancestors: Sequence[Ancestor], owner: Owner | None) -> Identity:
    """What a process and its ancestors tell. `reconcile` adds what only the other processes on the GPUs can."""
    inherited_from = _inherited_from(own, ancestors)
    # A wrapper hands its rank on to the program that it runs, but a program's workers don't get its rank.
    is_a_worker = inherited_from is not None and _is_a_worker(own, ancestors[0].program)
    rank, local_rank = (None, None) if is_a_worker else ranks_in(own.variables)
    identity = Identity(_with_job_number(owner, own, ancestors), None, rank, local_rank, inherited_from)

    for ancestor in ancestors:
        if _LAUNCHER.fullmatch(_name_of(ancestor.program.command)):
            return identity._replace(job=_job_of(ancestor))
    if script := _script_that_started(own, ancestors):
        is_a_trial = rank is None and _is_in_a_pool(own, script.program)
        return identity if is_a_trial else identity._replace(job=_job_of(script))
    return _in_slurm(identity, own, ancestors)


def reconcile(identities: Mapping[int, Identity]) -> dict[int, Identity]:
    """Takes and gives them by PID, for all of the processes on a host's GPUs."""
    reconciled = dict(identities)
    by_job: defaultdict[Job | None, list[int]] = defaultdict(list)
    for pid, identity in identities.items():
        by_job[identity.job].append(pid)
    for job, pids in by_job.items():
        for pid in _with_a_shared_rank({pid: identities[pid] for pid in pids}):
            reconciled[pid] = reconciled[pid]._replace(rank=None, local_rank=None)
        is_one_task = len({identities[pid].slurm_task for pid in pids}) == 1
        if job and job.kind == "slurm" and len(pids) > 1 and is_one_task:  # such as a shell that runs several programs
            reconciled |= {pid: reconciled[pid]._replace(job=None) for pid in pids}
    for job in by_job:
        if job and job.launcher_pid in reconciled:  # a script that starts its own ranks is one of them
            reconciled[job.launcher_pid] = reconciled[job.launcher_pid]._replace(job=job)
    return reconciled


# --- Ranks


def ranks_in(variables: Mapping[str, int]) -> tuple[int | None, int | None]:
    """The rank and the local rank."""
    rank = _first_set(variables, RANK_KEYS)
    # Slurm's number is a task's, and says nothing of ranks that the task then started itself.
    started_by_a_task = "LOCAL_RANK" in variables and variables["LOCAL_RANK"] != variables.get("SLURM_LOCALID")
    if rank is None and not started_by_a_task:
        rank = variables.get("SLURM_PROCID")
    return rank, _first_set(variables, LOCAL_RANK_KEYS)


def _first_set(variables: Mapping[str, int], keys: Sequence[str]) -> int | None:
    return next((variables[key] for key in keys if key in variables), None)


def _inherited_from(own: Program, ancestors: Sequence[Ancestor]) -> int | None:
    if not own.variables or not ancestors:
        return None
    parent = ancestors[0].program
    # A title leaves nothing to compare with, but Slurm's and MPI's variables never come from a Python program.
    was_wiped = parent.is_python and parent.has_a_title and not parent.variables and not _has_a_pytorch_rank(own)
    return parent.pid if own.variables == parent.variables or was_wiped else None


def _with_a_shared_rank(identities: Mapping[int, Identity]) -> list[int]:
    """A rank that several processes have inherited is not theirs, unless one of them started the others."""
    holders: defaultdict[object, list[int]] = defaultdict(list)
    for pid, identity in identities.items():
        holders[identity.owner, identity.rank, identity.local_rank].append(pid)
    heirs = []
    for pids in holders.values():
        if len(pids) > 1:
            parents = {identities[pid].inherited_from for pid in pids}
            heirs += [pid for pid in pids if identities[pid].inherited_from and pid not in parents]
    return heirs


def _has_a_pytorch_rank(program: Program) -> bool:
    return "RANK" in program.variables or "LOCAL_RANK" in program.variables


# --- Launchers, and scripts that start their own ranks


@lru_cache(maxsize=16)  # a batch of new processes mostly has the same ancestors
def _name_of(command: tuple[str, ...]) -> str:
    name, _, _arguments = short_command(command).partition(" ")
    return storable(name.removesuffix(".exe"))


def _job_of(launcher: Ancestor) -> Job:
    pid = launcher.program.pid
    return Job(f"launcher:{pid}", "launcher", _name_of(launcher.program.command), pid, launcher.start_id)


def _script_that_started(own: Program, ancestors: Sequence[Ancestor]) -> Ancestor | None:
    """torch.multiprocessing, Lightning, vLLM and the like have no launcher but the program that starts the workers."""
    script = next((ancestor for ancestor in ancestors if not ancestor.program.is_multiprocessing_worker), None)
    if script is None:
        return None
    if own.is_multiprocessing_worker:
        return script if script.program.is_python else None
    parent = ancestors[0].program
    if _is_a_titled_worker(own, parent):
        return script
    if script is ancestors[0] and parent.is_python and _started_as_a_rank(own, parent):
        return script
    return None


def _is_a_worker(own: Program, parent: Program) -> bool:
    return own.is_multiprocessing_worker or _is_a_fork(own, parent) or _is_a_titled_worker(own, parent)


def _is_a_titled_worker(own: Program, parent: Program) -> bool:
    """Its command line no longer says how it was started, and a script may also start runs that are independent."""
    family = family_name(parent.command[0]) if parent.has_a_title else None
    if family and own.command and family_name(own.command[0]) == family:
        return True
    return own.has_a_title and parent.is_python and share_a_pipe(own, parent) is not False


def _started_as_a_rank(own: Program, parent: Program) -> bool:
    """Whether the parent forked this process or gave it a rank. An inherited rank, as in a pod, is no sign."""
    if _is_a_fork(own, parent):
        return True
    may_be_inspected = parent.executable is not None
    return _has_a_pytorch_rank(own) and may_be_inspected and own.variables != parent.variables


def _is_a_fork(own: Program, parent: Program) -> bool:
    return own.command == parent.command and sys.platform != "win32"


def _is_in_a_pool(own: Program, script: Program) -> bool:
    """A worker of a Pool or a ProcessPoolExecutor takes whatever task comes, and waits for no other worker.

    Ranks that `torch.multiprocessing` starts have the same command, but not a pool's queues. A server's workers may
    have queues, but they set titles.
    """
    if own.has_a_title or count_shared_queues(own, script) < _QUEUES_OF_A_POOL:
        return False
    # A fork inherits all of its parent's pipes, such as those with which a notebook captures its output.
    return own.is_multiprocessing_worker or count_shared_semaphores(own, script) >= _SEMAPHORES_OF_A_POOL


# --- Slurm


def _with_job_number(owner: Owner | None, own: Program, ancestors: Sequence[Ancestor]) -> Owner | None:
    """From version 26.05, Slurm names a job's cgroup by an ID that is not the number which people know."""
    if owner is None or owner.kind != "slurm" or owner.id.isdecimal():
        return owner
    number = _slurm_variables(own, ancestors).get("SLURM_JOB_ID")
    return owner if number is None else replace(owner, id=str(number))


def _in_slurm(identity: Identity, own: Program, ancestors: Sequence[Ancestor]) -> Identity:
    """The tasks of one step are a job. Its ID is the same on each of the step's hosts."""
    owner, variables = identity.owner, _slurm_variables(own, ancestors)
    number = owner.id if owner and owner.kind == "slurm" else variables.get("SLURM_JOB_ID")
    if number is None:
        return identity
    if variables:
        step, task = variables.get("SLURM_STEP_ID"), ranks_in(variables)[0]
    else:  # another user's environment can't be read, but the cgroup can
        step, task = slurm_step_of(own.pid)
    if step is not None and step >= _FIRST_SPECIAL_STEP:
        step = None
    name = str(number) if step is None else f"{number}.{step}"
    return identity._replace(job=Job(f"slurm:{name}", "slurm", f"slurm job {name}", step=step), slurm_task=task)


def _slurm_variables(own: Program, ancestors: Sequence[Ancestor]) -> Mapping[str, int]:
    """A process that has lost its environment is in its ancestors' job."""
    programs = [own] if own.variables else [ancestor.program for ancestor in ancestors]
    return next((each.variables for each in programs if "SLURM_JOB_ID" in each.variables), own.variables)
