"""Who may read a process's memory, and how a job that gputop starts lets it do so under Yama."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from gputop import injected
from gputop.host.process_stat import read_stat
from gputop.host.relatives import own_user
from gputop.model import Process

PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
WHY_AS_ROOT = '`sudo "$(command -v gputop)" why {pid}`'  # sudo's own PATH lacks a virtual environment

# The values of that setting.
ONLY_ANCESTORS = 1
ONLY_ROOT = 2
NOBODY = 3


def ptrace_scope() -> int:
    """0 where there is no Yama, as that allows the same."""
    try:
        return int(PTRACE_SCOPE.read_text())
    except (OSError, ValueError):
        return 0


def is_root() -> bool:
    return sys.platform != "win32" and os.geteuid() == 0


def is_ours(process: Process) -> bool:
    return process.user is not None and process.user == own_user()


def how_to_get_stacks(process: Process, started_by_gputop: bool = False) -> str:
    """For a process whose stacks were denied."""
    if sys.platform == "win32":
        return "Windows denies reading this process: run gputop as administrator to get the lines."
    scope = ptrace_scope()
    with_sudo = WHY_AS_ROOT.format(pid=process.pid)
    if scope == NOBODY:
        return "Yama's ptrace_scope is 3, so nobody can read the stacks until the machine restarts with a lower one."
    if is_root():
        return "Even root may not read this process. To get the lines in a container, add the capability SYS_PTRACE."
    if not is_ours(process):
        return f"The job is another user's. To get the lines, run {with_sudo}."
    if scope == ONLY_ANCESTORS and started_by_gputop:
        return "Yama's ptrace_scope is 1. To get the lines, let the job's Python keep PYTHONPATH: no -I, -E or -S."
    if scope == ONLY_ANCESTORS:
        with_run = "start the job with `gputop run --why -- CMD`"
        return f"Yama's ptrace_scope is 1. To get the lines, {with_run}, or run {with_sudo}."
    cause = "Yama's ptrace_scope is 2" if scope == ONLY_ROOT else "The system denies reading this process"
    return f"{cause}. To get the lines, run {with_sudo}."


def job_environment(reader_pid: int) -> dict[str, str]:
    """The variables with which each Python process of a job names its reader. Only ONLY_ANCESTORS calls for that."""
    return injected.python_environment() | {"GPUTOP_READER": f"{reader_pid} {read_stat(reader_pid).start_id}"}


def possible_runs(pid: int) -> list[int]:
    """The PIDs that may be the `gputop run --why` whose reader this process has named, the likeliest first."""
    if ptrace_scope() != ONLY_ANCESTORS:
        return []
    pids = []
    with suppress(psutil.Error, OSError, LookupError, ValueError):  # setproctitle overwrites the environment
        pids.append(psutil.Process(int(psutil.Process(pid).environ()["GPUTOP_READER"].split()[0])).ppid())
    with suppress(psutil.Error, OSError):  # and a daemon has left its ancestors
        pids += [ancestor.pid for ancestor in psutil.Process(pid).parents()]
    return [*pids, os.getpid()]
