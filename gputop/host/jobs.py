"""The job that a process belongs to, and its rank in it."""

import re
from collections.abc import Mapping, Sequence

import psutil

from gputop.host.vitals import read_vitals
from gputop.model import Job, Owner
from gputop.text import short_command, storable

# Nothing else of an environment is ever kept, since it holds secrets; and of these only whole numbers.
RANK_KEYS = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
LOCAL_RANK_KEYS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID")
_KEYS = (*RANK_KEYS, *LOCAL_RANK_KEYS, "SLURM_JOB_ID")

_LAUNCHER = re.compile(
    r"torchrun|torch\.distributed\.(run|launch)|accelerate(-launch|\.commands\.launch)?|deepspeed(\.launcher\.\w+)?"
    r"|horovodrun|mpirun|mpiexec(\.hydra)?|orterun|prterun|orted|prted|hydra_pmi_proxy"
)
_MAX_ANCESTORS = 6


def numbers_in(environment: Mapping[str, str]) -> dict[str, int]:
    return {key: int(value) for key in _KEYS if re.fullmatch(r"[0-9]{1,15}", value := environment.get(key, ""))}


def first_of(numbers: Mapping[str, int], keys: Sequence[str]) -> int | None:
    return next((numbers[key] for key in keys if key in numbers), None)


def parent_pid(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid() or None
    except (psutil.Error, OSError):
        return None


class JobFinder:
    """Remembers ancestors, which a batch of new processes mostly shares."""

    def __init__(self) -> None:
        self._ancestors: dict[int, tuple[Job | None, bool, int | None]] = {}

    def _ancestor(self, pid: int) -> tuple[Job | None, bool, int | None]:
        """The job that it would lead, whether it is Python, and its parent."""
        if pid not in self._ancestors:
            try:
                command, start_id = psutil.Process(pid).cmdline() or [""], read_vitals(pid).start_id
            except (psutil.Error, OSError):
                return None, False, None
            name = storable(short_command(command).partition(" ")[0].removesuffix(".exe"))
            job = Job(f"launcher:{pid}", "launcher", name, pid, start_id)
            self._ancestors[pid] = (job, "python" in command[0].lower(), parent_pid(pid))
        return self._ancestors[pid]

    def find(self, pid: int, command: Sequence[str], numbers: Mapping[str, int], owner: Owner | None) -> Job | None:
        parent = ancestor = parent_pid(pid)
        for _ in range(_MAX_ANCESTORS):
            if not ancestor:
                break
            job, _is_python, ancestor = self._ancestor(ancestor)
            if job and _LAUNCHER.fullmatch(job.name):
                return job
        # torch.multiprocessing, Lightning and the like have no launcher but the script that starts the ranks.
        if parent and ("RANK" in numbers or "LOCAL_RANK" in numbers or "--multiprocessing-fork" in command):
            job, is_python, _ = self._ancestor(parent)
            if is_python:
                return job
        slurm = owner.id if owner and owner.kind == "slurm" else numbers.get("SLURM_JOB_ID")
        return None if slurm is None else Job(f"slurm:{slurm}", "slurm", f"slurm job {slurm}")
