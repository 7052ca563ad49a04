"""Builds a GPU's processes from the driver's listings and its estimates of their shares."""

import math
from typing import NamedTuple

from gputop.backends.nvml.listing import Listing
from gputop.backends.nvml.shares import Shares
from gputop.backends.readings import Readings, build_process
from gputop.model import GpuWarning, Process, Unknown

Listings = dict[int | None, Listing | Unknown]
"""By the index of the MIG slice. A GPU without slices has one listing, under None."""


class ProcessList(NamedTuple):
    processes: list[Process] | Unknown
    warnings: tuple[GpuWarning, ...] = ()


def read_processes(handle: object, listings: Listings, shares: Shares, readings: Readings) -> ProcessList:
    """`readings` must have the GPU's utilization and memory by now."""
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

    shares.update(handle, pids, readings.values.get("util_pct"))
    total_bytes = readings.values.get("memory.total_bytes", math.inf)
    processes = []
    for mig_index, listing in usable.items():
        processes += _processes_in(listing, mig_index, shares, total_bytes)
    if not failures:
        return ProcessList(processes)
    readings.set("memory.unattributed_bytes", failures[0])
    text = f"The driver's process list is suspect ({failures[0].value}): some processes may be missing."
    return ProcessList(processes, (GpuWarning("process_list_suspect", text),))


def _processes_in(listing: Listing, mig_index: int | None, shares: Shares, total_bytes: float) -> list[Process]:
    processes = []
    for pid, kinds in listing.kinds.items():
        memory_bytes = listing.memory_bytes[pid]
        if isinstance(memory_bytes, int) and memory_bytes > total_bytes:
            memory_bytes = Unknown.INVALID
        values: dict[str, float | Unknown] = {
            "shared_memory_bytes": Unknown.UNSUPPORTED,
            "memory_bytes": memory_bytes,
            "util_pct": shares.of(pid),
        }
        processes.append(build_process(pid, kinds, values, mig_index))
    return processes
