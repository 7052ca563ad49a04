"""An event, as `gputop report --json` and `--notify` give it."""

from msgspec import Struct


class HostEvent(Struct, frozen=True):
    """`code` is job_started, job_ended, gpu_unresponsive, host_unreachable, or that of a warning that has begun."""

    time: str
    code: str
    text: str
    host: str
    gpu: int | None = None
    pid: int | None = None
