"""MIG slices, which can be made and removed at any time."""

from functools import partial

from gputop.backends.base import Readings, plausible
from gputop.backends.nvml.counters import Counters
from gputop.backends.nvml.library import FOREVER, NOT_FOUND, Asker, nv
from gputop.backends.nvml.memory import read_memory
from gputop.backends.nvml.processes import Lister, Listing
from gputop.model import MigSlice
from gputop.text import storable


class _Slice:
    def __init__(self, uuid: str, handle: object, parent: object, counters: bool) -> None:
        self.uuid = uuid
        self._ask = Asker(uuid)
        self._lister = Lister(self._ask)
        instance = self._ask("instance", lambda: nv.nvmlDeviceGetGpuInstanceId(handle))
        self.counters = Counters(self._ask, instance) if counters and not isinstance(instance, str) else None
        if self.counters:
            self.counters.begin(parent)

    def read(self, index: int, handle: object, parent: object) -> tuple[MigSlice, Listing | str]:
        readings = Readings()
        read_memory(self._ask, handle, readings)
        readings.balance_memory("unsupported")
        if self.counters:
            self.counters.read(parent, readings)
        name = self._ask("name", lambda: [storable(nv.nvmlDeviceGetName(handle))], FOREVER)
        sms = self._ask("sms", lambda: nv.nvmlDeviceGetAttributes(handle).multiprocessorCount, FOREVER)
        sms = sms if isinstance(sms, str) or plausible("sm_count", sms) else "invalid"
        missing = {field: why for field, why in (("name", name), ("sm_count", sms)) if isinstance(why, str)}
        memory, activity = readings.group("memory", missing), readings.group("activity", missing)
        known_name, known_sms = None if isinstance(name, str) else name[0], None if isinstance(sms, str) else sms
        return MigSlice(index, self.uuid, known_name, known_sms, memory, activity, missing), self._lister.read(handle)


class Slices:
    def __init__(self, ask: Asker, counters: bool) -> None:
        self._ask, self._counters = ask, counters
        self._slices: dict[str, _Slice] = {}
        self.missing: dict[str, str] = {}
        """Why the list may lack some."""

    def enabled(self, parent: object) -> bool:
        """Whether to look for slices, which is worth a try also where the mode can't be read."""
        self.missing = {}
        return self._ask("mig mode", lambda: nv.nvmlDeviceGetMigMode(parent)[0], 4.5) not in (0, "unsupported")

    def find(self, parent: object) -> list[tuple[int, object, _Slice]]:
        found = []
        room = self._ask("mig count", lambda: nv.nvmlDeviceGetMaxMigDeviceCount(parent), FOREVER)
        for index in range(8 if isinstance(room, str) else min(room, 64)):
            handle = self._ask(f"mig {index}", partial(_look_up, parent, index))
            if isinstance(handle, str):
                self.missing = {"mig": handle}
            if handle is None or isinstance(handle, str):
                continue
            answer = self._ask(f"mig {index} uuid", partial(_uuid, handle))
            uuid = f"MIG-{self._ask.label}-{index}".replace(" ", "") if isinstance(answer, str) else answer[0]
            known = self._slices.pop(uuid, None)
            found.append((index, handle, known or _Slice(uuid, handle, parent, self._counters)))
        for gone in self._slices.values():
            if gone.counters:
                gone.counters.free()
        self._slices = {piece.uuid: piece for _, _, piece in found}
        return found


def _look_up(parent: object, index: int) -> object:
    try:
        return nv.nvmlDeviceGetMigDeviceHandleByIndex(parent, index)
    except nv.NVMLError as error:
        if error.value == NOT_FOUND:
            return None
        raise


def _uuid(handle: object) -> list[str]:
    return [storable(nv.nvmlDeviceGetUUID(handle))]
