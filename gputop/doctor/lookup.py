"""Looking things up that may well not be there."""

from contextlib import suppress
from importlib import metadata
from pathlib import Path


def installed(*distributions: str) -> list[str]:
    """The name and version of each that is installed."""
    found = []
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return found


def file_text(path: str) -> str:
    """Empty if it can't be read."""
    try:
        return Path(path).read_text(errors="replace").strip()
    except OSError:
        return ""
