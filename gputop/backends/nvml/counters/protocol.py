"""What the sampler and the profiler's process tell each other, each message as JSON."""

from collections.abc import Mapping

from msgspec import Struct

from gputop.host.machine import is_wsl

LONGEST_WAIT_FOR_A_SAMPLE_S = 0.25

# The codes of failures that both sides know.
FAILED = "profiler_failed"
OVERFLOW = "profiler_overflow"
UNSUPPORTED = "profiler_unsupported"


class ProfilerOptions(Struct, frozen=True):
    """The argument with which the process is started."""

    uuid: str
    period_s: float
    """Between the samples that the GPU takes."""
    only_essential: bool = False


class CounterWindow(Struct, frozen=True, tag=True):
    """Means by the path of the reading. It is empty if the GPU has completed no sample since the last window."""

    seconds: float = 0.0
    means: Mapping[str, float | None] = {}
    """JSON has no NaN, so that comes as None."""
    tensor_hz: float | None = None


class Failure(Struct, frozen=True, tag=True):
    code: str
    message: str
    """The cause, and the remedy."""


MIG = Failure(
    "profiler_mig",
    "The profiler can't sample a GPU in MIG mode. From Hopper on, --counters auto gives each slice's activity.",
)
VGPU = Failure(
    UNSUPPORTED,
    "The profiler can't sample a vGPU, whichever CUPTI it has. Use --counters auto, or have the whole GPU passed "
    "through to this machine.",
)


def remedy(outside_wsl: str) -> str:
    """For a driver that refuses to sample, or fails to."""
    if not is_wsl():
        return outside_wsl
    return (
        "Under WSL that is up to the Windows driver. Update it, and give all users the performance counters in "
        "NVIDIA's Control Panel. If that doesn't help, use --counters auto."
    )
