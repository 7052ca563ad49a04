"""Joins the stacks and the traced stretches of one job to its snapshots, and makes the answer from them."""

import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gputop.analysis.causes.rules import AT_THE_LINES, computes_in_fp64, with_advice_in_place_of_why
from gputop.analysis.cluster import JobPart
from gputop.analysis.holders import is_job
from gputop.analysis.no_readings import why_unlisted
from gputop.analysis.verdicts.evidence import WAITING_VERDICTS
from gputop.catalog.codes import VERDICTS
from gputop.cuda.trace.client import NO_TRACER
from gputop.host.process_stat import ENDED_STATES
from gputop.jobs.tracker import Member, Place, TrackedJob
from gputop.model import Gpu, PowerSample, Process, Server, Verdict
from gputop.why import measures
from gputop.why.answer import Finding, JobAnswer, KindShare, RankGroup, RankTime
from gputop.why.evidence import JobEvidence
from gputop.why.findings import BLAMING_WORKERS, SETTINGS_IN_SOURCE, ProcessSetup, SeenJob, findings_of, in_line_with
from gputop.why.permission import how_to_get_stacks
from gputop.why.phases import SteadyPhase
from gputop.why.py_spy import Refusal
from gputop.why.source_lines import SourceLines
from gputop.why.stacks import CodePlace, Stretch, is_in_backward, place_of
from gputop.why.still_time import LineTally, Stall, StillMoments, StillTime, is_stuck, stands_still
from gputop.why.tracing import JobTracing, Traces

TOO_BRIEF = "It was watched too briefly for any stacks."
_CAUSES_IN_WORKERS = ("loader_workers", "cpu_limit", "input_wait")
_LONG_STALL_S = 10.0
_ENDING_S = 5.0  # a job that is ended in a stall stirs its GPUs once more as it goes
_MOST_PROCESSES = 1024
_LEAST_KIND_PCT = 0.5
_LEAST_COMPARED_S = 0.8  # of a rank's stacks: nearly one of the shortest stretches
_CHECK_THE_WORKERS = "Its main thread was not seen in a queue, so check that it really waits for those workers."
_LOOK_INSIDE = "To see its syncs, copies and kernels by line, start it with `gputop run --why -- CMD`."
_NO_FRAMES = "Its kernels have no lines: the tracer reads only the frames of CPython 3.10 to 3.14, with the GIL."
_SHARPENED_BY_A_TRACE = ("main_thread", "launch_bound", "compiling", "float64", "tensor_unused")


