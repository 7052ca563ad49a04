"""Where a cause is named. The first of `_RULES` that applies wins, and where none does there is no cause.

A wrong cause is worse than none, so each rule asks for clear evidence, and there are gaps between their thresholds.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.levels import Levels, Swing
from gputop.analysis.verdicts.pauses import Rhythm
from gputop.analysis.verdicts.rules import busy_only
from gputop.host.activity.model import CpuLoad, JobActivity, Role, WorkerSample
from gputop.model import Activity, Verdict
from gputop.text import printable

ASK_WHY = "`gputop why` finds the line"
"""The advice where only the job's stacks can say more."""
AT_THE_LINES = "spend less time on the host"
"""Takes its place beside the lines."""


class Cause(NamedTuple):
    code: str
    evidence: str
    advice: str


class Turns(NamedTuple):
    """A job's like children, which may be simulators, and what they did at some recent moments."""

    children: Sequence[int]
    moments: Sequence[WorkerSample]

    @property
    def wait_for_requests(self) -> bool:
        """Most of them were seen to, which loaders that hold up their job have no time for."""
        return any(len(moment.at_work) < len(self.children) / 2 for moment in self.moments)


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
    turns: Turns | None = None
    is_python: bool = True
    split_model_pct: float = 0.0
    """Below this utilization, its busy threads show a model that is partly on the CPU. It is 0 for other programs."""

    @property
    def how_to_find_out(self) -> str:
        return ASK_WHY if self.is_python else "a profiler such as `perf` shows what it does on the host"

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
    def workers_may_load(self) -> bool:
        """A loader is named so, or runs the job's own program. Any other program may be an evaluator or a simulator."""
        if self.turns and self.turns.wait_for_requests:
            return False
        return sum(map(_may_load, self.workers)) > len(self.workers) / 2  # a logger may be among them

    def gets_batches(self, code: str) -> bool:
        """Not once the GPU stands still. But batches come in bursts, so a cause that is shown outlasts a gap."""
        return self.util_pct >= thresholds.STILL_PCT or self.shown == code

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


def cause_of_holding(wait: Wait) -> Cause | None:
    """Only these are beyond doubt while the GPU shows no work. A job that is busy in another way may be setting up."""
    return _compiling(wait) or _workers_in_turn(wait)


# --- It waits for a compiler, or for one simulator after another


def _compiling(wait: Wait) -> Cause | None:
    activity = wait.activity
    is_nearly_still = wait.util_pct < thresholds.BLIP_PCT
    if not is_nearly_still and (wait.workers_are_busy or wait.main_works_pct >= thresholds.SATURATED_PCT):
        return None  # a compiler may be at work in the background
    threads = [load for load in activity.other_threads if load.role is Role.COMPILER]
    if threads and is_nearly_still:  # XLA does most of it in threads that have no name of their own
        threads = [activity.main_thread, *activity.other_threads]
    if sum(load.awake_pct for load in (*activity.compilers, *threads)) < thresholds.COMPILING_PCT:
        return None
    if not activity.compilers:
        advice = "if that goes on, pad the inputs to a few fixed shapes, and call jit outside the loop"
        return Cause("compiling", "It is compiling, in threads of its own", advice)
    name = max((load for load in activity.compilers if load.name), key=lambda load: load.awake_pct).name
    advice = "if that goes on, pad the inputs to a few fixed shapes, and keep the compiler's cache between runs"
    return Cause("compiling", f"It is compiling, in {printable(name)}", advice)


def _workers_in_turn(wait: Wait) -> Cause | None:
    turns = wait.turns
    if turns is None or not turns.wait_for_requests or wait.main_works_pct >= thresholds.SATURATED_PCT:
        return None
    at_work = [moment.at_work for moment in turns.moments if moment.main_waits]
    loads = [load for pid, load in wait.activity.workers.items() if pid in turns.children]
    if len(turns.moments) < thresholds.LEAST_MOMENTS or len(at_work) < thresholds.LEAST_MOMENTS / 2:
        return None
    if not _seen_one_by_one(at_work) and not _compute_one_by_one(loads, at_work):
        return None
    evidence = f"Its {len(turns.children)} workers run one at a time, while the main thread waits for each"
    return Cause("workers_in_turn", evidence, "send every worker its step first, and then collect the results")


