"""Judges what each card did under load: against what its model should reach, and against the others of that model."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median_high
from typing import NamedTuple

from msgspec import Struct

from gputop import units
from gputop.analysis import thresholds
from gputop.analysis.levels import highest, link_bytes_per_s
from gputop.analysis.warnings.links import depends_on_pcie
from gputop.catalog.chips import tensor_cores
from gputop.catalog.codes import CLOCK_LIMITS, WARNINGS
from gputop.doctor.load import SpeedTrial
from gputop.doctor.report import Diagnosis
from gputop.model import Gpu, Pcie

_COPIES = ("to_gpu", "from_gpu")
_FEWEST_LANES = 4  # fewer are those of a mining rig, whatever the slot
_BEHIND_REMEDY = "Check its cooling, its power limit, its clock settings and its slot, or ask for another card."


class _Scale(NamedTuple):
    label: str
    key: str
    show: Callable[[float | None], str]
    of_peak: float
    """The least share of the model's peak that a healthy card reaches."""
    of_others: float
    """The least share of what the other cards of its model reach."""
    factor: float = 1
    """From the load's own count to the unit of the key."""


# An H200 reaches 87% of its tensor peak, since its clock falls under that load, 96% of its bandwidth, and 60 to 88% of
# its link. Cards with less power or with GDDR reach less, and a copy depends much on the host's memory.
_SCALES = {
    "tensor": _Scale("Tensor", "tensor_tflops", units.teraflops, 0.7, thresholds.OUTLIER_CLOCK_SHARE, factor=1e-12),
    "dram": _Scale("DRAM", "dram_bytes_per_s", units.bandwidth, 0.7, 0.9),
    "to_gpu": _Scale("Copy to GPU", "to_gpu_bytes_per_s", units.bandwidth, 0.35, 0.6),
    "from_gpu": _Scale("Copy to host", "from_gpu_bytes_per_s", units.bandwidth, 0.35, 0.6),
}
_CLOCK = _Scale("Clock", "sm_mhz", lambda mhz: units.quantity(mhz, " MHz"), 0, thresholds.OUTLIER_CLOCK_SHARE)


class Figure(Struct, frozen=True):
    """`least` is what its model should reach, and `others` the median of the other cards of that model."""

    value: float | None
    peak: float | None
    least: float | None
    others: float | None


class Problem(Struct, frozen=True):
    """`code` is slow, failed, corrected_errors, or that of a warning."""

    code: str
    text: str
    remedy: str


class CardReport(Struct, frozen=True):
    """`result` is pass, fail or skipped. The power and the temperature are the highest that were seen."""

    index: int
    uuid: str
    name: str | None
    result: str
    reason: str | None = None
    figures: dict[str, Figure] = {}
    power_w: float | None = None
    power_limit_w: float | None = None
    temperature_c: float | None = None
    pcie_generation: int | None = None
    pcie_width: int | None = None
    problems: list[Problem] = []


def judge(trials: Sequence[SpeedTrial]) -> list[CardReport]:
    return [_judge(trial, [each for each in trials if _are_peers(trial, each)]) for trial in trials]


def _are_peers(trial: SpeedTrial, other: SpeedTrial) -> bool:
    """A vGPU has only a share of its card, which varies."""
    is_alike = other.before.name == trial.before.name and trial.before.virtualization != "vgpu"
    return is_alike and other is not trial and other.is_active


def _have_equal_slots(trial: SpeedTrial, other: SpeedTrial) -> bool:
    """As far as that is known."""
    first, second = trial.before.pcie, other.before.pcie
    return (first.max_generation, first.max_width) == (second.max_generation, second.max_width)


def _judge(trial: SpeedTrial, peers: Sequence[SpeedTrial]) -> CardReport:
    gpu = trial.before
    if trial.skip_reason:
        return CardReport(gpu.index, gpu.uuid, gpu.name, "skipped", reason=trial.skip_reason)
    peaks = _peaks(trial)
    figures = {_CLOCK.key: _figure(_CLOCK, _clock_mhz(trial), gpu.clocks.sm_max_mhz, list(map(_clock_mhz, peers)))}
    for name, scale in _SCALES.items():
        others = [peer.rates.get(name) for peer in peers if name not in _COPIES or _have_equal_slots(trial, peer)]
        figures[scale.key] = _figure(scale, trial.rates.get(name), peaks.get(name), others)
    readings = [reading for of_a_stage in trial.readings.values() for reading in of_a_stage]
    problems = [*_faults(trial, readings), *_shortfalls(figures, trial)]
    result = "fail" if problems else "pass" if trial.rates else "skipped"
    link = _link(trial)
    return CardReport(
        gpu.index,
        gpu.uuid,
        gpu.name,
        result,
        reason="no load can run on it" if result == "skipped" else None,
        figures=figures,
        power_w=highest(*(reading.power.draw_w for reading in readings)),
        power_limit_w=gpu.power.limit_w,
        temperature_c=highest(*(reading.temperature.gpu_c for reading in readings)),
        pcie_generation=link.generation,
        pcie_width=link.width,
        problems=problems,
    )


def _figure(scale: _Scale, value: float | None, peak: float | None, others: Sequence[float | None]) -> Figure:
    known = [other for other in others if other is not None]
    amounts = (value, peak, peak and peak * scale.of_peak, median_high(known) if known else None)
    return Figure(*(round(amount * scale.factor, 1) if amount else None for amount in amounts))


