"""The facts that a verdict rests on, what a rule is given, and what it gives back."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.holders import Holder, Vacated, holder_of, is_job, jobs_rest, only_draws
from gputop.analysis.levels import Levels, highest, is_mostly_fp64, levels_of
from gputop.analysis.peers import PeerGroup, has_peers
from gputop.analysis.programs import takes_requests
from gputop.analysis.verdicts.pauses import Stillness
from gputop.catalog.chips import is_geforce
from gputop.model import Gpu, Memory, MigSlice, Process

STILL_VERDICTS = ("idle", "holding")
WAITING_VERDICTS = ("waiting", "holding")


class Workload(NamedTuple):
    """What kind of thing is on the GPU. It decides which advice makes sense."""

    holder: Holder
    has_peers: bool
    """Its job also runs on other GPUs."""
    only_draws: bool
    """All of its processes are graphics, to which advice about CUDA means nothing."""
    takes_turns: bool = False
    """Its job has no ranks and runs on other GPUs too, which it may use in turn."""
    is_on_geforce: bool = False
    is_unified_and_empty: bool = False
    """It lists no process, and its memory is the host's, as on a GB10, and so says nothing of a job."""
    takes_requests: bool = False
    """All of its jobs do, so that to stop between them is no pause."""
    has_requests: bool = False
    """A server on it says so."""

    @property
    def draws_frames(self) -> bool:
        return self.only_draws or self.holder is Holder.DESKTOP


class Evidence(NamedTuple):
    levels: Levels
    workload: Workload
    used_bytes: int | None = None
    processes: tuple[Process, ...] = ()
    slices: tuple["Evidence", ...] = ()
    """One for each of the GPU's MIG slices, in their order. Such a GPU is judged by slice, and never as a whole."""
    gpu_index: int | None = None
    """A slice has none."""
    memory: Memory = Memory()

    @property
    def is_under_load(self) -> bool:
        """Whether it has enough to do to need its full clock."""
        if self.workload.holder is Holder.DESKTOP:
            return self.levels.load_pct >= thresholds.WAITING_PCT
        return (self.levels.util_pct or 0) >= thresholds.WAITING_PCT

    @property
    def is_at_rest(self) -> bool:
        if self.workload.holder is Holder.DESKTOP:
            return self.levels.load_pct < thresholds.DESKTOP_PCT
        return self.levels.util_pct is not None and self.levels.util_pct < thresholds.BLIP_PCT


def gather_evidence(
    gpu: Gpu, seconds: float, groups: Iterable[PeerGroup] = (), vacated: Vacated | None = None
) -> Evidence:
    """From one snapshot of a GPU, whose readings cover `seconds`. `groups` are the peer groups of its machine."""
    vacated = vacated or {}
    own_groups = [group for group in groups if gpu.uuid in group.uuids]
    levels = levels_of(gpu, seconds)
    if None in vacated and gpu.memory.used_bytes is not None:
        gpu = replace(gpu, memory=replace(gpu.memory, used_bytes=min(gpu.memory.used_bytes, vacated[None])))
    holder = holder_of(gpu, levels)
    if None in vacated and _has_no_other_user(gpu, holder):
        levels = levels._replace(util_pct=0.0, video_pct=None)  # what it shows is the work of the job that has gone
    elif holder in (Holder.JOB, Holder.UNSEEN) and jobs_rest(gpu, levels):
        levels = levels._replace(util_pct=0.0)  # the verdict is about the job
    takes_turns = any(not group.works_in_step for group in own_groups)
    jobs = [process for process in gpu.processes or () if is_job(process)]
    return Evidence(
        levels,
        Workload(
            holder,
            has_peers(gpu, own_groups),
            only_draws(gpu),
            takes_turns,
            is_geforce(gpu.name),
            is_unified_and_empty=gpu.shows_host_memory and gpu.processes == (),
            takes_requests=bool(jobs) and all(map(takes_requests, jobs)),
            has_requests=any(job.server and job.server.has_requests for job in jobs),
        ),
        used_bytes=gpu.held_bytes,
        processes=gpu.processes or (),
        slices=tuple(_of_slice(gpu, mig_slice, seconds, vacated) for mig_slice in gpu.mig),
        gpu_index=gpu.index,
        memory=gpu.memory,
    )


def _has_no_other_user(gpu: Gpu, holder: Holder) -> bool:
    if holder is Holder.DESKTOP:
        return all((process.util_pct or 0) < thresholds.DESKTOP_PCT for process in gpu.processes or ())
    return holder is Holder.NOBODY