class JobProfile:
    def __init__(self, job: TrackedJob, is_whole_job: bool, why_no_tracer: str | None = None) -> None:
        """`is_whole_job` says that the job is followed to its end, so a stall counts if the job ended in it.

        `why_no_tracer` is for such a job that gputop could not give a tracer.
        """
        self.source_lines = SourceLines(SETTINGS_IN_SOURCE)
        self.tracing = JobTracing()
        self.setup: ProcessSetup | None = None
        self.present: list[Member] = []
        """One for each of its processes that runs, on the GPU on which that holds the most memory."""
        self.turns = 0
        """How many times one of its processes has been chosen for a stretch."""
        self._job = job
        self._is_whole_job = is_whole_job
        self._why_no_tracer = why_no_tracer
        self._refusals: dict[int, tuple[Process, Refusal]] = {}
        """By PID, for those whose last stretch failed."""
        self._why_unlisted: dict[int, str] = {}
        """By index, for each GPU of the machine whose jobs the latest snapshot can't show."""
        self._verdict = Verdict()
        self._server: Server | None = None
        self._cluster_key: str | None = None
        self._members_by_rank: dict[int, Member] = {}
        self._first_seen_at: float | None = None
        self._last_seen_at = 0.0
        self._moments: defaultdict[Place, StillMoments] = defaultdict(StillMoments)
        self._stall: Stall | None = None
        self._earlier_long_stall: Stall | None = None

        self._pending: list[tuple[Member, Stretch]] = []
        """They wait for the snapshot that covers their end."""
        self._sampled_pids: set[int] = set()

        self._steady = SteadyPhase(is_whole_job)
        self.backward: CodePlace | None = None
        """The line at which its stacks last showed it in a backward pass."""

    # --- Snapshots

    def add_tick(self, start: float, end: float, power_samples: Mapping[str, Sequence[PowerSample]]) -> None:
        """Call this after the tracker has taken the snapshot."""
        by_memory = sorted(running_members(self._job), key=lambda member: member.process.memory_bytes or 0)
        self.present = list({member.process.pid: member for member in by_memory}.values())
        one_of_each_place = {member.place: member for member in self.present}.values()
        if self.present:
            self._note_places(one_of_each_place, start, end)
            self._server = self._job.server
            self._cluster_key = JobPart.of(self._job.host, self._job.processes).cluster_key
        for member in one_of_each_place:
            if (util_pct := _util_pct(member)) is not None:
                samples = () if member.gpu.mig else power_samples.get(member.gpu.uuid, ())
                self._moments[member.place].add_tick(start, end, util_pct, samples)
        self._note_load(one_of_each_place, start, end)
        self._note_ranks(start, end)
        self._join_pending(until=end)

    def _note_ranks(self, start: float, end: float) -> None:
        members = {each.process.rank: each for each in self.present if each.process.rank is not None}
        self._members_by_rank |= members
        figures = {rank: _figures_of(member) for rank, member in members.items() if not self._job.is_shared}

        def add(evidence: JobEvidence) -> None:
            for rank, values in figures.items():
                evidence.ranks[rank].means.add(values, end - start)

        self._steady.add(start, end, add)

    def _note_load(self, members: Collection[Member], start: float, end: float) -> None:
        if not members:
            return
        utils_pct = [util_pct for member in members if (util_pct := _util_pct(member)) is not None]
        has_got_going = self._steady.add_tick(end, max(utils_pct, default=None))
        if has_got_going:
            self.tracing.come_often_again()
        values = [("util_pct", util_pct) for util_pct in utils_pct]
        for member in members:
            in_fp64 = computes_in_fp64((member.mig_slice or member.gpu).activity) and not self._job.is_shared
            values.append(("fp64_pct", 100 * in_fp64))
        self._steady.add(start, end, lambda evidence: evidence.means.add(values, end - start))

    def note_unlisted(self, gpus: Sequence[Gpu]) -> None:
        self._why_unlisted = {gpu.index: sentence for gpu in gpus if (sentence := why_unlisted(gpu))}

    @property
    def _why_own_gpus_are_unlisted(self) -> str:
        """Empty while all of the job's GPUs answer."""
        return " ".join(sentence for index, sentence in self._why_unlisted.items() if index in self._job.gpus)

    def _note_places(self, members: Collection[Member], start: float, end: float) -> None:
        self._last_seen_at = end
        verdict = max(((member.mig_slice or member.gpu).verdict for member in members), key=how_telling)
        # The sampler drops the cause as soon as one of a job's processes ends.
        only_lost_its_cause = verdict.code == self._verdict.code and self._verdict.cause and not verdict.cause
        if not only_lost_its_cause:
            self._verdict = verdict
        if start == end:
            return  # the first readings cover the seconds before the watching, in which the job may still have worked
        if self._first_seen_at is None:
            self._first_seen_at = start
        if all(is_stuck(member.gpu, _util_pct(member)) for member in members):
            self._stall = self._stall or Stall(start)
            self._stall.end = end
            self._stall.has_a_still_gpu = any(stands_still(member.gpu, _util_pct(member)) for member in members)
        elif self._stall:
            if self._stall.end - self._stall.start >= _LONG_STALL_S:
                self._earlier_long_stall = self._stall
            self._stall = None

    # --- Stacks

    def add_stretch(self, member: Member, stretch: Stretch) -> None:
        """`member` is the process on the GPU, also for the stretch of one of its workers."""
        self._pending.append((member, stretch))
        if not stretch.is_of_a_worker:
            in_backward = (place_of(span.frames) for span in stretch.main_thread if is_in_backward(span.frames))
            self.backward = next(in_backward, self.backward)
            self._refusals.pop(member.process.pid, None)
            if len(self._sampled_pids) < _MOST_PROCESSES:
                self._sampled_pids.add(member.process.pid)

    def add_refusal(self, process: Process, refusal: Refusal) -> None:
        if process.pid in self._refusals or len(self._refusals) < _MOST_PROCESSES:
            self._refusals[process.pid] = (process, refusal)

    def has_refused_for_good(self, pid: int) -> bool:
        return pid in self._refusals and not self._refusals[pid][1].may_pass

    def _join_pending(self, until: float) -> None:
        pending, self._pending = self._pending, []
        for member, stretch in pending:
            if stretch.end > until:
                self._pending.append((member, stretch))
                continue
            observation = partial(
                JobEvidence.add_stacks,
                stretch=stretch,
                moments=self._moments[member.place],
                last_seen_at=self._last_seen_at,
                rank=member.process.rank,
            )
            self._steady.add(stretch.main_thread[0].start, stretch.end, observation)
            if self._stall and not stretch.is_of_a_worker:
                self._stall.add(member.process, stretch.main_thread)

    # --- What else the findings go by

    def add_cpu_use(self, cpu_s: float, start: float, end: float) -> None:
        """Of one of its processes, without that one's children."""
        values = [("cpu_pct", cpu_s / (end - start) * 100)]
        self._steady.add(start, end, lambda evidence: evidence.means.add(values, end - start))

    def add_traces(self, traces: Traces) -> None:
        stands_for_s = traces.end - max(traces.since, self._steady.since)
        for sums in traces.sums:
            observation = partial(JobEvidence.add_trace, sums=sums, stands_for_s=stands_for_s)
            self._steady.add(traces.start, traces.end, observation)

    # --- The answer

    @property
    def _still_time(self) -> StillTime:
        return self._steady.evidence.still

    def answer(self) -> JobAnswer:
        self._join_pending(until=float("inf"))
        stall, here = self._lasting_stall(), {"host": self._job.host, "hosts": [self._job.host]}
        ranks = [replace(group, **here) for group in stall.groups(self.source_lines.text_of)] if stall else []
        if ranks:
            self._steady.count_its_end()
        still_time = self._still_time
        main = still_time.main_threads if still_time.is_enough_for_lines else LineTally()
        workers = self._busy_workers(has_stalled=bool(ranks))
        refused = next((refusal.code for _, refusal in self._refusals.values()), "unavailable")
        verdict = self._final_verdict()
        seen = self._steady.evidence
        findings = findings_of(
            SeenJob(seen, verdict, self.setup or ProcessSetup(), self.source_lines, self._job.is_shared)
        )
        was_seen_at_work = bool(seen.trace.seconds or (seen.stacks.seconds and not ranks))
        kinds = [KindShare(kind, round(pct, 1)) for kind, pct in seen.kinds_pct().items() if pct >= _LEAST_KIND_PCT]
        answer = JobAnswer(
            pids=sorted(self._job.pids),
            command=self._job.command,
            gpus=self._job.gpus,
            verdict=in_line_with(findings, verdict),
            stacks="sampled" if self._sampled_pids else refused,
            still_pct=None if still_time.share is None else round(still_time.share * 100, 1),
            lines=main.lines(self.source_lines.text_of, own=True),
            library_lines=main.lines(self.source_lines.text_of, own=False),
            worker_lines=workers.lines(self.source_lines.text_of),
            ranks=ranks,
            advice=None,
            notes=[*self._notes(verdict, ranks), *self._notes_on_the_tracer(findings, was_seen_at_work)],
            findings=findings,
            was_seen_at_work=was_seen_at_work,
            traced_s=round(seen.traced_s, 3) if self.tracing.has_traced else None,
            gpu_lines=seen.trace.lines(measures.work).lines(self.source_lines.text_of),
            gpu_kinds=kinds,
            gap_pct=None if seen.gap_pct is None else round(seen.gap_pct, 1),
            gap_lines=seen.trace.lines(measures.gaps).lines(self.source_lines.text_of),
            host=self._job.host,
            hosts=[self._job.host],
            cluster_key=self._cluster_key,
            slurm_job=self.setup.slurm_job if self.setup else None,
            may_be_stuck=stall is not None,
            rank_times=list(self._rank_times()),
        )
        return self._about_a_server(answer, verdict, self._server) if self._server else answer

    def _about_a_server(self, answer: JobAnswer, verdict: Verdict, server: Server) -> JobAnswer:
        """Its users change its settings, and not its code. So its lines matter only once it is stuck."""
        findings = []
        if verdict.cause and verdict.cause != "few_requests" and verdict.evidence and verdict.advice:
            findings = [Finding(verdict.cause, verdict.text, verdict.evidence, verdict.advice, cost_pct=None)]
        answer = replace(
            answer,
            verdict=verdict,
            findings=findings,
            was_seen_at_work=server.makes_progress,
            cluster_key=None,  # each host's figures stand alone
            server=server,
        )
        if server.has_requests and not server.makes_progress:
            return answer
        emptied = ("lines", "library_lines", "worker_lines", "ranks", "rank_times", "notes")
        return replace(answer, still_pct=None, may_be_stuck=False, **{name: [] for name in emptied})

    def _final_verdict(self) -> Verdict:
        verdict = self._verdict
        if self._why_own_gpus_are_unlisted and not self._is_whole_job:
            return Verdict(text=self._why_own_gpus_are_unlisted)
        totals = self._job.totals()
        if self._is_whole_job and (main := totals.main_verdict()):
            verdict = replace(main, observed_s=round(totals.verdicts_s()[main.code], 1))
        # From outside, workers that wait for the main thread can look like workers that wait for their input.
        if verdict.cause == "input_wait" and self._still_time.workers_wait_for_main:
            text = "Its workers wait for its main thread, which sleeps."
            return Verdict(verdict.code, verdict.basis, verdict.observed_s, text)
        return with_advice_in_place_of_why(verdict, AT_THE_LINES)

    def _busy_workers(self, has_stalled: bool) -> LineTally:
        """Empty unless the main thread waits for them, or never moves. Other threads stand in for worker processes."""
        still_time = self._still_time
        waits_for_them = still_time.main_waits_for_others or self._verdict.cause in _CAUSES_IN_WORKERS
        if not still_time.is_enough_for_lines or self._verdict.cause == "workers_in_turn":  # those mostly wait
            return LineTally()
        if not waits_for_them:
            return still_time.other_threads if still_time.only_other_threads_move and not has_stalled else LineTally()
        return still_time.workers if still_time.workers.total_s or has_stalled else still_time.other_threads

    def _rank_times(self) -> Iterator[RankTime]:
        for rank, (gpu, process) in sorted(self._members_by_rank.items()):
            seen = self._steady.evidence.ranks[rank]
            means = {name: round(mean, 1) for name in seen.means.sums if (mean := seen.means.get(name)) is not None}
            time = replace(RankTime(rank, process.pid, self._job.host, gpu.index, gpu.name), **means)
            if seen.lines.total_s >= _LEAST_COMPARED_S:
                source_of = self.source_lines.text_of
                time = replace(
                    time,
                    host_pct=round(seen.host_pct(source_of), 1),
                    longest_pct=round(seen.longest_s / seen.lines.total_s * 100, 1),
                    lines=seen.lines.lines(source_of),
                )
            yield time

    def _lasting_stall(self) -> Stall | None:
        for stall in filter(None, (self._stall, self._earlier_long_stall)):
            if self._is_whole_job:
                counts = stall.end - stall.start >= _LONG_STALL_S and stall.end >= self._last_seen_at - _ENDING_S
            else:
                counts = (stall.start, stall.end) == (self._first_seen_at, self._last_seen_at)
            if counts and not stall.is_only_light_work:
                return stall
        return None

    def _notes(self, verdict: Verdict, ranks: Sequence[RankGroup]) -> list[str]:
        notes = []
        if self._why_own_gpus_are_unlisted:
            notes.append(f"{self._why_own_gpus_are_unlisted} This covers only the time until then.")
        elif not self.present and not self._is_whole_job:
            notes.append("The job left the GPU while it was watched, so this covers only the time until then.")
        elif self._why_unlisted and not self._is_whole_job:
            first, *_ = self._why_unlisted.values()
            notes.append(f"{first} A part of the job may be there.")
        if verdict.cause in BLAMING_WORKERS and self._still_time.main_is_seen_elsewhere:
            notes.append(_CHECK_THE_WORKERS)
        # A Python that is shutting down has no stacks, so only a process that is missing from the answer gets a note.
        shown = {pid for group in ranks for pid in group.pids} if ranks else self._sampled_pids
        if missing := [refused for pid, refused in self._refusals.items() if pid not in shown]:
            process, refusal = missing[0]
            others = f"{len(missing)} of its processes gave no stacks. " if self._sampled_pids else ""
            notes.append(others + _explain(refusal, process, self._is_whole_job))
        elif not self._sampled_pids:
            notes.append(TOO_BRIEF)
        elif not self._still_time.sampled_s and not self.tracing.has_traced:
            notes.append("It was seen only while it started or ended, so give it longer.")
        elif ranks and len(shown) < len(self.present):
            sampled = f"Only {len(shown)} of its {len(self.present)} processes were sampled"
            notes.append(f"{sampled}, so the one that holds up the others may be missing: watch for longer.")
        return notes

    def _notes_on_the_tracer(self, findings: Sequence[Finding], was_seen_at_work: bool) -> Iterator[str]:
        tracing = self.tracing
        if tracing.problem == NO_TRACER and not self._is_whole_job:
            could_have_one = sys.platform == "linux" and any(gpu.cuda_version for gpu, _ in self._job.members)
            if could_have_one and was_seen_at_work and (not findings or findings[0].code in _SHARPENED_BY_A_TRACE):
                yield _LOOK_INSIDE
        elif tracing.problem:
            why = f"{self._why_no_tracer}." if self._why_no_tracer else tracing.problem.explanation
            extent = "only partly" if tracing.has_traced else "not"
            yield f"Its syncs, copies and kernels were {extent} traced: {why}"
        elif not tracing.reads_frames and self._sampled_pids:
            yield _NO_FRAMES
        elif tracing.has_traced and not self._steady.evidence.traced_s:
            yield "It was traced only while it started or ended, so give it longer."


