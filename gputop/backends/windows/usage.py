"""Adds up one adapter's counters as Task Manager does.

An engine's load is the sum over processes. The load of a GPU or of a process is that of its busiest engine.
"""

import re
from collections import defaultdict

from gputop.backends.readings import build_process, sum_of
from gputop.backends.windows import pdh
from gputop.model import Process, Unknown

# By reading, the types of the engines that count towards it.
_VIDEO_ENGINES = {
    "encoder_pct": re.compile("video.?(encode|codec)"),
    "decoder_pct": re.compile("video.?(decode|codec)"),
}
_COMPUTE_ENGINES = ("cuda", "compute")

_BytesByPid = dict[int, int | Unknown]


class AdapterUsage:
    def __init__(self, sample: pdh.Sample, luid: int, dedicated_size: int | None, unified: bool) -> None:
        """`unified` says that dedicated and shared memory are both system RAM, and so count as one."""
        self._dedicated_size = dedicated_size
        self._unified = unified
        # These are not the sums over processes, each of which also counts what it shares with others.
        self._dedicated_bytes = _bytes_of_adapter(sample.of(pdh.ADAPTER_DEDICATED, luid))
        self.shared_bytes = _bytes_of_adapter(sample.of(pdh.ADAPTER_SHARED, luid))
        self.used_bytes = sum_of(self._dedicated_bytes, self.shared_bytes) if unified else self._dedicated_bytes
        self._dedicated_by_pid = _bytes_by_pid(sample.of(pdh.PROCESS_DEDICATED, luid))
        self._shared_by_pid = _bytes_by_pid(sample.of(pdh.PROCESS_SHARED, luid))

        self._interrupted = {instance for instance in sample.interrupted if instance.luid == luid}
        load_items = sample.of(pdh.ENGINE_LOAD, luid)
        self.loads = self._loads_of_adapter(load_items)
        """Of the whole GPU, by the reading's path."""
        self._load_by_pid: dict[int, float | Unknown] = {}
        self._computing_pids: set[int] = set()
        if not isinstance(load_items, Unknown):
            self._note_process_loads(load_items)
        self.pids = self._active_pids()
        """Those that hold memory or work."""

    def process(self, pid: int) -> Process:
        kinds = ("compute", "graphics") if pid in self._computing_pids else ("graphics",)
        return build_process(pid, kinds, self.values_of(pid))

    def values_of(self, pid: int) -> dict[str, float | Unknown]:
        """A process's readings, by field."""
        memory_bytes = _bytes_of_process(self._dedicated_by_pid, pid)
        shared_bytes = _bytes_of_process(self._shared_by_pid, pid)
        load = _as_percent(self._load_of(pid, memory_bytes))
        if self._dedicated_size and not isinstance(memory_bytes, Unknown) and memory_bytes > self._dedicated_size:
            memory_bytes = Unknown.INVALID  # a fault of Windows lets this figure grow without end
        if self._unified:
            memory_bytes = sum_of(memory_bytes, shared_bytes)
            shared_bytes = Unknown.UNSUPPORTED
        return {"memory_bytes": memory_bytes, "shared_memory_bytes": shared_bytes, "util_pct": load}

    def _load_of(self, pid: int, memory_bytes: int | Unknown) -> float | Unknown:
        if pid in self._load_by_pid:
            return self._load_by_pid[pid]
        if isinstance(self.loads["util_pct"], Unknown):
            return self.loads["util_pct"]
        if isinstance(memory_bytes, Unknown):  # the counters don't know this process yet
            return Unknown.WARMING_UP
        return 0

    def _loads_of_adapter(self, items: pdh.Items | Unknown) -> dict[str, float | Unknown]:
        if isinstance(items, Unknown):
            return dict.fromkeys(("util_pct", *_VIDEO_ENGINES), items)
        if items:
            return _busiest_engines(items, self._interrupted)
        if isinstance(self._dedicated_bytes, Unknown):  # the counters don't know this adapter
            return {"util_pct": Unknown.UNSUPPORTED}
        return {"util_pct": 0.0}  # nobody has it open

    def _note_process_loads(self, items: pdh.Items) -> None:
        items_by_pid: defaultdict[int, pdh.Items] = defaultdict(list)
        for instance, load in items:
            items_by_pid[instance.pid].append((instance, load))
            if instance.engine_type.startswith(_COMPUTE_ENGINES) and (load or instance in self._interrupted):
                self._computing_pids.add(instance.pid)
        for pid, own_items in items_by_pid.items():
            self._load_by_pid[pid] = _busiest(own_items, self._interrupted)

    def _active_pids(self) -> set[int] | Unknown:
        if Unknown.ERROR in (self._dedicated_by_pid, self._shared_by_pid):  # the others would seem to have ended
            return Unknown.ERROR
        tables = [table for table in (self._dedicated_by_pid, self._shared_by_pid) if not isinstance(table, Unknown)]
        is_counted = any(tables) or (tables and not isinstance(self._dedicated_bytes, Unknown))
        if not is_counted and isinstance(self.loads["util_pct"], Unknown):
            return self.loads["util_pct"]
        pids = {pid for pid, load in self._load_by_pid.items() if load not in (0, Unknown.WARMING_UP)}
        for table in tables:
            pids.update(pid for pid, size in table.items() if size != 0)  # an invalid size may be a real one
        return pids - {pdh.WHOLE_ADAPTER}