def _of_slice(gpu: Gpu, mig_slice: MigSlice, seconds: float, vacated: Vacated) -> Evidence:
    processes = None
    if gpu.processes is not None:
        processes = tuple(process for process in gpu.processes if process.mig_index == mig_slice.index)
    as_a_gpu = Gpu(
        mig_slice.index,
        mig_slice.uuid,
        util_pct=mig_slice.activity.kernel_pct,  # a slice has no utilization, but its time in kernels comes close
        activity=mig_slice.activity,
        memory=mig_slice.memory,
        processes=processes,
    )
    own_vacated: Vacated = {None: vacated[mig_slice.index]} if mig_slice.index in vacated else {}
    evidence = gather_evidence(as_a_gpu, seconds, vacated=own_vacated)
    # A slice has no readings of its links, so nothing can be said about waiting for peers.
    return evidence._replace(workload=evidence.workload._replace(has_peers=False), gpu_index=None)


# --- For the rules


class Conclusion(NamedTuple):
    code: str
    statement: str
    """The evidence and the thing to try, without a full stop."""
    basis: str
    """counters, or estimate where another reading had to stand in for a counter."""
    cycles_s: float | None = None
    """The length of the whole cycles that it is about, if it is about such."""

    @property
    def text(self) -> str:
        over = "" if self.cycles_s is None else f" (over {units.duration(self.cycles_s)})"
        return f"{self.statement}{over}."


def basis_of(levels: Levels) -> str:
    return "estimate" if levels.sm_pct is None else "counters"


class Observation:
    """The evidence on a GPU whose utilization is known, with the arithmetic that several rules share."""

    def __init__(self, evidence: Evidence, util_pct: float, current: str, stillness: Stillness) -> None:
        self.levels = levels = evidence.levels
        self.workload = evidence.workload
        self.used_bytes = evidence.used_bytes
        self.util_pct = util_pct
        self.current = current
        """The verdict that is shown now."""
        self.stillness = stillness
        self.pipes_pct = {
            "FP64 tensor" if is_mostly_fp64(levels.tensor_pct, levels.tensor_fp64_pct) else "tensor": levels.tensor_pct,
            "FP32": levels.fp32_pct,
            "FP64": levels.fp64_pct,
            "FP16": levels.fp16_pct,
            "integer": levels.integer_pct,
        }

    def conclude(self, code: str, statement: str) -> Conclusion:
        return Conclusion(code, statement, basis_of(self.levels))

    def estimate(self, code: str, statement: str) -> Conclusion:
        return Conclusion(code, statement, "estimate")

    def margin(self, code: str) -> float:
        """How far a threshold gives way to this verdict: positive if it is the current one, negative if another is."""
        if self.current == "unknown" or self.current in STILL_VERDICTS:
            return 0.0
        if self.current == code:
            return thresholds.MARGIN_PCT / 2
        return -thresholds.MARGIN_PCT / 2

    def of_busy_time(self, level_pct: float | None) -> float:
        """A counter as a share of the time in which anything ran. An unknown one gives 0."""
        return (level_pct or 0) * 100 / self.util_pct

    def of_kernel_time(self, level_pct: float | None) -> float:
        """The same, but of the counters' own busy time, since a one-shot's utilization covers a longer window."""
        return self.levels.of_kernel_time(level_pct)

    @property
    def busiest_pipe(self) -> str:
        return max(self.pipes_pct, key=lambda name: self.pipes_pct[name] or 0)

    @property
    def busiest_unit_pct(self) -> float:
        """The highest of the counters of pipes, issue slots and DRAM, as a share of the time in kernels."""
        levels = self.levels
        return self.of_kernel_time(highest(self.pipes_pct[self.busiest_pipe], levels.issue_pct, levels.dram_pct))

    @property
    def lacks_a_pipe_counter(self) -> bool:
        return None in self.pipes_pct.values()

    @property
    def lacks_a_unit_counter(self) -> bool:
        """The issue slots stand in for the pipes, unless all seems quiet: a GeForce's FP64 pipe is full at 2%."""
        levels = self.levels
        has_a_stand_in = None not in (levels.issue_pct, levels.tensor_pct)
        sees_the_work = has_a_stand_in and self.busiest_unit_pct >= thresholds.VISIBLE_WORK_PCT
        return (self.lacks_a_pipe_counter and not sees_the_work) or levels.dram_pct is None

    @property
    def lacks_a_fill_counter(self) -> bool:
        return self.levels.sm_pct is None or self.levels.occupancy_pct is None

    @property
    def moves_data_over_pcie(self) -> bool:
        return (self.levels.pcie_bytes_per_s or 0) >= thresholds.COPY_BYTES_PER_S

    @property
    def moves_data_over_nvlink(self) -> bool:
        return (self.levels.nvlink_bytes_per_s or 0) >= thresholds.COPY_BYTES_PER_S
