"""Which GPUs CUDA_VISIBLE_DEVICES offers to a program started from this shell."""

from collections.abc import Mapping, Sequence

from gputop.model import Gpu


def cuda_view(gpus: Sequence[Gpu], environment: Mapping[str, str]) -> dict[str, tuple[bool | None, int | None]]:
    """By UUID: whether it is visible and its N in `cuda:N`, each None where that is not certain."""
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    cards = [gpu for gpu in gpus if gpu.vendor == "nvidia"]
    if setting is None:
        return {}
    # CUDA numbers the fastest card first. That is nvidia-smi's order only among equals, or when asked for.
    same_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.name for gpu in cards}) == 1
    same_order = same_order and not any(gpu.status == "lost" or gpu.mig for gpu in cards)
    chosen: list[str] = []
    guessed = False
    for word in map(str.strip, setting.split(",")):
        if word.isdecimal() and len(word) < 9:
            matches = cards[int(word) : int(word) + 1]
            guessed |= bool(matches) and not same_order
        else:
            names = {gpu.uuid: (gpu.uuid, *(piece.uuid for piece in gpu.mig)) for gpu in cards}
            matches = [gpu for gpu in cards if len(word) > 4 and any(n.startswith(word) for n in names[gpu.uuid])]
        if len(matches) != 1:
            break  # CUDA stops at the first entry that it can't use
        if matches[0].uuid in chosen and not matches[0].mig:
            return dict.fromkeys((gpu.uuid for gpu in cards), (None, None))  # versions differ on repeats
        chosen.append(matches[0].uuid)
    if guessed:
        return dict.fromkeys((gpu.uuid for gpu in cards), (len(set(chosen)) == len(cards) or None, None))
    return {gpu.uuid: (True, chosen.index(gpu.uuid)) if gpu.uuid in chosen else (False, None) for gpu in cards}
