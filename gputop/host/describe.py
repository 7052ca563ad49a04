"""Reads what stays the same during a process's life. Any of it may block: a command line waits for a memory lock."""

import logging
import time
from collections.abc import Callable
from typing import Any

import psutil

from gputop.host import job_finder, namespace
from gputop.host.owners import owner_of
from gputop.host.vitals import Vitals
from gputop.model import Unknown, format_time
from gputop.text import storable, storable_command

logger = logging.getLogger(__name__)


class Description:
    """One thread fills it field by field, so that what came before a blocked read can be shown.

    The sampler's thread reads `fields` and `missing` meanwhile, so they are replaced and never changed in place.
    """

    def __init__(self, pid: int, vitals: Vitals) -> None:
        self.pid = pid
        self._start_id = vitals.start_id
        self._title = vitals.title
        self.fields: dict[str, Any] = {"start_time": format_time(time.time() - vitals.run_time_s)}
        """Values for the model's Process, by the name of its field."""
        self.missing = dict.fromkeys(("name", "user", "command"), Unknown.WARMING_UP.value)
        self.is_ours: bool | None = None if namespace.in_pid_namespace() else True
        """Whether the driver's PID means this process. None until that has been checked."""
        self.begun_at: float | None = None
        self.done = False

    def matches(self, vitals: Vitals) -> bool:
        """False once the PID has been reused, or the process has a new title, as after an exec."""
        return vitals.start_id == self._start_id and vitals.title == self._title

    def fill(self, finder: job_finder.JobFinder) -> None:
        self.begun_at = time.monotonic()
        try:
            self.is_ours = namespace.is_ours(self.pid)
            if self.is_ours:
                process = psutil.Process(self.pid)
                with process.oneshot():
                    self._read_field("user", lambda: storable(process.username()))
                    self._read_field("name", lambda: storable(process.name()))
                    self._read_field("command", lambda: storable_command(process.cmdline()))
                    self._read_job(process, finder)
        except Exception as error:
            logger.debug("PID %s: %r", self.pid, error)
            self._set_unknown(Unknown.ERROR, *self.missing)
        self.done = True

    def _read_field(self, field: str, read: Callable[[], object]) -> None:
        self._set_unknown(Unknown.TIMEOUT, field)  # which stands for as long as the read blocks
        try:
            value = read()
        except Exception as error:  # psutil lets bare OSErrors and parsing errors through
            logger.debug("%s of PID %s: %r", field, self.pid, error)
            self._set_unknown(_reason_for(error), field)
            return
        if not value:
            self._set_unknown(Unknown.UNSUPPORTED, field)  # a zombie has no command line
            return
        self.fields = self.fields | {field: value}
        self.missing = {name: why for name, why in self.missing.items() if name != field}

    def _read_job(self, process: psutil.Process, finder: job_finder.JobFinder) -> None:
        try:
            variables = job_finder.job_variables(process.environ())
        except Exception as error:
            logger.debug("environment of PID %s: %r", self.pid, error)
            variables = {}
            self._set_unknown(_reason_for(error), "rank", "local_rank")
        owner = owner_of(self.pid, self.fields.get("user"))
        job = finder.find(process, self.fields.get("command", ()), variables, owner)
        ranks = job_finder.ranks_in(variables)
        self.fields = self.fields | {"owner": owner, "job": job, "rank": ranks.rank, "local_rank": ranks.local_rank}

    def _set_unknown(self, reason: Unknown, *fields: str) -> None:
        others = {name: why for name, why in self.missing.items() if name not in fields}
        self.missing = others | dict.fromkeys(fields, reason.value)


def _reason_for(error: Exception) -> Unknown:
    return Unknown.DENIED if isinstance(error, psutil.AccessDenied | PermissionError) else Unknown.ERROR
