"""Where a verdict is decided. The rules are tried in the order of `_RULES`, and the first that applies wins.

Each `_probably_` rule estimates from the memory controller or the power draw what a counter would have measured. It
applies only if that counter is missing, so the verdict falls back reading by reading.

Low occupancy, a full CPU and a GPU at its power limit are all normal in a healthy job, so none decides by itself.
"""

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.holders import Holder
from gputop.analysis.levels import highest
from gputop.analysis.verdicts.evidence import STILL_VERDICTS, Conclusion, Evidence, Observation, basis_of
from gputop.analysis.verdicts.pauses import Stillness

_NOT_WATCHED = Stillness()
_WORTH_TELLING_S = 3.0  # a shorter stillness is timed too roughly to be named


def judge(evidence: Evidence, current: str = "unknown", stillness: Stillness = _NOT_WATCHED) -> Conclusion:
    """`current` is the verdict that is shown now, which wins close calls."""
    levels = evidence.levels
    if levels.util_pct is None:
        return Conclusion("unknown", "Its utilization is not known, so there is nothing to judge by", basis_of(levels))
    seen = Observation(evidence, levels.util_pct, current, stillness)
    for rule in _RULES:
        if conclusion := rule(seen):
            return conclusion
    return _no_single_limit(seen)


# --- Little or nothing runs


def _video_engine_works(seen: Observation) -> Conclusion | None:
    """The JPEG and optical-flow engines are not read, so a job that uses nothing else reads `holding`."""
    video_pct = seen.levels.video_pct or 0
    has_kernels = seen.util_pct >= thresholds.DESKTOP_PCT
    threshold = thresholds.VIDEO_BOUND_PCT if has_kernels else thresholds.VIDEO_PCT
    if seen.util_pct < thresholds.WAITING_PCT and video_pct >= threshold:
        return seen.conclude("busy", f"Its video engine is {video_pct:.0f}% busy")
    return None


def _only_a_desktop(seen: Observation) -> Conclusion | None:
    threshold = thresholds.DESKTOP_PCT
    if seen.current == "idle":
        threshold += thresholds.MARGIN_PCT
    if seen.workload.holder is Holder.DESKTOP and seen.levels.load_pct < threshold:
        return seen.conclude("idle", "Only a desktop's light use")
    return None


def _nothing_runs(seen: Observation) -> Conclusion | None:
    threshold = thresholds.STAYS_STILL_PCT if seen.current in STILL_VERDICTS else thresholds.STILL_PCT
    if seen.util_pct >= threshold:
        return None
    if seen.workload.holder is Holder.NOBODY:
        return seen.conclude("idle", "Nothing is running")
    if seen.levels.keeps_launching:
        return None
    held = "memory" if seen.used_bytes is None else units.size(seen.used_bytes)
    nothing = "nothing" if seen.stillness.is_certain and seen.stillness.seconds else "next to nothing"
    nothing_runs = f"{nothing} is running"
    if seen.stillness.seconds >= _WORTH_TELLING_S:
        nothing_runs = f"{nothing} has run for {units.duration(seen.stillness.seconds)}"
    if seen.stillness.is_a_pause and not seen.workload.takes_requests:
        return seen.conclude("waiting", f"The job has paused, perhaps for a checkpoint or for data: {nothing_runs}")
    if seen.workload.holder is Holder.UNSEEN:
        return seen.conclude("holding", f"A process that isn't visible from here holds {held}, and {nothing_runs}")
    return seen.conclude("holding", f"{held[0].upper()}{held[1:]} is held, and {nothing_runs}")


def _work_has_just_ended(seen: Observation) -> Conclusion | None:
    """Utilization looks further back than the counters and the list of processes do."""
    if seen.workload.holder is not Holder.NOBODY or seen.used_bytes is None:
        return None
    kernel_pct = seen.levels.kernel_pct
    counters_saw_nothing = kernel_pct is not None and kernel_pct < thresholds.STILL_PCT
    if (counters_saw_nothing and not seen.moves_data_over_pcie) or seen.util_pct < thresholds.BLIP_PCT:
        if seen.util_pct >= thresholds.WAITING_PCT:
            return seen.conclude("idle", f"It reads {seen.util_pct:.0f}% busy, but no process or kernel is seen")
        return seen.conclude("idle", "Next to nothing is running")
    return None


