"""Collects Xid events, which are the driver's reports of faults."""

import time
from collections import deque

from gputop.backends.nvml import status
from gputop.backends.nvml.calls import FOREVER, Caller
from gputop.backends.nvml.library import nv
from gputop.model import Event, format_time

_XID_EVENT_TYPE = 8
_XID_MASK = 0xFFFF
_EVENTS_KEPT = 10
_MAX_EVENTS_A_TICK = 100  # a storm must not hold up the tick
_OTHER_MEANING = "the driver reported a fault; `dmesg` has the details"
_MEANINGS = {
    8: "the GPU stopped answering a program",
    13: "a kernel faulted, most often by a bad address or instruction in the program",
    31: "a program touched memory that isn't its own",
    32: "a stream of commands arrived corrupted, often a PCIe fault",
    43: "a program was stopped after its own fault; the GPU is fine",
    45: "the driver cleaned up after a program that was killed or failed",
    48: "memory had an error that ECC could not correct; reset the GPU",
    61: "the GPU's microcontroller hit a breakpoint; reset the GPU",
    62: "the GPU's microcontroller halted; reset the GPU",
    63: "a bad piece of memory is set to be retired at the next reset",
    64: "a bad piece of memory could not be retired; the card may need replacing",
    68: "the video decoder faulted",
    74: "an NVLink connection had an error",
    79: "the GPU has fallen off the bus; check power and cooling, then reboot",
    92: "memory is correcting errors at a high rate",
    94: "a memory error was contained to one program, which must be restarted",
    95: "a memory error could not be contained; reset the GPU",
    109: "a context switch timed out",
    119: "the GPU's firmware did not answer in time; reset the GPU",
    120: "the GPU's firmware failed; reset the GPU",
    140: "memory had an error that the driver could not recover from; reset the GPU",
    154: "the driver asks for a recovery action; `nvidia-smi -q` names it",
}


class Xids:
    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._event_set: object = None
        self._events: deque[Event] = deque(maxlen=_EVENTS_KEPT)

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
                if error.value == status.TIMEOUT:  # no event is waiting
                    return
                raise
            text = f"Xid {xid}: {_MEANINGS.get(xid, _OTHER_MEANING)}."
            self._events.append(Event(format_time(time.time()), "xid", text, xid=xid))
