"""Flags that several commands share."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from gputop.sampler.config import MAX_INTERVAL_S, MIN_INTERVAL_S, SamplerConfig

if TYPE_CHECKING:
    from gputop.sources.filters import Filter


def new_parser(command: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    # An abbreviation that works today would break as soon as a later flag shares its start.
    return argparse.ArgumentParser(
        prog=f"gputop {command}".strip(),
        description=description,
        epilog=epilog,
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )


def number(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if low <= float(text) <= high:
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low:g} to {high:g}")

    return parse


def whole(low: int, high: int = sys.maxsize) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if text.isdecimal() and len(text) < 20 and low <= int(text) <= high:
            return int(text)
        bounds = f"of {low} or more" if high == sys.maxsize else f"from {low} to {high}"
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")

    return parse


def size(text: str) -> int:
    from gputop.units import parse_size

    try:
        return parse_size(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def memory_size(text: str) -> int:
    """A small bare number is surely meant as MiB or GiB, and as bytes it would do harm without a word."""
    if 0 < size(text) < 2**20 and text.strip()[-1] in "0123456789.":
        raise argparse.ArgumentTypeError(f"{text!r} needs a unit, as in 512MiB or 20GiB")
    return size(text)


def comma_list(text: str) -> list[str]:
    items = [item.strip() for item in text.split(",")]
    if not all(items):
        raise argparse.ArgumentTypeError(f"{text!r} has an empty item")
    return items


def add_gpu(parser: argparse._ActionsContainer, help_text: str = "only these GPUs, by index or UUID") -> None:
    parser.add_argument("--gpu", type=comma_list, action="extend", metavar="0,2,GPU-...", help=help_text)


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling")
    seconds = number(MIN_INTERVAL_S, MAX_INTERVAL_S)
    group.add_argument("--interval", type=seconds, metavar="SECONDS", help="time between snapshots (default 1)")
    group.add_argument("--driver-timeout", type=seconds, metavar="SECONDS", help="deadline for a sample (default 3)")
    group.add_argument("--no-counters", action="store_true", help="leave the GPU's hardware counters (GPM) alone")
    group.add_argument("--redact", action="store_true", help="drop the arguments of commands")
    group.add_argument("--debug", action="store_true", help="log the errors that gputop works around")


def filter_of(args: argparse.Namespace) -> Filter:
    from gputop.sources.filters import Filter

    return Filter(args.gpu or (), args.user or (), args.pid or (), args.redact)


def sampler_config(args: argparse.Namespace) -> SamplerConfig:
    """What the flags of `add_sampling` ask for."""
    default = SamplerConfig()
    return SamplerConfig(
        interval_s=args.interval or default.interval_s,
        timeout_s=args.driver_timeout or default.timeout_s,
        counters=not args.no_counters,
        redact=args.redact,
        debug=args.debug,
    )


def add_style(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("appearance")
    group.add_argument("--ascii", action="store_true", help="draw with ASCII only")
    group.add_argument("--no-color", action="store_true", help="no colours, as with NO_COLOR set")


def wants_ascii(args: argparse.Namespace) -> bool:
    """Asked for, or the terminal can't show more."""
    if args.ascii or "utf" not in (sys.stdout.encoding or "").lower():
        return True
    # Python treats the C locale as UTF-8, but the terminal behind it may not.
    locale = os.environ.get("LC_ALL") or os.environ.get("LANG") or ""
    return locale in ("C", "POSIX") or os.environ.get("TERM", "") in ("linux", "dumb", "vt100", "vt102", "vt220")


def wants_color(args: argparse.Namespace) -> bool:
    plain = args.no_color or os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return not plain and sys.stdout.isatty()
