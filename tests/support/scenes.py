"""Made-up GPUs and processes."""

from gputop.analysis.annotator import Annotator
from gputop.analysis.usage import usage_of
from gputop.analysis.warnings.stage import WarningStage
from gputop.backends.device import blank
from gputop.model import (
    Activity,
    Clocks,
    Error,
    Gpu,
    Host,
    Job,
    Memory,
    MigSlice,
    Pcie,
    Power,
    Process,
    Snapshot,
    Temperature,
    Unknown,
    format_time,
)
from gputop.units import GIB
from tests.conftest import ROOT

EPOCH = 1_800_000_000
NIGHT = ROOT / "tests" / "data" / "h200-night.jsonl.gz"
OUT_OF_MEMORY = ROOT / "tests" / "data" / "h200-out-of-memory.jsonl.gz"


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


def holding(*processes, **fields):
    """A GPU of 80 GiB, of which just these processes hold any."""
    used = sum(each.memory_bytes or 0 for each in processes)
    return gpu(memory=Memory(used, 0, 80 * GIB - used, 80 * GIB, 0), processes=processes, **fields)


def snapshot(*gpus, host="node1", at=0, **fields):
    machine = Host(host, "linux", "ok", 12.0, 41 * GIB, 128 * GIB)
    return Snapshot(schema=1, time=format_time(EPOCH + at), host=machine, gpus=gpus, usage=usage_of(gpus), **fields)


def follow(ticks, seconds=1.0, probe=None, rested_s=None):
    """What the analysis makes of a GPU, or a list of them, on each tick."""
    annotator, stage, results = Annotator(probe=probe), WarningStage(), []
    for number, tick in enumerate(ticks):
        if probe:
            probe.now = number * seconds
        gpus = tick if isinstance(tick, list) else [tick]
        judged = annotator.annotate(gpus, number * seconds, {0: rested_s})
        annotated = list(stage.apply(snapshot(*judged, at=number * seconds, interval_s=seconds)).gpus)
        results.append(annotated if isinstance(tick, list) else annotated[0])
    return results


def cluster(gpus, processes):
    cards = [
        gpu(index, processes=tuple(map(process, range(1000 + index, 1000 + processes, gpus)))) for index in range(gpus)
    ]
    return snapshot(*follow([cards])[0])


def motley():
    """A job, odd text, a GPU that hangs, MIG, unified memory and an error."""
    job = Job("launcher:7", "launcher", "torchrun", 7, 1)
    piece = MigSlice(0, "MIG-1", "NVIDIA H200 MIG 1g.18gb", 16, Memory(GIB, 0, GIB, 18 * GIB))
    return snapshot(*follow([[
        gpu(0, processes=tuple(process(pid, job=job, rank=pid) for pid in range(3)), cuda_visible=True, cuda_index=0),
        gpu(1, sm=None, processes=(process(4_000_000, user="名前", command=("训练.py", "e\u0301\x1b[2J")),)),
        blank(gpu(2), "unresponsive", Unknown.TIMEOUT, 12),
        gpu(3, util=None, sm=None, mig=(piece,), processes=(process(mig_index=0),)),
        gpu(4, limited_by=("thermal",), memory=Memory(unified=True), processes=None),
    ]])[0], errors=(Error("disk_full", "The disk is full."),))  # fmt: skip