def _busy_for_nobody(seen: Observation) -> Conclusion | None:
    """A driver can go on reporting work after a crash. There is no job to give advice about."""
    power_pct = seen.levels.power_pct
    if seen.workload.holder is not Holder.NOBODY or (power_pct or 0) >= thresholds.COPY_POWER_PCT:
        return None
    if seen.used_bytes is not None:
        return seen.conclude("unknown", f"{_busy(seen)}, but no process is seen, and next to no memory is in use")
    if seen.workload.is_unified_and_empty:
        return seen.conclude("unknown", f"{_busy(seen)}, but no process is seen")
    return None


# --- The time goes to something other than kernels


def _copying(seen: Observation) -> Conclusion | None:
    if not seen.moves_data_over_pcie:
        return None
    levels = seen.levels
    margin = seen.margin("copying")
    link_is_busy = (levels.pcie_pct or 0) >= thresholds.COPY_LINK_PCT - margin / 2
    # A copy from pageable memory spends most of its time on the host, so the GPU is seldom busy.
    looks_pageable = seen.util_pct < thresholds.COPYING_MIN_PCT - margin
    if looks_pageable and not link_is_busy:
        return None
    traffic = f"{units.rate(levels.pcie_bytes_per_s)} crosses PCIe"
    if seen.workload.has_peers:
        advice = "probably to and from the job's other GPUs"
    elif looks_pageable:
        advice = "pin the host memory, or keep data on the GPU"
    else:
        advice = "keep data on the GPU, or overlap copies with work"

    kernel_pct = levels.kernel_pct
    few_kernels = kernel_pct is not None and seen.of_busy_time(kernel_pct) < thresholds.COPY_KERNEL_PCT + margin
    if levels.sm_pct is not None:
        few_sms = seen.of_busy_time(levels.sm_pct) < thresholds.COPY_SM_PCT + margin
        if few_kernels or (link_is_busy and few_sms):
            return seen.conclude("copying", f"{traffic} while {_share(levels.sm_pct)} of its SMs have work: {advice}")
        return None
    low_power = (levels.power_pct or 0) < thresholds.COPY_POWER_PCT + margin
    quiet_memory = (levels.memory_controller_pct or 0) < thresholds.MEMORY_QUIET_PCT
    if few_kernels or (link_is_busy and low_power and quiet_memory):
        return seen.estimate("copying", f"Probably copying, as {traffic} and little else stirs: {advice}")
    return None


def _waiting(seen: Observation) -> Conclusion | None:
    margin = seen.margin("waiting")
    rhythm = seen.stillness.rhythm
    stops_often = rhythm is not None and rhythm.paused_pct >= thresholds.PAUSED_PCT - margin
    if seen.util_pct >= thresholds.WAITING_PCT + margin and not stops_often:
        return None
    busy = busy_only(seen.util_pct)
    if seen.workload.draws_frames:
        return seen.conclude("waiting", f"{busy}, with pauses between frames")
    if seen.workload.takes_turns:
        return seen.conclude("waiting", f"{busy}: its job has several GPUs, and may use them in turn")
    if seen.workload.takes_requests:
        why = "although it has requests" if seen.workload.has_requests else "that may be for lack of requests"
        return seen.conclude("waiting", f"{busy}, with pauses {why}")
    if seen.workload.has_peers:
        return seen.conclude("waiting", f"{busy}: look at this rank's data loading and host work")
    sm_pct = seen.levels.sm_pct
    mostly_kernels = seen.levels.kernel_pct is None or seen.levels.kernel_pct > seen.util_pct / 2
    if sm_pct is not None and mostly_kernels and seen.of_kernel_time(sm_pct) < thresholds.TINY_KERNEL_SM_PCT:
        return seen.conclude("waiting", f"{busy}, on tiny kernels: batch more, or use CUDA graphs")
    return seen.conclude("waiting", f"{busy}, with pauses between bursts: feed it faster")


def _busy_without_kernels(seen: Observation) -> Conclusion | None:
    levels = seen.levels
    if levels.kernel_pct is None or max(levels.kernel_pct, levels.sm_pct or 0) >= thresholds.BLIP_PCT:
        return None
    if seen.moves_data_over_nvlink:
        return seen.conclude("busy", f"{_busy(seen)}, moving {units.rate(levels.nvlink_bytes_per_s)} over NVLink")
    return seen.conclude("unknown", f"{_busy(seen)}, but the counters saw next to no kernels in their window")


# --- Kernels run most of the time


