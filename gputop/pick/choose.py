"""Which GPUs are free, taking enough of them, and what they are called in CUDA_VISIBLE_DEVICES."""

import math
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import NamedTuple

from gputop import units
from gputop.analysis.holders import Holder, holder_of, is_job
from gputop.analysis.levels import levels_of
from gputop.backends.device import made_up_uuid
from gputop.catalog.codes import WARNINGS
from gputop.catalog.xids import Gravity, xid_of
from gputop.errors import GputopError
from gputop.model import Gpu, Snapshot
from gputop.pick.claims import claim
from gputop.sources.filters import choose_gpus
from gputop.sources.source import Source

_TURN_TIMEOUT_S = 2.0


class PickRequest(NamedTuple):
    how_many: int
    among: Sequence[str] | None
    """The words of `--gpu`."""
    free_bytes: int | None
    """With this, any GPU that has so much memory free will do. Without it, a GPU must be idle."""
    wait: bool
    by_index: bool = False


def take_gpus(source: Source, request: PickRequest, claims: ExitStack, tell: Callable[[str], None]) -> list[str]:
    """Their names for CUDA_VISIBLE_DEVICES. No other `gputop pick` takes them until `claims` is closed."""
    for number, snapshot in enumerate(source):
        is_first = number == 0
        try:
            candidates = _candidates(snapshot, request)
        except GputopError:
            if is_first:
                raise
            continue  # there were enough at first, so this is the driver's trouble, which may pass
        names = cuda_names(snapshot.gpus, request.by_index)
        obstacles = {gpu.index: _obstacle(gpu, request.free_bytes) or names[gpu.index].doubt for gpu in candidates}
        free = sorted((gpu for gpu in candidates if obstacles[gpu.index] is None), key=_best_first)
        if chosen := _claim_all_or_none(free, request.how_many, claims, obstacles):
            return [names[index].text for index in sorted(gpu.index for gpu in chosen)]

        wanted = units.plural(request.how_many, "free GPU")
        states = ", ".join(f"GPU {index} {obstacle or 'is free'}" for index, obstacle in obstacles.items())
        if not request.wait:
            raise GputopError(f"can't find {wanted}: {states}")
        if is_first:
            tell(f"waiting for {wanted}: {states}")
    raise GputopError("the sampler ended")


def _candidates(snapshot: Snapshot, request: PickRequest) -> list[Gpu]:
    """The GPUs that could ever be chosen. If they are too few, waiting is no use."""
    if not snapshot.gpus:
        raise GputopError(" ".join(error.message for error in snapshot.errors))
    gpus = [gpu for gpu in snapshot.gpus if gpu.vendor == "nvidia" and not gpu.mig]
    description = "NVIDIA GPUs without MIG" if len(gpus) < len(snapshot.gpus) else "GPUs"
    if request.among:
        gpus = [gpu for gpu in choose_gpus(snapshot.gpus, request.among) if gpu in gpus]
        description += " in --gpu"
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = _visible_to_cuda(gpus)
        description += " within CUDA_VISIBLE_DEVICES"
    if request.free_bytes:
        gpus = [gpu for gpu in gpus if not gpu.memory.total_bytes or gpu.memory.total_bytes >= request.free_bytes]
        description += f" of {units.size(request.free_bytes)} or more"
    if len(gpus) < request.how_many:
        raise GputopError(f"too few {description}: {request.how_many} wanted, {len(gpus)} here")
    return gpus


def _visible_to_cuda(gpus: Sequence[Gpu]) -> list[Gpu]:
    """One that is silent is kept: it may turn out to be visible, and it can't be chosen until it answers."""
    if any(gpu.cuda_visible is None and gpu.status == "ok" for gpu in gpus):
        remedy = "give it UUIDs, each once, or set CUDA_DEVICE_ORDER=PCI_BUS_ID if all GPUs are whole and present"
        raise GputopError(f"can't tell which GPUs CUDA_VISIBLE_DEVICES means here: {remedy}")
    return [gpu for gpu in gpus if gpu.cuda_visible is not False]


