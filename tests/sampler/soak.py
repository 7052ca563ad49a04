"""A day on a fast clock: the real sampler on the simulated driver, into the screen.

Takes the interval in seconds. Prints what it saw, and its resident memory at each hour, as JSON.
"""

import gc
import json
import sys
import time
from contextlib import nullcontext

import psutil

from gputop.analysis.usage import Peaks
from gputop.analysis.warnings.stage import WarningStage
from gputop.backends.nvml.counters import gpm
from gputop.codec import decode, encode
from gputop.host import namespace, processes
from gputop.host.process_stat import ProcessStat
from gputop.sampler.config import SamplerConfig
from gputop.sampler.sampler import Sampler
from gputop.sources.known_gpus import KnownGpus
from tests.support.faults import set_scenario
from tests.support.screen import Screen

DAY_S = 86400
KEYS = ("down", "t", "enter", "escape", "g", "s", "l", "c", "u", "escape", "o", "down", "down")
SIZES = ((120, 37), (60, 15), (44, 45))


class MadeUpProcess:
    """Any PID exists, with text of its own that is long enough to show if it were kept."""

    def __init__(self, pid):
        self.pid = pid

    def oneshot(self):
        return nullcontext()

    def username(self):
        return f"user{self.pid}"

    def name(self):
        return f"訓練{self.pid}"

    def cmdline(self):
        return ["python", f"訓練{self.pid}.py", "x" * 2500]

    def environ(self):
        return {"SLURM_JOB_ID": str(self.pid // 2), "RANK": str(self.pid % 2)}

    def ppid(self):
        return 0


def scenario(tick):
    """Each tick four processes leave and four come. Now and then a slice is made anew, or a GPU is lost."""
    lines = ["sys gpus 2", "* gpm_window_ms 0", f"0 util {tick // 7 % 3 * 50}", f"0 reasons {tick // 5 % 2 * 0x20}"]
    lines += [f"0 proc {5_000_000 + 4 * tick + age} sm=20" for age in range(6)]
    lines += [f"1.{tick // 10 % 7} uuid MIG-{tick // 10}", "1 fail * GPU_IS_LOST" * (tick % 50 == 49)]
    return "\n".join(lines) + "\n"


def main(interval_s):
    myself, monotonic, skipped_s = psutil.Process(), time.monotonic, 0.0
    time.monotonic = lambda: monotonic() + skipped_s
    psutil.Process, namespace.in_pid_namespace = MadeUpProcess, lambda: False
    processes.read_stat = lambda pid: ProcessStat(pid, 60.0, b"", "R", skipped_s, 2**30)
    gpm.MIN_WINDOW_S = 0
    set_scenario(scenario(0))
    sampler = Sampler(SamplerConfig(interval_s, timeout_s=60))
    known_gpus, screen = KnownGpus(interval_s), Screen(clock=time.monotonic)
    peaks, stage = Peaks(), WarningStage()
    resident, named, lost = [], 0, 0
    for tick in range(round(DAY_S / interval_s)):
        skipped_s += interval_s
        set_scenario(scenario(tick))
        snapshot = stage.apply(peaks.apply(known_gpus.complete(decode(encode(sampler.sample())))))
        screen.store.receive(snapshot, time.monotonic())
        named += sum(bool(each.command) for each in snapshot.gpus[0].processes[-4:])
        lost += snapshot.gpus[1].status == "lost"
        if tick % 16 == 0:
            screen.press(KEYS[tick // 16 % len(KEYS)])
            screen.text(SIZES[tick // 16 % len(SIZES)])
        if tick == 0:  # the first showing of a page or a size fills Textual's caches, which is no growth
            for size in SIZES:
                screen.text(size)
                screen.press(*KEYS, "escape", "escape", "i")
        if skipped_s % 3600 < interval_s:
            gc.collect()
            resident.append(myself.memory_info().rss)
    screen.close()
    print(json.dumps({"ticks": tick + 1, "named": named, "lost": lost, "resident": resident}))


if __name__ == "__main__":
    main(float(sys.argv[1]))
