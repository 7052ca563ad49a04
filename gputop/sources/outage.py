"""What is said while the sampler is down: every GPU keeps its entry, and none of them looks fresh."""

import time
from itertools import count

from msgspec.structs import replace

from gputop.analysis.silence import errors_of, silent_verdict
from gputop.analysis.usage import usage_of
from gputop.backends.device import blank
from gputop.errors import GputopError
from gputop.model import SCHEMA, Error, Gpu, Host, Snapshot, Unknown, format_time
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
        snapshot = self._renumbered(snapshot)
        self._errors = () if snapshot.gpus else snapshot.errors
        now, gpus = time.monotonic(), {}
        for gpu in snapshot.gpus:
            known, answered_at = self._known.get(gpu.index, (gpu, now - gpu.age_s))
            if gpu.status in ("lost", "unresponsive"):
                named = known if known.name and not gpu.name else gpu
                silent = blank(named, gpu.status, Unknown(gpu.missing["processes"]), max(gpu.age_s, now - answered_at))
                gpu = replace(silent, verdict=silent_verdict(silent), warnings=gpu.warnings, events=gpu.events,
                              cuda_visible=gpu.cuda_visible, cuda_index=gpu.cuda_index)  # fmt: skip
            self._known[gpu.index] = (gpu, now - gpu.age_s)
            gpus[gpu.index] = gpu
        everyone = tuple(gpus.get(index) or self._gone(index, "lost") for index in sorted(self._known))
        general = (error for error in snapshot.errors if error.gpu is None)
        return replace(snapshot, gpus=everyone, errors=(*general, *errors_of(everyone)))

    def _renumbered(self, snapshot: Snapshot) -> Snapshot:
        """A new sampler counts anew, so the GPUs behind one that has left the bus would move up."""
        index_of = {gpu.uuid: index for index, (gpu, _) in self._known.items()}
        if len(index_of) < len(self._known) or all(index_of.get(g.uuid, g.index) == g.index for g in snapshot.gpus):
            return snapshot
        taken, moved = {index_of[gpu.uuid] for gpu in snapshot.gpus if gpu.uuid in index_of}, {}
        for gpu in snapshot.gpus:
            spare = next(index for index in count(gpu.index) if index not in taken)
            moved[gpu.index] = index_of.pop(gpu.uuid, spare)
            taken.add(moved[gpu.index])
        gpus = tuple(replace(gpu, index=moved[gpu.index]) for gpu in snapshot.gpus)
        return replace(snapshot, gpus=gpus, usage=usage_of(gpus))

    def _gone(self, index: int, status: str) -> Gpu:
        known, answered_at = self._known[index]
        reason = Unknown.ERROR if status == "lost" else Unknown.TIMEOUT
        gpu = blank(known, status, reason, time.monotonic() - answered_at)
        return replace(gpu, verdict=silent_verdict(gpu))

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
