"""A GPU's readings as meters: a label, a bar and a value each."""

from collections.abc import Iterator
from itertools import islice
from math import ceil

from gputop import units
from gputop.analysis.levels import is_mostly_fp64
from gputop.model import Activity, Gpu
from gputop.outputs import phrases
from gputop.text.styles import DIM, PLAIN, Span
from gputop.tui.data import series
from gputop.tui.data.series import Series
from gputop.tui.data.store import GpuCard
from gputop.tui.drawing import status
from gputop.tui.drawing.cells import Line, bar, blank, line

_LABEL_WIDTH = 8
_VALUE_WIDTH = len("184 MiB free")
_SHORT_VALUE_WIDTH = len("100%")
_RATE_WIDTH = len("100%  ~999/1071 TFLOP/s")
_LEAST_BAR_WIDTH = 8
WIDTH_FOR_RATES = _LABEL_WIDTH + _LEAST_BAR_WIDTH + 1 + _RATE_WIDTH
_COLUMN_WIDTH = 34
_COLUMN_GAP = 4
_WORKED_PCT = 0.5  # less reads as 0%

# In the order of their rows. Memory ends the first group.
_WITH_COUNTERS = (
    *(series.UTIL, series.SMS, series.TENSOR, series.DRAM, series.MEMORY),
    *(series.OCCUPANCY, *(unit for unit in series.UNITS if unit is not series.TENSOR)),
    *(series.POWER, series.CLOCK, series.FAN, *series.PCIE, *series.NVLINK),
)
_WITHOUT_COUNTERS = (
    *(series.UTIL, series.POWER, series.MEMORY_IO, series.MEMORY),
    *(*series.VIDEO, series.CLOCK, series.FAN, *series.PCIE, *series.NVLINK),
)


def has_rates(gpu: Gpu) -> bool:
    return gpu.activity.tensor_tflops is not None or gpu.activity.dram_bytes_per_s is not None


def tensor_work(activity: Activity) -> str:
    """`≤287/1071 TFLOP/s`. Where GPM's figure is no bound, it is still rough: it rests on one reading of the clock."""
    mark = ""
    if activity.tensor_tflops and activity.source != "profiler":
        mark = "≤" if activity.tensor_tflops_is_upper_bound else "~"
    return mark + units.teraflops_of(activity.tensor_tflops, activity.tensor_peak_tflops)


def is_worth_a_row(card: GpuCard, reading: Series, span_s: float) -> bool:
    """Whether it was known in the time that the graphs cover, and for a unit, whether it did anything."""
    return _reached(card, reading, _WORKED_PCT if reading in series.UNITS else 0, span_s)


def _reached(card: GpuCard, reading: Series, least: float, span_s: float) -> bool:
    value = reading.value(card.gpu)
    if value is not None and value >= least:
        return True
    return card.track.has_reached(reading, least, card.now - span_s, card.now)


def draw(card: GpuCard, span_s: float, width: int, height: int) -> list[Line]:
    """At most `height` lines. What doesn't fit is the least telling."""
    gpu = card.gpu
    if gpu.mig:
        return _slices(gpu, width)[:height]
    usual = _WITH_COUNTERS if series.has_counters(gpu) else _WITHOUT_COUNTERS
    chosen = list(islice(_most_telling_first(card, usual, span_s), height))
    if len(chosen) > 3 and chosen[-1] in (series.PCIE[0], series.NVLINK[0]):  # a link shows both ways, or not at all
        chosen.pop()
    chosen.sort(key=lambda reading: usual.index(reading) if reading in usual else 1)
    shows_rates = has_rates(gpu) and width >= WIDTH_FOR_RATES
    value_width = _RATE_WIDTH if shows_rates else _VALUE_WIDTH
    lines = [
        _meter(each.label, each.share(gpu), each.style, _value(each, gpu, shows_rates), width, value_width)
        for each in chosen
    ]
    if gpu.memory.shared_bytes is not None and len(lines) < height:
        lines.append(_meter("Shared", None, PLAIN, (units.size(gpu.memory.shared_bytes), PLAIN), width))
    if len(lines) < height and chosen[-1] is not series.MEMORY:
        lines.insert(chosen.index(series.MEMORY) + 1, blank(width))
    return lines