def _unit_near_its_peak(seen: Observation) -> Conclusion | None:
    """If both DRAM and a pipe are past their thresholds, the one that is further past is the limit."""
    pipe = seen.busiest_pipe
    pipe_pct = seen.pipes_pct[pipe]
    dram_pct = seen.levels.dram_pct
    pipe_excess = seen.of_kernel_time(pipe_pct) - thresholds.PIPE_PCT + seen.margin("compute_bound")
    dram_excess = seen.of_kernel_time(dram_pct) - thresholds.DRAM_PCT + seen.margin("bandwidth_bound")
    if dram_excess >= 0 and dram_excess >= pipe_excess:
        text = f"DRAM runs at {dram_pct:.0f}% of its peak bandwidth: fuse kernels, or do more work on each byte"
        return Conclusion("bandwidth_bound", text, "counters")
    if pipe_excess >= 0:
        return Conclusion("compute_bound", f"Its {pipe} pipes are {pipe_pct:.0f}% active, near their limit", "counters")
    return None


def _geforce_tensor_near_its_peak(seen: Observation) -> Conclusion | None:
    tensor_pct = seen.levels.tensor_pct
    threshold = thresholds.GEFORCE_TENSOR_PCT - seen.margin("compute_bound")
    if not seen.workload.is_on_geforce or seen.of_kernel_time(tensor_pct) < threshold:
        return None
    text = f"Its tensor pipes are {tensor_pct:.0f}% active, and on a GeForce FP32 accumulation fills them at 50%"
    return Conclusion("compute_bound", text, "counters")


def _issue_slots_near_their_peak(seen: Observation) -> Conclusion | None:
    issue_pct = seen.levels.issue_pct
    if seen.of_kernel_time(issue_pct) < thresholds.ISSUE_PCT - seen.margin("compute_bound"):
        return None
    return Conclusion(
        "compute_bound", f"Its SMs use {issue_pct:.0f}% of their issue slots, near their limit", "counters"
    )


def _probably_bandwidth_bound(seen: Observation) -> Conclusion | None:
    memory_pct = seen.levels.memory_controller_pct
    if seen.levels.dram_pct is not None or memory_pct is None:
        return None
    if memory_pct >= thresholds.MEMORY_BUSY_PCT - seen.margin("bandwidth_bound"):
        text = f"Probably limited by memory bandwidth: its memory is in use {memory_pct:.0f}% of the time"
        return seen.estimate("bandwidth_bound", text)
    return None


def _clock_crawls(seen: Observation) -> Conclusion | None:
    """How full it is matters little then, and its power draw is no sign of that."""
    levels = seen.levels
    if not levels.clock_crawls:
        return None
    return seen.conclude("busy", f"{_busy(seen)}, but at only {levels.sm_mhz:.0f} of {levels.sm_max_mhz:.0f} MHz")


def _few_sms(seen: Observation) -> Conclusion | None:
    sm_pct = seen.levels.sm_pct
    if sm_pct is None or seen.of_kernel_time(sm_pct) >= thresholds.FEW_SMS_PCT + seen.margin("underfilled"):
        return None
    share = "under 1%" if sm_pct < 0.5 else f"only {sm_pct:.0f}%"
    return _underfilled(seen, f"{share} of its SMs have work", "batch more, or use streams", "counters")


def _probably_underfilled(seen: Observation) -> Conclusion | None:
    levels = seen.levels
    if not seen.lacks_a_fill_counter or levels.power_pct is None or levels.clock_share < thresholds.LOW_CLOCK_SHARE:
        return None
    if levels.sm_pct is not None and seen.busiest_unit_pct >= thresholds.QUIET_UNIT_PCT:
        return None  # the SMs have work, and however few their warps are, they keep a unit busy
    memory_pct = levels.memory_controller_pct or 0
    threshold = thresholds.LOW_POWER_PCT
    if _is_a_small_card(seen) and memory_pct < thresholds.MEMORY_SILENT_PCT:
        threshold = thresholds.SMALL_CARD_LOW_POWER_PCT
    if levels.power_pct >= threshold + seen.margin("underfilled") or memory_pct >= thresholds.MEMORY_QUIET_PCT:
        return None
    low_power = f"at only {_power_draw(seen)}"
    if levels.sm_pct is None:
        return _underfilled(seen, f"{low_power}, so probably on few SMs", "batch more, or use streams", "estimate")
    return _underfilled(seen, f"{low_power}, so probably with few warps", "launch more threads", "estimate")


