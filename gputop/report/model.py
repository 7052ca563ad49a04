"""What `gputop report --json` prints."""

from msgspec import Struct

from gputop.events.model import HostEvent
from gputop.jobs.record import JobRecord

REPORT_SCHEMA = 1


class JobsReport(Struct, frozen=True):
    """Both lists are in the file's order, and the times are those of its two ends. `source` is replay or demo."""

    schema: int
    start_time: str
    end_time: str
    jobs: list[JobRecord]
    events: list[HostEvent]
    source: str
    wall_s: float
    """Its length, which the two times don't give if the clock was set in between."""
