"""What the screen keeps showing although the latest snapshot lacks it."""

from msgspec.structs import replace

from gputop.host.vitals import is_alive
from gputop.model import Gpu, Process, Snapshot

_EVENTS_KEPT = 30


def carried_over(before: Snapshot, now: Snapshot, local: bool) -> Snapshot:
    known = {gpu.uuid: gpu for gpu in before.gpus}
    return replace(now, gpus=tuple(_merged(known.get(gpu.uuid, gpu), gpu, local) for gpu in now.gpus))


def _merged(before: Gpu, now: Gpu, local: bool) -> Gpu:
    if before.events != now.events:  # a sampler that was paused or has crashed starts without a log
        events = sorted({*before.events, *now.events}, key=lambda event: event.time)
        now = replace(now, events=tuple(events[-_EVENTS_KEPT:]))
    if now.status in ("lost", "unresponsive") and before.processes:  # just when somebody wants to end them
        alive = (each for each in before.processes if not local or is_alive(each.pid, each.start_id))
        now = replace(now, processes=tuple(map(_without_readings, alive)) or None)
    return now


def _without_readings(process: Process) -> Process:
    stale = ("memory_bytes", "shared_memory_bytes", "util_pct", "cpu_pct", "host_memory_bytes", "run_time_s", "idle_s")
    return replace(process, state=None, **dict.fromkeys(stale))
