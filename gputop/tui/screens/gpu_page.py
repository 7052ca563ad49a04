"""The details of one GPU."""

from collections.abc import Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container, VerticalGroup

from gputop import units
from gputop.analysis.usage import memory_of
from gputop.catalog.codes import CLOCK_LIMITS
from gputop.catalog.readings import GPU_READINGS
from gputop.model import Gpu, Process
from gputop.outputs import phrases
from gputop.text.document import Document, Field, Fields, Heading, Paragraph, Table
from gputop.text.styles import DIM
from gputop.text.tables import Column
from gputop.tui.data import faults, series
from gputop.tui.data.rows import Key
from gputop.tui.data.store import GpuCard, Store
from gputop.tui.data.view import View
from gputop.tui.drawing import meters, status
from gputop.tui.screens import keys
from gputop.tui.screens.keys import key
from gputop.tui.screens.page import DetailsPage
from gputop.tui.widgets.document import DocumentView
from gputop.tui.widgets.graph import Chart, Graph

_LEAST_OBSERVED_S = 5
_OTHER_ROWS = 12
_SLICE_COLUMNS = (
    Column("", 0),
    Column("NAME", 1, is_text=True),
    Column(series.SMS.heading, 2),
    Column(series.MEMORY.heading, 0),
    Column("PIDS", 3, is_text=True),
)


