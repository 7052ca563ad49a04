"""Tells from sysfs whether the kernel has suspended a GPU, which any call to NVML would wake."""

PCI_DEVICES = "/sys/bus/pci/devices"


def may_sleep(pci_bus_id: str | None) -> bool:
    return _power_file(pci_bus_id, "control") == "auto"


def is_asleep(pci_bus_id: str | None) -> bool:
    return _power_file(pci_bus_id, "runtime_status") in ("suspended", "suspending")


def _power_file(pci_bus_id: str | None, name: str) -> str | None:
    try:
        with open(f"{PCI_DEVICES}/{pci_bus_id}/power/{name}", encoding="ascii") as file:
            return file.read().strip()
    except OSError:
        return None
