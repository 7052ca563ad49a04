"""What `gputop.Collector` costs a training script, beside nvitop's collector.

python benchmarks/collector.py           # the time of a call, on 8 simulated GPUs with 64 processes
python benchmarks/collector.py --real    # the same on this machine's GPUs, and the time of a PyTorch job's step
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import gputop

CALLS = 30


def call_ms(collect):
    """Each call has a new reading to give."""
    durations = []
    for _ in range(CALLS):
        time.sleep(1.1)
        began = time.perf_counter()
        collect()
        durations.append((time.perf_counter() - began) * 1000)
    return f"median {statistics.median(durations):.2f} ms, longest {max(durations):.2f} ms"


def compare_calls():
    import nvitop

    began = time.process_time()
    with gputop.Collector() as collector:
        print(f"gputop: {call_ms(collector.collect)}, {cpu_since(began)}", flush=True)
    began = time.process_time()
    with nvitop.ResourceMetricCollector(interval=1.0)("train") as peer:
        print(f"nvitop: {call_ms(peer.collect)}, {cpu_since(began)}", flush=True)


def cpu_since(began):
    return f"{(time.process_time() - began) / (CALLS * 1.1):.2%} of a core in the script's own process"


def step_ms(step, seconds, after_step=lambda: None):
    began, steps = time.perf_counter(), 0
    while time.perf_counter() < began + seconds:
        step()
        after_step()
        steps += 1
    return (time.perf_counter() - began) / steps * 1000


def compare_steps(seconds, rounds):
    """Each stretch with a Collector is compared with the mean of its two neighbours."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "gpu_jobs"))
    import slow_jobs

    model, data = slow_jobs.encoder()
    train = slow_jobs.trainer_of(model)

    def step():
        train(data)
        next(model.parameters()).sum().item()  # as logging the loss would, this waits for the GPU

    step_ms(step, 5)  # until the clocks have settled
    changes, before = [], step_ms(step, seconds)
    for _ in range(rounds):
        with gputop.Collector() as collector:
            during = step_ms(step, seconds, collector.collect)
        after = step_ms(step, seconds)
        changes.append(during / statistics.mean([before, after]) - 1)
        before = after
    error = statistics.stdev(changes) / rounds**0.5
    print(f"a step of {before:.1f} ms changed by {statistics.mean(changes):+.2%}, with a standard error of {error:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--calls-only", action="store_true", help="with --real, leave out the PyTorch job")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--rounds", type=int, default=6)
    args = parser.parse_args()
    if args.real:
        compare_calls()
        if not args.calls_only:
            compare_steps(args.seconds, args.rounds)
    else:
        from tests.rig import Rig

        with Rig(8, 64) as rig:
            result = rig.run([sys.executable, __file__, "--real", "--calls-only"], timeout=200)
        print((result.stdout + result.stderr).decode(), end="")
