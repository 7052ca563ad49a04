"""Where a cause is named. The first of `_RULES` that applies wins, and where none does there is no cause.

A wrong cause is worse than none, so each rule asks for clear evidence, and there are gaps between their thresholds.
"""

from typing import NamedTuple

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.levels import Levels, Swing
from gputop.analysis.verdicts.pauses import Rhythm
from gputop.host.activity.model import CpuLoad, JobActivity
from gputop.model import Activity, Verdict

ASK_WHY = "`gputop why` finds the line"
"""The advice where only the job's stacks can say more."""
AT_THE_LINES = "spend less time on the host"
"""Takes its place beside the lines."""

# Threads that run the backward pass or talk to other ranks. However busy they are, they load no data.
_NOT_LOADERS = ("pt_autograd", "pt_nccl", "pt_gloo", "gloo", "NCCL", "cuda")


class Cause(NamedTuple):
    code: str
    evidence: str
    advice: str


class Wait(NamedTuple):
    """A GPU that waits, and what one of its processes did on the host in the same time."""

    levels: Levels
    activity: JobActivity
    swing: Swing | None = None
    """Of its power draw. It is read only where there are no counters."""
    rhythm: Rhythm | None = None
    paused_s: float = 0.0
    """For how long it has stood still, if it does so now."""
    has_peers: bool = False
    shown: str | None = None
    """The cause that it has had so far."""

    @property
    def util_pct(self) -> float:
        return self.levels.util_pct or 0

    @property
    def workers(self) -> list[CpuLoad]:
        return list(self.activity.workers.values())

    @property
    def main_works_pct(self) -> float:
        """Of the time in which the GPU waits, at least. CUDA spins while the GPU works, so that time proves nothing."""
        return (self.activity.main_thread.awake_pct - self.util_pct) / max(100 - self.util_pct, 1) * 100

    @property
    def workers_are_busy(self) -> bool:
        workers = self.workers
        return bool(workers) and _average([load.awake_pct for load in workers]) >= thresholds.SATURATED_PCT

    @property
    def is_a_server(self) -> bool:
        """Then another thread than the main one feeds the GPU."""
        return self.activity.runs_an_event_loop or self.activity.main_thread.awake_pct < thresholds.NEVER_RUNS_PCT

    @property
    def writes_much(self) -> bool:
        return (self.activity.written_bytes_per_s or 0) >= thresholds.CHECKPOINT_BYTES_PER_S

    @property
    def has_no_free_core(self) -> bool:
        free_cores = self.activity.free_cores
        return free_cores is not None and free_cores < thresholds.FREE_CORE


def with_advice_in_place_of_why(verdict: Verdict, advice: str) -> Verdict:
    """For an output in which `gputop why` is not the next step. Any other advice stays."""
    return verdict.with_advice(advice) if verdict.advice == ASK_WHY else verdict


def cause_of_waiting(wait: Wait) -> Cause | None:
    if wait.rhythm and wait.rhythm.period_s >= thresholds.LONG_CYCLE_S:
        return _pauses(wait)  # a look at the host sees only a part of such a cycle
    for rule in _RULES:
        if cause := rule(wait):
            return cause
    return None


# --- It needs more cores


def _throttled(wait: Wait) -> Cause | None:
    activity = wait.activity
    if activity.quota_cores is None or activity.throttled_pct < thresholds.THROTTLED_PCT:
        return None
    quota = f"Its CPU quota of {units.cores(activity.quota_cores)}"
    evidence = f"{quota} runs out in {activity.throttled_pct:.0f}% of its periods"
    return Cause("cpu_limit", evidence, "ask for more cores")


def _queues_for_cores(wait: Wait) -> Cause | None:
    activity = wait.activity
    loads = wait.workers if wait.workers_are_busy else [activity.main_thread, *wait.workers]
    queued_pct = sum(load.queued_pct or 0 for load in loads)
    awake_pct = sum(load.awake_pct for load in loads)
    if awake_pct < thresholds.SATURATED_PCT or queued_pct / awake_pct * 100 < thresholds.QUEUED_PCT:
        return None
    if not wait.workers_are_busy and wait.main_works_pct < thresholds.SATURATED_PCT:
        return None  # they sleep much of the time too, so more cores may not be what they lack
    cores = units.cores(activity.allowed_cores)
    if activity.used_cores < activity.allowed_cores * thresholds.OWN_USE_SHARE:
        cores += ", which other processes use too"
    share = f"{queued_pct / awake_pct:.0%} of the time"
    if wait.workers_are_busy:
        who = "Its worker queues" if len(loads) == 1 else f"Its {len(loads)} workers queue"
        return Cause("cpu_limit", f"{who} {share} for {cores}", "give it more cores, not more workers")
    return Cause("cpu_limit", f"It queues {share} for {cores}", "give it more cores")


