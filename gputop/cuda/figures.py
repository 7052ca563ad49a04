"""The figures of a kernel, as both `gputop occupancy` and the kernel trace give them."""

from collections.abc import Iterable

from gputop.units import KIB


def percent_of(part: float, whole: float) -> float:
    """Rounded to the four decimals that the JSON keeps."""
    if not whole:
        return 0.0
    return round(100 * part / whole, 4)


def share(percent: float) -> str:
    """Small shares matter here, so they keep a decimal and never round to 0."""
    if 0 < percent < 0.05:
        return "<0.1%"
    if 0 < percent < 9.95:
        return f"{percent:.1f}%"
    return f"{percent:.0f}%"


def shared_size(amount: int) -> str:
    """An amount of shared memory: `100 B`, `8.1 KiB`."""
    if amount < KIB:
        return f"{amount} B"
    return f"{round(amount / KIB, 1):g} KiB"


def count(number: int, noun: str) -> str:
    """`1 block`, `4,224 blocks`. Unlike `units.plural`, it groups the thousands."""
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}s"


def resource_names(resources: Iterable[str]) -> str:
    """The resources that limit occupancy, in words: `registers, shared memory`."""
    return ", ".join(resources).replace("_", " ")
