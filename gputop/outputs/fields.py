"""Snapshots as CSV, in columns that carry the JSON's dotted names."""

import csv
import io
import shlex
from collections.abc import Iterable, Iterator, Sequence
from difflib import get_close_matches
from typing import Any, get_args

from msgspec import Struct
from msgspec.structs import fields

from gputop.errors import UsageError
from gputop.model import Error, Gpu, Host, Snapshot
from gputop.text import printable

# nvidia-smi's names are refused with a pointer, not accepted: most have another unit here.
_NVIDIA_SMI = {
    "timestamp": "time",
    "gpu_name": "name",
    "gpu_uuid": "uuid",
    "gpu_bus_id": "pci_bus_id",
    "utilization.gpu": "util_pct",
    "utilization.memory": "memory_controller_pct",
    "utilization.encoder": "encoder_pct",
    "utilization.decoder": "decoder_pct",
    "temperature.gpu": "temperature.gpu_c",
    "fan.speed": "fan_pct",
    "clocks.sm": "clocks.sm_mhz",
    "clocks.current.sm": "clocks.sm_mhz",
    "clocks.mem": "clocks.memory_mhz",
    "clocks.current.memory": "clocks.memory_mhz",
    "clocks.max.sm": "clocks.sm_max_mhz",
    "clocks.max.memory": "clocks.memory_max_mhz",
    "clocks_throttle_reasons.active": "clocks.limited_by",
    "clocks_event_reasons.active": "clocks.limited_by",
    "pcie.link.gen.current": "pcie.generation",
    "pcie.link.width.current": "pcie.width",
    "process_name": "processes.name",
    "used_memory": "processes.memory_bytes",
    "used_gpu_memory": "processes.memory_bytes",
}


def _names(kind: Any, prefix: str = "") -> Iterator[str]:
    for field in fields(kind):
        inner = _struct_in(field.type)
        if inner:
            yield from _names(inner, f"{prefix}{field.name}.")
        elif field.name != "missing":
            yield prefix + field.name


def _struct_in(annotation: Any) -> Any:
    if type(annotation) is type(Struct):
        return annotation
    return next(filter(None, map(_struct_in, get_args(annotation))), None)


_OF_HOST = ("time", "host", "source", "interval_s", *_names(Host, "host."), *_names(Error, "errors."))
_OF_GPU = tuple(_names(Gpu))
FIELDS = (*_OF_HOST, *_OF_GPU)
_LISTS = ("processes", "mig", "events", "warnings")
DEFAULT = (
    *("time", "host", "source", "host.status"),
    *(name for name in _OF_GPU if name.partition(".")[0] not in _LISTS),
    *("warnings.code", "errors.code"),
)


def check(names: Iterable[str]) -> None:
    for name in names:
        if name not in FIELDS:
            near = _near(name.lower().removeprefix("gpus."))
            hint = f"did you mean {' or '.join(near)}?" if near else "`gputop --query help` lists them"
            if near and near[0].endswith("_bytes") and "bytes" not in name:
                hint += " It is in bytes, not MiB."
            raise UsageError(f"--query has no field {name!r}; {hint}")


def _near(word: str) -> list[str]:
    if word in FIELDS or word in _NVIDIA_SMI:
        return [_NVIDIA_SMI.get(word, word)]
    return (
        [name for name in FIELDS if name.startswith((f"{word}_", f"{word}.")) or name.endswith(f".{word}")][:4]
        or get_close_matches(word, FIELDS, n=1, cutoff=0.7)
        or [_NVIDIA_SMI[name] for name in get_close_matches(word, _NVIDIA_SMI, n=1, cutoff=0.7)]
    )


def _cell(value: Any, path: Sequence[str]) -> str:
    if value is None:
        return ""
    if isinstance(value, tuple):
        return ";".join(_cell(item, path) for item in value)
    if path:
        inner = getattr(value, path[0])
        return _cell(shlex.join(inner) if inner and path[0] == "command" else inner, path[1:])
    if isinstance(value, str):  # a spreadsheet would run what starts like a formula
        return "'" * value.lstrip(" ").startswith(("=", "+", "-", "@")) + printable(value)
    return str(value).lower().removesuffix(".0")


class Csv:
    """A row a GPU, or a row a process if a field is a process's."""

    def __init__(self, names: Sequence[str], header: bool) -> None:
        self._names, self._header = names, header
        self._paths = [("host.name" if name == "host" else name).split(".") for name in names]
        self.by_process = any(path[0] == "processes" for path in self._paths)

    def render(self, tick: Sequence[Snapshot]) -> str:
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        if self._header:
            writer.writerow(self._names)
        self._header = False
        for snapshot in tick:
            writer.writerows(self._rows(snapshot))
        return text.getvalue()

    def _rows(self, snapshot: Snapshot) -> Iterator[list[str]]:
        # A host without GPUs gets a row only where that row can say why.
        explains = not self.by_process and any(name == "host.status" or "errors." in name for name in self._names)
        for gpu in snapshot.gpus or [None] * explains:
            errors = tuple(error for error in snapshot.errors if not gpu or error.gpu in (None, gpu.index))
            for process in (gpu and gpu.processes) or () if self.by_process else [None]:
                own = {"errors": errors, "processes": process}
                yield [
                    _cell(own[path[0]], path[1:])
                    if path[0] in own
                    else _cell(snapshot if name in _OF_HOST else gpu, path)
                    for name, path in zip(self._names, self._paths, strict=True)
                ]
