"""The causes that an inference server shows, each with that server's own setting to change."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.causes.rules import Cause, cores_compute
from gputop.analysis.holders import is_job
from gputop.analysis.levels import Levels, lasts
from gputop.analysis.programs import is_partly_on_cpu, split_model_pct
from gputop.analysis.verdicts.evidence import WAITING_VERDICTS
from gputop.catalog.servers import SERVERS, ServerKind, kind_by_name
from gputop.model import Memory, Process, Server, Unknown

CAUSES_ON_THE_HOST = ("compiling", "cpu_limit", "tensor_unused")
"""Those of other jobs that hold for a server too. It has no loader, and its loop may spin while it has no work."""


class Serving(NamedTuple):
    """A server, and the GPU that it has to itself."""

    kind: ServerKind
    server: Server
    process: Process
    verdict: str
    levels: Levels
    memory: Memory
    has_had_many: bool = False
    """Lately. Answers that began together end together, and a look may fall before the next requests."""

    @property
    def running(self) -> int:
        return self.server.requests_running or 0

    @property
    def waiting(self) -> int:
        """A busy server always has a few that wait for its next step, and those don't count."""
        waiting = self.server.requests_waiting or 0
        return waiting if waiting >= self.running * thresholds.QUEUE_SHARE else 0

    @property
    def stands_still(self) -> bool:
        return self.server.tokens_per_s == 0 and not self.server.makes_progress

    @property
    def keeps_cores_busy(self) -> bool:
        """While its GPU waits. They may compute, or only spin."""
        cpu_pct, util_pct = self.process.cpu_pct or 0, self.levels.util_pct or 0
        if self.verdict not in WAITING_VERDICTS or self.server.requests_running == 0:
            return False
        is_starved = util_pct < thresholds.STARVED_PCT
        return cpu_pct >= (thresholds.TWO_CORES_PCT if is_starved else thresholds.SEVERAL_CORES_PCT)

    @property
    def seems_split(self) -> bool:
        """Between the CPU and the GPU, by the host's signs."""
        if not self.kind.offload or not self.keeps_cores_busy:
            return False
        below_pct = split_model_pct(self.process, self.kind.offload, bool(self.memory_is_full), self.has_had_many)
        return (self.levels.util_pct or 0) < below_pct

    @property
    def may_be_split(self) -> bool:
        """It was given a number of layers, and nothing says how many its model has."""
        layers = self.kind.offload and self.kind.offload.layers_in(self.process.command or ())
        return layers is not None and layers < thresholds.ALL_LAYERS and self.keeps_cores_busy

    @property
    def gpu_is_full(self) -> bool:
        """With few requests, DRAM is busy with the weights, which more requests would read together."""
        tensor_pct = self.levels.of_kernel_time(self.levels.tensor_pct)
        if self.verdict == "bandwidth_bound":
            return self.running > thresholds.FEW_REQUESTS or tensor_pct >= thresholds.PIPE_PCT
        return self.verdict == "compute_bound"

    @property
    def memory_is_full(self) -> bool | None:
        """A server with a KV cache of a fixed size takes nearly all memory for it, so there the cache counts."""
        if self.server.kv_cache_pct is not None:
            return self.server.kv_cache_pct >= thresholds.LITTLE_KV_CACHE_PCT
        free_bytes, total_bytes = self.memory.free_bytes, self.memory.total_bytes
        if free_bytes is None or not total_bytes:
            return None
        return free_bytes < max(total_bytes * thresholds.LITTLE_FREE_SHARE, thresholds.LITTLE_FREE_BYTES)

    @property
    def room(self) -> str:
        if self.server.kv_cache_pct is not None:
            return f", with its KV cache {self.server.kv_cache_pct:.0f}% full"
        return "" if self.memory.free_bytes is None else f", with {units.size(self.memory.free_bytes)} free"


def server_among(processes: Sequence[Process]) -> tuple[ServerKind, Server, Process] | None:
    """The one whose work the GPU is doing, if nothing else on it is at work. Under `--no-servers` it has no figures."""
    jobs = [process for process in processes if is_job(process)]
    if len(jobs) > 1:
        jobs = [process for process in jobs if _may_be_at_work(process)]
    if len({process.server.pid if process.server else process.pid for process in jobs}) != 1:
        return None
    process = jobs[0]
    code = process.server.kind if process.server else kind_by_name(process)
    if code is None or code not in SERVERS:
        return None
    return SERVERS[code], process.server or Server(code), process


def _may_be_at_work(process: Process) -> bool:
    if process.server and process.server.requests_running is not None:
        return not process.server.is_at_rest
    return process.cpu_pct is None or process.cpu_pct >= thresholds.FEEDING_CORES * 100