def running_members(job: TrackedJob) -> list[Member]:
    """A driver may list a process a little longer than it runs."""
    return [
        Member(gpu, process)
        for gpu, process in job.members
        if is_job(process) and process.unidentified != "not_found" and process.state not in ENDED_STATES
    ]


def _util_pct(member: Member) -> float | None:
    """A slice has no utilization, but its time in kernels comes close."""
    return member.mig_slice.activity.kernel_pct if member.mig_slice else member.gpu.util_pct


def _figures_of(member: Member) -> list[tuple[str, float | None]]:
    """Those of a `RankTime`."""
    activity = (member.mig_slice or member.gpu).activity
    return [("util_pct", _util_pct(member)), ("sm_pct", activity.sm_pct), ("sm_mhz", member.gpu.clocks.sm_mhz)]


def how_telling(verdict: Verdict) -> tuple[bool, bool, bool]:
    """Of a job's GPUs, the one that waits holds up the others."""
    is_wasteful = verdict.code in VERDICTS and VERDICTS[verdict.code].use == "wasteful"
    return verdict.code in WAITING_VERDICTS, verdict.cause is not None, is_wasteful


def _explain(refusal: Refusal, process: Process, started_by_gputop: bool) -> str:
    if refusal.code == "denied":
        return how_to_get_stacks(process, started_by_gputop or refusal.by_reader)
    if refusal.code == "not_python":
        return "It is not a Python program, so there are no lines. `gputop run --kernels` shows its kernels."
    return refusal.detail
