"""Faults that the driver reports itself. A rule returns its sentence, or None if all is well."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.timeline import EventAges
from gputop.analysis.warnings.detector import Detector, HostTick, Warnings
from gputop.catalog.codes import RECOVERY_ACTIONS
from gputop.catalog.xids import xid_of
from gputop.model import Event, Gpu, GpuWarning, format_time


def _uncorrected_ecc_errors(gpu: Gpu) -> str | None:
    if errors := gpu.ecc.uncorrected_errors:
        return f"Its memory had {units.plural(errors, 'uncorrected ECC error')}: results may be wrong."
    return None


def _memory_worn_out(gpu: Gpu) -> str | None:
    if gpu.ecc.repair_failed:
        return "Its memory is worn out: a bad row could not be remapped, so the card needs replacing."
    return None


def _reset_needed(gpu: Gpu) -> str | None:
    if gpu.recovery_action in RECOVERY_ACTIONS:
        return f"The driver asks for {RECOVERY_ACTIONS[gpu.recovery_action]}."
    if gpu.ecc.repair_pending:
        return "It needs a reset, so that a bad part of its memory is taken out of use."
    return None


_RULES: dict[str, Callable[[Gpu], str | None]] = {
    "memory_worn_out": _memory_worn_out,
    "reset_needed": _reset_needed,
    "ecc_errors": _uncorrected_ecc_errors,
}


class RuleDetector(Detector):
    """Gives the warnings that one reading is enough for."""

    backfills = False

    def update(self, tick: HostTick) -> Warnings:
        for each in tick.answering:
            for code, rule in _RULES.items():
                if text := rule(each.gpu):
                    yield each.gpu, GpuWarning(code, text)


class XidDetector(Detector):
    """It needs no reading, so it also warns of a GPU that is lost."""

    backfills = False

    def __init__(self) -> None:
        self._ages: defaultdict[int, EventAges] = defaultdict(EventAges)
        self._warned_of: dict[int, Event] = {}

    def update(self, tick: HostTick) -> Warnings:
        for gpu in tick.gpus:
            standing = self._warned_of.pop(gpu.index, None)
            if standing and standing not in gpu.events:  # the sampler that saw it has been replaced
                gpu = replace(gpu, events=(standing, *gpu.events))
                tick.amend(gpu)
            if gpu.events:
                ages_s = self._ages[gpu.index].update(gpu.events, tick.moment)
                if xid := _gravest([event for event in gpu.events if ages_s[event] < thresholds.XID_WARNING_S]):
                    self._warned_of[gpu.index] = xid
                    yield gpu, GpuWarning("xid", xid.text)


def gravest_xid(gpu: Gpu, timestamp: float) -> Event | None:
    """The one that its warning is about. gputop 0.1.0 named the latest instead, so it is worked out anew."""
    if not gpu.events:
        return None
    since = format_time(max(timestamp - thresholds.XID_WARNING_S, 0))  # as text, since a file's times may not parse
    named = {warning.text for warning in gpu.warnings}
    return _gravest([event for event in gpu.events if event.time > since or event.text in named])


def _gravest(events: Sequence[Event]) -> Event | None:
    """Of two that are as grave, it is the later."""
    xids = [event for event in reversed(events) if event.code == "xid"]
    return max(xids, key=lambda event: xid_of(event.xid).gravity, default=None)
