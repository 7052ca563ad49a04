"""Made-up GPUs and processes, and a screen that is driven without a terminal."""

from msgspec.structs import replace

from gputop.analysis.analyst import Analyst
from gputop.analysis.usage import usage_of
from gputop.model import Activity, Clocks, Gpu, Host, Memory, Pcie, Power, Process, Snapshot, Temperature, format_time
from gputop.sources.source import Source
from gputop.tui import keys
from gputop.tui.cells import FILLER
from gputop.tui.frame import frame
from gputop.tui.state import State
from gputop.units import GIB

EPOCH = 1_800_000_000


def process(pid=100, memory=2 * GIB, **fields):
    usual = {"user": "ann", "name": "python", "command": ("/opt/env/bin/python", "train.py", f"--run={pid}"),
             "kinds": ("compute",), "util_pct": 50.0, "cpu_pct": 100.0, "host_memory_bytes": GIB, "start_id": 1,
             "run_time_s": 7500.0}  # fmt: skip
    return Process(pid, memory_bytes=memory, **usual | fields)


def gpu(index=0, util=99.0, sm=90.0, tensor=33.0, dram=42.0, watts=690.0, mhz=1980, limited_by=(), **fields):
    """Healthy training, unless told otherwise. `sm=None` is a GPU without counters."""
    usual = {
        "name": "NVIDIA H200",
        "util_pct": util,
        "memory_controller_pct": dram,
        "activity": Activity() if sm is None else Activity(1.0, util, sm, sm / 2, tensor, 0.0, 0.0, 0.0, 0.0, dram),
        "memory": Memory(14 * GIB, GIB // 2, 125 * GIB, 140 * GIB, 0),
        "clocks": Clocks(mhz, 1980, 3201, 3201, limited_by),
        "power": Power(watts, 700.0),
        "temperature": Temperature(61, 55, 89),
        "pcie": Pcie(400_000, 700_000, 5, 16),
        "processes": (process(100 + index),),
        "missing": {"activity": "unsupported"} if sm is None else {},
    }
    return Gpu(index, f"GPU-{index:08}", **usual | fields)


def snapshot(*gpus, host="node1", at=0, **fields):
    machine = Host(host, "linux", "ok", 12.0, 41 * GIB, 128 * GIB)
    return Snapshot(schema=1, time=format_time(EPOCH + at), host=machine, gpus=gpus, usage=usage_of(gpus), **fields)


def follow(ticks, seconds=1.0):
    """What the analysis makes of a GPU, or a list of them, on each tick."""
    analyst, results = Analyst(), []
    for number, tick in enumerate(ticks):
        annotated = analyst.annotate(tick if isinstance(tick, list) else [tick], number * seconds, EPOCH + number)
        results.append(annotated if isinstance(tick, list) else annotated[0])
    return results


def cluster(gpus, processes):
    cards = [
        gpu(index, processes=tuple(map(process, range(1000 + index, 1000 + processes, gpus)))) for index in range(gpus)
    ]
    return snapshot(*follow([cards])[0])


class Silent(Source):
    paused = False

    def __iter__(self):
        return iter(())

    def close(self):
        pass

    def set_paused(self, paused):
        self.paused = paused


class Screen:
    def __init__(self, *snapshots, size=(120, 35), source=None, **settings):
        self.now, self.size = 1000.0, size
        self.state = State(source or Silent(), clock=lambda: self.now, **settings)
        self.show(*snapshots)

    def show(self, *snapshots, seconds=1.0):
        for each in snapshots:
            self.now += seconds
            self.state.receive(replace(each, interval_s=seconds or 1.0))
        return self.text()

    def press(self, *names):
        for name in names:
            self.answer = keys.press(self.state, name, name if len(name) == 1 else None)
            self.text()
        return self.text()

    def lines(self, size=None):
        return frame(self.state, *size or self.size)

    def text(self, size=None):
        return "\n".join(text.replace(FILLER, "").rstrip() for text, _ in self.lines(size))

    def selected(self):
        return next((text for text, styles in self.lines() if "sss" in styles), None)
