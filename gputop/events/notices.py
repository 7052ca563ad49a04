"""Watches a source's snapshots as they pass, for `--notify`, `--bell` and `--fail-on`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gputop.catalog.codes import CAUSES, JOB_EVENTS, OUTAGE_EVENTS, VERDICTS, WARNINGS
from gputop.errors import GputopError, UsageError
from gputop.events.notifier import Notifier
from gputop.events.tracker import EventTracker, News
from gputop.model import Error, Snapshot
from gputop.sources.filters import Filter
from gputop.sources.source import Source

_LAST_NOTICES_S = 3.0
_KINDS: dict[str, Collection[str]] = {
    "warnings": WARNINGS,
    "verdicts": VERDICTS,
    "causes": CAUSES,
    "events": JOB_EVENTS | OUTAGE_EVENTS,
}


def check_codes(codes: Collection[str]) -> None:
    for code in codes:
        if not any(code in kind for kind in _KINDS.values()):
            listing = " ".join(f"The {name} are {', '.join(kind)}." for name, kind in _KINDS.items())
            raise UsageError(f"--fail-on has no code {code!r}. {listing}")


def takes_time(code: str) -> bool:
    """Whether one look at a machine can never show it."""
    return code in JOB_EVENTS or code in CAUSES or (code in WARNINGS and WARNINGS[code].takes_time)


def _failures(codes: Collection[str], news: News, names_host: bool) -> Iterator[str]:
    """A sentence for each of these codes that applies. A warning that stands has been an event."""
    for event in news.events:
        if event.code in codes:
            yield f"{event.code}: {event.placed_text(names_host)}"
    host = f"{news.snapshot.host.name} " if names_host else ""
    for gpu in news.snapshot.gpus:
        of_slices = [(f"{gpu.index}.{each.index}", each.verdict) for each in gpu.mig]
        for place, verdict in of_slices or [(str(gpu.index), gpu.verdict)]:
            for code in (verdict.code, verdict.cause):
                if code in codes:
                    yield f"{code}: {host}GPU {place}: {verdict.text}"


class AlertOptions(NamedTuple):
    command: str | None
    bell: bool
    fail_on: Sequence[str]


class Alerter(Source):
    """It never pauses, since it is there for when nobody looks. A code of `fail_on` ends it with a GputopError."""

    def __init__(
        self,
        source: Source,
        options: AlertOptions,
        wanted: Filter,
        ring: Callable[[], None],
        say: Callable[[str], None],
    ) -> None:
        """`say` is for what is left to tell at the end."""
        self.ring = ring
        self.hosts_count = source.hosts_count
        self._source = source
        self._options = options
        self._say = say
        self._tracker = EventTracker(wanted)
        self._notifier = Notifier(options.command) if options.command else None
        self._told_failure: str | None = None
        self._failure: GputopError | None = None

    def __iter__(self) -> Iterator[Snapshot]:
        for number, snapshot in enumerate(self._source, 1):
            self._follow(snapshot)
            yield self._with_notifiers_failure(snapshot)
            if self._failure and number % self.hosts_count == 0:  # each host has had its turn
                raise self._failure

    def _follow(self, snapshot: Snapshot) -> None:
        news = self._tracker.follow(snapshot)
        if news.events and snapshot.source == "live":
            if self._options.bell:
                self.ring()
            if self._notifier:
                for event in news.events:
                    self._notifier.send(event)
        if reason := next(_failures(self._options.fail_on, news, self.hosts_count > 1), None):
            self._failure = self._failure or GputopError(f"--fail-on {reason}")

    def _with_notifiers_failure(self, snapshot: Snapshot) -> Snapshot:
        self._told_failure = self._notifier.failure if self._notifier else None
        if self._told_failure is None:
            return snapshot
        return replace(snapshot, errors=(*snapshot.errors, Error("notify_failed", self._told_failure)))

    def set_power_samples(self, wanted: bool) -> None:
        self._source.set_power_samples(wanted)

    def close(self) -> None:
        self._source.close()

    def finish(self) -> None:
        if self._notifier:
            unfinished = self._notifier.finish(_LAST_NOTICES_S)
            if self._notifier.failure and self._notifier.failure != self._told_failure:
                self._say(self._notifier.failure)
            if unfinished:
                self._say(unfinished)

    def __exit__(self, *exception: object) -> None:
        """A reader that stops after a given number of snapshots learns of a failure here."""
        _type, error, _traceback = exception
        self._source.__exit__(*exception)
        self.finish()
        if self._failure and error is None:
            raise self._failure