class GpuPage(DetailsPage):
    """It is dismissed with the key of the GPU that it showed last."""

    DEFAULT_CSS = """
    GpuPage #document, GpuPage #readings { margin-bottom: 1; }
    GpuPage #columns { height: auto; padding-right: 1; }
    GpuPage.-wide #columns { layout: horizontal; }
    GpuPage.-wide #facts { width: 45%; max-width: 72; margin-left: 3; }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        key("n,right", "next_gpu(1)", footer="Next GPU"),
        key("N,left", "next_gpu(-1)"),
        keys.WHY,
        *keys.TIME,
    ]

    def __init__(self, store: Store, view: View, gpu: Key) -> None:
        super().__init__(store, view)
        self._key = gpu
        self._graph = Graph()
        self._lacking = DocumentView()
        self._facts = DocumentView(id="facts")
        readings = VerticalGroup(self._graph, self._lacking, id="readings")
        self._columns = Container(readings, self._facts, id="columns")

    @property
    def subject(self) -> Sequence[Process]:
        return self.store.processes_on(self._key)

    def compose_details(self) -> ComposeResult:
        yield self.document
        yield self._columns

    def show_details(self) -> None:
        card = next((card for card in self.store.cards() if card.key == self._key), None)
        self._columns.display = card is not None
        if card is None:
            self.document.show([Heading("This GPU is no longer listed.")])
            return
        gpu = card.gpu
        self.document.show(_head(card))
        self._show_readings(card)
        events = [(phrases.clock_time(event.time), event.text) for event in reversed(gpu.events)]
        self._facts.show(
            [
                Fields([(f"{status.FAULT_MARK} {fault.label}", fault.text) for fault in faults.of_gpu(gpu)], "Faults"),
                Fields(_work(gpu), "Work"),
                Fields(_memory(gpu), "Memory"),
                Table(_SLICE_COLUMNS, _slices(gpu), "MIG slices"),
                Fields(_hardware(gpu), "Clocks and links"),
                Fields(events or [("None", "since gputop started")], "Events"),
                Fields(_identity(gpu), "Identity"),
            ]
        )

    def _show_readings(self, card: GpuCard) -> None:
        span_s = self.view.span_s
        known = []
        lacking: dict[str, list[str]] = {}  # by reason
        for reading in series.OF_A_GPU:
            if meters.is_worth_a_row(card, reading, span_s):
                known.append(reading)
            elif reading.value(card.gpu) is None:
                lacking.setdefault(phrases.reason(card.gpu.why_missing(reading.path)), []).append(reading.label)
            else:
                lacking.setdefault(f"no work in the last {units.duration(span_s)}", []).append(reading.label)
        self._graph.chart = Chart(
            known, card.track, card.gpu, card.now, span_s, card.states, is_stale=bool(card.age_s), lists_values=True
        )
        rows_each = 2 if self.app.size.height >= 2 * len(known) + _OTHER_ROWS else 1
        self._graph.styles.height = len(known) * rows_each + 2 if known else 0  # with the verdicts and the axis
        sentences = (f"{', '.join(labels)}: {reason}." for reason, labels in lacking.items())
        self._lacking.show([Paragraph([(sentence, DIM)]) for sentence in sentences])

    def action_next_gpu(self, step: int) -> None:
        gpus = [card.key for card in self.store.cards()]
        if gpus:
            self._key = gpus[(gpus.index(self._key) + step) % len(gpus)] if self._key in gpus else gpus[0]

    def action_back(self) -> None:
        self.dismiss(self._key)


def _head(card: GpuCard) -> Document:
    gpu = card.gpu
    verdict = status.verdict(card)
    if gpu.verdict.observed_s >= _LEAST_OBSERVED_S:
        verdict.append((f"  Seen for {units.duration(gpu.verdict.observed_s)}.", DIM))
    return [Heading(f"GPU {card.place}  {gpu.name or ''}"), Paragraph(verdict)]


def _fact(gpu: Gpu, path: str, text: str | None = None) -> Field:
    """The reading with this path, in these words or its own; or why it is unknown."""
    reading = GPU_READINGS[path]
    if reading.value(gpu) is None:
        return reading.label, _unknown(gpu, path)
    return reading.label, text or reading.text(gpu)


def _unknown(gpu: Gpu, path: str) -> str:
    return f"{units.UNKNOWN} {phrases.reason(gpu.why_missing(path))}"


def _work(gpu: Gpu) -> list[Field]:
    activity = gpu.activity
    if activity.sm_pct is None:
        return []
    tensor = f"{meters.tensor_work(activity)}, as dense BF16"
    dram = units.bandwidth_of(activity.dram_bytes_per_s, activity.dram_peak_bytes_per_s)
    facts = [
        _fact(gpu, "activity.tensor_tflops", tensor),
        _fact(gpu, "activity.dram_bytes_per_s", dram),
        _fact(gpu, "activity.source"),
    ]
    if activity.tensor_fp64_pct:
        facts.insert(1, _fact(gpu, "activity.tensor_fp64_pct"))
    if activity.issue_pct is not None:
        facts.insert(0, _fact(gpu, "activity.issue_pct"))
    return facts


def _memory(gpu: Gpu) -> list[Field]:
    if gpu.processes is None:
        held = _unknown(gpu, "processes")
    elif gpu.processes:
        held = f"{units.size(memory_of(gpu.processes))} in {len(gpu.processes)}"
    else:
        held = "none visible"
    facts: list[Field] = [("Processes", held)]
    if gpu.memory.unified:
        facts.append(("Kind", "the host's, with its own use" if gpu.shows_host_memory else "shared with the host"))
    if not gpu.memory.unified or gpu.memory.total_bytes is not None:
        facts += [_fact(gpu, f"memory.{part}_bytes") for part in ("peak", "unattributed", "reserved", "free", "total")]
    if gpu.memory.shared_bytes is not None:
        facts.append(_fact(gpu, "memory.shared_bytes"))
    return facts


def _slices(gpu: Gpu) -> list[list[str]]:
    return [
        [
            str(piece.index),
            phrases.slice_name(piece),
            units.percent(piece.activity.sm_pct),
            phrases.memory(piece),
            " ".join(str(each.pid) for each in gpu.processes or () if each.mig_index == piece.index),
        ]
        for piece in gpu.mig
    ]


def _hardware(gpu: Gpu) -> list[Field]:
    def text(path: str) -> str:
        return GPU_READINGS[path].text(gpu)

    words = CLOCK_LIMITS
    if any(warning.code == "power_limit_low" for warning in gpu.warnings):
        words = words | {"power_cap": "a power limit far below its default"}
    limits = "; ".join(words.get(limit, limit) for limit in gpu.clocks.limited_by or ())
    errors = f"{text('ecc.corrected_errors')} corrected, {text('ecc.uncorrected_errors')} uncorrected"
    return [
        _fact(gpu, "clocks.sm_mhz", f"{gpu.clocks.sm_mhz} of {text('clocks.sm_max_mhz')}"),
        _fact(gpu, "clocks.limited_by", limits or "nothing"),
        _fact(gpu, "power.limit_w"),
        _fact(gpu, "temperature.slowdown_c"),
        _fact(gpu, "pcie.generation", f"generation {gpu.pcie.generation}, {text('pcie.width')} lanes"),
        _fact(gpu, "nvlink.links", f"{text('nvlink.links_up')} of {gpu.nvlink.links} links up"),
        _fact(gpu, "ecc.enabled", errors if gpu.ecc.enabled else "off"),
    ]


def _identity(gpu: Gpu) -> list[Field]:
    return [
        ("UUID", gpu.uuid),
        ("PCI address", gpu.pci_bus_id),
        ("Capability", gpu.compute_capability),
        ("Driver", gpu.driver_version),
        ("CUDA", gpu.cuda_version),
        ("In this shell", phrases.cuda_mark(gpu)),
    ]
