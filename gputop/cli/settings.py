"""The optional settings file, which gives defaults for `gputop`'s flags and its screen."""

import argparse
import os
import sys

from gputop.errors import UsageError
from gputop.sampler.config import MAX_INTERVAL_S, MIN_INTERVAL_S

_SECONDS = ("interval", "driver_timeout")
_SWITCHES = ("ascii", "no_color", "no_counters", "readonly", "redact", "mouse", "only_mine")
CHOICES = {
    "layout": ("auto", "panels", "grid", "lines"),
    "sort": ("gpu", "memory", "util", "cpu", "time", "pid", "user"),
    "graph": ("activity", "units", "memory", "power", "traffic"),
    "span": ("1m", "2m", "5m", "15m", "1h", "6h", "24h"),
}
_KEYS = (*_SECONDS, *_SWITCHES, *CHOICES)


def path() -> str:
    variable, fallback = (
        ("APPDATA", "~/AppData/Roaming") if sys.platform == "win32" else ("XDG_CONFIG_HOME", "~/.config")
    )
    return os.path.join(os.environ.get(variable) or os.path.expanduser(fallback), "gputop", "config.toml")


def fill_in(args: argparse.Namespace) -> None:
    """Give every setting to `args`, unless a flag has set it."""
    values = load()
    for key in _KEYS:
        if not getattr(args, key, None):
            setattr(args, key, values.get(key, False if key in _SWITCHES else None))


def load() -> dict[str, object]:
    file = path()
    if not os.path.exists(file):
        return {}
    import msgspec

    try:
        with open(file, "rb") as stream:
            data = stream.read(2**20)
        # Windows editors add a byte order mark, and PowerShell's `>` writes UTF-16.
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        values = msgspec.toml.decode(text)
    except OSError as error:
        raise UsageError(f"{file}: {error.strerror}") from None
    except (msgspec.DecodeError, ValueError) as error:
        raise UsageError(f"{file} is not valid TOML: {error}{_line_of(str(error), data)}") from None
    for key, value in values.items():
        if mistake := _mistake(key.replace("-", "_"), value):
            raise UsageError(f"{file}: `{key}` {mistake}")
    return {key.replace("-", "_"): value for key, value in values.items()}


def _line_of(message: str, data: bytes) -> str:
    import re

    match = re.search(r"at line (\d+)", message)
    lines = data.decode(errors="replace").splitlines()[int(match[1]) - 1 :] if match else []
    return f", in `{lines[0].strip()[:80]}`" if lines else ""


def _mistake(key: str, value: object) -> str | None:
    if key in _SWITCHES:
        return None if isinstance(value, bool) else f"must be true or false, not {value!r}"
    if key in _SECONDS:
        fits = (
            isinstance(value, int | float) and not isinstance(value, bool) and MIN_INTERVAL_S <= value <= MAX_INTERVAL_S
        )
        return None if fits else f"must be a number from {MIN_INTERVAL_S:g} to {MAX_INTERVAL_S:g}, not {value!r}"
    if key in CHOICES:
        return None if value in CHOICES[key] else f"must be one of {', '.join(CHOICES[key])}, not {value!r}"
    from difflib import get_close_matches

    near = get_close_matches(key, _KEYS, n=1)
    return f"is not a setting; did you mean `{near[0]}`?" if near else f"is not one of the settings: {', '.join(_KEYS)}"