def _workers_fill_the_cores(wait: Wait) -> Cause | None:
    """This one needs no times in the run queue."""
    activity = wait.activity
    if not wait.workers or not wait.has_no_free_core or wait.main_works_pct >= thresholds.SATURATED_PCT:
        return None
    workers_cores = sum(load.running_pct for load in wait.workers) / 100
    available_cores = min(activity.allowed_cores, activity.quota_cores or activity.allowed_cores)
    if not wait.workers_are_busy and workers_cores < available_cores * thresholds.OWN_USE_SHARE:
        return None
    busy = "Its worker is busy" if len(wait.workers) == 1 else f"Its {len(wait.workers)} workers are busy"
    has_them_to_itself = activity.used_cores >= available_cores * thresholds.OWN_USE_SHARE
    cores = f"the {available_cores:g} that it {'may use' if has_them_to_itself else 'shares with other processes'}"
    return Cause("cpu_limit", f"{busy}, with no core free of {cores}", "give it more cores, not more workers")


# --- It waits for its data


def _loader_workers(wait: Wait) -> Cause | None:
    if not wait.workers_are_busy or wait.main_works_pct >= thresholds.SATURATED_PCT:
        return None
    busy_pct = min(_average([load.running_pct for load in wait.workers]), 100)
    count = len(wait.workers)
    who = "Its one loader worker is" if count == 1 else f"Its {count} loader workers are"
    return Cause("loader_workers", f"{who} {busy_pct:.0f}% busy{_with_free_cores(wait)}", "add more")


def _loader_threads(wait: Wait) -> Cause | None:
    if wait.workers or wait.has_no_free_core or not _main_sleeps(wait):
        return None
    if wait.is_a_server or wait.has_peers or _kernels_are_tiny(wait):
        return None  # the busy thread may be the one that launches the kernels, or one that spins between ranks
    threads = [load.running_pct for load in wait.activity.other_threads if not load.name.startswith(_NOT_LOADERS)]
    if not thresholds.SATURATED_PCT <= sum(threads) <= thresholds.ONE_CORE_PCT:
        return None  # threads that fill several cores may be OpenMP's, which spin
    evidence = f"Its loader threads fill one core{_with_free_cores(wait)}"
    return Cause("loader_workers", evidence, "load in several worker processes")


def _input_wait(wait: Wait) -> Cause | None:
    activity = wait.activity
    if not wait.workers or activity.workers_are_ahead or not _main_sleeps(wait):
        return None
    if sum(load.running_pct for load in wait.workers) < activity.main_thread.running_pct:
        return None  # children that do so little may be loggers
    # A job that has stalled sleeps too. But workers tend to deliver all at once, so a look may fall between two bursts.
    if wait.util_pct < thresholds.STILL_PCT and wait.shown != "input_wait":
        return None
    others_pct = sum(load.awake_pct for load in activity.other_threads) + activity.ended_children_pct
    busiest_pct = max(load.awake_pct for load in wait.workers)
    if max(others_pct, busiest_pct) > thresholds.MOSTLY_ASLEEP_PCT:
        return None
    if activity.main_thread.queued_pct is None and wait.has_no_free_core:
        return None  # here a worker that queues for a core looks like one that sleeps
    asleep_pct = 100 - _average([load.awake_pct for load in wait.workers])
    who = "Its worker waits" if len(wait.workers) == 1 else f"Its {len(wait.workers)} workers wait"
    advice = "look at storage or the network; more workers may hide it"
    return Cause("input_wait", f"{who} for input {asleep_pct:.0f}% of the time", advice)


def _main_sleeps(wait: Wait) -> bool:
    asleep_pct = 100 - wait.activity.main_thread.awake_pct
    return asleep_pct >= max(100 - wait.util_pct - thresholds.STEP_WORK_PCT, thresholds.MOSTLY_ASLEEP_PCT)


def _with_free_cores(wait: Wait) -> str:
    free_cores = wait.activity.free_cores
    return "" if free_cores is None else f", with {units.cores(max(round(free_cores), 1))} free"


# --- Its own Python can't keep up


def _launch_bound(wait: Wait) -> Cause | None:
    if _kernels_are_tiny(wait) is not True or wait.util_pct < thresholds.LAUNCHING_PCT or wait.workers_are_busy:
        return None
    main_pct = wait.activity.main_thread.awake_pct
    other_pct = max((load.awake_pct for load in wait.activity.other_threads), default=0)
    # The backward pass is launched by a thread of its own, and in a server the main thread may launch nothing.
    has_a_part = main_pct >= thresholds.STEP_WORK_PCT or wait.is_a_server
    take_turns = has_a_part and thresholds.SATURATED_PCT <= main_pct + other_pct <= thresholds.ONE_CORE_PCT
    if wait.main_works_pct < thresholds.SATURATED_PCT and not take_turns:
        return None
    kernels = "tiny kernels" if wait.levels.sm_pct is not None else "kernels that are probably tiny"
    evidence = f"Busy only {wait.util_pct:.0f}% of the time, as a whole core launches {kernels}"
    return Cause("launch_bound", evidence, "use larger batches, CUDA graphs or torch.compile")


