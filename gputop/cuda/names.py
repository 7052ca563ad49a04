"""Kernel symbols made readable."""

import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress

from gputop.text import storable

_MANGLED = re.compile(r"_Z[\w$.]+", re.ASCII)
_QUALIFIER = re.compile(r"(\(anonymous namespace\)|\b[A-Za-z_]\w*)::")


def readable_names(symbols: Iterable[str]) -> dict[str, str]:
    """Each symbol without its namespaces and parameters. Template arguments stay: they often name the operation."""
    names = {symbol: symbol for symbol in symbols}
    mangled = [symbol for symbol in names if _MANGLED.fullmatch(symbol)]
    for symbol, name in zip(mangled, _demangle(mangled), strict=True):
        names[symbol] = _bare_name(symbol) if name == symbol else storable(_QUALIFIER.sub("", name))
    return names


def _demangle(symbols: list[str]) -> list[str]:
    # In a process of its own, since the names are other people's text and demanglers have crashed on less.
    if symbols:
        with suppress(OSError, subprocess.SubprocessError):
            done = subprocess.run(["c++filt", "-p"], input="\n".join(symbols).encode(), capture_output=True, timeout=5)
            if len(lines := done.stdout.decode(errors="replace").splitlines()) == len(symbols):
                return lines
    return symbols


def _bare_name(symbol: str) -> str:
    """Where c++filt is missing or gives up: the last of the length-prefixed names that a symbol starts with."""
    name, rest, nested = symbol, symbol[2:].lstrip("NL"), symbol.startswith("_ZN")
    while part := re.match(r"\d{1,4}", rest):
        end = part.end() + int(part[0])
        name, rest = rest[part.end() : end] or name, rest[end:] if nested else ""
    return name
