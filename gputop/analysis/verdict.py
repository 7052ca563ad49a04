"""From recent readings to what limits a GPU: a code, and one sentence with the evidence and the thing to try."""

from typing import NamedTuple

from gputop import units
from gputop.analysis import thresholds as limit
from gputop.analysis.reading import Reading


class Circumstances(NamedTuple):
    used_bytes: int | None = None
    holder: str = "none"
    """Who has that memory: none, desktop, process, or unseen."""
    still_s: float = 0.0
    paused: bool = False
    """Whether the processes that are here now were working a short while ago."""
    has_peers: bool = False
    """Whether its job also runs on other GPUs."""
    only_draws: bool = False
    """Whether all of its processes are graphics, to which advice about CUDA means nothing."""


class Finding(NamedTuple):
    code: str
    text: str


def judge(mean: Reading, around: Circumstances, standing: str = "unknown") -> Finding:
    """`standing` is the verdict now shown, which wins close calls."""
    if mean.util is None:
        return Finding("unknown", "Its utilization is not known, so there is nothing to judge by.")
    video_line = limit.VIDEO_PCT if mean.util < limit.DESKTOP_PCT else limit.VIDEO_BOUND_PCT
    if mean.util < limit.WAITING_PCT and (mean.video or 0) >= video_line:
        return Finding("busy", f"Its video engine is {mean.video:.0f}% busy.")
    if around.holder == "desktop" and mean.util < limit.DESKTOP_PCT + limit.MARGIN_PCT * (standing == "idle"):
        return Finding("idle", "Only a desktop's light use.")
    if mean.util < limit.STILL_PCT * (3 if standing in ("idle", "holding") else 1):
        return _still(around)
    ended = mean.kernel is not None and mean.kernel < limit.STILL_PCT and (mean.pcie or 0) < limit.COPY_BYTES_PER_S
    if around.holder == "none" and around.used_bytes is not None and (ended or mean.util < limit.BLIP_PCT):
        return Finding("idle", "Next to nothing is running.")
    running = _Running(mean, mean.util, around, standing)
    return running.copying() or running.waiting() or (running.estimated() if mean.sm is None else running.counted())


def _still(around: Circumstances) -> Finding:
    if around.holder == "none":
        return Finding("idle", "Nothing is running.")
    held = "memory" if around.used_bytes is None else units.size(around.used_bytes)
    since = f"nothing has run for {units.duration(around.still_s)}" if around.still_s >= 3 else "nothing is running"
    if around.paused:
        return Finding("waiting", f"The job has paused, perhaps for a checkpoint or for data: {since}.")
    if around.holder == "unseen":
        return Finding("holding", f"A process that isn't visible from here holds {held}, and {since}.")
    return Finding("holding", f"{held[0].upper()}{held[1:]} is held, and {since}.")


def _share(value: float) -> str:
    return "under 1%" if value < 0.5 else f"{value:.0f}%"


