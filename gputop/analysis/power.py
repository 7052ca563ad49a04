"""What the driver's quick samples of the power draw show. They are the only reading in which each burst appears."""

from collections.abc import Sequence
from enum import Enum, auto

from gputop.analysis import thresholds
from gputop.model import PowerSample


class Swing(Enum):
    FLAT = auto()
    BURSTS = auto()


def swing_of(samples: Sequence[PowerSample]) -> Swing | None:
    """None where there are too few samples, or they are neither."""
    watts = [sample.watts for sample in samples]
    if len(watts) < thresholds.LEAST_POWER_SAMPLES or min(watts) <= 0:
        return None
    if max(watts) >= min(watts) * thresholds.BURST_RATIO:
        return Swing.BURSTS
    return Swing.FLAT if max(watts) <= min(watts) * thresholds.FLAT_RATIO else None
