"""Where the sampler's CPU time goes, call by call, on this machine's NVIDIA GPUs under whatever runs on them.

python benchmarks/driver_calls.py
"""

import time
from collections import Counter

from gputop.backends.nvml.calls import Caller
from gputop.sampler.config import SamplerConfig
from gputop.sampler.sampler import Sampler

TICKS = 15
LISTED = 10
seconds = Counter()
plain_call = Caller.call


def timed_call(caller, key, *arguments, **options):
    started = time.thread_time()
    try:
        return plain_call(caller, key, *arguments, **options)
    finally:
        seconds[key] += time.thread_time() - started


sampler = Sampler(SamplerConfig())
sampler.sample()
Caller.call = timed_call
started = time.process_time()
for _ in range(TICKS):
    time.sleep(1)
    snapshot = sampler.sample()
total = time.process_time() - started

print("Utilization:", ", ".join(f"{gpu.util_pct}%" for gpu in snapshot.gpus))
listed = seconds.most_common(LISTED)
others = seconds.total() - sum(spent for _, spent in listed)
for name, spent in [*listed, ("other calls", others), ("outside calls", total - seconds.total()), ("total", total)]:
    print(f"  {name:24} {spent / TICKS * 1e3:5.2f} ms a tick")