def _obstacle(gpu: Gpu, free_bytes: int | None) -> str | None:
    """What keeps it from being chosen now, to follow "GPU 0"."""
    if gpu.status != "ok":
        return f"is {gpu.status}"
    if gpu.compute_mode == "prohibited":
        return "takes no jobs (its compute mode is prohibited)"
    if gpu.compute_mode == "exclusive" and any(map(is_job, gpu.processes or ())):
        return "has a process, and takes no second (its compute mode is exclusive)"
    if faults := [warning.code for warning in gpu.warnings if _makes_it_unfit(warning.code, gpu)]:
        return f"has a fault ({', '.join(faults)})"
    if free_bytes is None:
        if gpu.verdict.code != "idle":
            return f"is not idle ({gpu.verdict.code})"
        is_vacant = holder_of(gpu, levels_of(gpu, 0.0)) in (Holder.NOBODY, Holder.DESKTOP)
        return None if is_vacant else "has not yet freed its last job's memory"
    if gpu.memory.free_bytes is None:
        return "doesn't tell its free memory"
    return None if gpu.memory.free_bytes >= free_bytes else f"has {units.size(gpu.memory.free_bytes)} free"


def _makes_it_unfit(warning_code: str, gpu: Gpu) -> bool:
    if warning_code == "xid":
        return any(event.xid and xid_of(event.xid).gravity is Gravity.FATAL for event in gpu.events)
    return WARNINGS[warning_code].is_unfit


def _best_first(gpu: Gpu) -> tuple[bool, int]:
    """Sharing a GPU slows both jobs, so idle ones come first, and then those with the most GiB free."""
    free_gib = math.ceil((gpu.memory.free_bytes or 0) / units.GIB)
    return gpu.verdict.code != "idle", -free_gib


def _claim_all_or_none(
    free: Sequence[Gpu], count: int, claims: ExitStack, obstacles: dict[int, str | None]
) -> list[Gpu]:
    """A GPU that somebody else has claimed is noted in `obstacles`."""
    chosen = []
    with _our_turn(), ExitStack() as taken:
        for gpu in free:
            if held := claim(gpu.uuid):
                taken.enter_context(held)
                chosen.append(gpu)
            else:
                obstacles[gpu.index] = "is taken by another `gputop pick`"
            if len(chosen) == count:
                claims.enter_context(taken.pop_all())
                return chosen
    return []


def _our_turn() -> AbstractContextManager[object]:
    """Callers take turns, or each could hold a part of what the other needs."""
    deadline = time.monotonic() + _TURN_TIMEOUT_S
    while time.monotonic() < deadline:
        if turn := claim("turn"):
            return turn
        time.sleep(0.01)
    return nullcontext()  # the caller whose turn it is may have been stopped


# --- Names for CUDA


class CudaName(NamedTuple):
    text: str
    doubt: str | None = None
    """Why it can't be handed out, to follow "GPU 0"."""


def cuda_names(gpus: Sequence[Gpu], by_index: bool) -> dict[int, CudaName]:
    """By gputop's index. CUDA's indexes are those under CUDA_DEVICE_ORDER=PCI_BUS_ID."""
    cards = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if all(card.pci_bus_id for card in cards):
        cards.sort(key=lambda card: (len(card.pci_bus_id or ""), card.pci_bus_id))
    uuid_counts = Counter(card.uuid for card in cards)
    names = {}
    for place, card in enumerate(cards):
        # The lock on a GPU goes by its UUID too, so an index is no way around this.
        has_a_uuid = card.uuid.startswith("GPU-") and not card.uuid.startswith(made_up_uuid("nvidia"))
        doubt = None if has_a_uuid and uuid_counts[card.uuid] == 1 else "gets no UUID of its own from the driver"
        if by_index:
            names[card.index] = CudaName(str(place), doubt or _doubt_about_index(cards, place))
        else:
            names[card.index] = CudaName(card.uuid, doubt)
    return names


def _doubt_about_index(cards: Sequence[Gpu], place: int) -> str | None:
    for card in cards:
        if card.mig:
            return f"has no certain index in CUDA while GPU {card.index} is in MIG mode"
    for card in cards[:place]:
        if card.status == "lost":
            return f"has no certain index in CUDA while GPU {card.index} is lost"
    return None
