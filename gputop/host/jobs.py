"""The job that a process belongs to, and its rank in it."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import psutil

from gputop.host.vitals import read_vitals
from gputop.model import Job, Owner
from gputop.text import short_command, storable, storable_command

# Nothing else of an environment is ever kept, since it holds secrets; and of these only whole numbers.
RANK_KEYS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
LOCAL_RANK_KEYS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_KEYS = (*RANK_KEYS, *LOCAL_RANK_KEYS, "SLURM_JOB_ID")

_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.launch)?|deepspeed(\.launcher\.\w+)?"
    r"|horovodrun|mpi(run|exec)(\.\w+)?|orterun|prterun|orted|prted|hydra_pmi_proxy"
)
_MAX_ANCESTORS = 6


def numbers_in(environment: Mapping[str, str]) -> dict[str, int]:
    return {key: int(value) for key in _KEYS if re.fullmatch(r"[0-9]{1,15}", value := environment.get(key, ""))}


def ranks_in(numbers: Mapping[str, int]) -> tuple[int | None, int | None]:
    """The rank and the local rank."""
    # Slurm's number is a task's, and says nothing of ranks that the task then started itself.
    inherited = "LOCAL_RANK" in numbers and numbers["LOCAL_RANK"] != numbers.get("SLURM_LOCALID")
    rank = next((numbers[key] for key in RANK_KEYS if key in numbers and not (inherited and "SLURM" in key)), None)
    return rank, next((numbers[key] for key in LOCAL_RANK_KEYS if key in numbers), None)


def parent_pid(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid() or None
    except (psutil.Error, OSError):
        return None


class _Ancestor(NamedTuple):
    job: Job
    """The one that it would lead."""
    command: tuple[str, ...]
    parent: int | None


class JobFinder:
    """Remembers ancestors, which a batch of new processes mostly shares."""

    def __init__(self) -> None:
        self._known: dict[int, _Ancestor] = {}

    def _ancestors(self, pid: int) -> list[_Ancestor]:
        """The nearest first."""
        line: list[_Ancestor] = []
        parent = parent_pid(pid)
        while parent and len(line) < _MAX_ANCESTORS:
            if parent not in self._known:
                try:
                    command, start_id = storable_command(psutil.Process(parent).cmdline()), read_vitals(parent).start_id
                except (psutil.Error, OSError):
                    break
                name = storable(short_command(command).partition(" ")[0].removesuffix(".exe"))
                job = Job(f"launcher:{parent}", "launcher", name, parent, start_id)
                self._known[parent] = _Ancestor(job, command, parent_pid(parent))
            line.append(self._known[parent])
            parent = line[-1].parent
        return line

    def find(self, pid: int, command: Sequence[str], numbers: Mapping[str, int], owner: Owner | None) -> Job | None:
        ancestors = self._ancestors(pid)
        if launcher := next((each for each in ancestors if _LAUNCHER.fullmatch(each.job.name)), None):
            return launcher.job
        # torch.multiprocessing, Lightning and the like have no launcher but the script that starts the ranks.
        script = next((each for each in ancestors if not _is_worker(each.command)), None)
        is_python = script and "python" in "".join(script.command[:1]).lower()
        if (
            script
            and is_python
            and (_is_worker(command) or (script is ancestors[0] and _started(script, command, numbers)))
        ):
            return script.job
        slurm = owner.id if owner and owner.kind == "slurm" else numbers.get("SLURM_JOB_ID")
        return None if slurm is None else Job(f"slurm:{slurm}", "slurm", f"slurm job {slurm}")


def _is_worker(command: Sequence[str]) -> bool:
    return any(word.startswith("from multiprocessing.") for word in command)


def _started(parent: _Ancestor, command: Sequence[str], numbers: Mapping[str, int]) -> bool:
    """Whether it forked this process or gave it a rank. A rank that is merely inherited, as in a pod, is no sign."""
    if parent.command == tuple(command):
        return True
    if "RANK" not in numbers and "LOCAL_RANK" not in numbers:
        return False
    try:
        return numbers_in(psutil.Process(parent.job.launcher_pid).environ()) != numbers
    except (psutil.Error, OSError):
        return False