def _bytes_by_pid(items: pdh.Items | Unknown) -> _BytesByPid | Unknown:
    if isinstance(items, Unknown):
        return items
    sizes: _BytesByPid = {}
    for instance, size in items:  # a linked adapter has one for each chip
        so_far = sizes.get(instance.pid, 0)
        if size is None or isinstance(so_far, Unknown):
            sizes[instance.pid] = Unknown.INVALID
        else:
            sizes[instance.pid] = so_far + int(size)
    return sizes


def _bytes_of_adapter(items: pdh.Items | Unknown) -> int | Unknown:
    sizes = _bytes_by_pid(items)
    if isinstance(sizes, Unknown):
        return sizes
    return sizes.get(pdh.WHOLE_ADAPTER, Unknown.UNSUPPORTED)


def _bytes_of_process(sizes: _BytesByPid | Unknown, pid: int) -> int | Unknown:
    if isinstance(sizes, Unknown):
        return sizes
    return sizes.get(pid, Unknown.WARMING_UP)


def _busiest_engines(items: pdh.Items, interrupted: set[pdh.Instance]) -> dict[str, float | Unknown]:
    """By the reading's path, the load of the busiest engine that counts towards it."""
    loads = {"util_pct": _as_percent(_busiest(items, interrupted))}
    engine_types = {instance.engine_type for instance, _load in items}
    for path, pattern in _VIDEO_ENGINES.items():
        video_types = set(filter(pattern.match, engine_types))
        matching = [(instance, load) for instance, load in items if instance.engine_type in video_types]
        loads[path] = _as_percent(_busiest(matching, interrupted)) if matching else Unknown.UNSUPPORTED
    return loads


def _busiest(items: pdh.Items, interrupted: set[pdh.Instance]) -> float | Unknown:
    """Unknown where it lacks a load that worked just before, or where only a lacking one could be above 0."""
    load_by_engine: defaultdict[str, float] = defaultdict(float)
    is_complete = True
    for instance, load in items:
        if load is not None:
            load_by_engine[instance.engine] += load
        elif instance in interrupted:
            return Unknown.INVALID
        else:
            is_complete = False
    highest = max(load_by_engine.values(), default=0)
    return highest if highest or is_complete else Unknown.WARMING_UP


def _as_percent(load: float | Unknown) -> float | Unknown:
    if isinstance(load, Unknown):
        return load
    return round(min(float(load), 100.0), 1)
