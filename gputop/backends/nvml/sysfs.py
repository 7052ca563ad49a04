"""What the kernel knows of an NVIDIA GPU: whether it is suspended, which any call to NVML would end, and its slot."""

import os
import sys

from gputop.backends.device import ASLEEP_STATES
from gputop.backends.nvml.early_start import WSL_LIBRARY

PCI_DEVICES = "/sys/bus/pci/devices"


def may_sleep(pci_bus_id: str | None) -> bool:
    return _read(pci_bus_id, "power/control") == "auto"


def is_asleep(pci_bus_id: str | None) -> bool:
    return _read(pci_bus_id, "power/runtime_status") in ASLEEP_STATES


def shows_slots() -> bool:
    return sys.platform == "linux" and not os.path.exists(WSL_LIBRARY)


def most_lanes(pci_bus_id: str | None) -> list[int]:
    """Of the card and of its slot, which is the port above it, as far as they are known."""
    return [int(lanes) for name in ("max_link_width", "../max_link_width") if (lanes := _read(pci_bus_id, name))]


def _read(pci_bus_id: str | None, name: str) -> str | None:
    try:
        with open(f"{PCI_DEVICES}/{pci_bus_id}/{name}", encoding="ascii") as file:
            return file.read().strip()
    except OSError:
        return None
