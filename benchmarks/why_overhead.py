"""What looking inside a job costs it. Needs Linux and PyTorch.

python benchmarks/why_overhead.py --real              # `run --why`, over a job's first minute on an idle GPU of 80 GB
python benchmarks/why_overhead.py --real --kernels    # the same for `run --kernels`
python benchmarks/why_overhead.py --real --attach     # `gputop why`, on a job that was started plainly
python benchmarks/why_overhead.py --real --memory     # whether memory grows with the length of a job

Without --real the jobs run on the CPU and are listed on the simulated driver, so there are no kernels to trace.

A launch-bound job's pace differs between processes, and drifts. So several plain and several traced copies of each job
live through the same minute, and take short turns on the same two cores. A copy that waits for its turn is not stopped,
so its stretches come when they would anyway, and its turns are a fair sample of its minute. The first step of a turn
is not counted: it pays for cold caches, and for what the tracer began in between. The plain copies also bear whatever
gputop's reading of the driver costs, which step_time.py measures.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import linear_regression, mean, median, variance

import psutil
from cost import RealMachine, Rig

from tests.gpu_jobs.waiting import Job

GPUTOP = (sys.executable, "-m", "gputop")
# How many plain copies there are of each job, and as many traced, and the steps of a turn.
JOBS = {"healthy_transformer": (2, 5), "tiny_kernels": (4, 10)}
TURN_TIMEOUT_S = 60


class Copy:
    """A process of a job, under `gputop run` if there are flags for that. With `turns` it steps only when told to."""

    def __init__(self, name, flags, cleanup, turns=False):
        self.name, self.is_traced = name, bool(flags)
        self.step_s = []  # the mean of each turn
        self.memory = []
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        arguments = ["--seconds", "inf"]
        if turns:
            os.mkfifo(self._folder / "turns")
            self._turns = os.open(self._folder / "turns", os.O_RDWR)
            cleanup.callback(os.close, self._turns)
            arguments += ["--turns", self._folder / "turns"]
        prefix = (*GPUTOP, "run", *flags, "--report", self._folder / "report.json", "--") if flags else ()
        with open(self._folder / "stderr", "w") as stderr:
            self.job = Job(name, *arguments, prefix=prefix, stderr=stderr)
        cleanup.push(self._close)

    def _close(self, failure, *_):
        self.job.kill()
        if failure:
            sys.stderr.write((self._folder / "stderr").read_text()[-2000:])

    @property
    def pid(self):
        return self.job.own_pids[0]

    def pin(self):
        """Where the scheduler puts the two threads that launch would otherwise differ from copy to copy."""
        *_, backward_core, main_core = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(self.pid, {main_core})
        for thread in Path(f"/proc/{self.pid}/task").iterdir():
            with suppress(OSError):
                if (thread / "comm").read_text().startswith("pt_autograd"):
                    os.sched_setaffinity(int(thread.name), {backward_core})

    def take_turn(self, steps):
        before = self.job.steps
        os.write(self._turns, b"." * steps)
        self.job.wait_for_steps(before + steps, TURN_TIMEOUT_S)
        self.step_s.append((self.job.step_times[-1] - self.job.step_times[before]) / (steps - 1))

    def measure_memory(self):
        """RSS in MiB of the job, and of gputop's own processes. py-spy comes and goes, and is left out."""
        job, top = psutil.Process(self.pid), psutil.Process(self.job.pid)
        own = 0
        for process in {top, *top.children(recursive=True)} - {job, *job.children(recursive=True)}:
            with suppress(psutil.NoSuchProcess):
                own += 0 if process.name() == "py-spy" else process.memory_info().rss
        self.memory.append({"job": job.memory_info().rss / 2**20, "gputop": own / 2**20})

    def take_last_turn(self):
        self.job.ask_to_end()
        os.write(self._turns, b"." * 2)

    def what_was_seen(self):
        """A tracer that never started costs nothing."""
        assert self.job.wait(TURN_TIMEOUT_S) == 0
        report = json.loads((self._folder / "report.json").read_text())
        why, trace = report["why"] or {}, report["trace"] or {}
        lines, kernels = len(why.get("gpu_lines", ())), len(trace.get("kernels", ()))
        return f"stacks {why.get('stacks')}, {lines} lines with GPU time, {kernels} kernels"


def start(copies, machine):
    for copy in copies:
        copy.job.wait_until_ready()
        machine.add("0 util 13", f"0 proc {copy.pid} mem=2G")
    began = time.monotonic()
    for copy in copies:
        copy.job.let_go()
    for copy in copies:
        copy.job.wait_for_steps(1)
    print(f"the first steps took {time.monotonic() - began:.1f} s", flush=True)


def error_of_mean(values):
    return math.sqrt(variance(values) / len(values)) if len(values) > 1 else 0.0


