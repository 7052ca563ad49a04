"""How long the screen takes to answer a key, with 64 simulated GPUs and 2,000 processes. Linux only.

pip install pyte
python benchmarks/keys.py
"""

import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.rig import Rig

ROUNDS = 9
# What is typed, in order, and the bytes that show its answer. Each round ends where it began.
STEPS = (
    ("select a process", "j", b"\x1b[0;7m"),
    ("move the cursor", "j", b"\x1b[0;7m"),
    ("go to the last process", "\x1b[F", b"2000"),
    ("go to the first process", "\x1b[H", b"1-"),
    ("reverse the order", "r", "▼".encode()),
    ("reverse it again", "r", "▲".encode()),
    ("open a process's details", "d", b"Command"),
    ("go back", "b", b"COMMAND"),
    ("open the signal dialog", "x", b"Send TERM"),
    ("cancel it", "n", b"train.py"),
    ("switch to the GPUs", "w", b"\x1b[0;7m"),
    ("open a GPU's details", "d", b"Processes"),
    ("go back again", "b", b"COMMAND"),
    ("open the help", "?", b"Keys of"),
    ("close it", "b", b"COMMAND"),
    ("open the filter", "/", b"Filter:"),
    ("type into it", "#", b"No process"),
    ("rub that out", "\x7f", b"COMMAND"),
    ("leave the filter", "\r", b""),
    ("clear the selection", "b", b""),
)


def seconds_until(screen, keys, answer):
    first, sent_at = len(screen.chunks), screen.elapsed()
    screen.send(keys)
    time.sleep(0.6)
    output = b""
    for when, data in screen.chunks[first:]:
        output += data
        if answer in output:
            return when - sent_at
    return None


with Rig(64, 2000) as rig:
    screen = rig.tui(["gputop"], 160, 50)
    time.sleep(8)
    rounds = [[seconds_until(screen, keys, answer) for _, keys, answer in STEPS] for _ in range(ROUNDS)]
for (name, _, answer), times in zip(STEPS, zip(*rounds, strict=True), strict=True):
    if answer and None in times:
        print(f"{name:26} had no answer in {times.count(None)} of {ROUNDS} rounds")
    elif answer:
        print(f"{name:26} median {statistics.median(times) * 1e3:4.0f} ms, longest {max(times) * 1e3:4.0f} ms")
