"""Reads how long threads have run, and how long they have queued for a core."""

import os
import sys

import psutil

from gputop.host.activity.model import Task
from gputop.text import storable

_WORTH_NAMING_S = 0.2  # a job can have hundreds of threads that never run
_NS_PER_S = 1e9


def read_threads(process: psutil.Process) -> tuple[Task, dict[int, Task]]:
    """The main thread, and the others by their IDs."""
    if main := scheduler_times(process.pid, process.pid):
        return main, _other_threads(process.pid)
    # This kernel keeps no scheduler statistics. Windows lists the oldest thread first.
    tasks = {thread.id: Task(thread.user_time + thread.system_time, None) for thread in process.threads()}
    if not tasks:
        raise psutil.NoSuchProcess(process.pid)
    main_id = process.pid if process.pid in tasks else next(iter(tasks))
    return tasks.pop(main_id), tasks


def _other_threads(pid: int) -> dict[int, Task]:
    tasks = {}
    for thread_id in map(int, os.listdir(f"/proc/{pid}/task")):
        if thread_id != pid and (task := scheduler_times(pid, thread_id)):
            if task.running_s >= _WORTH_NAMING_S:
                task = task._replace(name=storable(_read(pid, thread_id, "comm").strip()))
            tasks[thread_id] = task
    return tasks


def scheduler_times(pid: int, thread_id: int) -> Task | None:
    """None for a thread that has ended, and on a kernel that doesn't count them."""
    match [int(word) for word in _read(pid, thread_id, "schedstat").split()]:
        case [running_ns, queued_ns, turns] if turns:
            return Task(running_ns / _NS_PER_S, queued_ns / _NS_PER_S)
    return None


def _read(pid: int, thread_id: int, name: str) -> bytes:
    if sys.platform != "linux":
        return b""
    try:
        with open(f"/proc/{pid}/task/{thread_id}/{name}", "rb", buffering=0) as file:
            return file.read(256)
    except OSError:
        return b""
