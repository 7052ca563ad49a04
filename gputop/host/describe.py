"""What is read of a process once. Any of it may block: a command line waits for the process's memory lock."""

import logging
import time
from collections.abc import Callable
from typing import Any

import psutil

from gputop.host import jobs, namespace
from gputop.host.owners import owner_of
from gputop.host.vitals import Vitals
from gputop.model import format_time
from gputop.text import storable, storable_command

logger = logging.getLogger(__name__)


def _reason_for(error: Exception) -> str:
    return "denied" if isinstance(error, psutil.AccessDenied | PermissionError) else "error"


class Description:
    """Filled field by field, so that what came before a blocked read can be shown."""

    def __init__(self, pid: int, vitals: Vitals) -> None:
        self.pid, self.key = pid, (vitals.start_id, vitals.title)
        self.fields: dict[str, Any] = {"start_time": format_time(time.time() - vitals.run_time_s)}
        self.missing = dict.fromkeys(("name", "user", "command"), "warming_up")
        self.ours: bool | None = None if namespace.in_pid_namespace() else True
        self.begun_at: float | None = None
        self.done = False

    def _take(self, field: str, read: Callable[[], object]) -> None:
        self.missing = {**self.missing, field: "timeout"}
        reason = {}
        try:
            if value := read():
                self.fields = {**self.fields, field: value}
            else:
                reason[field] = "unsupported"  # a zombie has no command line
        except Exception as error:
            logger.debug("%s of PID %s: %r", field, self.pid, error)
            reason[field] = _reason_for(error)
        # New dicts rather than changed ones: the sampler's thread may be reading them.
        self.missing = {name: why for name, why in self.missing.items() if name != field} | reason

    def fill(self, finder: jobs.JobFinder) -> None:
        self.begun_at = time.monotonic()
        try:
            self.ours = namespace.is_ours(self.pid)
            if self.ours:
                self._fill(psutil.Process(self.pid), finder)
        except Exception as error:
            logger.debug("PID %s: %r", self.pid, error)
            self.missing = dict.fromkeys(self.missing, "error")
        self.done = True

    def _fill(self, process: psutil.Process, finder: jobs.JobFinder) -> None:
        self._take("user", lambda: storable(process.username()))
        self._take("name", lambda: storable(process.name()))
        self._take("command", lambda: storable_command(process.cmdline()))
        try:
            numbers = jobs.numbers_in(process.environ())
        except Exception as error:
            logger.debug("environment of PID %s: %r", self.pid, error)
            numbers = {}
            self.missing = self.missing | dict.fromkeys(("rank", "local_rank"), _reason_for(error))
        owner, (rank, local_rank) = owner_of(self.pid, self.fields.get("user")), jobs.ranks_in(numbers)
        self.fields = self.fields | {
            "owner": owner,
            "job": finder.find(self.pid, self.fields.get("command", ()), numbers, owner),
            "rank": rank,
            "local_rank": local_rank,
        }
