"""Reads how long threads have run and queued for a core, what they sleep on, and what they have written."""

import os
import re
import sys
import time

import psutil

from gputop.host.activity.model import Sleep, Task
from gputop.text import storable

_WORTH_NAMING_S = 0.2  # a job can have hundreds of threads that never run
_NS_PER_S = 1e9
_GLIMPSES = 10
_BETWEEN_GLIMPSES_S = 0.003
_QUEUE_FUNCTIONS = re.compile(rb"futex|pipe|poll|unix_stream")
_WRITTEN = re.compile(rb"wchar: (\d+)")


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
    match _read(pid, thread_id, "schedstat").split():
        case [running_ns, queued_ns, turns] if int(turns):
            return Task(int(running_ns) / _NS_PER_S, int(queued_ns) / _NS_PER_S)
    return None


def sleeps_on(pid: int) -> Sleep | None:
    """Of the main thread, at this moment. None if it runs, or the system doesn't say."""
    function = _read(pid, pid, "wchan")
    if function in (b"", b"0"):
        return None
    if b"ep_poll" in function or b"epoll" in function:
        return Sleep.EVENT_LOOP
    return Sleep.QUEUE if _QUEUE_FUNCTIONS.search(function) else Sleep.OTHER


def runs_an_event_loop(pid: int) -> bool:
    """It looks several times, since one look may find the main thread at work, or in a 5 ms wait for the GIL."""
    for _ in range(_GLIMPSES):
        if sleeps_on(pid) is Sleep.EVENT_LOOP:
            return True
        time.sleep(_BETWEEN_GLIMPSES_S)
    return False


def written_bytes(process: psutil.Process) -> int | None:
    if sys.platform == "linux":
        # The whole process's count would take in all that its ended workers had sent through their pipes.
        # Characters, unlike bytes, include the file systems that are in memory.
        found = _WRITTEN.search(_read(process.pid, process.pid, "io"))
        return int(found[1]) if found else None
    try:
        return int(process.io_counters().write_bytes)
    except (psutil.Error, OSError):
        return None


def _read(pid: int, thread_id: int, name: str) -> bytes:
    if sys.platform != "linux":
        return b""
    try:
        file = os.open(f"/proc/{pid}/task/{thread_id}/{name}", os.O_RDONLY)  # cheaper than `open`, for each of many
        try:
            return os.read(file, 256)
        finally:
            os.close(file)
    except OSError:
        return b""
