"""Which GPUs CUDA_VISIBLE_DEVICES offers to a program started from this shell."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gputop.model import Gpu

_UUID_PREFIX = "GPU-"


class CudaView(NamedTuple):
    """Each is None where it is not certain."""

    visible: bool | None = None
    cuda_index: int | None = None
    """The N of `cuda:N`."""


def cuda_view(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> dict[str, CudaView]:
    """By UUID. It is empty if the variable is not set."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return {}
    cards = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    uuids = [card.uuid for card in cards]
    chosen: list[str] = []
    uses_indexes = False
    for entry in setting.split(","):
        entry = entry.strip()
        is_index = entry.isdecimal()
        card = _by_index(cards, int(entry)) if is_index else _by_uuid(cards, entry)
        if card is None:
            break  # CUDA stops at the first entry that it can't use
        if card.uuid in chosen and not card.mig:
            return dict.fromkeys(uuids, CudaView())  # versions of CUDA differ on what a repeated entry means
        chosen.append(card.uuid)
        uses_indexes = uses_indexes or is_index

    if uses_indexes and not _cuda_numbers_alike(cards, environment):
        all_are_named = len(set(chosen)) == len(cards)
        return dict.fromkeys(uuids, CudaView(visible=True) if all_are_named else CudaView())
    view = dict.fromkeys(uuids, CudaView(visible=False))
    for uuid in chosen:
        view[uuid] = CudaView(visible=True, cuda_index=chosen.index(uuid))
    return view


def _by_index(cards: Sequence[Gpu], index: int) -> Gpu | None:
    return cards[index] if index < len(cards) else None


def _by_uuid(cards: Sequence[Gpu], start: str) -> Gpu | None:
    """The one card whose UUID, or that of one of its slices, starts so."""
    if len(start) <= len(_UUID_PREFIX):
        return None
    matches = []
    for card in cards:
        uuids = [card.uuid, *(mig_slice.uuid for mig_slice in card.mig)]
        if any(uuid.startswith(start) for uuid in uuids):
            matches.append(card)
    return matches[0] if len(matches) == 1 else None


def _cuda_numbers_alike(cards: Sequence[Gpu], environment: Mapping[str, str]) -> bool:
    """CUDA numbers the fastest card first. That is nvidia-smi's order only among equals, or when asked for."""
    if any(card.status == "lost" or card.mig for card in cards):
        return False
    return environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({card.name for card in cards}) == 1
