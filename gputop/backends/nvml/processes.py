"""Lists the processes on a GPU or a MIG slice, with the memory that each holds and its share of the GPU."""

import ctypes
import struct
from functools import partial
from typing import NamedTuple

from gputop.backends.nvml.calls import Buffer, Caller, RecordBuffer, call_directly
from gputop.backends.nvml.library import Status
from gputop.backends.nvml.shares import Shares
from gputop.backends.readings import Readings, build_process
from gputop.catalog.readings import PROCESS_READINGS
from gputop.model import GpuWarning, Process, Unknown
from gputop.units import MIB

# The driver has one list for each kind of process.
_FUNCTIONS = {
    "compute": "nvmlDeviceGetComputeRunningProcesses",
    "graphics": "nvmlDeviceGetGraphicsRunningProcesses",
    "mps": "nvmlDeviceGetMPSComputeRunningProcesses",
}
# The PID and the bytes in nvmlProcessInfo_t, by the ending of the function's name, newest version first.
_RECORD_BY_VERSION = {
    "_v3": struct.Struct("=I4xQ8x"),
    "_v2": struct.Struct("=I4xQ8x"),
    "": struct.Struct("=I4xQ"),
}
_NOT_AVAILABLE = 2**64 - 1
_MAX_PID = 2**31 - 1

_MPS_SERVER_BYTES = 64 * MIB
_SMALLEST_CONTEXT_BYTES = 64 * MIB  # with one process on an H200, 9 MiB are nobody's


class PidList(NamedTuple):
    """The driver's three lists as one, by PID."""

    kinds: dict[int, tuple[str, ...]]
    memory_bytes: dict[int, int | Unknown]
    failure: Unknown | None
    """Why some processes may be missing."""


class PidLister:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._buffer = RecordBuffer()

    def read(self, handle: object) -> PidList | Unknown:
        listing = PidList(kinds={}, memory_bytes={}, failure=None)
        failures: dict[str, Unknown] = {}
        for kind, function in _FUNCTIONS.items():
            versions = [partial(self._fetch, handle, function, version) for version in _RECORD_BY_VERSION]
            records = self._caller.call_first(f"{kind} list", *versions)
            if records is Unknown.UNSUPPORTED and kind != "compute":
                continue  # a GPU without such a list has no such processes
            if isinstance(records, Unknown):
                failures[kind] = records
                continue
            for pid, used_bytes in records:
                if 0 < pid <= _MAX_PID:
                    _add(listing, pid, kind, used_bytes)
                else:
                    failures[kind] = Unknown.INVALID
        if not failures:
            return listing
        if "compute" in failures and not listing.kinds:
            return failures["compute"]
        first_failure, *_ = failures.values()
        return listing._replace(failure=first_failure)

    def _fetch(self, handle: object, function: str, version: str) -> list[tuple[int, int]]:
        def fill(count: ctypes.c_uint, buffer: Buffer) -> int:
            allow = (Status.INSUFFICIENT_SIZE,)
            return call_directly(function + version, handle, ctypes.byref(count), buffer, allow=allow)

        return self._buffer.fetch(fill, _RECORD_BY_VERSION[version])


def _add(listing: PidList, pid: int, kind: str, used_bytes: int) -> None:
    kinds = listing.kinds.get(pid, ())
    if kind not in kinds:
        listing.kinds[pid] = (*kinds, kind)
    if isinstance(listing.memory_bytes.get(pid), int):
        return  # each list repeats the same figure
    if used_bytes == _NOT_AVAILABLE:
        listing.memory_bytes[pid] = Unknown.UNSUPPORTED
    elif PROCESS_READINGS["memory_bytes"].is_plausible(used_bytes):
        listing.memory_bytes[pid] = used_bytes
    else:
        listing.memory_bytes[pid] = Unknown.INVALID


PidLists = dict[int | None, PidList | Unknown]
"""By the index of the MIG slice. A GPU without slices has one listing, under None."""


class ProcessList(NamedTuple):
    processes: list[Process] | Unknown
    warnings: tuple[GpuWarning, ...] = ()


def read_processes(handle: object, listings: PidLists, shares: Shares, readings: Readings) -> ProcessList:
    """`readings` must have the GPU's utilization by now."""
    usable = {}
    failures = []
    pids: set[int] = set()
    for mig_index, listing in listings.items():
        if isinstance(listing, Unknown):
            failures.append(listing)
            continue
        usable[mig_index] = listing
        pids.update(listing.kinds)
        if listing.failure:
            failures.append(listing.failure)
    if not usable:
        return ProcessList(failures[0])

    is_alone = not failures and None in usable and _has_one_user(usable[None], readings)
    shares.update(handle, pids, _busiest_engine_pct(readings), is_alone)
    processes = []
    for mig_index, listing in usable.items():
        processes += _processes_in(listing, mig_index, shares)
    if not failures:
        return ProcessList(processes)
    readings.set("memory.unattributed_bytes", failures[0])
    text = f"The driver's process list is suspect ({failures[0].value}): some processes may be missing."
    return ProcessList(processes, (GpuWarning("process_list_suspect", text),))


def _busiest_engine_pct(readings: Readings) -> float | None:
    if "util_pct" not in readings.values:
        return None
    return float(max(readings.values.get(path, 0) for path in ("util_pct", "encoder_pct", "decoder_pct")))


def _has_one_user(listing: PidList, readings: Readings) -> bool:
    """A process of another container may be missing from the list, but its memory still counts as used."""
    if len(listing.memory_bytes) != 1:
        return False
    (own_bytes,) = listing.memory_bytes.values()
    used_bytes = readings.get("memory.used_bytes")
    if isinstance(own_bytes, Unknown) or isinstance(used_bytes, Unknown):
        return False
    return bool(abs(used_bytes - own_bytes) < _SMALLEST_CONTEXT_BYTES)


def _works_for_others(pid: int, listing: PidList, shares: Shares) -> bool:
    """Older drivers list MPS clients like any other process. Their server works with next to no memory."""
    memory_bytes = listing.memory_bytes[pid]
    is_tiny = not isinstance(memory_bytes, Unknown) and 0 < memory_bytes < _MPS_SERVER_BYTES
    if not is_tiny or listing.kinds[pid] != ("compute",):
        return False
    share_pct = shares.of(pid, is_an_mps_client=False)
    return not isinstance(share_pct, Unknown) and share_pct > 0


def _processes_in(listing: PidList, mig_index: int | None, shares: Shares) -> list[Process]:
    has_an_mps_server = any(_works_for_others(pid, listing, shares) for pid in listing.kinds)
    processes = []
    for pid, kinds in listing.kinds.items():
        values: dict[str, float | Unknown] = {
            "shared_memory_bytes": Unknown.UNSUPPORTED,
            "memory_bytes": listing.memory_bytes[pid],
            "util_pct": shares.of(pid, is_an_mps_client="mps" in kinds or (has_an_mps_server and "compute" in kinds)),
        }
        processes.append(build_process(pid, kinds, values, mig_index))
    return processes