def _seen_one_by_one(at_work: Sequence[frozenset[int]]) -> bool:
    """Children that are stepped all at once are seen together too, and the one that is left alone is the slowest."""
    alone = [pids for pids in at_work if len(pids) == 1]
    together = [pids for pids in at_work if len(pids) > 2]
    is_mostly_one = len(alone) >= len(at_work) * thresholds.IN_TURN_SHARE
    return is_mostly_one and len(set(alone)) > 1 and len(together) <= len(at_work) * thresholds.TOGETHER_SHARE


def _compute_one_by_one(loads: Sequence[CpuLoad], at_work: Sequence[frozenset[int]]) -> bool:
    """A child that has answered may queue for a core before it can sleep again, and then seems to be at work.

    Children that are stepped all at once fill several cores, or else more than half of them are awake on average.
    """
    half = len(loads) / 2
    return (
        len(loads) >= thresholds.LEAST_SIMULATORS
        and sum(load.running_pct for load in loads) <= thresholds.ONE_AT_A_TIME_PCT
        and thresholds.SATURATED_PCT <= sum(load.awake_pct for load in loads) <= half * 100
        and _average([len(pids) for pids in at_work]) <= half
        and sum(map(bool, at_work)) >= len(at_work) * thresholds.IN_TURN_SHARE
    )


# --- It needs more cores, or fewer threads


def _too_many_threads(wait: Wait) -> Cause | None:
    activity = wait.activity
    threads = [activity.main_thread, *activity.other_threads]
    busiest_pct = max(load.running_pct for load in activity.other_threads or threads)
    busy = [load for load in threads if load.running_pct >= busiest_pct * thresholds.POOL_SHARE]
    running_cores = sum(load.running_pct for load in busy) / 100
    cores = max(min(round(running_cores + (activity.free_cores or 0)), activity.allowed_cores), 1)
    if len(busy) < max(thresholds.LEAST_POOL, cores * thresholds.THREADS_PER_CORE) or wait.workers_are_busy:
        return None
    queued_pct = _average([load.queued_pct or 0 for load in busy])
    queued_of_awake_pct = queued_pct * 100 / max(_average([load.awake_pct for load in busy]), 1)
    lack_cores = queued_of_awake_pct >= thresholds.QUEUED_PCT or activity.throttled_pct >= thresholds.THROTTLED_PCT
    # Threads that share Python's lock mostly sleep, and never run side by side.
    is_a_pool = queued_pct >= thresholds.QUEUED_PCT or running_cores * 100 > thresholds.ONE_AT_A_TIME_PCT
    if not lack_cores or not is_a_pool:
        return None
    its_part = f", its part of {activity.allowed_cores}" if cores < activity.allowed_cores else ""
    advice = f"set OMP_NUM_THREADS={cores}" + (f", or call torch.set_num_threads({cores})" if wait.is_python else "")
    return Cause("too_many_threads", f"Its {len(busy)} busy threads compete for {units.cores(cores)}{its_part}", advice)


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
    if not wait.workers_are_busy or not wait.workers_may_load or wait.main_works_pct >= thresholds.SATURATED_PCT:
        return None
    busy_pct = min(_average([load.running_pct for load in wait.workers]), 100)
    count = len(wait.workers)
    who = "Its one loader worker is" if count == 1 else f"Its {count} loader workers are"
    return Cause("loader_workers", f"{who} {busy_pct:.0f}% busy{_with_free_cores(wait)}", "add more")