def _peaks(trial: SpeedTrial) -> dict[str, float]:
    """By the figure, those that are known. A vGPU has only a share of its card."""
    gpu, chip = trial.before, trial.chip
    peaks: dict[str, float] = {}
    if chip is None or gpu.virtualization == "vgpu":
        return peaks
    cores = tensor_cores(gpu.compute_capability, gpu.name)
    if cores and gpu.clocks.sm_max_mhz and chip.reaches_its_tensor_peak:
        peaks["tensor"] = cores.flop_per_sm_cycle * chip.sm_count * gpu.clocks.sm_max_mhz * 1e6
    if not gpu.memory.unified:
        peaks["dram"] = chip.dram_bytes_per_s
    # Lanes that are missing give a warning of their own, where it is known that they should be there.
    lanes = _link(trial).width
    if gpu.pcie.max_generation and lanes:
        peaks |= dict.fromkeys(_COPIES, link_bytes_per_s(Pcie(generation=gpu.pcie.max_generation, width=lanes)))
    return peaks


def _link(trial: SpeedTrial) -> Pcie:
    """As it was after long enough a load, if the copies go over it."""
    readings = trial.readings.get("to_gpu") if depends_on_pcie(trial.before) else None
    return readings[-1].pcie if readings else Pcie()


def _under_load(trial: SpeedTrial) -> list[Gpu]:
    """The readings of the first load's second half, when the clock has settled."""
    readings = trial.readings.get("tensor") or trial.readings.get("dram") or []
    return readings[len(readings) // 2 :]


def _clock_mhz(trial: SpeedTrial) -> float | None:
    clocks = [reading.clocks.sm_mhz for reading in _under_load(trial) if reading.clocks.sm_mhz]
    return median_high(clocks) if clocks else None


def _faults(trial: SpeedTrial, readings: Sequence[Gpu]) -> Iterator[Problem]:
    if trial.failure:
        yield Problem("failed", trial.failure, "See the kernel's log, and reset the GPU. If it recurs, replace it.")
    texts = {warning.code: warning.text for reading in readings for warning in reading.warnings}
    for code, text in texts.items():
        if remedy := WARNINGS[code].remedy:
            yield Problem(code, text, remedy)
    before = trial.before.ecc.corrected_errors
    after = highest(*(reading.ecc.corrected_errors for reading in readings))
    if before is not None and after is not None and after > before:
        text = f"Its memory had {units.plural(int(after - before), 'corrected ECC error')} under load."
        yield Problem("corrected_errors", text, "Run this again. If they keep coming, have the card replaced.")


def _shortfalls(figures: dict[str, Figure], trial: SpeedTrial) -> Iterator[Problem]:
    shortfalls = []
    for scale in (*_SCALES.values(), _CLOCK):
        figure = figures[scale.key]
        if figure.value and figure.others and figure.value < figure.others * scale.of_others:
            behind = f"{1 - figure.value / figure.others:.0%} behind the other cards"
            shortfalls.append(f"{scale.label} is {behind}.")
        elif figure.value and figure.least and figure.value < figure.least:
            shortfalls.append(f"{scale.label} is below the {scale.show(figure.least)} that this model should reach.")
    if (lanes := _link(trial).width) and lanes < _FEWEST_LANES:
        shortfalls.append(f"Its copies have only {units.plural(lanes, 'PCIe lane')}.")
    if shortfalls:
        yield Problem("slow", " ".join([*shortfalls, *_settings_that_hold_it(trial)]), _BEHIND_REMEDY)


def _settings_that_hold_it(trial: SpeedTrial) -> Iterator[str]:
    power = trial.before.power
    if power.limit_w and power.default_limit_w and power.limit_w < power.default_limit_w:
        yield f"Its power limit is {power.limit_w:.0f} W, against a default of {power.default_limit_w:.0f} W."
    if any("clock_setting" in (reading.clocks.limited_by or ()) for reading in _under_load(trial)):
        yield f"It is slowed down by {CLOCK_LIMITS['clock_setting']}."


def findings(card: CardReport) -> Iterator[Diagnosis]:
    if card.reason:
        yield Diagnosis("Left alone", card.reason)
        return
    for scale in (*_SCALES.values(), _CLOCK):
        yield Diagnosis(scale.label, _in_words(scale, card.figures[scale.key]))
    if card.pcie_generation and card.pcie_width:
        yield Diagnosis("PCIe link", f"generation {card.pcie_generation}, {units.plural(card.pcie_width, 'lane')}")
    limit = f", of {card.power_limit_w:.0f} W" if card.power_limit_w else ""
    yield Diagnosis("Power", f"up to {card.power_w:.0f} W{limit}" if card.power_w else "not known")
    yield Diagnosis("Temperature", f"up to {card.temperature_c:.0f}°C" if card.temperature_c else "not known")
    for problem in card.problems:
        yield Diagnosis(f"GPU {card.index}", problem.text, problem.remedy, is_problem=True)


def _in_words(scale: _Scale, figure: Figure) -> str:
    if figure.value is None:
        return "not measured"
    parts = [scale.show(figure.value)]
    if figure.peak:
        parts.append(f"{figure.value / figure.peak:.0%} of its peak of {scale.show(figure.peak)}")
    else:
        parts.append("with no known peak")
    others = f"; the other cards reach {scale.show(figure.others)}" if figure.others else ""
    return ", ".join(parts) + others
