"""Links that carry less than they should. Many healthy machines leave lanes or links unused, so each rule is wary."""

from collections.abc import Sequence

from gputop import units
from gputop.analysis.warnings.detector import Detector, HostTick, Warnings
from gputop.catalog import chips
from gputop.model import Gpu, GpuWarning, Unknown

_USUAL_GEFORCE_LANES = (1, 8)  # of a rig's risers, and of the smaller cards


def degraded_pcie(gpu: Gpu) -> str | None:
    """For a GPU that is under load. At rest a link slows down to save power, as it may on battery."""
    link = gpu.pcie
    if gpu.power.on_battery or chips.is_in_a_laptop(gpu.name) or not depends_on_pcie(gpu):
        return None
    shortfalls = []
    if link.generation and link.max_generation and link.generation < link.max_generation:
        shortfalls.append(f"at generation {link.generation} of {link.max_generation}")
    if link.width and link.max_width and link.width < link.max_width and not _may_be_wired_so(gpu, link.width):
        shortfalls.append(f"on {link.width} of {link.max_width} lanes")
    return f"Under load, its PCIe link runs {' and '.join(shortfalls)}." if shortfalls else None


def depends_on_pcie(gpu: Gpu) -> bool:
    """Whether the link is its own, and its way to the host. The data of a GH200 or a GB200 goes another way."""
    return not (gpu.virtualization == "vgpu" or gpu.memory.unified or chips.is_joined_to_its_cpu(gpu.name))


def _may_be_wired_so(gpu: Gpu, lanes: int) -> bool:
    return chips.is_geforce(gpu.name) and lanes in _USUAL_GEFORCE_LANES


class NvLinkDetector(Detector):
    backfills = False

    def update(self, tick: HostTick) -> Warnings:
        for gpu in tick.gpus:
            if warning := _nvlink_warning(gpu, tick.gpus):
                yield gpu, warning


def _nvlink_warning(gpu: Gpu, gpus: Sequence[Gpu]) -> GpuWarning | None:
    """`gpus` are all of its machine's."""
    links, links_up = gpu.nvlink.links, gpu.nvlink.links_up
    if links is None or links_up is None or links_up >= links or _is_split(gpu):
        return None
    twins = [other for other in gpus if other.name == gpu.name and other is not gpu]
    most_up = max((twin.nvlink.links_up or 0 for twin in twins), default=0)
    if links_up == 0:
        # So it is on a card that lacks its bridge, and on a module that has no other to talk to.
        is_wrong = chips.is_a_module(gpu.name) and most_up > 0
    elif chips.has_uneven_nvlinks(gpu.compute_capability) or any(map(_is_split, twins)):
        is_wrong = False
    else:
        # A virtual machine may have only a part of a board, and then only the links within that part.
        uses_all = chips.uses_all_nvlinks(gpu.name) and gpu.virtualization != "passthrough"
        is_wrong = uses_all or links_up < most_up
    if not is_wrong:
        return None
    text = f"{links - links_up} of its {units.plural(links, 'NVLink')} {'is' if links - links_up == 1 else 'are'} down"
    if most_up > links_up:
        text += f", while another card of this model has {most_up} up"
    return GpuWarning("nvlink_down", f"{text}.")


def _is_split(gpu: Gpu) -> bool:
    """MIG turns the links off. A GPU in that mode gives no utilization, also before it has any slice."""
    return bool(gpu.mig) or gpu.virtualization == "vgpu" or gpu.why_missing("util_pct") == Unknown.UNSUPPORTED.value
