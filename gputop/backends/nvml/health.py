"""Reads a card's health, what its link and its power limit should be, and its Xids: the driver's reports of faults."""

import time
from collections import Counter
from collections.abc import Callable

from gputop.backends.nvml import sysfs
from gputop.backends.nvml.calls import FOREVER, Caller, read_fields
from gputop.backends.nvml.library import Status, nv
from gputop.backends.nvml.sensors import read_virtualization, watts
from gputop.backends.readings import Readings
from gputop.catalog.xids import xid_of
from gputop.model import Event, Unknown, format_time

# The NVML_FI_DEV_* numbers. The two about resets are what drivers had before the recovery action.
_REMAP_PENDING_FIELD = 144
_REMAP_FAILED_FIELD = 145
_RESET_FIELD = 226
_DRAIN_AND_RESET_FIELD = 227
_RECOVERY_ACTION_FIELD = 230

# By nvmlDeviceGpuRecoveryAction_t.
_RECOVERY_ACTIONS = {
    0: "none",
    1: "reset",
    2: "reboot",
    3: "drain",
    4: "drain_and_reset",
    5: "recover_imex_domain",
    6: "bus_reset",
    7: "reboot",
}
_HIGHEST_RECOVERY_ACTION = 255
_BATTERY = 1  # NVML_POWER_SOURCE_BATTERY

_XID_EVENT_TYPE = 8
_XID_MASK = 0xFFFF
_EVENTS_KEPT = 10
_MAX_EVENTS_A_TICK = 100  # a storm must not hold up the tick


def read_health(caller: Caller, handle: object, pci_bus_id: str | None, readings: Readings) -> None:
    """All of this seldom changes."""
    call = caller.call
    virtualization = read_virtualization(caller, handle)
    max_width = call("pcie max width", lambda: nv.nvmlDeviceGetMaxPcieLinkWidth(handle), FOREVER)
    values = {
        "recovery_action": _recovery_action(caller, handle),
        "ecc.repair_pending": _any(
            caller,
            remap_pending=lambda: read_fields(handle, _REMAP_PENDING_FIELD)[0],
            retirement_pending=lambda: nv.nvmlDeviceGetRetiredPagesPendingStatus(handle),
            repair_pending=lambda: max(nv.nvmlDeviceGetRepairStatus(handle)),  # of a memory channel, or of SMs
        ),
        "ecc.repair_failed": _any(
            caller,
            remap_failed=lambda: read_fields(handle, _REMAP_FAILED_FIELD)[0],
            unrepairable=lambda: nv.nvmlDeviceGetUnrepairableMemoryFlag_v1(handle),
        ),
        "power.default_limit_w": call(
            "default limit", lambda: watts(nv.nvmlDeviceGetPowerManagementDefaultLimit(handle)), FOREVER
        ),
        "power.on_battery": call("power source", lambda: nv.nvmlDeviceGetPowerSource(handle) == _BATTERY),
        "pcie.max_generation": call("pcie max gen", lambda: nv.nvmlDeviceGetMaxPcieLinkGeneration(handle), FOREVER),
        "pcie.max_width": _within_the_slot(max_width, pci_bus_id, virtualization),
        "virtualization": virtualization,
    }
    for path, value in values.items():
        readings.set(path, value)


def _recovery_action(caller: Caller, handle: object) -> str | Unknown:
    number = caller.call("recovery action", lambda: int(read_fields(handle, _RECOVERY_ACTION_FIELD)[0]))
    if not isinstance(number, Unknown):
        return _RECOVERY_ACTIONS.get(number, "other") if number <= _HIGHEST_RECOVERY_ACTION else Unknown.INVALID
    needs_a_reset = _any(
        caller,
        reset_status=lambda: read_fields(handle, _RESET_FIELD)[0],
        drain_status=lambda: read_fields(handle, _DRAIN_AND_RESET_FIELD)[0],
    )
    if isinstance(needs_a_reset, Unknown):
        return needs_a_reset if number is Unknown.UNSUPPORTED else number
    return "reset" if needs_a_reset else "none"


def _any(caller: Caller, **flags: Callable[[], float]) -> bool | Unknown:
    """Whether any of these is set. Each generation of cards has only some, but one that fails may be the one."""
    answers = [caller.call(key, function) for key, function in flags.items()]
    if 1 in answers:
        return True
    for answer in answers:
        if answer not in (0, Unknown.UNSUPPORTED):
            return answer if isinstance(answer, Unknown) else Unknown.INVALID
    return False if 0 in answers else Unknown.UNSUPPORTED


def _within_the_slot(lanes: int | Unknown, pci_bus_id: str | None, virtualization: str | Unknown) -> int | Unknown:
    """NVML is meant to take the slot into account, but gives 16 lanes for a card in a slot that has 4 or 8."""
    if isinstance(lanes, Unknown):
        return lanes
    if virtualization in ("passthrough", "vgpu") or not sysfs.shows_slots():
        return Unknown.UNSUPPORTED  # the real slot can't be seen from here
    return min(filter(None, [lanes, *sysfs.most_lanes(pci_bus_id)]), default=Unknown.INVALID)


class Xids:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._event_set: object = None
        self._events: list[Event] = []

    def read(self, handle: object) -> tuple[Event, ...]:
        """The latest events. A lost GPU has no handle, but can still deliver the event that says why."""
        if handle:
            self._caller.call("xid registration", lambda: self._register(handle), FOREVER)
        if self._event_set:
            self._caller.call("xid events", self._drain)
        return tuple(self._events)

    def _register(self, handle: object) -> None:
        if not self._event_set:
            self._event_set = nv.nvmlEventSetCreate()
        nv.nvmlDeviceRegisterEvents(handle, _XID_EVENT_TYPE, self._event_set)

    def _drain(self) -> None:
        for _ in range(_MAX_EVENTS_A_TICK):
            try:
                xid = nv.nvmlEventSetWait(self._event_set, 0).eventData & _XID_MASK
            except nv.NVMLError as error:
                if error.value == Status.TIMEOUT:  # no event is waiting
                    return
                raise
            if len(self._events) == _EVENTS_KEPT:
                self._events.remove(self._least_telling())
            self._events.append(Event(format_time(time.time()), "xid", f"Xid {xid}: {xid_of(xid).meaning}.", xid=xid))

    def _least_telling(self) -> Event:
        """A fault is often followed by a storm of others. So repeats go first, then the harmless, then the old."""
        counts = Counter(event.xid for event in self._events)
        return min(self._events, key=lambda event: (counts[event.xid] == 1, xid_of(event.xid).gravity))
