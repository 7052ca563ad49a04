"""What gputop costs beside nvitop, gpustat and nvtop, all measured in one run. Linux only.

pip install nvitop gpustat pyte
python benchmarks/cost.py           # on the simulated driver
python benchmarks/cost.py --real    # on this machine's GPUs, under whatever runs on them
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.rig import Rig

SLOW_JOB = Path(__file__).parents[1] / "tests" / "support" / "slow_job.py"
SCREENS = {
    "gputop": ["gputop"],
    "nvitop": ["nvitop", "-m", "--interval", "1"],
    "gpustat": ["gpustat", "-i", "1"],
    "nvtop": ["nvtop", "-d", "10"],
}
ONE_SHOTS = {"gputop": ["gputop", "--once", "--json"], "gpustat": ["gpustat", "--json"]}
EXPENSIVE_CALLS = ("GetSamples", "GetProcessUtilization", "GetTotalEnergyConsumption", "GetMaxClockInfo")


class RealMachine(Rig):
    def env(self, **extra):
        return os.environ | {"TERM": "xterm-256color", "LANG": "C.UTF-8"} | extra


def steady(screens, seconds):
    """All at the same time, since a machine's speed drifts."""
    with ThreadPoolExecutor(len(screens)) as pool:
        results = dict(zip(screens, pool.map(lambda tui: tui.steady(seconds, warmup=5), screens.values()), strict=True))
    for tui in screens.values():
        tui.close()
    return results


def medians(measure, names, repeats):
    """Taken in turn, after one round to warm the caches."""
    rounds = [[measure(name) for name in names] for _ in range(repeats + 1)][1:]
    return dict(zip(names, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def compare(rig, title, args, first_row=None):
    print(f"\n{title}")
    results = steady({name: rig.tui(argv) for name, argv in SCREENS.items() if shutil.which(name)}, args.seconds)
    for name, result in results.items():
        print(f"  {name:8} CPU {result.cpu:6.2%} ({result.cpu / results['nvitop'].cpu:.2f}x nvitop)"
              f"  {result.peak_rss_mib:5.1f} MiB  {result.bytes_per_s:6.0f} B/s")  # fmt: skip
    ours = results["gputop"]
    print(f"  of gputop's CPU, the screen takes {ours.own_cpu:.2%} and the sampler {ours.cpu - ours.own_cpu:.2%}")

    def one_shot(name):
        result = rig.run(ONE_SHOTS[name])
        assert result.rc == 0, result.stderr
        return result.wall

    def first_screen(name):
        tui = rig.tui(SCREENS[name])
        tui.wait(2.5)  # parsing the output meanwhile would take CPU from what is being timed
        seconds = tui.wait_for(first_row)
        tui.close()
        return seconds

    for label, measure, peer in (("one JSON snapshot", one_shot, "gpustat"), ("first screen", first_screen, "nvitop")):
        if first_row or measure is one_shot:
            times = medians(measure, ["gputop", peer], args.repeats)
            ours, theirs = times["gputop"], times[peer]
            print(f"  {label}: {ours:.3f} s, {peer} {theirs:.3f} s ({ours / theirs:.2f}x)")


def starved(args):
    """Here gputop also looks at the host."""
    with Rig(8) as rig, ExitStack() as stack:
        rig.add("* util noise:10:25:1", "* sm_activity noise:9:22:1")
        for gpu in range(8):
            job = subprocess.Popen([sys.executable, SLOW_JOB, "sixteen_workers"], stdin=PIPE, stdout=PIPE)
            rig.add(f"{gpu} proc {int(stack.enter_context(job).stdout.readline())} mem=9G sm=15")
        compare(rig, "Simulated: 8 starved GPUs, each with a job of 16 workers and 32 threads", args)


def simulated(args):
    for gpus, processes in ((8, 64), (1, 2)):
        with Rig(gpus, processes) as rig:
            compare(rig, f"Simulated: {gpus} GPUs, {processes} processes", args, first_row="train.py")
    starved(args)
    with Rig(8, 64) as usual, Rig(8, 640) as crowded, Rig(8, 64, moving=False, count_calls=True) as still:
        rigs = {"usual": usual, "crowded": crowded, "still": still}
        results = steady({name: rig.tui(["gputop"]) for name, rig in rigs.items()}, args.seconds)
    expensive = sum(rate for name, rate in results["still"].calls_per_s.items() if name.endswith(EXPENSIVE_CALLS))
    print("\nSimulated: 8 GPUs, gputop alone")
    print(f"  640 processes against 64: {results['crowded'].cpu / results['usual'].cpu:.2f}x the CPU")
    print(f"  with no value moving: {results['still'].bytes_per_s:.0f} B/s")
    print(f"  driver calls of 2 ms and more: {expensive / 8:.2f} a GPU a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.real:
        with RealMachine() as machine:
            compare(machine, "This machine's GPUs", arguments)
    else:
        simulated(arguments)
