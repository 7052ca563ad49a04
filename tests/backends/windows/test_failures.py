"""PDH's failures, collection by collection. Its library is simulated in Python, so these run on every system."""

import ctypes
import time

import pytest

from gputop.backends.device import Device
from gputop.backends.readings import Readings, build_process
from gputop.backends.windows import counters, device, pdh
from gputop.backends.windows.adapters import Adapter
from gputop.backends.windows.device import JoinedGpu
from gputop.model import Gpu, Unknown
from gputop.units import GIB

NO_INSTANCE, MORE_DATA, RETRY, NO_DATA = 0x800007D1, 0x800007D2, 0x800007D4, 0x800007D5
NEGATIVE_DENOMINATOR, NEGATIVE_TIMEBASE, NEGATIVE_VALUE = 0x800007D6, 0x800007D7, 0x800007D8
NO_OBJECT, INVALID_ITEM, INVALID_HANDLE, INVALID_DATA = 0xC0000BB8, 0xC0000BBA, 0xC0000BBC, 0xC0000BC6
NEGATIVES = [NEGATIVE_DENOMINATOR, NEGATIVE_TIMEBASE, NEGATIVE_VALUE]
PASSING = [NO_INSTANCE, MORE_DATA, RETRY, NO_DATA, *NEGATIVES, NO_OBJECT, INVALID_ITEM, INVALID_DATA]

CARD = Adapter(1, "Card", "nvidia", "10:00.0", dedicated_bytes=8 * GIB, shareable_bytes=GIB, integrated=False)
INSTANCE = "luid_0x0_0x1_phys_0"
JOB, DESKTOP = 40, 44
COUNTERS = (pdh.ENGINE_LOAD, pdh.PROCESS_DEDICATED, pdh.PROCESS_SHARED, pdh.ADAPTER_DEDICATED, pdh.ADAPTER_SHARED)


class Library:
    """`statuses` has the failures, by the name of a call or by a counter."""

    def __init__(self):
        self.statuses = {}
        self.queries = 0
        self.broken_query = None
        self.items = {counter: {} for counter in COUNTERS}
        for counter, size in ((pdh.ADAPTER_DEDICATED, 3 * GIB), (pdh.ADAPTER_SHARED, 0)):
            self.items[counter][INSTANCE] = (0, size)
        for pid in (JOB, DESKTOP):
            for counter, size in ((pdh.PROCESS_DEDICATED, GIB), (pdh.PROCESS_SHARED, 0)):
                self.items[counter][f"pid_{pid}_{INSTANCE}"] = (0, size)
        self.load(JOB, "3D", 0)
        self.load(JOB, "Cuda", 90)
        self.load(DESKTOP, "3D", 4)

    def load(self, pid, engine, percent, status=0):
        number = sum(engine.encode())
        self.items[pdh.ENGINE_LOAD][f"pid_{pid}_{INSTANCE}_eng_{number}_engtype_{engine}"] = (status, percent)

    def PdhOpenQueryW(self, _source, _data, query):
        self.queries += 1
        query._obj.value = self.queries
        return 0

    def PdhAddEnglishCounterW(self, _query, path, _data, handle):
        handle._obj.value = [counter.path for counter in COUNTERS].index(path) + 1
        return self.statuses.get("add", 0)

    def PdhCollectQueryData(self, query):
        if self.statuses.get("collect") is OSError:
            raise OSError("exception: access violation")
        return INVALID_HANDLE if query.value == self.broken_query else self.statuses.get("collect", 0)

    def PdhCloseQuery(self, _query):
        return 0

    def PdhGetFormattedCounterArrayW(self, handle, _flags, size, count, buffer):
        counter = COUNTERS[handle.value - 1]
        items, layout = self.items[counter], counter.format.item
        if status := self.statuses.get(counter) or self.statuses.get("fetch"):
            return status
        if not items:
            return NO_DATA
        if buffer is None or len(buffer) < len(items) * layout.size:
            size._obj.value = len(items) * layout.size
            self.statuses.pop("between the calls", lambda: None)()
            return MORE_DATA
        self.names = [ctypes.create_unicode_buffer(name) for name in items]
        for place, (name, item) in enumerate(zip(self.names, items.values(), strict=True)):
            layout.pack_into(buffer, place * layout.size, ctypes.addressof(name), *item)
        count._obj.value = len(items)
        return 0


class NvmlGpu(Device):
    identity = Gpu(0, "GPU-0", pci_bus_id=f"0000:{CARD.address}")
    job_pct = 0

    def read(self):
        readings = Readings()
        readings.set_memory(3 * GIB, 8 * GIB)
        values = {"memory_bytes": Unknown.UNSUPPORTED, "util_pct": self.job_pct}
        return readings.build(self.identity, [build_process(JOB, ("compute",), values)])


@pytest.fixture
def library(monkeypatch):
    library = Library()
    monkeypatch.setattr(pdh, "system_library", lambda _name: library)
    return library


