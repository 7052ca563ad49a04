"""The help page."""

from gputop import __version__
from gputop.tui.cells import Line, padded, side_by_side
from gputop.tui.details import fact, section
from gputop.tui.keys import BINDINGS
from gputop.tui.state import State

_READINGS = {
    "Util": "Share of time in which anything ran. One thread reads 100%.",
    "SMs": "Share of multiprocessors with work: how full the GPU really is.",
    "Warps": "Occupancy: resident warps, of the most possible. Low can be fine.",
    "Tensor": "How busy the tensor cores are. FP32, FP16, FP64, Integer: likewise.",
    "DRAM": "Memory bandwidth in use, of the peak.",
    "Mem I/O": "Share of time in which memory was read or written; a glimpse.",
    "Memory": "Allocated, without the driver's reserve, as in nvidia-smi.",
    "Power": "Draw against the limit. At the limit is normal under full load.",
    "Clock": "The SMs' clock, against their highest. Mem clock: the memory's.",
    "Temp": "The chip's temperature. Mem temp: the memory's.",
    "Fan": "Speed, of the fan's usual most.",
    "Encoder": "Load of the video encoder. Decoder: likewise.",
    "PCIe": "Traffic from (↓) and to (↑) the host. NVLink: other GPUs.",
    "GPU%": "The driver's estimate of a process's share, over several seconds.",
    "CPU%": "100% is one core. CUDA spins while it waits, so 100% proves nothing.",
    "IDLE": "How long a process has held memory without working. ≥ is at least.",
    "–": "Unknown, never zero. A GPU's details say why.",
}
_VERDICTS = {
    "idle": "No work, and no memory held beyond a desktop's.",
    "holding": "Memory is held and nothing runs.",
    "waiting": "It stands still between bursts.",
    "copying": "The time goes to transfers between host and GPU.",
    "underfilled": "Always running, but on few SMs or with few warps.",
    "bandwidth": "DRAM bandwidth is near its limit.",
    "compute": "Tensor or arithmetic pipes are near their limit.",
    "busy": "Running, with no single limit to be seen.",
    "!": "A warning stands beside the verdict.",
}


def help_page(state: State, width: int) -> list[Line]:
    def listing(title: str, entries: dict[str, str], room: int) -> list[Line]:
        label_width = max(map(len, entries)) + 2
        lines = [each for label, text in entries.items() for each in fact(label, text, room, label_width=label_width)]
        return section(title, lines, room)

    keys = {each.shown: each.meaning for each in BINDINGS if each.needs(state)} | {"q F10": "Quit"}
    left = 68 if width >= 148 else width
    right = width - left or width
    blocks = (
        listing(f"Keys of gputop {__version__}", keys, left),
        listing("Readings", _READINGS, right) + listing("Verdicts", _VERDICTS, right),
    )
    if left == width:
        return blocks[0] + blocks[1]
    height = max(map(len, blocks))
    return side_by_side([padded(blocks[0], left, height), padded(blocks[1], right, height)])
