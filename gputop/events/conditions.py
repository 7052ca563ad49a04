"""The codes of `--fail-on`, and whether one of them applies."""

from collections.abc import Collection, Iterator

from gputop.catalog.codes import CAUSES, JOB_EVENTS, OUTAGE_EVENTS, VERDICTS, WARNINGS
from gputop.errors import UsageError
from gputop.events import sentences
from gputop.events.tracker import News

_KINDS: dict[str, Collection[str]] = {
    "warnings": WARNINGS,
    "verdicts": VERDICTS,
    "causes": CAUSES,
    "events": JOB_EVENTS | OUTAGE_EVENTS,
}


def check(codes: Collection[str]) -> None:
    for code in codes:
        if not any(code in kind for kind in _KINDS.values()):
            listing = " ".join(f"The {name} are {', '.join(kind)}." for name, kind in _KINDS.items())
            raise UsageError(f"--fail-on has no code {code!r}. {listing}")


def takes_time(code: str) -> bool:
    """Whether one look at a machine can never show it."""
    return code in JOB_EVENTS or code in CAUSES or (code in WARNINGS and WARNINGS[code].takes_time)


def met(codes: Collection[str], news: News, names_host: bool) -> Iterator[str]:
    """A sentence for each of these codes that applies. A warning that stands has been an event."""
    for event in news.events:
        if event.code in codes:
            yield f"{event.code}: {sentences.placed(event, names_host)}"
    host = f"{news.snapshot.host.name} " if names_host else ""
    for gpu in news.snapshot.gpus:
        of_slices = [(f"{gpu.index}.{each.index}", each.verdict) for each in gpu.mig]
        for place, verdict in of_slices or [(str(gpu.index), gpu.verdict)]:
            for code in (verdict.code, verdict.cause):
                if code in codes:
                    yield f"{code}: {host}GPU {place}: {verdict.text}"