def in_columns(card: GpuCard, span_s: float, width: int, height: int) -> list[Line]:
    """Side by side in as many columns as the width has room for, and in at most `height` lines."""
    least_width = WIDTH_FOR_RATES if has_rates(card.gpu) else _COLUMN_WIDTH
    columns = (width + _COLUMN_GAP) // (least_width + _COLUMN_GAP)
    if columns < 2:
        return draw(card, span_s, width, height)
    column_width = (width + _COLUMN_GAP) // columns - _COLUMN_GAP
    bars = [each for each in draw(card, span_s, column_width, height * columns) if not each[0].isspace()]
    rows = ceil(len(bars) / columns)
    gap = blank(_COLUMN_GAP)
    return [line((part for each in bars[row::rows] for part in (each, gap)), width) for row in range(rows)]


def _most_telling_first(card: GpuCard, usual: tuple[Series, ...], span_s: float) -> Iterator[Series]:
    first = [series.UTIL, series.MEMORY]
    if evidence := series.behind_verdict(card.gpu):
        first.append(evidence)
    yield from first
    if card.gpu.status != "ok":
        return
    for reading in usual:
        is_unused_link = reading in series.NVLINK and not _has_used_nvlink(card, span_s)
        if reading not in first and not is_unused_link and is_worth_a_row(card, reading, span_s):
            yield reading


def _has_used_nvlink(card: GpuCard, span_s: float) -> bool:
    return any(_reached(card, direction, least=1, span_s=span_s) for direction in series.NVLINK)


def _value(reading: Series, gpu: Gpu, with_rate: bool) -> Span:
    if reading is series.MEMORY:
        return status.free_memory(gpu)
    text = reading.show(reading.value(gpu))
    activity = gpu.activity
    rate = None
    if reading is series.TENSOR and activity.tensor_tflops is not None:
        rate = "in FP64" if is_mostly_fp64(activity.tensor_pct, activity.tensor_fp64_pct) else tensor_work(activity)
    elif reading is series.DRAM and activity.dram_bytes_per_s is not None:
        rate = units.bandwidth_of(activity.dram_bytes_per_s, activity.dram_peak_bytes_per_s)
    return f"{text:>{_SHORT_VALUE_WIDTH}}  {rate}" if rate and with_rate else text, PLAIN


def _slices(gpu: Gpu, width: int) -> list[Line]:
    memory = series.MEMORY
    lines = [_meter(memory.label, memory.share(gpu), memory.style, status.free_memory(gpu), width)]
    for piece in gpu.mig:
        amount = status.free_memory(piece) if phrases.has_little_free(piece) else (phrases.memory(piece), PLAIN)
        lines.append(_meter(f"MIG {piece.index}", memory.share(piece), memory.style, amount, width))
    return lines


def _meter(
    label: str, share: float | None, style: str, value: Span, width: int, value_width: int = _VALUE_WIDTH
) -> Line:
    """The value follows its bar, or its label if it has no bar. The bars are of one length if there is room."""
    text, text_style = value
    style_of_value = DIM if text == units.UNKNOWN else text_style
    label = label.ljust(_LABEL_WIDTH)
    if share is None:
        return line([(label, PLAIN), blank(1), (text, style_of_value)], width)
    text = " " + text.rjust(_SHORT_VALUE_WIDTH)
    if width >= _LABEL_WIDTH + _LEAST_BAR_WIDTH + 1 + value_width:
        text = text.ljust(1 + value_width)
    return line([(label, PLAIN), bar(share, width - len(label) - len(text), style), (text, style_of_value)], width)
