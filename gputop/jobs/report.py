"""The report of `gputop run`: its JSON form, and its text."""

from msgspec import Struct

from gputop.text import columns, crop, labelled_lines, printable, short_command
from gputop.units import UNKNOWN, percent, precise_duration, quantity, size

REPORT_SCHEMA = 1


class Sharer(Struct, frozen=True):
    pid: int
    user: str | None
    name: str | None


class GpuReport(Struct, frozen=True):
    """Means over the `sampled_s` seconds of the job in which this GPU answered. All but memory is for the whole GPU.

    `peak_memory_basis` is processes or estimate, and `energy_basis` is counter or estimate.
    """

    index: int
    uuid: str
    name: str | None
    sampled_s: float
    util_pct: float | None
    activity: dict[str, float | None]
    peak_memory_bytes: int | None
    peak_memory_basis: str | None
    energy_j: float | None
    energy_basis: str | None
    power_w: float | None
    verdicts_s: dict[str, float]
    throttled_s: dict[str, float] | None
    shared_with: list[Sharer] | None


class Limit(Struct, frozen=True):
    """The verdict that held for the largest share of the time."""

    code: str
    basis: str
    time_pct: float
    text: str


class Report(Struct, frozen=True):
    """`exit_code` is as a shell shows it. `working_limit` is the main limit while the GPUs were not idle."""

    schema: int
    command: tuple[str, ...]
    start_time: str
    wall_s: float
    exit_code: int
    signal: str | None
    gpus: list[GpuReport]
    peak_memory_bytes: int | None
    energy_j: float | None
    main_limit: Limit | None
    working_limit: Limit | None
    notes: list[str]


def render(report: Report, cells: int) -> list[str]:
    ending = f"was killed by {report.signal}" if report.signal else f"exited with {report.exit_code}"
    lines = [f"gputop: {crop(short_command(report.command), 50)} {ending} after {precise_duration(report.wall_s)}"]
    if report.gpus:
        lines += ["", *_table(report), ""]
    rows = []
    for label, describe in (("Time", _verdicts), ("Throttled", _throttling), ("Shared with", _sharers)):
        texts = {gpu.index: describe(gpu) for gpu in report.gpus}
        if len(set(texts.values())) == 1:
            rows.append((label, texts[report.gpus[0].index]))
        else:
            rows += [(label, f"GPU {index}: {text}") for index, text in texts.items() if text]
    for label, limit in (("Main limit", report.main_limit), ("When working", report.working_limit)):
        if limit and (label == "Main limit" or limit != report.main_limit):
            rows.append((label, f"{_words(limit.code)}, for {percent(limit.time_pct)} of the job. {limit.text}"))
    return lines + labelled_lines([*rows, *(("Note", note) for note in report.notes)], cells)


def _table(report: Report) -> list[str]:
    heads = {"sm_pct": "SMs", "occupancy_pct": "OCCUPANCY", "tensor_pct": "TENSOR", "dram_pct": "DRAM"}
    if all(gpu.activity[field] is None for gpu in report.gpus for field in heads):
        heads = {}
    rows = [["GPU", "UTIL", *heads.values(), "PEAK MEMORY", "ENERGY", "POWER"]]
    for gpu in report.gpus:
        rows.append(
            [
                f"{gpu.index}  {crop(printable(gpu.name or UNKNOWN), 28)}",
                percent(gpu.util_pct),
                *(percent(gpu.activity[field]) for field in heads),
                "~" * (gpu.peak_memory_basis == "estimate") + size(gpu.peak_memory_bytes),
                "~" * (gpu.energy_basis == "estimate") + _energy(gpu.energy_j),
                quantity(gpu.power_w, " W"),
            ]
        )
    if len(report.gpus) > 1:
        rows.append(
            ["together", *[""] * (len(heads) + 1), size(report.peak_memory_bytes), _energy(report.energy_j), ""]
        )
    return columns(rows, right=range(1, len(rows[0])))


def _energy(joules: float | None) -> str:
    if joules is None or joules < 999.5:
        return quantity(joules, " J")
    return f"{joules / 1e3:.3g} kJ" if joules < 999_500 else f"{joules / 3.6e6:.2f} kWh"


def _verdicts(gpu: GpuReport) -> str:
    return ", ".join(f"{_words(code)} {precise_duration(amount)}" for code, amount in gpu.verdicts_s.items())


def _throttling(gpu: GpuReport) -> str:
    if gpu.throttled_s is None:
        return "unknown"
    text = ", ".join(f"{_words(reason)} {precise_duration(amount)}" for reason, amount in gpu.throttled_s.items())
    return f"{text} (normal under full load)" if list(gpu.throttled_s) == ["power_cap"] else text or "never"


def _sharers(gpu: GpuReport) -> str:
    if gpu.shared_with is None:
        return "unknown: the driver lists no processes"
    names = [" ".join(filter(None, (other.user, other.name, f"(PID {other.pid})"))) for other in gpu.shared_with]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f"{', '.join(names[:3])}{more}. All figures but memory include their work." if names else ""


def _words(code: str) -> str:
    return code.replace("_", " ")
