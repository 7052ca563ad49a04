"""A day's recording of 8 simulated GPUs and 64 processes: its size, and what replaying it costs. Linux only.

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

from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1]))
from gputop.model import decode, format_time
from gputop.recording.writer import Recording
from gputop.sources.replay import Replay
from tests.rig import Rig

GPUTOP = [sys.executable, "-m", "gputop"]


def record(path, samples, ticks):
    """Sampled snapshots in a loop that is far longer than gzip's memory, under new times."""
    recording, start, began = Recording(str(path)), time.time() - ticks, time.process_time()
    for second, sample in enumerate(islice(cycle(samples), ticks)):
        recording.add(replace(sample, time=format_time(start + second), interval_s=1.0))
    recording.close()
    return (time.process_time() - began) / ticks


def index_and_seek(path):
    with Replay(str(path)) as source:
        began = time.monotonic()
        source.index(lambda snapshot: None)
        while not source.indexed:
            time.sleep(0.05)
        index_s, seeks, arrived = time.monotonic() - began, [], threading.Semaphore(0)
        source.set_paused(True)
        threading.Thread(target=lambda: [arrived.release() for _ in source], daemon=True).start()
        arrived.acquire()
        for _ in range(50):
            began = time.monotonic()
            source.seek(random.uniform(source.start, source.end))
            arrived.acquire()
            seeks.append(time.monotonic() - began)
    return index_s, statistics.median(seeks)


def on_screen(rig, path):
    """Seconds to the first frame with data, and the peak memory once the CPU has come to rest after indexing."""
    screen = rig.tui([*GPUTOP, "--replay", str(path)])
    first_s, used = screen.wait_for("H100"), -1.0
    if first_s is None:
        sys.exit(f"the screen showed no GPU:\n{screen.screen()}")
    while screen.cpu() - used > 0.5:
        used = screen.cpu()
        time.sleep(3)
    peak = screen.peak_rss_mib()
    screen.close()
    return first_s, used, peak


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
            began = time.monotonic()
            subprocess.run([peer, path], stdout=subprocess.DEVNULL, check=True)
            peer_s, (index_s, seek_s) = time.monotonic() - began, index_and_seek(path)
            print(
                f"  indexed in {index_s:.0f} s ({peer} reads it in {peer_s:.1f} s), median seek {seek_s * 1e3:.0f} ms"
            )
            first_s, cpu_s, peak = on_screen(rig, path)
            print(
                f"  first screen {first_s:.2f} s, history after {cpu_s:.0f} s of CPU, peak {peak:.0f} MiB", flush=True
            )
            path.unlink()


if __name__ == "__main__":
    main()