def _loader_threads(wait: Wait) -> Cause | None:
    if wait.workers or wait.has_no_free_core or not _main_sleeps(wait) or not wait.gets_batches("loader_workers"):
        return None
    if wait.is_a_server or wait.has_peers or _kernels_are_tiny(wait):
        return None  # the busy thread may be the one that launches the kernels, or one that spins between ranks
    if any(load.role is Role.COMPILER for load in wait.activity.other_threads):
        return None
    threads_pct = sum(load.running_pct for load in wait.activity.other_threads if _may_load(load))
    if not thresholds.SATURATED_PCT <= threads_pct <= thresholds.ONE_CORE_PCT:
        return None  # threads that fill several cores may be OpenMP's, which spin
    evidence = f"It waits for threads that fill one core{_with_free_cores(wait)}"
    return Cause("loader_workers", evidence, "if they load data, do that in several worker processes")


def _input_wait(wait: Wait) -> Cause | None:
    activity = wait.activity
    if not wait.workers_may_load or activity.workers_are_ahead or not _main_sleeps(wait):
        return None
    if not wait.gets_batches("input_wait"):
        return None  # a job that has stalled sleeps too
    if sum(load.running_pct for load in wait.workers) < activity.main_thread.running_pct:
        return None  # children that do so little may be loggers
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


def _may_load(load: CpuLoad) -> bool:
    return load.role in (Role.LOADER, Role.OWN)


def _main_sleeps(wait: Wait) -> bool:
    asleep_pct = 100 - wait.activity.main_thread.awake_pct
    return asleep_pct >= max(100 - wait.util_pct - thresholds.STEP_WORK_PCT, thresholds.MOSTLY_ASLEEP_PCT)


def _with_free_cores(wait: Wait) -> str:
    free_cores = wait.activity.free_cores
    return "" if free_cores is None else f", with {units.cores(max(round(free_cores), 1))} free"


# --- Its own work on the host can't keep up


def cores_compute(levels: Levels, cpu_pct: float) -> str:
    return f"{busy_only(levels.util_pct or 0)}, while {units.cores(max(round(cpu_pct / 100), 2))} compute"


def _partly_on_cpu(wait: Wait) -> Cause | None:
    """In any other program, as many busy threads may be preparing data, or doing their own part of the work."""
    threads = (wait.activity.main_thread, *wait.activity.other_threads)
    cpu_pct = sum(load.running_pct for load in threads)
    if (wait.levels.util_pct or 0) >= wait.split_model_pct or cpu_pct < thresholds.SEVERAL_CORES_PCT:
        return None
    advice = "put all of its model's layers on the GPU, with a smaller quantization if they don't fit"
    return Cause("partly_on_cpu", cores_compute(wait.levels, cpu_pct), advice)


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
    evidence = f"{busy_only(wait.util_pct)}, as a whole core launches {kernels}"
    advice = "use larger batches" + (", CUDA graphs or torch.compile" if wait.is_python else " or CUDA graphs")
    return Cause("launch_bound", evidence, advice)


def _main_thread(wait: Wait) -> Cause | None:
    if wait.main_works_pct < thresholds.SATURATED_PCT or wait.workers_are_busy or wait.writes_much:
        return None
    if _kernels_are_tiny(wait) is not False and wait.util_pct >= thresholds.HARDLY_LAUNCHING_PCT:
        return None
    main_pct = min(wait.activity.main_thread.awake_pct, 100)
    evidence = f"{busy_only(wait.util_pct)}, while its main thread is {main_pct:.0f}% busy"
    return Cause("main_thread", evidence, wait.how_to_find_out)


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
        return Cause("pauses", evidence, wait.how_to_find_out)
    writes = f"writes {units.rate(wait.activity.written_bytes_per_s)}"
    return Cause("pauses", f"{evidence}, and {writes}", "save checkpoints less often, or in the background")


_RULES = (
    _compiling,
    _workers_in_turn,
    _too_many_threads,
    _throttled,
    _queues_for_cores,
    _checkpoints,
    _workers_fill_the_cores,
    _loader_workers,
    _input_wait,
    _partly_on_cpu,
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
