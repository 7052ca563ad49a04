"""Jobs that show whether tracing harms a job: `python beside_the_tracer.py NAME`, plainly and under `gputop run --why`.

Each prints one line of JSON. What is under "exact" must be the same in both runs, and what is under "varying" depends
on timing. Under gputop the job asks for stretches of itself, and "stretches" says what became of each.

A job imports only its own framework. Those of PyTorch and JAX also run without a GPU.
"""

import ctypes
import faulthandler
import gzip
import hashlib
import json
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import steps
from known import COMPILER

IS_TRACED = "GPUTOP_TRACE_CUPTI" in os.environ
HELPER = """
import sys
from gputop.cuda.trace.client import StretchRequest, ask_to_detach
request = StretchRequest(int(sys.argv[1]))
print(request.wait_until_recording(), flush=True)
sys.stdin.read()
print(len(request.finish()), flush=True)
if sys.argv[2:]:
    ask_to_detach(int(sys.argv[1]))
"""
REPEATING_HELPER = """
import json, select, sys
from gputop.cuda.trace.client import StretchRequest, ask_to_detach
while not select.select([sys.stdin], [], [], 0.15)[0]:
    request = StretchRequest(int(sys.argv[1]), 0.1)
    print(json.dumps({"refusal": request.wait_until_recording(), "records": len(request.wait())}), flush=True)
    if sys.argv[2:]:
        ask_to_detach(int(sys.argv[1]))
"""
STEPS = 20  # of a profile, or of one training run
REPEAT_S = 8
HANG_S = 60
stretches = []


def start_helper(code, detaches, stderr=None):
    command = [sys.executable, "-c", code, str(os.getpid()), *["and detach"] * detaches]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, text=True)


def begin_stretch(detaches=False, stderr=None):
    helper = start_helper(HELPER, detaches, stderr)
    while not select.select([helper.stdout], [], [], 0.01)[0]:
        pass  # CUPTI is attached again only while the main thread runs Python
    refusal = helper.stdout.readline().strip() or "the helper failed"
    stretches.append({"refusal": None if refusal == "None" else refusal, "records": None})
    return helper


@contextmanager
def stretch(detaches=False):
    if not IS_TRACED:
        yield
        return
    helper = begin_stretch(detaches)
    try:
        yield
    finally:
        records = helper.communicate()[0]
        stretches[-1]["records"] = int(records) if records else None


def report(exact, **varying):
    print(json.dumps({"exact": exact, "varying": varying, "stretches": stretches}), flush=True)


def fail_on_a_hang(seconds=HANG_S):
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(seconds)


def model_and_data(seed=0):
    """It has no biases, since the sums for their gradients could be compiled in more than one way."""
    import torch
    from torch import nn
    from torch_steps import DEVICE

    torch.manual_seed(seed)
    with torch.device(DEVICE):
        model = nn.Sequential(nn.Linear(256, 512, bias=False), nn.GELU(), nn.Linear(512, 256, bias=False))
        return model, torch.randn(STEPS, 64, 256)


# --- The job's own profiler


def warm_work():
    """Returns a function that does the same steps at each call."""
    import torch
    from torch_steps import HAS_GPU, trainer_of

    model, data = model_and_data()
    step = trainer_of(model)

    def work():
        for batch in data:
            step(batch)
        if HAS_GPU:
            torch.cuda.synchronize()

    work()
    return work


def torch_profile(work):
    """The microseconds that each event took, by its kind."""
    import torch

    with torch.profiler.profile() as profile:
        work()
    with tempfile.TemporaryDirectory() as folder:
        profile.export_chrome_trace(f"{folder}/trace.json")
        events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
    kinds = ("kernel", "cuda_runtime", "cuda_driver", "cpu_op")
    return {kind: [event["dur"] for event in events if event.get("cat") == kind] for kind in kinds}


def report_profiles(**profiles):
    def each(measure):
        return {name: {kind: measure(us) for kind, us in profile.items()} for name, profile in profiles.items()}

    report(each(len), microseconds=each(lambda us: round(sum(us))))


def profiler_after_stretch():
    work = warm_work()
    with stretch():
        work()
    report_profiles(first=torch_profile(work), later=torch_profile(work))


def profiler_after_detaching():
    work = warm_work()
    for _ in range(2):
        with stretch(detaches=True):
            work()
        time.sleep(0.2)
        work()
    report_profiles(first=torch_profile(work), later=torch_profile(work))


def profiler_during_stretch():
    work = warm_work()
    with stretch():
        work()
        first = torch_profile(work)
        work()
    report_profiles(first=first, later=torch_profile(work))


def stretch_during_profiler():
    def work_with_a_stretch():
        work()
        with stretch():
            work()
        work()

    work = warm_work()
    first = torch_profile(work_with_a_stretch)
    work_with_a_stretch()
    report_profiles(first=first, later=torch_profile(work))


def jax_profiler_during_stretch():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    import jax
    import numpy

    step, data = jax.jit(lambda x: jax.numpy.sin(x) + x), jax.device_put(numpy.ones(2**20, numpy.float32))

    def work():
        for _ in range(STEPS):
            step(data).block_until_ready()

    def profile():
        with tempfile.TemporaryDirectory() as folder:
            with jax.profiler.trace(folder):
                work()
            [path] = Path(folder).rglob("*.trace.json.gz")
            events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        names = {event["pid"]: event["args"]["name"] for event in events if event.get("name") == "process_name"}
        return {"gpu": [event["dur"] for event in events if event.get("ph") == "X" and "GPU" in names[event["pid"]]]}

    work()
    with stretch():
        work()
        first = profile()
        work()
    report_profiles(first=first, later=profile())


