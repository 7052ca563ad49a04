"""Chooses where a GPU's or a MIG slice's counters come from."""

from gputop.backends.device import WantedCounters
from gputop.backends.nvml.calls import Caller
from gputop.backends.nvml.counters.gpm import GpmCounters
from gputop.backends.nvml.counters.source import CounterSource, CounterTarget, NoCounters
from gputop.model import may_name_gpu


def choose_source(target: CounterTarget, caller: Caller, wanted: WantedCounters) -> CounterSource:
    """Called once for each GPU and each MIG slice, on the GPU's own thread, as soon as it has been identified."""
    if wanted.source in ("auto", "gpm"):
        return GpmCounters(target, caller)
    is_chosen = not wanted.gpus or any(may_name_gpu(word, target.gpu_index, target.uuid) for word in wanted.gpus)
    if wanted.source == "profiler" and is_chosen and target.mig_instance is None:
        from gputop.backends.nvml.counters.profiler import ProfilerCounters

        return ProfilerCounters(target, caller, wanted.interval_s)
    return NoCounters()