@pytest.fixture
def watch(library, monkeypatch):
    """Starts watching the card. The function that it returns lets time pass, and reads it."""
    now = [time.monotonic()]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(device, "celsius", lambda _luid: Unknown.UNSUPPORTED)
    monkeypatch.setattr(counters, "list_adapters", lambda: [CARD])
    monkeypatch.setattr(counters, "_COLLECT_TIMEOUT_S", 60)

    def start(nvml=None):
        reader = counters.CounterReader()
        reader.adapters = [CARD]
        gpu = JoinedGpu(nvml, [nvml], reader) if nvml else device.WindowsGpu(0, CARD, reader)

        def settle():
            assert reader._thread.submit(int).wait(60)

        def tick(seconds=1):
            now[0] += seconds
            reading = gpu.read()
            settle()
            return reading

        settle()
        return tick

    return start


def loads(gpu):
    """The GPU's, and then each process's."""
    return [gpu.util_pct, *(process.util_pct for process in gpu.processes)]


@pytest.mark.parametrize("call", ["collect", "fetch"])
@pytest.mark.parametrize("status", PASSING, ids=hex)
def test_a_passing_failure_costs_one_tick(library, watch, call, status):
    tick = watch()
    before = tick()
    library.statuses[call] = status
    gpu = tick()
    assert (gpu.status, gpu.util_pct, gpu.memory.used_bytes, gpu.processes, gpu.warnings) == (
        "ok",
        None,
        None,
        None,
        (),
    )
    assert {gpu.missing[path] for path in ("util_pct", "memory.used_bytes", "processes")} == {"error"}
    library.statuses.clear()
    assert tick() == before


@pytest.mark.parametrize("call", ["collect", "fetch"])
def test_no_data_from_the_start_is_not_an_idle_gpu(library, watch, call):
    library.statuses[call] = NO_DATA
    tick = watch()
    assert {(gpu.util_pct, gpu.processes) for gpu in (tick(), tick(), tick())} == {(None, None)}
    library.statuses.clear()
    assert loads(tick()) == [90, 90, 4]


@pytest.mark.parametrize("status", [NO_DATA, NO_INSTANCE, NEGATIVE_VALUE], ids=hex)
def test_one_counter_that_drops_out_gives_no_zeros_and_ends_no_process(library, watch, status):
    tick = watch()
    tick()
    library.statuses = {pdh.ENGINE_LOAD: status}
    assert loads(tick()) == loads(tick()) == [None, None, None]
    library.statuses = {pdh.PROCESS_DEDICATED: status}
    gpu = tick()
    assert (gpu.util_pct, gpu.processes) == (90, None)


def test_that_the_last_process_has_gone_is_believed_the_second_time(library, watch):
    tick = watch()
    tick()
    for counter in (pdh.ENGINE_LOAD, pdh.PROCESS_DEDICATED, pdh.PROCESS_SHARED):
        library.items[counter].clear()
    assert [(gpu.util_pct, gpu.processes) for gpu in (tick(), tick())] == [(None, None), (0, ())]


@pytest.mark.parametrize("status", [*NEGATIVES, INVALID_ITEM], ids=hex)
def test_a_working_engine_without_a_value_is_not_a_resting_one(library, watch, status):
    tick = watch()
    tick()
    library.load(JOB, "Cuda", 0, status)
    assert [loads(tick()), loads(tick())] == [[None, None, 4]] * 2
    library.load(JOB, "Cuda", 80)
    assert loads(tick()) == [80, 80, 4]


def test_a_new_engine_without_a_value_leaves_the_others_standing(library, watch):
    tick = watch()
    tick()
    library.load(DESKTOP, "Copy", 0, INVALID_ITEM)
    assert loads(tick()) == [90, 90, 4]


def test_an_instance_that_appears_between_the_two_calls_costs_nothing(library, watch):
    tick = watch()
    library.statuses["between the calls"] = lambda: library.load(DESKTOP, "Copy", 7)
    assert loads(tick()) == [90, 90, 7]


def test_a_broken_query_is_replaced_at_once(library, watch):
    tick = watch()
    assert (tick().util_pct, library.queries) == (90, 1)
    library.broken_query = 1
    assert [tick().util_pct, tick().util_pct, library.queries] == [None, 90, 2]


def test_counters_that_are_gone_for_a_moment_are_soon_found_again(library, watch):
    tick = watch()
    library.statuses["add"] = NO_OBJECT
    tick(10)  # after which the query is renewed
    library.statuses.clear()
    assert [tick().util_pct, tick().util_pct] == [None, 90]


@pytest.mark.parametrize("statuses", [{"add": NO_INSTANCE}, {"collect": OSError}], ids=str)
def test_a_bad_start_is_not_the_end(library, watch, statuses):
    library.statuses |= statuses
    tick = watch()
    library.statuses.clear()
    assert tick().util_pct == 90


@pytest.mark.parametrize("nvml", [None, NvmlGpu()], ids=["alone", "joined"])
@pytest.mark.parametrize("engine", ["Copy", "VideoDecode", "Video Codec 0", "Compute_1", "High Priority Compute", ""])
def test_work_on_any_engine_counts(library, watch, engine, nvml):
    library.load(JOB, "Cuda", 0)
    library.load(JOB, engine, 35)
    assert loads(watch(nvml)()) == [35, 35, 4]


def test_neither_nvmls_zero_nor_windows_hides_the_others_work(library, watch):
    nvml = NvmlGpu()
    tick = watch(nvml)
    tick()
    library.load(JOB, "Cuda", 0, NEGATIVE_VALUE)
    assert tick().processes[0].util_pct is None
    library.load(JOB, "Cuda", 0)
    nvml.job_pct = 60
    assert tick().processes[0].util_pct == 60
