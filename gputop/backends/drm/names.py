"""Looks up a card's name in the lists that distributions ship."""

import re
from functools import cache

from gputop.backends.drm import VENDORS, Card
from gputop.backends.drm.files import text
from gputop.text import storable

AMDGPU_IDS = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
PCI_IDS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")
_AMD_VENDOR_ID = "1002"


def name_of(card: Card) -> str:
    maker = "AMD" if VENDORS[card.driver] == "amd" else "Intel"
    revision = text(f"{card.device}/revision").removeprefix("0x")
    name = text(f"{card.device}/product_name") or _listed(card.pci_id, revision) or f"GPU {card.pci_id}"
    return storable(name if name.startswith(maker) else f"{maker} {name}")


@cache
def _listed(pci_id: str, revision: str) -> str | None:
    vendor_id, _, device_id = pci_id.partition(":")
    if vendor_id == _AMD_VENDOR_ID and revision:
        name = _in_amdgpu_ids(device_id, revision)
        if name is not None:
            return name
    return _in_pci_ids(vendor_id, device_id)


def _in_amdgpu_ids(device_id: str, revision: str) -> str | None:
    """AMD's own list tells apart the models that share a device ID. A line is `744C, C8, AMD Radeon RX 7900 XTX`."""
    line = rb"^%b,\s*%b,\s*(.+)" % (_escaped(device_id), _escaped(revision))
    for path in AMDGPU_IDS:
        if match := re.search(line, _content(path), re.IGNORECASE | re.MULTILINE):
            return match[1].decode(errors="replace").strip()
    return None


def _in_pci_ids(vendor_id: str, device_id: str) -> str | None:
    """A vendor's devices are the indented lines after it. Of `Navi 21 [Radeon RX 6800]`, the product is bracketed."""
    line = rb"\n\t%b  (?:.*\[(?P<product>.+)\]|(?P<whole>.+))" % _escaped(device_id)
    for path in PCI_IDS:
        _, _, from_vendor_on = _content(path).partition(b"\n%b  " % vendor_id.encode())
        devices, *_ = re.split(rb"\n[^\t#]", from_vendor_on, maxsplit=1)
        if match := re.search(line, devices):
            return (match["product"] or match["whole"]).decode(errors="replace")
    return None


def _escaped(literal: str) -> bytes:
    return re.escape(literal).encode()


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