# --- Training that must compute the same


def checksums_of(train, agree=bool, detaches=False):
    """Repeats a seeded run for some seconds, while stretches go on and off. Returns the checksums, and how many runs.

    `train` returns its model. With `agree`, ranks decide together whether the time is up.
    """
    import torch
    from torch_steps import DEVICE

    def checksum():
        weights = torch.cat([parameter.detach().flatten() for parameter in train().parameters()])
        assert weights.isfinite().all()
        return hashlib.sha256(weights.cpu().numpy().tobytes()).hexdigest()[:16]

    torch.use_deterministic_algorithms(True)
    torch.zeros(1, device=DEVICE)  # the tracer comes with CUDA
    helper = start_helper(REPEATING_HELPER, detaches) if IS_TRACED else None
    checksums = [checksum()]
    deadline = time.monotonic() + REPEAT_S
    while not agree(time.monotonic() > deadline):
        checksums.append(checksum())
    if helper:
        stretches.extend(map(json.loads, helper.communicate("end")[0].splitlines()))
    return sorted(set(checksums)), len(checksums)


def trained(model, batches):
    from torch_steps import trainer_of

    step = trainer_of(model)
    for batch in batches:
        step(batch)
    return model


def forks():
    from torch.utils.data import DataLoader
    from torch_steps import DEVICE, HAS_GPU

    exit_codes = set()

    def fork(leave):
        if not (pid := os.fork()):
            signal.alarm(5)
            leave(0)
        exit_codes.add(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))

    def train():
        model, data = model_and_data()
        loader = DataLoader(data.cpu(), None, True, num_workers=2, pin_memory=HAS_GPU, multiprocessing_context="fork")
        trained(model, (batch.to(DEVICE, non_blocking=True) for batch in loader))
        fork(os._exit)
        return model

    checksums, runs = checksums_of(train, detaches=True)
    exact = {"checksums": checksums, "exit_codes": sorted(exit_codes)}
    exit_codes.clear()
    with stretch():
        fork(ctypes.CDLL(None).exit)  # which runs the exit handlers of every library, the tracer's too
    report(exact | {"exit_code_with_handlers": exit_codes.pop()}, runs=runs)


def graphs(detaches=False):
    from torch_steps import HAS_GPU, as_graph, trainer_of

    def train():
        model, data = model_and_data()
        step, slot = trainer_of(model, capturable=HAS_GPU), data[0].clone()
        replay = as_graph(lambda: step(slot))
        for batch in data:
            slot.copy_(batch)
            replay()
        return model

    checksums, runs = checksums_of(train, detaches=detaches)
    report({"checksums": checksums}, runs=runs)


def graphs_after_detaching():
    """gputop doesn't detach from a job with graphs, but a job may capture its first one later."""
    graphs(detaches=True)


def compiled():
    import torch

    model, data = model_and_data()
    fast = torch.compile(model, mode="reduce-overhead")

    def train():
        model.load_state_dict(model_and_data()[0].state_dict())
        return trained(fast, data)

    checksums, runs = checksums_of(train)
    report({"checksums": checksums}, runs=runs)


def run_rank(rank, folder):
    import torch
    from torch import distributed
    from torch_steps import DEVICE, HAS_GPU

    def train():
        model = torch.nn.parallel.DistributedDataParallel(model_and_data()[0])
        return trained(model, model_and_data(seed=rank)[1])

    def agree(is_over):
        votes = torch.tensor([float(is_over)], device=DEVICE)
        distributed.all_reduce(votes)
        return votes.item() > 0

    fail_on_a_hang(HANG_S - 5)
    # Ranks may share a GPU if NCCL takes them for those of different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0")
    distributed.init_process_group("nccl" if HAS_GPU else "gloo", f"file://{folder}/store", rank=rank, world_size=2)
    checksums, runs = checksums_of(train, agree)
    distributed.destroy_process_group()
    return checksums, runs, [{"rank": rank, **each} for each in stretches]


def ranks():
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:
        checksums, runs, their_stretches = zip(*pool.map(run_rank, (0, 1), (folder, folder)), strict=True)
    stretches.extend(each for of_rank in their_stretches for each in of_rank)
    report({"checksums": checksums}, runs=runs[0])


# --- The job's end


def exit_during_stretch():
    """It must exit with 0. It uses CuPy, since PyTorch itself can abort when Python ends a daemon thread."""
    import cupy

    def launch():
        while True:
            cupy.add(data, data, out=data)
            launching.set()

    data, launching = cupy.zeros(1024), threading.Event()
    threading.Thread(target=launch, daemon=True).start()
    launching.wait()
    if IS_TRACED:
        helper = begin_stretch(stderr=subprocess.DEVNULL)  # its last line will have no reader
        os.dup(helper.stdin.fileno())  # Python won't close this one, so the stretch lasts until the process is gone
    time.sleep(0.2)
    report({})


def imports_of(name):
    return {
        "jax_profiler_during_stretch": ("jax",),
        "exit_during_stretch": ("cupy",),
        "compiled": ("torch_steps", *COMPILER),
    }.get(name, ("torch_steps", "torch._dynamo"))


if __name__ == "__main__":
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # which deterministic algorithms need
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # its pool of processes takes longer to start than to use
    steps.main(globals(), imports_of, before=fail_on_a_hang)
