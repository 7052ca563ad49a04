"""Whether `gputop why` slows a job that its host holds back. Needs what tests/gpu_jobs/slow_jobs.py needs. Linux only.

python benchmarks/why_overhead.py --real    # on this machine's GPU
python benchmarks/why_overhead.py           # the job runs on the CPU, and is listed on the simulated driver

One job runs throughout, while stretches without and with `gputop why` take turns.
"""

import argparse
import json
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cost import RealMachine, Rig
from step_time import step_ms

JOBS = Path(__file__).parents[1] / "tests" / "gpu_jobs" / "slow_jobs.py"


def step_ms_under_why(machine, job, seconds):
    with ThreadPoolExecutor() as pool:
        why = pool.submit(
            machine.run, ["gputop", "why", str(job.pid), "--seconds", str(seconds), "--json"], 2 * seconds
        )
        measured = step_ms(job, seconds)
        while not why.done():
            job.stdout.readline()  # a full pipe would stall the job
    assert json.loads(why.result().stdout)["jobs"][0]["stacks"] == "sampled"
    return measured


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--job", default="tiny")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args()
    machine = RealMachine() if args.real else Rig(moving=False)
    with machine, subprocess.Popen([sys.executable, JOBS, args.job], stdout=subprocess.PIPE) as job:
        try:
            machine.add("0 util 13", f"0 proc {job.pid} mem=2G")
            job.stdout.readline()
            step_ms(job, 5)
            changes = []
            before = step_ms(job, args.seconds)
            for _ in range(args.rounds):
                under_why = step_ms_under_why(machine, job, args.seconds)
                after = step_ms(job, args.seconds)
                changes.append(under_why / statistics.mean([before, after]) - 1)
                print(f"{before:.3f}, then {under_why:.3f} with gputop why, then {after:.3f} ms a step", flush=True)
                before = after
        finally:
            job.kill()
    error = statistics.stdev(changes) / len(changes) ** 0.5
    print(f"difference: {statistics.mean(changes):+.1%}, with a standard error of {error:.1%}")
