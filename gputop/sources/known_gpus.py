"""Remembers the GPUs across a sampler's failures: every GPU keeps its entry and its index, and none looks fresh."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from gputop.analysis.no_readings import errors_of, silent_verdict
from gputop.analysis.usage import usage_of
from gputop.backends.device import blank
from gputop.errors import GputopError
from gputop.host.clock import with_clock
from gputop.model import SCHEMA, Error, Gpu, Host, Snapshot, Unknown, format_time
from gputop.text import MAX_MESSAGE, storable

_HOST_READINGS = ("cpu_pct", "memory_used_bytes", "memory_total_bytes")


class _Known(NamedTuple):
    gpu: Gpu
    answered_at: float
    """On the monotonic clock."""


class KnownGpus:
    def __init__(self, interval_s: float) -> None:
        self._interval_s = interval_s
        self._errors: tuple[Error, ...] = ()
        self._known: dict[int, _Known] = {}  # by index

    def record_failure(self, error: GputopError) -> None:
        self._errors = (Error(error.code, storable(str(error), MAX_MESSAGE)),)

    def failure_snapshot(self) -> Snapshot | None:
        """A snapshot for a tick that the sampler missed, if something is wrong."""
        if not self._errors:
            return None
        from gputop.host.machine import OS, host_name  # outside Linux this imports psutil, which is slow

        sampler_failed = self._errors[0].code.startswith("sampler_")
        status = "unresponsive" if sampler_failed else "lost"
        gpus = tuple(self._absent(index, status) for index in sorted(self._known))
        return error_snapshot(Host(host_name(), OS), self._interval_s, self._errors, gpus)

    def complete(self, snapshot: Snapshot) -> Snapshot:
        """Fill in what a new sampler can't know: the GPUs that were there before, and since when they are silent."""
        about_silence = set(errors_of(snapshot.gpus))  # these are made anew below, with the ages that are known here
        other_errors = tuple(error for error in snapshot.errors if error not in about_silence)
        snapshot = self._renumbered(replace(snapshot, errors=other_errors))
        self._errors = () if snapshot.gpus else snapshot.errors
        now = time.monotonic()
        present = {}
        for gpu in snapshot.gpus:
            if gpu.status in ("lost", "unresponsive"):
                gpu = self._with_history(gpu, now)
            self._known[gpu.index] = _Known(gpu, now - gpu.age_s)
            present[gpu.index] = gpu
        gpus = tuple(present.get(index) or self._absent(index, "lost") for index in sorted(self._known))
        general_errors = (error for error in snapshot.errors if error.gpu is None)
        lesser_errors = (error for error in snapshot.errors if error.gpu is not None)
        return replace(snapshot, gpus=gpus, errors=(*general_errors, *errors_of(gpus), *lesser_errors))

    def _with_history(self, gpu: Gpu, now: float) -> Gpu:
        """A silent GPU, with the name and the age that an earlier sampler knew."""
        known = self._known.get(gpu.index) or _Known(gpu, now - gpu.age_s)
        identity = known.gpu if known.gpu.name and not gpu.name else gpu
        age_s = max(gpu.age_s, now - known.answered_at)
        silent = blank(identity, gpu.status, Unknown(gpu.missing["processes"]), age_s)
        return replace(
            silent,
            verdict=silent_verdict(silent),
            warnings=gpu.warnings,
            events=gpu.events,
            cuda_visible=gpu.cuda_visible,
            cuda_index=gpu.cuda_index,
        )

    def _absent(self, index: int, status: str) -> Gpu:
        """The entry of a known GPU that no sampler reports now."""
        known = self._known[index]
        reason = Unknown.ERROR if status == "lost" else Unknown.TIMEOUT
        gpu = blank(known.gpu, status, reason, time.monotonic() - known.answered_at)
        return replace(gpu, verdict=silent_verdict(gpu))

    def _renumbered(self, snapshot: Snapshot) -> Snapshot:
        """A new sampler counts anew, so the GPUs behind one that has left the bus would move up."""
        old_indexes = {known.gpu.uuid: index for index, known in self._known.items()}
        if len(old_indexes) < len(self._known):
            return snapshot  # some GPUs share a UUID, so it can't tell them apart
        if all(old_indexes.get(gpu.uuid, gpu.index) == gpu.index for gpu in snapshot.gpus):
            return snapshot
        taken = {old_indexes[gpu.uuid] for gpu in snapshot.gpus if gpu.uuid in old_indexes}
        gpus = []
        for gpu in snapshot.gpus:
            index = old_indexes.pop(gpu.uuid, None)
            if index is None:
                index = _first_free(gpu.index, taken)
                taken.add(index)
            gpus.append(replace(gpu, index=index))
        moved: dict[int | None, int] = {old.index: new.index for old, new in zip(snapshot.gpus, gpus, strict=True)}
        errors = tuple(replace(error, gpu=moved.get(error.gpu)) for error in snapshot.errors)
        return replace(snapshot, gpus=tuple(gpus), usage=usage_of(gpus), errors=errors)


def _first_free(index: int, taken: set[int]) -> int:
    while index in taken:
        index += 1
    return index


def error_snapshot(host: Host, interval_s: float, errors: tuple[Error, ...], gpus: tuple[Gpu, ...] = ()) -> Snapshot:
    """The snapshot for a tick on which a host gave none. The host's own readings are unknown in it."""
    return Snapshot(
        schema=SCHEMA,
        time=format_time(time.time()),
        interval_s=interval_s,
        host=replace(with_clock(host), missing=dict.fromkeys(_HOST_READINGS, Unknown.ERROR.value)),
        gpus=gpus,
        errors=errors,
    )
