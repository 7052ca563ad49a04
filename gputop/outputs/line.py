"""One short line, for a status bar."""

from collections.abc import Sequence

from gputop import units
from gputop.model import Gpu, Snapshot
from gputop.outputs import phrases
from gputop.text import crop, printable

_BARS = "▁▂▃▄▅▆▇█"
_MOST_IN_FULL = 2


def render(tick: Sequence[Snapshot], ascii_only: bool) -> str:
    marks = sorted({phrases.source_mark(snapshot) for snapshot in tick} - {""})
    if len(tick) == 1:
        hosts = [_host(tick[0], _MOST_IN_FULL, ascii_only)]
    else:
        hosts = [f"{crop(printable(each.host.name), 24)} {_host(each, 0, ascii_only)}" for each in tick]
    return " ".join([*marks, " | ".join(hosts)]).replace("#", "?")  # tmux obeys #[...] in a command's output


def _host(snapshot: Snapshot, most_in_full: int, ascii_only: bool) -> str:
    gpus = snapshot.gpus
    if not gpus:
        return "no GPU answers" if snapshot.host.status == "ok" else printable(snapshot.host.status)
    if len(gpus) <= most_in_full:
        return " | ".join(map(_in_full, gpus))
    working = [gpu for gpu in gpus if gpu.status == "ok"]
    loads = [gpu.util_pct for gpu in working if gpu.util_pct is not None]
    sized = [gpu.memory for gpu in working if gpu.memory.used_bytes is not None and gpu.memory.total_bytes]
    used, total = sum(each.used_bytes or 0 for each in sized), sum(each.total_bytes or 0 for each in sized)
    troubles: dict[str, list[str]] = {}
    for gpu in gpus:
        for trouble in _warnings(gpu) if gpu.status == "ok" else [phrases.state(gpu)]:
            troubles.setdefault(trouble, []).append(str(gpu.index))
    return " ".join([
        f"{len(gpus)} GPU{'s' * (len(gpus) > 1)}" if ascii_only else "GPU " + "".join(map(_bar, gpus)),
        units.percent(sum(loads) / len(loads) if loads else None),
        units.size_of(used if sized else None, total),
        *(f"{','.join(indexes)}:{trouble}" for trouble, indexes in troubles.items()),
    ])  # fmt: skip


def _in_full(gpu: Gpu) -> str:
    if gpu.status != "ok":
        return f"GPU{gpu.index} {phrases.state(gpu)}"
    figures = [units.percent(gpu.util_pct), phrases.memory(gpu), phrases.state(gpu)]
    return " ".join([f"GPU{gpu.index}", *figures, *_warnings(gpu)])


def _warnings(gpu: Gpu) -> list[str]:
    return [printable(warning.code) + "!" for warning in gpu.warnings[:1]]


def _bar(gpu: Gpu) -> str:
    return units.UNKNOWN if gpu.util_pct is None else _BARS[round(gpu.util_pct / 100 * (len(_BARS) - 1))]
