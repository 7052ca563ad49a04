"""The report on a job, as `gputop run --report` saves it."""

from msgspec import Struct

from gputop.events.model import HostEvent
from gputop.jobs.record import Limit

REPORT_SCHEMA = 1


class Sharer(Struct, frozen=True):
    pid: int
    user: str | None
    name: str | None


class GpuReport(Struct, frozen=True):
    """Means over the `sampled_s` seconds of the job in which this GPU answered.

    The memory is the job's own, and under MIG the verdicts are those of its slices. All else is for the whole GPU.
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


class JobWarning(HostEvent, frozen=True, kw_only=True):
    after_s: float
    """Since the job's start."""


class Report(Struct, frozen=True):
    """`exit_code` is as a shell shows it. `working_limit` is the main limit while the GPUs were not idle.

    `explained_limit` is the limit whose cause was seen for longest, which may be a lesser one.
    """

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
    explained_limit: Limit | None = None
    events: list[JobWarning] = []
    """The warnings on its GPUs, each from when it began or when the job did."""
