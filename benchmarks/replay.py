"""A day's recording of 8 simulated GPUs and 64 processes: its size, and what a replay and a report cost. Linux only.

python benchmarks/replay.py    # takes some minutes, and 4 GiB of temporary disk space
"""

import argparse
import random
import statistics
import subprocess
import sys
import threading
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1]))
from gputop.codec import decode
from gputop.model import format_time
from gputop.recording.writer import RecordingWriter
from gputop.sources.replay import Replay
from tests.rig import Rig

GPUTOP = [sys.executable, "-m", "gputop"]
SEEKS = 50
# A child's peak starts at its parent's size, so it gets a small parent.
MEASURING = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class ScreenCost(NamedTuple):
    first_frame_s: float
    cpu_s: float
    peak_mib: float


def record(path, samples, ticks):
    """Write the samples over and over under new times, in a loop far longer than gzip's memory. Gives CPU s a tick."""
    recording = RecordingWriter(str(path))
    start = time.time() - ticks
    began = time.process_time()
    for second, sample in enumerate(islice(cycle(samples), ticks)):
        recording.add(replace(sample, time=format_time(start + second), interval_s=1.0))
    recording.close()
    return (time.process_time() - began) / ticks


def seconds_to_read(program, path):
    began = time.monotonic()
    subprocess.run([program, path], stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def seconds_to_index(source):
    began = time.monotonic()
    source.index(lambda snapshot, at: None)
    while not source.indexed:
        time.sleep(0.05)
    return time.monotonic() - began


def median_seconds_to_seek(source):
    arrived = threading.Semaphore(0)

    def follow():
        for _ in source:
            arrived.release()

    source.set_paused(True)
    threading.Thread(target=follow, daemon=True).start()
    arrived.acquire()
    durations = []
    for _ in range(SEEKS):
        began = time.monotonic()
        source.seek(random.uniform(source.start, source.end))
        arrived.acquire()
        durations.append(time.monotonic() - began)
    return statistics.median(durations)


def screen_cost(rig, path):
    """CPU and memory are taken once the CPU has come to rest after indexing."""
    screen = rig.tui([*GPUTOP, "--replay", str(path)])
    first_frame_s = screen.wait_for("H100")
    cpu_s = -1.0
    while screen.cpu() - cpu_s > 0.5:
        cpu_s = screen.cpu()
        time.sleep(3)
    peak_mib = screen.peak_rss_mib()
    screen.close()
    return ScreenCost(first_frame_s, cpu_s, peak_mib)


def report_cost(path):
    """The seconds and the peak MiB of `gputop report`."""
    began = time.monotonic()
    command = [sys.executable, "-S", "-c", MEASURING, *GPUTOP, "report", path]
    peak_kib = int(subprocess.check_output(command))
    return time.monotonic() - began, peak_kib / 1024


def report_replay(rig, path, peer):
    peer_s = seconds_to_read(peer, path)
    with Replay(str(path)) as source:
        index_s = seconds_to_index(source)
        seek_s = median_seconds_to_seek(source)
    print(f"  indexed in {index_s:.0f} s ({peer} reads it in {peer_s:.1f} s), median seek {seek_s * 1e3:.0f} ms")
    report_s, report_mib = report_cost(path)
    print(f"  report in {report_s:.0f} s ({report_s / peer_s:.1f}x {peer}), peak {report_mib:.0f} MiB")
    cost = screen_cost(rig, path)
    print(
        f"  first screen {cost.first_frame_s:.2f} s, history after {cost.cpu_s:.0f} s of CPU, "
        f"peak {cost.peak_mib:.0f} MiB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=float, default=24)
    ticks = int(parser.parse_args().hours * 3600)
    with Rig(8, 64) as rig:
        output = rig.run([*GPUTOP, "--json", "--count", "60"], timeout=120).stdout
        samples = [decode(line) for line in output.splitlines()]
        for name, peer in (("day.jsonl", "cat"), ("day.jsonl.gz", "zcat")):
            path = rig.dir / name
            write_s = record(path, samples, ticks)
            print(f"{name}: {path.stat().st_size / 2**20:.0f} MiB, {write_s * 1e3:.2f} ms of CPU a tick to write")
            report_replay(rig, path, peer)
            path.unlink()


if __name__ == "__main__":
    main()
