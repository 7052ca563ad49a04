"""AMD and Intel GPUs on Linux, through sysfs, hwmon and fdinfo. Without such a GPU only this module is imported."""

import os

from gputop.backends.base import Device

VENDORS = {"amdgpu": "amd", "radeon": "amd", "i915": "intel", "xe": "intel"}
# Most management display chips have drivers of their own (ast, mgag200), but the ES1000 and its forerunner use radeon.
_MANAGEMENT_CHIPS = ("1002:515e", "1002:5969", "1002:5159")


def sysfs_root() -> str:
    return os.environ.get("GPUTOP_SYSFS_ROOT") or "/sys"


def proc_root() -> str:
    return os.environ.get("GPUTOP_PROC_ROOT") or "/proc"


def entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


class Card:
    """A /sys/class/drm/cardN, from the one file that can be read without waking it."""

    def __init__(self, path: str) -> None:
        self.path, self.device = path, f"{path}/device"
        try:
            with open(f"{self.device}/uevent", "rb", buffering=0) as file:
                lines = file.read(4096).decode(errors="replace").split()
        except OSError:
            lines = []
        facts = dict(line.strip("\0").partition("=")[::2] for line in lines)
        self.driver = facts.get("DRIVER", "")
        self.pci_id, self.address = facts.get("PCI_ID", "").lower(), facts.get("PCI_SLOT_NAME", "").lower()


def cards() -> list[Card]:
    """In the order of their PCI addresses, since card numbers change from boot to boot."""
    folder = f"{sysfs_root()}/class/drm"
    found = [Card(f"{folder}/{name}") for name in entries(folder) if name[:4] == "card" and name[4:].isdecimal()]
    return sorted((card for card in found if card.address), key=lambda card: card.address)


def discover(found: list[Card], first_index: int) -> list[Device]:
    gpus = {card.address: card for card in found if card.driver in VENDORS and card.pci_id not in _MANAGEMENT_CHIPS}
    if not gpus:
        return []
    from gputop.backends.drm.device import DrmGpu
    from gputop.backends.drm.holders import Holders

    holders = Holders()
    return [DrmGpu(index, card, holders) for index, card in enumerate(gpus.values(), first_index)]
