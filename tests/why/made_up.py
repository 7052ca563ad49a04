"""Made-up jobs for the findings: what the tracer, py-spy and the snapshots would show of them."""

from typing import NamedTuple

from gputop.analysis.timeline import Moment
from gputop.cuda.trace.records import (
    CallRecord,
    CopyRecord,
    DeviceRecord,
    EndRecord,
    KernelRecord,
    ShapeRecord,
    StackRecord,
    StartRecord,
)
from gputop.jobs.tracker import JobTracker
from gputop.model import Verdict
from gputop.why.evidence import TraceSums
from gputop.why.findings import ProcessSetup
from gputop.why.profile import JobProfile
from gputop.why.stacks import Frame, StackSpan, stretch_of
from gputop.why.traced import TracedStretch
from gputop.why.tracing import Traces
from tests.support.scenes import gpu, process, snapshot
from tests.why.recordings import RecordedSource

SCRIPT = "/home/ann/train.py"
MATMUL, CONVOLUTION, POINTWISE, SOFTMAX = "nvjet_tst_128x256", "sm90_xmma_fprop", "elementwise_kernel", "softmax_warp"
TO_GPU, TO_HOST, WITHIN_GPU = 1, 2, 8
SMS = 132
US = 1000


def library(path, function="forward"):
    return Frame(f"/env/lib/python3.12/site-packages/{path}", 50, function)


def at(line, *called, function="train"):
    """A stack of the main thread, with that line of the script."""
    return Frame(SCRIPT, 99, "<module>"), Frame(SCRIPT, line, function), *called


IN_BACKWARD = at(30, library("torch/_tensor.py", "Tensor.backward"), library("torch/autograd/__init__.py", "backward"))
NO_FRAMES = ()  # as on the thread of the backward pass


class Program:
    """A thread that feeds one stream of a GPU. Durations are in microseconds."""

    def __init__(self, capability=90):
        self.now = self.gpu_free_at = 1000 * US
        self.stack = NO_FRAMES
        self._records = [StartRecord(self.now, True), DeviceRecord(0, capability, SMS, "")]

    def python(self, us):
        self.now += us * US

    def call(self, function, us, stack):
        """Returns its correlation."""
        self.stack = stack
        self._records.append(StackRecord(0, list(stack)))
        self._records.append(CallRecord(self.now, self.now + us * US, len(self._records), function, 0))
        self.python(us)
        return self._records[-1].correlation

    def _queue(self, us, delay_us=0):
        start = max(self.now, self.gpu_free_at) + delay_us * US
        self.gpu_free_at = start + us * US
        return start, self.gpu_free_at

    def kernel(self, name, us, stack=None, blocks=1000, delay_us=0, stream_is_free=False, blocking=False):
        """`delay_us` is another process's turn on the GPU. With `stream_is_free` it runs beside the earlier work."""
        correlation = self.call("cuLaunchKernel", 5, at(1) if stack is None else stack)
        start, end = (self.now, self.now + us * US) if stream_is_free else self._queue(us, delay_us)
        if blocking:
            self._hold_the_call_until(end)
        self._records.append(ShapeRecord(0, 0, 7, (blocks, 1, 1), (256, 1, 1), 32, 0, name))
        self._records.append(KernelRecord(start, end, correlation, 0))

    def copy(self, direction, us, stack, size=2**24, pageable=False, staging_us=0, stream_is_free=False):
        correlation = self.call("cuMemcpyAsync", 5 + staging_us, stack)
        start, end = (self.now, self.now + us * US) if stream_is_free else self._queue(us)
        if pageable:
            self._hold_the_call_until(end)
        self._records.append(CopyRecord(start, end, correlation, 0, direction, size, pageable))

    def sync(self, stack=None, function="cuStreamSynchronize"):
        self.call(function, 1, at(2) if stack is None else stack)
        self._hold_the_call_until(self.gpu_free_at)

    def _hold_the_call_until(self, end):
        call = self._records.pop()
        self.now = max(self.now, end)
        self._records.append(CallRecord(call.start, self.now, call.correlation, call.function, 0))

    def records(self):
        return [*self._records, EndRecord(max(self.now, self.gpu_free_at))]


def records_of(step, steps=1, capability=90):
    """Each step ends with a sync, at the line of its last call."""
    program = Program(capability)
    for _ in range(steps):
        step(program)
        program.sync(program.stack)
    return program.records()


def stretch(step):
    return TracedStretch(records_of(step))


class Second(NamedTuple):
    """What is seen of a job in one second."""

    step: object = None
    """A function of a `Program`. Without one the job isn't traced."""
    stacks: tuple = ()
    """Each with its share of the second, in the order in which py-spy saw them."""
    util_pct: float = 99
    cpu_pct: float | None = 100
    cause: str | None = None
    capability: int = 90
    gpu_fields: tuple = ()


class WatchedJob:
    def __init__(self, framework="PyTorch", variables=(), texts=(), settings=(), is_whole_job=False, is_shared=False):
        """`texts` gives those of the script's lines by their numbers, and `settings` the line that has a word."""
        self._tracker = JobTracker(group_of=lambda each: each.pid)
        self._processes = (process(100), process(200)) if is_shared else (process(100),)
        self._seconds = 0
        self._sums = {}
        self._look(Second())
        self.profile = JobProfile(self._tracker.groups[100], is_whole_job)
        self.profile.setup = ProcessSetup(variables, framework)
        self.profile.source_lines = RecordedSource(
            [(Frame(SCRIPT, line, "train"), text) for line, text in dict(texts).items()],
            {word: Frame(SCRIPT, line, "") for word, line in dict(settings).items()},
        )

    def _look(self, second):
        code = "waiting" if second.util_pct < 60 else "busy"
        verdict = Verdict(code, "counters", 1.0, "As seen.")
        if second.cause:
            verdict = Verdict(
                code, "counters", 1.0, "The host shows it: act.", second.cause, "The host shows it", "act"
            )
        card = gpu(util=second.util_pct, verdict=verdict, processes=self._processes, **dict(second.gpu_fields))
        self._tracker.update(snapshot(card, at=self._seconds), Moment(self._seconds, self._seconds, 1.0, 0.0))

    def watch(self, *seconds):
        for second in seconds:
            start, end = self._seconds, self._seconds + 1
            self._seconds = end
            self._look(second)
            self.profile.add_tick(start, end, {})
            if second.stacks:
                self.profile.add_stretch(self.profile.present[0], stretch_of([_spans(second.stacks, start)]))
            if second.cpu_pct is not None:
                self.profile.add_cpu_use(second.cpu_pct / 100, start, end)
            if second.step:
                if second.step not in self._sums:
                    self._sums[second.step] = TraceSums.of(TracedStretch(records_of(second.step, 2, second.capability)))
                self.profile.tracing.has_traced = True
                self.profile.add_traces(Traces([self._sums[second.step]], start, start, end))
        return self


def _spans(stacks, start):
    spans = []
    for frames, share in stacks:
        spans.append(StackSpan(start, start + share, frames))
        start += share
    return spans


def answer_of(*seconds, **options):
    """A single second is repeated, since what only one stretch shows doesn't count."""
    return WatchedJob(**options).watch(*(seconds * 3 if len(seconds) == 1 else seconds)).profile.answer()


def found(*seconds, **options):
    """Each finding's code and line, and its cost to the nearest 5%."""
    findings = answer_of(*seconds, **options).findings
    return [(each.code, each.line, round((each.cost_pct or 0) / 5) * 5) for each in findings]
