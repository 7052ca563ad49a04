"""What is said while the sampler is down: every GPU keeps its entry, and none of them looks fresh."""

import time

from msgspec.structs import replace

from gputop.analysis.analyst import silence
from gputop.backends.base import blank
from gputop.errors import GputopError
from gputop.model import SCHEMA, Error, Gpu, Host, Snapshot, format_time
from gputop.text import storable


class Outage:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._errors: tuple[Error, ...] = ()
        self._known: dict[int, tuple[Gpu, float]] = {}

    def begin(self, error: GputopError) -> None:
        self._errors = (Error(error.code, storable(str(error), 1000)),)

    def remember(self, snapshot: Snapshot) -> Snapshot:
        """Fill in what a new sampler can't know: the GPUs that were there before, and since when they are silent."""
        self._errors = () if snapshot.gpus else snapshot.errors
        now, gpus = time.monotonic(), {}
        for gpu in snapshot.gpus:
            known, answered_at = self._known.get(gpu.index, (gpu, now - gpu.age_s))
            if gpu.status in ("lost", "unresponsive"):
                names = {field: getattr(known, field) for field in ("uuid", "name", "pci_bus_id", "driver_version")}
                gpu = replace(gpu, age_s=round(max(gpu.age_s, now - answered_at), 1), **names if known.name else {})
                gpu = replace(gpu, verdict=silence(gpu))
            self._known[gpu.index] = (gpu, now - gpu.age_s)
            gpus[gpu.index] = gpu
        return replace(
            snapshot, gpus=tuple(gpus.get(index) or self._gone(index, "lost") for index in sorted(self._known))
        )

    def _gone(self, index: int, status: str) -> Gpu:
        known, answered_at = self._known[index]
        gpu = blank(known, status, "error" if status == "lost" else "timeout", time.monotonic() - answered_at)
        return replace(gpu, verdict=silence(gpu))

    def cover(self) -> Snapshot | None:
        """A snapshot for a tick that the sampler missed, if something is wrong."""
        if not self._errors:
            return None
        from gputop.host.machine import OS, host_name

        unknown = dict.fromkeys(("cpu_pct", "memory_used_bytes", "memory_total_bytes"), "error")
        status = "unresponsive" if self._errors[0].code.startswith("sampler_") else "lost"
        return Snapshot(
            schema=SCHEMA,
            time=format_time(time.time()),
            interval_s=self._interval_s,
            host=Host(host_name(), OS, missing=unknown),
            gpus=tuple(self._gone(index, status) for index in sorted(self._known)),
            errors=self._errors,
        )
