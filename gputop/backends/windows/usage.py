"""One adapter's counters, added up as Task Manager does."""

import re
from collections import defaultdict

from gputop.backends.windows.pdh import Sample

_VIDEO = {"encoder_pct": re.compile("video.?(encode|codec)"), "decoder_pct": re.compile("video.?(decode|codec)")}


class Usage:
    """Every figure is a number, or as a string the reason why there is none."""

    def __init__(self, sample: Sample, luid: int) -> None:
        self._sample, self._luid = sample, luid
        self.dedicated_bytes, self.shared_bytes = self._whole("dedicated"), self._whole("shared")
        self._memory = {"memory_bytes": self._by_pid("process_dedicated"),
                        "shared_memory_bytes": self._by_pid("process_shared")}  # fmt: skip
        self._shares: dict[int, float | str] = {}
        self.computing: set[int] = set()
        """The PIDs with work on an engine for computing."""
        self.loads = self._loads()
        """Of the whole GPU, by the name of the field."""
        tables = [table for table in self._memory.values() if not isinstance(table, str)]
        active = {pid for pid, share in self._shares.items() if share and not isinstance(share, str)}
        self.pids: set[int] | str = (active | {pid for table in tables for pid, size in table.items() if size}) - {0}
        """Those that hold memory or work."""
        if not tables and isinstance(self.loads["util_pct"], str):
            self.pids = self.loads["util_pct"]

    def _by_pid(self, counter: str) -> dict[int, int | str] | str:
        items = self._sample.of(counter, self._luid)
        if isinstance(items, str):
            return items
        sizes: dict[int, int | str] = {}
        for instance, value in items:  # a linked adapter has one for each chip
            so_far = sizes.get(instance.pid, 0)
            sizes[instance.pid] = "invalid" if value is None or isinstance(so_far, str) else so_far + int(value)
        return sizes

    def _whole(self, counter: str) -> int | str:
        """Not the sum over processes, each of which also counts what it shares with others."""
        sizes = self._by_pid(counter)
        return sizes if isinstance(sizes, str) else sizes.get(0, "unsupported")

    def _loads(self) -> dict[str, float | str]:
        """An engine's load is the sum over processes. That of a GPU or a process is its busiest engine's."""
        items = self._sample.of("load", self._luid)
        if isinstance(items, str):
            return dict.fromkeys(("util_pct", *_VIDEO), items)
        if not items:  # nobody has it open, or the counters don't know it
            return {"util_pct": "unsupported" if isinstance(self.dedicated_bytes, str) else 0.0}
        engines: defaultdict[tuple[str, str], float] = defaultdict(float)
        types = {}
        for instance, value in items:
            before = self._shares.setdefault(instance.pid, "warming_up")
            if value is None:
                continue
            engines[instance.engine] += value
            types[instance.engine] = instance.engine_type
            self._shares[instance.pid] = value if isinstance(before, str) else max(before, value)
            if value and instance.engine_type.startswith(("cuda", "compute")):
                self.computing.add(instance.pid)
        loads: dict[str, float | str] = {"util_pct": _percent(max(engines.values(), default="warming_up"))}
        for path, pattern in _VIDEO.items():
            of_its_kind = (load for engine, load in engines.items() if pattern.match(types[engine]))
            loads[path] = _percent(max(of_its_kind, default="unsupported"))
        return loads

    def of(self, pid: int) -> dict[str, float | str]:
        """A process's figures, by the name of the field."""
        figures: dict[str, float | str] = {
            field: sizes if isinstance(sizes, str) else sizes.get(pid, "warming_up")
            for field, sizes in self._memory.items()
        }
        whole = self.loads["util_pct"]
        unlisted = whole if isinstance(whole, str) else "warming_up" if isinstance(figures["memory_bytes"], str) else 0
        return figures | {"util_pct": _percent(self._shares.get(pid, unlisted))}


def _percent(value: float | str) -> float | str:
    return value if isinstance(value, str) else round(min(float(value), 100.0), 1)