class _Running:
    """The questions asked of a GPU that does some work."""

    def __init__(self, mean: Reading, util: float, around: Circumstances, standing: str) -> None:
        self.mean, self.util, self.around, self.standing = mean, util, around, standing
        self.busy = f"Busy {util:.0f}% of the time"

    def while_busy(self, value: float | None) -> float:
        return (value or 0) * 100 / self.util

    def in_kernels(self, value: float | None) -> float:
        """Against the counters' own busy time, since a one-shot's utilization covers a longer window than they do."""
        return (value or 0) * 100 / max(self.util if self.mean.kernel is None else self.mean.kernel, 1)

    def margin(self, code: str) -> float:
        """How far a line moves towards `code`: towards it when it stands, away when another does."""
        if self.standing in ("unknown", "idle", "holding"):
            return 0.0
        return limit.MARGIN_PCT / 2 * (1 if self.standing == code else -1)

    def copying(self) -> Finding | None:
        mean, margin = self.mean, self.margin("copying")
        if (mean.pcie or 0) < limit.COPY_BYTES_PER_S:
            return None
        link_is_busy = (mean.pcie_pct or 0) >= limit.COPY_LINK_PCT - margin / 2
        traffic, advice = f"{units.rate(mean.pcie)} crosses PCIe", "keep data on the GPU, or overlap copies with work"
        if self.util < limit.COPYING_MIN_PCT - margin:  # pageable memory: most of a copy's time is spent on the host
            if not link_is_busy:
                return None
            advice = "pin the host memory, or keep data on the GPU"
        advice = "probably to and from the job's other GPUs" if self.around.has_peers else advice
        if mean.sm is None:
            quiet = (mean.power_pct or 0) < limit.COPY_POWER_PCT + margin
            if link_is_busy and quiet and (mean.memory_controller or 0) < limit.MEMORY_QUIET_PCT:
                return Finding("copying", f"Probably copying, as {traffic} and little else stirs: {advice}.")
            return None
        few_kernels = mean.kernel is not None and self.while_busy(mean.kernel) < 50 + margin
        if few_kernels or (link_is_busy and self.while_busy(mean.sm) < limit.COPY_SM_PCT + margin):
            return Finding("copying", f"{traffic} while {_share(mean.sm)} of its SMs have work: {advice}.")
        return None

    def waiting(self) -> Finding | None:
        if self.util >= limit.WAITING_PCT + self.margin("waiting"):
            return None
        opening = f"Busy only {self.util:.0f}% of the time"
        if self.around.holder == "desktop" or self.around.only_draws:
            return Finding("waiting", f"{opening}, with pauses between frames.")
        if self.around.has_peers:
            return Finding("waiting", f"{opening}: look at this rank's data loading and host work.")
        computes = self.mean.sm is not None and (self.mean.kernel is None or self.mean.kernel > self.util / 2)
        if computes and self.in_kernels(self.mean.sm) < limit.TINY_KERNEL_SM_PCT:
            return Finding("waiting", f"{opening}, on tiny kernels: batch more, or use CUDA graphs.")
        return Finding("waiting", f"{opening}, with pauses between bursts: feed it faster.")

    def underfilled(self, evidence: str, advice: str) -> Finding:
        if self.around.only_draws:
            return Finding("busy", f"{self.busy}, drawing.")
        if (self.mean.nvlink or 0) >= limit.COPY_BYTES_PER_S:
            advice = f"it is exchanging {units.rate(self.mean.nvlink)} with other GPUs"
        elif self.around.has_peers:
            advice = "it may be waiting for the job's other GPUs"
        return Finding("underfilled", f"{self.busy}, but {evidence}: {advice}.")

    def counted(self) -> Finding:
        mean, sm = self.mean, self.mean.sm or 0
        if mean.kernel is not None and mean.kernel < limit.BLIP_PCT and sm < limit.BLIP_PCT:
            if (mean.nvlink or 0) >= limit.COPY_BYTES_PER_S:
                return Finding("busy", f"{self.busy}, moving {units.rate(mean.nvlink)} over NVLink.")
            return Finding("unknown", f"{self.busy}, but the counters saw next to no kernels in their window.")
        pipes = {name: getattr(mean, name.lower()) for name in ("tensor", "FP32", "FP64", "FP16", "integer")}
        name = max(pipes, key=lambda pipe: pipes[pipe] or 0)
        pipe, dram = self.in_kernels(pipes[name]), self.in_kernels(mean.dram)
        past_pipe_line = pipe - limit.PIPE_PCT + self.margin("compute_bound")
        past_dram_line = dram - limit.DRAM_PCT + self.margin("bandwidth_bound")
        if past_dram_line >= max(past_pipe_line, 0):
            advice = "fuse kernels, or use smaller types"
            return Finding("bandwidth_bound", f"DRAM runs at {mean.dram:.0f}% of its peak bandwidth: {advice}.")
        if past_pipe_line >= 0:
            advice = "; tensor cores (TF32, BF16) may be faster" if name == "FP32" else ", near their limit"
            return Finding("compute_bound", f"Its {name} pipes are {pipes[name]:.0f}% active{advice}.")
        margin = self.margin("underfilled")
        if self.in_kernels(sm) < limit.FEW_SMS_PCT + margin:
            evidence = f"{'only ' * (sm >= 0.5)}{_share(sm)} of its SMs have work"
            return self.underfilled(evidence, "batch more, or use streams")
        few_warps = mean.occupancy is not None and mean.occupancy / sm * 100 < limit.FEW_WARPS_PCT + margin / 2
        if few_warps and max(pipe, dram) < limit.QUIET_UNIT_PCT + margin:
            evidence = f"its SMs hold {_share(mean.occupancy or 0)} of the warps they could, and no unit is busy"
            return self.underfilled(evidence, "launch more threads")
        levels = f"SMs {sm:.0f}%, {name} {units.percent(pipes[name])}, DRAM {units.percent(mean.dram)}"
        return Finding("busy", f"Working, with no single limit: {levels}.")

    def estimated(self) -> Finding:
        """Without counters, the memory controller and the power draw are all that tells."""
        memory, power = self.mean.memory_controller, self.mean.power_pct
        if memory is not None and memory >= limit.MEMORY_BUSY_PCT - self.margin("bandwidth_bound"):
            text = f"Probably limited by memory bandwidth: its memory is in use {memory:.0f}% of the time."
            return Finding("bandwidth_bound", text)
        if power is None:
            return Finding("busy", f"{self.busy}; this GPU gives too little to estimate how full it is.")
        draw = f"{power:.0f}% of its power limit"
        small = power > 0 and (self.mean.watts or 0) * 100 / power <= limit.SMALL_CARD_W + 1
        low = (
            limit.SMALL_CARD_LOW_POWER_PCT if small and (memory or 0) < limit.MEMORY_SILENT_PCT else limit.LOW_POWER_PCT
        )
        if power < low + self.margin("underfilled") and (memory or 0) < limit.MEMORY_QUIET_PCT:
            return self.underfilled(f"at only {draw}, so probably on few SMs", "batch more, or use streams")
        margin = self.margin("compute_bound")
        if memory is not None and memory < limit.MEMORY_QUIET_PCT + margin and power >= limit.FULL_POWER_PCT - margin:
            return Finding("compute_bound", f"Probably limited by arithmetic: {draw}, with memory {memory:.0f}% busy.")
        return Finding("busy", f"Working at {draw}, probably with no single limit.")
