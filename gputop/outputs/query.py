"""The names that `--query` takes: listing them, and pointing from a wrong one to the right one."""

from collections.abc import Iterable
from difflib import get_close_matches

from gputop.catalog.fields import FIELDS, READINGS, meaning
from gputop.errors import UsageError
from gputop.text.tables import columns

_MOST_SUGGESTIONS = 4

# nvidia-smi's names are refused with a pointer, and not accepted, since most have another unit here.
FROM_NVIDIA_SMI = {
    "timestamp": "time",
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "gpu_bus_id": "pci_bus_id",
    "pid": "processes.pid",
    "process_name": "processes.name",
    **{name: field for field, reading in READINGS.items() for name in reading.in_nvidia_smi},
}


def listing(with_meanings: bool) -> str:
    if with_meanings:
        return "\n".join(columns([(field, meaning(field)) for field in FIELDS]))
    return "\n".join(FIELDS)


def check(names: Iterable[str]) -> None:
    for name in names:
        if name not in FIELDS:
            raise UsageError(f"--query has no field {name!r}; {_hint(name)}")


def _hint(name: str) -> str:
    similar = _similar_fields(name.lower().removeprefix("gpus."))
    if not similar:
        return "`gputop --query help` lists them"
    hint = f"did you mean {' or '.join(similar)}?"
    if similar[0].endswith("_bytes") and "bytes" not in name:
        hint += " It is in bytes, not MiB."
    return hint


def _similar_fields(name: str) -> list[str]:
    if name in FIELDS:
        return [name]
    if name in FROM_NVIDIA_SMI:
        return [FROM_NVIDIA_SMI[name]]
    longer = [field for field in FIELDS if field.startswith((f"{name}_", f"{name}.")) or field.endswith(f".{name}")]
    if longer:
        return longer[:_MOST_SUGGESTIONS]
    if misspelled := get_close_matches(name, FIELDS, n=1, cutoff=0.7):
        return misspelled
    return [FROM_NVIDIA_SMI[match] for match in get_close_matches(name, FROM_NVIDIA_SMI, n=1, cutoff=0.7)]
