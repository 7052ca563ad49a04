"""A kernel's limits, and its figures and name as both `gputop occupancy` and the kernel trace give them."""

import re
import subprocess
from collections.abc import Iterable

from gputop.text import storable
from gputop.units import KIB

# CUDA's limits that are the same on every GPU.
WARP = 32  # threads
MAX_THREADS = 1024  # in a block
MAX_REGISTERS = 255  # for a thread

# Along x, y and z. A block's x and y are bounded by MAX_THREADS alone.
MAX_BLOCK_SIDES = (None, None, 64)
MAX_GRID_X = 2**31 - 1
MAX_GRID_SIDES = (MAX_GRID_X, 65535, 65535)

MAX_SYMBOL_LENGTH = 4096  # templates make symbols far longer than other text
_DEMANGLER_TIMEOUT_S = 5
_MANGLED = re.compile(r"_Z[\w$.]+", re.ASCII)
_QUALIFIER = re.compile(r"(\(anonymous namespace\)|\b[A-Za-z_]\w*)::")


# --- Figures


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


# --- Names


def readable_names(symbols: Iterable[str]) -> dict[str, str]:
    """Each symbol without its namespaces and parameters. Template arguments stay: they often name the operation."""
    names = {symbol: symbol for symbol in symbols}
    mangled = [symbol for symbol in names if _MANGLED.fullmatch(symbol)]
    for symbol, demangled in zip(mangled, _demangle(mangled), strict=True):
        if demangled == symbol:
            names[symbol] = _bare_name(symbol)
        else:
            names[symbol] = storable(_QUALIFIER.sub("", demangled))
    return names


def _demangle(symbols: list[str]) -> list[str]:
    """Symbols that can't be demangled come back unchanged."""
    if not symbols:
        return []
    # This runs in a process of its own, since the names are other people's text and can crash a demangler.
    try:
        done = subprocess.run(
            ["c++filt", "-p"], input="\n".join(symbols).encode(), capture_output=True, timeout=_DEMANGLER_TIMEOUT_S
        )
    except (OSError, subprocess.SubprocessError):
        return symbols
    lines = done.stdout.decode(errors="replace").splitlines()
    return lines if len(lines) == len(symbols) else symbols


def _bare_name(symbol: str) -> str:
    """Where c++filt is missing or gives up: the last of the length-prefixed names that a symbol starts with.

    That is `blur` in `_ZN2cv4blurILi3EEEvPf`.
    """
    name = symbol
    is_nested = symbol.startswith("_ZN")
    rest = symbol.removeprefix("_Z").lstrip("NL")
    while length := re.match(r"\d{1,4}", rest):
        start = length.end()
        end = start + int(length.group())
        name = rest[start:end] or name
        if not is_nested:
            break
        rest = rest[end:]
    return name