def _partly_on_cpu(serving: Serving) -> Cause | None:
    offload, on_gpu_pct = serving.kind.offload, serving.server.on_gpu_pct
    is_loading = serving.process.missing.get("server.requests_running") == Unknown.WARMING_UP.value
    if offload is None:
        return None
    if is_partly_on_cpu(serving.server):
        share = f"Only {on_gpu_pct:.0f}%" if on_gpu_pct and on_gpu_pct >= 1 else "Next to none"
        evidence = f"{share} of its model is on the GPU"
    elif on_gpu_pct is None and serving.seems_split and not is_loading:
        evidence = f"{cores_compute(serving.levels, serving.process.cpu_pct or 0)}, so its model is partly on the CPU"
    else:
        return None
    advice = offload.without_room if serving.memory_is_full else offload.with_room
    if flag := offload.flag_in(serving.process.command or ()):
        advice = f"{flag} keeps weights there, so lower or drop it as far as memory allows"
    return Cause("partly_on_cpu", evidence + serving.room, advice)


def _kv_cache_full(serving: Serving) -> Cause | None:
    used_pct, preemptions_per_s = serving.server.kv_cache_pct, serving.server.preemptions_per_s
    if used_pct is None:
        return None
    full = f"Its KV cache is {used_pct:.0f}% full"
    if preemptions_per_s and serving.memory_is_full:
        evidence = f"{full}, so it sets requests aside and starts them again, {units.per_second(preemptions_per_s)}"
    elif serving.server.requests_waiting and used_pct >= thresholds.FULL_KV_CACHE_PCT:
        evidence = f"{full}, so {_requests_wait(serving.server.requests_waiting)}"
    else:
        return None
    return Cause("kv_cache_full", evidence, serving.kind.more_cache)


def _requests_queue(serving: Serving) -> Cause | None:
    if not serving.waiting or not serving.running or serving.stands_still:
        return None
    evidence = f"{_requests_wait(serving.waiting)} while it runs {serving.running:,}"
    if serving.gpu_is_full:
        return Cause("requests_queue", f"{evidence}, and the GPU is at its limit", "add a GPU, or use a smaller model")
    advice = serving.kind.more_slots
    if serving.memory_is_full:
        advice = serving.kind.more_cache or "free some memory with a smaller model or a shorter context, or add a GPU"
    return Cause("requests_queue", evidence + serving.room, advice)


def _few_requests(serving: Serving) -> Cause | None:
    server = serving.server
    is_few = server.requests_running is not None and not serving.has_had_many
    if not is_few or server.requests_waiting != 0 or server.is_at_rest or serving.stands_still:
        return None
    if serving.verdict == "holding" or serving.gpu_is_full or serving.memory_is_full or serving.levels.clock_crawls:
        return None
    is_starved = (serving.levels.util_pct or 0) < thresholds.STARVED_PCT
    if not serving.running:
        evidence = "Its requests come one by one, with pauses between them"
    elif is_starved or serving.may_be_split:
        return None  # something may hold up the requests that it has
    else:
        evidence = f"It runs only {units.plural(serving.running, 'request')}, and none waits"
    return Cause("few_requests", evidence, "it is fine, and the GPU has room for more at once")


def _requests_wait(count: int) -> str:
    return f"{units.plural(count, 'request')} {'waits' if count == 1 else 'wait'}"


_RULES = (_partly_on_cpu, _kv_cache_full, _requests_queue, _few_requests)


class ServerCauseTracker:
    """Requests come and go, so after a first look the cause changes only once two of the server's answers agree."""

    def __init__(self) -> None:
        self._shown: Cause | None = None
        self._watched_s = 0.0
        self._candidate: str | None = None
        self._candidate_s = 0.0
        self._had_many_at_s = -math.inf

    def update(self, serving: Serving, seconds: float) -> Cause | None:
        if serving.running > thresholds.FEW_REQUESTS:
            self._had_many_at_s = self._watched_s
            if self._shown and self._shown.code == "few_requests":
                self._shown = None
        serving = serving._replace(has_had_many=self._watched_s - self._had_many_at_s < thresholds.FEW_REQUESTS_S)
        cause = next(filter(None, (rule(serving) for rule in _RULES)), None)
        code = cause.code if cause else None
        self._candidate_s = self._candidate_s + seconds if code == self._candidate else seconds
        self._candidate = code
        is_first_look = self._watched_s < thresholds.SERVER_DWELL_S
        self._watched_s += seconds
        is_shown = self._shown is not None and self._shown.code == code
        has_lasted = lasts(self._candidate_s, thresholds.SERVER_DWELL_S)
        if is_first_look or is_shown or has_lasted or serving.server.is_at_rest:
            self._shown = cause
        return self._shown
