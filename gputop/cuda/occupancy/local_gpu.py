"""Takes from this machine's GPU what the user left out: the architecture, and the number of SMs.

`wanted` is the value of --gpu. Without it, the GPU is CUDA's first.
"""

from gputop.cuda.driver import CudaDevice, Driver
from gputop.cuda.occupancy.architectures import Arch, parse_arch
from gputop.errors import GputopError, UsageError


def local_arch(wanted: str | None) -> Arch:
    major, minor = _find_device(wanted).capability
    return parse_arch(f"{major}.{minor}")


def local_sm_counts(wanted: str | None, archs: set[Arch]) -> dict[Arch, int]:
    """The GPU's number of SMs, under its architecture. Empty if that is none of `archs`, or there is no GPU."""
    try:
        device = _find_device(wanted)
    except UsageError:
        if wanted:
            raise
        return {}
    counts = {}
    for arch in archs:
        major, minor = divmod(arch.capability, 10)
        if device.capability == (major, minor):
            counts[arch] = device.sm_count
    return counts


def _find_device(wanted: str | None) -> CudaDevice:
    try:
        devices = Driver().devices()
    except GputopError as error:
        raise UsageError(f"give --arch, such as sm_90, since no local GPU answers: {error}") from None
    if wanted and devices:
        uuids = _uuids_named_by(wanted)
        devices = [device for device in devices if device.uuid in uuids]
    if not devices:
        raise UsageError(f"CUDA doesn't see GPU {wanted or 0}: check CUDA_VISIBLE_DEVICES, or give --arch")
    return devices[0]


def _uuids_named_by(wanted: str) -> set[str]:
    """An index means what it means on the screen, which is not CUDA's order."""
    # These are imported here, since only --gpu needs a sampler.
    from gputop.sampler.config import SamplerConfig
    from gputop.sources.filters import choose_gpus
    from gputop.sources.live import Live

    with Live(SamplerConfig()) as live:
        snapshot = next(iter(live))
    if not snapshot.gpus:
        error = snapshot.errors[0]
        raise GputopError(error.message, error.code)
    return {gpu.uuid for gpu in choose_gpus(snapshot.gpus, [wanted])}