def _probably_compute_bound(seen: Observation) -> Conclusion | None:
    power_pct = seen.levels.power_pct
    memory_pct = _first_known(seen.levels.memory_controller_pct, seen.levels.dram_pct)
    if not seen.lacks_a_pipe_counter or power_pct is None or memory_pct is None:
        return None
    busiest_pct = highest(seen.pipes_pct[seen.busiest_pipe], seen.levels.issue_pct)
    if seen.of_kernel_time(busiest_pct) >= thresholds.QUIET_UNIT_PCT:
        return None  # a unit that was read explains the power, and it is not near its peak
    margin = seen.margin("compute_bound")
    if power_pct >= thresholds.FULL_POWER_PCT - margin and memory_pct < thresholds.MEMORY_QUIET_PCT + margin:
        text = f"Probably limited by arithmetic: {_power_draw(seen)}, with memory {memory_pct:.0f}% busy"
        return seen.estimate("compute_bound", text)
    return None


def _few_warps(seen: Observation) -> Conclusion | None:
    levels = seen.levels
    if not levels.sm_pct or levels.occupancy_pct is None:
        return None
    margin = seen.margin("underfilled")
    warps_of_an_active_sm_pct = levels.occupancy_pct / levels.sm_pct * 100
    busiest_pct = seen.busiest_unit_pct
    if levels.dram_pct is None:
        busiest_pct = max(busiest_pct, levels.memory_controller_pct or 0)
    if warps_of_an_active_sm_pct >= thresholds.FEW_WARPS_PCT + margin / 2:
        return None
    if busiest_pct >= thresholds.QUIET_UNIT_PCT + margin:
        return None
    warps = f"its SMs hold {_share(levels.occupancy_pct)} of the warps they could"
    if seen.lacks_a_unit_counter:
        return _underfilled(seen, f"{warps}, and probably no unit is busy", "launch more threads", "estimate")
    return _underfilled(seen, f"{warps}, and no unit is busy", "launch more threads", "counters")


def _no_single_limit(seen: Observation) -> Conclusion:
    levels = seen.levels
    if levels.sm_pct is not None:
        pipe = seen.busiest_pipe
        pipe_level = f"{pipe} {units.percent(seen.pipes_pct[pipe])}"
        figures = f"SMs {levels.sm_pct:.0f}%, {pipe_level}, DRAM {units.percent(levels.dram_pct)}"
        if seen.lacks_a_unit_counter or seen.lacks_a_fill_counter:
            return seen.estimate("busy", f"Working, probably with no single limit: {figures}")
        return seen.conclude("busy", f"Working, with no single limit: {figures}")
    if levels.power_pct is not None:
        return seen.estimate("busy", f"Working at {_power_draw(seen)}, probably with no single limit")
    return seen.estimate("busy", f"{_busy(seen)}; this GPU gives too little to estimate how full it is")


_RULES = (
    _video_engine_works,
    _only_a_desktop,
    _nothing_runs,
    _work_has_just_ended,
    _busy_for_nobody,
    _copying,
    _waiting,
    _busy_without_kernels,
    _unit_near_its_peak,
    _geforce_tensor_near_its_peak,
    _issue_slots_near_their_peak,
    _probably_bandwidth_bound,
    _clock_crawls,
    _few_sms,
    _probably_underfilled,
    _probably_compute_bound,
    _few_warps,
)


def _underfilled(seen: Observation, sign: str, advice: str, basis: str) -> Conclusion:
    """A rank that waits for the others looks the same, so it gets no advice about its kernels."""
    if seen.workload.only_draws:
        return Conclusion("busy", f"{_busy(seen)}, drawing", basis)
    if seen.moves_data_over_nvlink:
        advice = f"it is exchanging {units.rate(seen.levels.nvlink_bytes_per_s)} with other GPUs"
    elif seen.workload.has_peers:
        advice = "it may be waiting for the job's other GPUs"
    return Conclusion("underfilled", f"{_busy(seen)}, but {sign}: {advice}", basis)


def _is_a_small_card(seen: Observation) -> bool:
    levels = seen.levels
    if not levels.power_pct:
        return False
    limit_w = (levels.power_w or 0) * 100 / levels.power_pct
    return limit_w <= thresholds.SMALL_CARD_W


def _first_known(preferred: float | None, other: float | None) -> float | None:
    return other if preferred is None else preferred


def busy_only(util_pct: float) -> str:
    return "Busy under 1% of the time" if util_pct < 1 else f"Busy only {util_pct:.0f}% of the time"


def _busy(seen: Observation) -> str:
    return f"Busy {seen.util_pct:.0f}% of the time"


def _power_draw(seen: Observation) -> str:
    return f"{seen.levels.power_pct:.0f}% of its power limit"


def _share(percent: float) -> str:
    return "under 1%" if percent < 0.5 else f"{percent:.0f}%"
