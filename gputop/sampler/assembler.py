"""Turns one tick's readings into a snapshot, by adding what the analysis makes of them."""

import os

from msgspec.structs import replace

from gputop.analysis.analyst import Analyst
from gputop.analysis.causes.probe import Probe
from gputop.analysis.no_readings import errors_of
from gputop.analysis.usage import usage_of
from gputop.analysis.visibility import CudaView, cuda_view
from gputop.model import SCHEMA, Error, Gpu, Host, Snapshot, format_time
from gputop.sampler.config import SamplerConfig


class Assembler:
    def __init__(self, config: SamplerConfig, startup_errors: tuple[Error, ...], probe: Probe) -> None:
        self._config = config
        self._startup_errors = startup_errors
        self._analyst = Analyst(config.first_window_s, probe)

    def snapshot(
        self,
        host: Host,
        gpus: list[Gpu],
        now: float,
        timestamp: float,
        rested_s: dict[int, float | None],
        counters_errors: list[Error],
    ) -> Snapshot:
        """`now` and `timestamp` are when the GPUs were read, by the monotonic clock and by the wall clock."""
        gpus = self._analyst.annotate(_with_cuda_indexes(gpus), now, rested_s)
        return Snapshot(
            schema=SCHEMA,
            time=format_time(timestamp),
            interval_s=self._config.interval_s,
            host=host,
            gpus=tuple(gpus),
            usage=usage_of(gpus),
            errors=(*self._startup_errors, *errors_of(gpus), *counters_errors),
        )


def _with_cuda_indexes(gpus: list[Gpu]) -> list[Gpu]:
    view = cuda_view(gpus, os.environ)
    marked = []
    for gpu in gpus:
        own = view.get(gpu.uuid, CudaView())
        marked.append(replace(gpu, cuda_visible=own.visible, cuda_index=own.cuda_index))
    return marked