def _main_thread(wait: Wait) -> Cause | None:
    if wait.main_works_pct < thresholds.SATURATED_PCT or wait.workers_are_busy or wait.writes_much:
        return None
    if _kernels_are_tiny(wait) is not False and wait.util_pct >= thresholds.HARDLY_LAUNCHING_PCT:
        return None
    main_pct = min(wait.activity.main_thread.awake_pct, 100)
    evidence = f"Busy only {wait.util_pct:.0f}% of the time, while its main thread is {main_pct:.0f}% busy"
    return Cause("main_thread", evidence, ASK_WHY)


def _kernels_are_tiny(wait: Wait) -> bool | None:
    """None where the evidence is missing, or lies in between."""
    levels = wait.levels
    if levels.sm_pct is None:
        return None if wait.swing is None else wait.swing is Swing.FLAT
    sm_pct = levels.of_kernel_time(levels.sm_pct)
    if sm_pct < thresholds.LAUNCH_BOUND_SM_PCT:
        return True
    return False if sm_pct >= thresholds.LARGE_KERNEL_SM_PCT else None


# --- It stops for seconds at a time


def _checkpoints(wait: Wait) -> Cause | None:
    return _pauses(wait) if wait.writes_much else None


def _pauses(wait: Wait) -> Cause | None:
    rhythm = wait.rhythm
    if rhythm and rhythm.pause_s >= thresholds.SHORTEST_PAUSE_S:
        every = f"{units.rough_duration(rhythm.pause_s)} in every {units.rough_duration(rhythm.period_s)}"
        evidence = f"It stops for {every}, {rhythm.paused_pct:.0f}% of the time"
    elif wait.writes_much and wait.paused_s:
        evidence = f"It has stopped for {units.duration(wait.paused_s)}"
    else:
        return None
    if not wait.writes_much:
        return Cause("pauses", evidence, ASK_WHY)
    writes = f"writes {units.rate(wait.activity.written_bytes_per_s)}"
    return Cause("pauses", f"{evidence}, and {writes}", "save checkpoints less often, or in the background")


_RULES = (
    _throttled,
    _queues_for_cores,
    _checkpoints,
    _workers_fill_the_cores,
    _loader_workers,
    _input_wait,
    _launch_bound,
    _loader_threads,
    _main_thread,
    _pauses,
)


# --- It works, but on the slower pipes


def computes_in_fp32(levels: Levels, favoured: bool = False) -> bool:
    """`favoured` is for while this cause is shown, so that it wins close calls."""
    if levels.fp32_pct is None or levels.tensor_pct is None:
        return False
    margin = thresholds.MARGIN_PCT if favoured else 0
    other_pipes = (levels.fp64_pct, levels.fp16_pct, levels.integer_pct)
    return (
        levels.of_kernel_time(levels.fp32_pct) >= thresholds.FP32_PCT - margin
        and levels.of_kernel_time(levels.tensor_pct) < thresholds.TENSOR_UNUSED_PCT + margin
        and all(levels.fp32_pct >= (pipe_pct or 0) for pipe_pct in other_pipes)
    )


def computes_in_fp64(activity: Activity | Levels) -> bool:
    """Whether FP64, on the tensor cores or in its own pipes, is the most of a job's floating-point work."""
    tensor_fp64_pct = activity.tensor_fp64_pct or 0
    fp64_pct = tensor_fp64_pct + (activity.fp64_pct or 0)
    others_pct = (activity.tensor_pct or 0) - tensor_fp64_pct + (activity.fp32_pct or 0) + (activity.fp16_pct or 0)
    of_kernel_time_pct = fp64_pct * 100 / max(activity.kernel_pct or 100, 1)
    return fp64_pct > others_pct and of_kernel_time_pct >= thresholds.FP64_PCT


def tensor_unused(levels: Levels, framework: str) -> Cause:
    evidence = f"{framework} keeps the FP32 pipes {levels.fp32_pct:.0f}% active and the tensor cores"
    return Cause("tensor_unused", f"{evidence} {levels.tensor_pct:.0f}%", "use mixed precision (BF16)")


def _average(values: list[float]) -> float:
    return sum(values) / len(values)  # importing `statistics` would cost the sampler 5 ms and half a MiB
