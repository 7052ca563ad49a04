"""Kernel symbols made readable."""

import re
import subprocess
from collections.abc import Iterable

from gputop.text import storable

MAX_SYMBOL_LENGTH = 4096  # templates make symbols far longer than other text
_DEMANGLER_TIMEOUT_S = 5
_MANGLED = re.compile(r"_Z[\w$.]+", re.ASCII)
_QUALIFIER = re.compile(r"(\(anonymous namespace\)|\b[A-Za-z_]\w*)::")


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
