"""Answers the analysis's questions about the host, without ever stalling a tick."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from gputop.analysis.causes.probe import Probe
from gputop.call_thread import Call, CallThread
from gputop.host.activity.model import JobReading
from gputop.model import PowerSample
from gputop.sampler.watcher import Watcher

if TYPE_CHECKING:
    from gputop.host.activity.reader import JobReader

T = TypeVar("T")

_BUDGET_S = 0.5  # for all of one tick's questions


class MachineProbe(Probe):
    """The readers are imported at the first question, since most one-shots ask none."""

    def __init__(self, watchers: Iterable[Watcher]) -> None:
        self._watchers = {watcher.device.identity.index: watcher for watcher in watchers}
        self._latest: Call[Any] | None = None
        self._gpu_pids: frozenset[int] = frozenset()
        self._deadline = 0.0

    def begin_tick(self, gpu_pids: Iterable[int]) -> None:
        self._gpu_pids = frozenset(gpu_pids)
        self._deadline = time.monotonic() + _BUDGET_S

    def read_job(self, pid: int) -> JobReading | None:
        return self._ask(lambda: self._reader.read(pid, self._gpu_pids))

    def runs_an_event_loop(self, pid: int) -> bool:
        from gputop.host.activity.threads import runs_an_event_loop

        return bool(self._ask(lambda: runs_an_event_loop(pid)))

    def framework_of(self, pid: int) -> str | None:
        from gputop.host.activity.frameworks import framework_of

        return self._ask(lambda: framework_of(pid))

    def power_samples(self, gpu_index: int) -> Sequence[PowerSample]:
        return self._watchers[gpu_index].power_samples(self._deadline - time.monotonic())

    @cached_property
    def _reader(self) -> "JobReader":
        from gputop.host.activity.reader import JobReader

        return JobReader()

    @cached_property
    def _thread(self) -> CallThread:
        return CallThread()

    def _ask(self, question: Callable[[], T]) -> T | None:
        """While one question is stuck in the kernel, no other is asked."""
        left_s = self._deadline - time.monotonic()
        if left_s <= 0 or (self._latest and self._latest.ended_at is None):
            return None
        self._latest = call = self._thread.submit(question)
        return call.result() if call.wait(left_s) else None
