"""A Process from readings that may each be unknown."""

from collections.abc import Mapping
from typing import Any

from gputop.backends.base import plausible
from gputop.model import Process


def process_with(
    pid: int, kinds: tuple[str, ...], values: Mapping[str, float | str], mig_index: int | None = None
) -> Process:
    """`values` has, by field, a number or as a string the reason why there is none."""
    known: dict[str, Any] = {}
    missing = {}
    for field, value in values.items():
        if isinstance(value, str) or not plausible(field, value):
            missing[field] = value if isinstance(value, str) else "invalid"
        else:
            known[field] = value
    return Process(pid, kinds=kinds, mig_index=mig_index, missing=missing, **known)
