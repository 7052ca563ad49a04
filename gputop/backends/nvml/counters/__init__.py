"""Hardware counters: what the SMs, pipes and links really did. This module chooses where they come from."""

from gputop.backends.nvml.calls import Caller
from gputop.backends.nvml.counters.gpm import GpmCounters
from gputop.backends.nvml.counters.source import CounterSource, NoCounters, Target


def choose_source(target: Target, caller: Caller, enabled: bool) -> CounterSource:
    """Called once for each GPU and each MIG slice, on the GPU's own thread, as soon as it has been identified."""
    if not enabled:
        return NoCounters()
    return GpmCounters(target, caller)
