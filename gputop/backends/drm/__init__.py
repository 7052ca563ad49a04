"""AMD and Intel GPUs on Linux, through sysfs, hwmon and fdinfo.

This module lists the cards. On a machine without such a GPU it is the only one of the package that gets imported.
"""

import os
from typing import NamedTuple

from gputop.backends.device import Device

VENDORS = {"amdgpu": "amd", "radeon": "amd", "i915": "intel", "xe": "intel"}
"""By driver."""
# Most management display chips have drivers of their own (ast, mgag200), but the ES1000 and its forerunner use radeon.
_MANAGEMENT_CHIPS = ("1002:515e", "1002:5969", "1002:5159")
_MAX_UEVENT_BYTES = 4096


class DrmCard(NamedTuple):
    path: str
    """Its /sys/class/drm/cardN."""
    device: str
    """The folder of its PCI device."""
    driver: str
    pci_id: str
    """Vendor and model, as `1002:744c`."""
    address: str


def sysfs_root() -> str:
    return os.environ.get("GPUTOP_SYSFS_ROOT") or "/sys"


def proc_root() -> str:
    return os.environ.get("GPUTOP_PROC_ROOT") or "/proc"


def entries(folder: str) -> list[str]:
    """Empty where the folder can't be listed."""
    try:
        return os.listdir(folder)
    except OSError:
        return []


def cards() -> list[DrmCard]:
    """Those of any vendor, in the order of their PCI addresses, since card numbers change from boot to boot."""
    folder = f"{sysfs_root()}/class/drm"
    found = []
    for name in entries(folder):
        if name.startswith("card") and name.removeprefix("card").isdecimal():
            card = _read_card(f"{folder}/{name}")
            if card.address:
                found.append(card)
    return sorted(found, key=lambda card: card.address)


def _read_card(path: str) -> DrmCard:
    """From `uevent`, the one file that can be read without waking it."""
    device = f"{path}/device"
    try:
        with open(f"{device}/uevent", "rb", buffering=0) as file:
            lines = file.read(_MAX_UEVENT_BYTES).decode(errors="replace").split()
    except OSError:
        lines = []
    facts = {}
    for line in lines:
        key, _, value = line.strip("\0").partition("=")
        facts[key] = value
    return DrmCard(
        path,
        device,
        driver=facts.get("DRIVER", ""),
        pci_id=facts.get("PCI_ID", "").lower(),
        address=facts.get("PCI_SLOT_NAME", "").lower(),
    )


def discover(found: list[DrmCard], first_index: int) -> list[Device]:
    """One device for each PCI address that has an AMD or Intel GPU."""
    gpus = {card.address: card for card in found if is_supported_gpu(card)}
    if not gpus:
        return []
    from gputop.backends.drm.device import DrmGpu
    from gputop.backends.drm.open_files import OpenFiles

    open_files = OpenFiles()
    return [DrmGpu(index, card, open_files) for index, card in enumerate(gpus.values(), first_index)]


def is_supported_gpu(card: DrmCard) -> bool:
    return card.driver in VENDORS and card.pci_id not in _MANAGEMENT_CHIPS