def print_cost(name, plain, traced):
    """The error is the larger of two: that from the spread between rounds, and that from the spread between copies."""
    arms = (plain, traced)
    by_copy = [[mean(copy.step_s) for copy in arm] for arm in arms]
    by_round = [[mean(turns) for turns in zip(*(copy.step_s for copy in arm), strict=True)] for arm in arms]
    differences = [with_it - without for without, with_it in zip(*by_round, strict=True)]
    step_s = mean(by_copy[0])
    error = max(error_of_mean(differences), math.hypot(*map(error_of_mean, by_copy))) / step_s
    print(f"{name}: {mean(differences) / step_s:+.2%}, with a standard error of {error:.2%}")
    print(f"  {len(differences)} rounds, median {median(differences) / step_s:+.2%}, in order:", end="")
    print("".join(f" {each / step_s:+.0%}" for each in differences))
    for label, arm, paces in zip(("plain", "traced"), arms, by_copy, strict=True):
        print(f"  {label:6}  ms a step: {', '.join(f'{1000 * each:.2f}' for each in paces)}", end="")
        for whose in ("job", "gputop") if arm is traced else ("job",):
            first, last = (mean(copy.memory[at][whose] for copy in arm) for at in (0, -1))
            print(f"; {whose} {first:.0f} to {last:.0f} MiB", end="")
        print(flush=True)
    for copy in traced:
        print(f"  seen: {copy.what_was_seen()}")


def compare_copies(args, flags, machine, cleanup):
    names = [args.job] if args.job else list(JOBS)
    copies = [
        Copy(name, its_flags, cleanup, turns=True)
        for name in names
        for its_flags in [(), flags] * (args.copies or JOBS[name][0])
    ]
    start(copies, machine)
    deadline = time.monotonic() + args.seconds
    for copy in copies:
        copy.pin()
        copy.measure_memory()
    while time.monotonic() < deadline:
        for copy in random.sample(copies, len(copies)):
            copy.take_turn(JOBS[copy.name][1])
    for copy in copies:
        copy.measure_memory()
        copy.take_last_turn()
    for name in names:
        own = [copy for copy in copies if copy.name == name]
        print_cost(name, *([copy for copy in own if copy.is_traced == wanted] for wanted in (False, True)))


def watch_memory(args, flags, machine, cleanup):
    copy = Copy(args.job or "tiny_kernels", flags, cleanup)
    start([copy], machine)
    times = [args.seconds * part / 20 for part in range(1, 21)]
    for seconds in times:
        time.sleep(times[0])
        copy.measure_memory()
        print("{:6.0f} s: gputop {gputop:.1f} MiB, job {job:.1f} MiB".format(seconds, **copy.memory[-1]), flush=True)
    copy.job.ask_to_end()
    for whose in ("gputop", "job"):
        slope = linear_regression(times[10:], [each[whose] for each in copy.memory[10:]]).slope
        print(f"{whose}: {60 * slope:+.2f} MiB a minute, over the second half")
    print(f"seen: {copy.what_was_seen()}")


def attach_in_turn(args, machine, cleanup):
    """One job runs throughout. Each look of `gputop why` is compared with the times before and after it."""

    def step_s_during(action):
        began = time.monotonic()
        action()
        return 1 / copy.job.steps_per_s(since=began)

    def rest():
        time.sleep(look_s)

    def look():
        why = subprocess.check_output([*GPUTOP, "why", str(copy.pid), "--seconds", str(look_s), "--json"])
        assert json.loads(why)["jobs"][0]["stacks"] == "sampled"

    copy, look_s = Copy(args.job or "tiny_kernels", (), cleanup), 4
    start([copy], machine)
    deadline, changes = time.monotonic() + args.seconds, []
    before = step_s_during(rest)
    while time.monotonic() < deadline or len(changes) < 2:
        under_why, after = step_s_during(look), step_s_during(rest)
        changes.append(under_why / mean([before, after]) - 1)
        before = after
    print(f"{copy.name}: {mean(changes):+.1%}, with a standard error of {error_of_mean(changes):.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--real", action="store_true")
    parser.add_argument("--kernels", action="store_true")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--attach", action="store_true")
    mode.add_argument("--memory", action="store_true")
    parser.add_argument("--job", choices=JOBS, help="give this job all of the time")
    parser.add_argument("--copies", type=int, help="so many plain copies of a job, and so many traced")
    parser.add_argument("--seconds", type=float, default=60)
    args = parser.parse_args()
    flags = ("--kernels" if args.kernels else "--why",)
    with RealMachine() if args.real else Rig(moving=False) as machine, ExitStack() as cleanup:
        os.environ.update(machine.env(PYTHONHASHSEED="0"))
        if args.attach:
            attach_in_turn(args, machine, cleanup)
        else:
            (watch_memory if args.memory else compare_copies)(args, flags, machine, cleanup)
