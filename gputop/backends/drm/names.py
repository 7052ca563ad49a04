"""A card's name, from the lists that distributions ship."""

import re
from functools import cache

from gputop.backends.drm import VENDORS, Card
from gputop.backends.drm.files import text
from gputop.text import storable

AMDGPU_IDS = ("/opt/amdgpu/share/libdrm/amdgpu.ids", "/usr/share/libdrm/amdgpu.ids")
PCI_IDS = ("/usr/share/hwdata/pci.ids", "/usr/share/misc/pci.ids", "/usr/share/pci.ids")


def name_of(card: Card) -> str:
    maker = "AMD" if VENDORS[card.driver] == "amd" else "Intel"
    revision = text(f"{card.device}/revision").removeprefix("0x")
    name = text(f"{card.device}/product_name") or _listed(card.pci_id, revision) or f"GPU {card.pci_id}"
    return storable(name if name.startswith(maker) else f"{maker} {name}")


@cache
def _listed(pci_id: str, revision: str) -> str | None:
    vendor, _, device = (re.escape(part).encode() for part in pci_id.partition(":"))
    for path in AMDGPU_IDS if vendor == b"1002" and revision else ():
        line = rb"^%b,\s*%b,\s*(.+)" % (device, re.escape(revision).encode())
        if found := re.search(line, _content(path), re.IGNORECASE | re.MULTILINE):
            return found[1].decode(errors="replace").strip()
    for path in PCI_IDS:
        # A vendor's devices are the indented lines that follow it.
        block = re.split(rb"\n[^\t#]", _content(path).partition(b"\n%b  " % vendor)[2], maxsplit=1)[0]
        if found := re.search(rb"\n\t%b  (?:.*\[(.+)\]|(.+))" % device, block):  # "Navi 21 [Radeon RX 6800]"
            return (found[1] or found[2]).decode(errors="replace")
    return None


def _content(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
