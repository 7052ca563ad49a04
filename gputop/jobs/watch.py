"""Sample the GPUs around a job, on a thread that the job never waits long for."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Collection
from contextlib import suppress

from gputop.errors import GputopError
from gputop.host.launch import Launch
from gputop.jobs.report import REPORT_SCHEMA, Report
from gputop.jobs.tally import Tally
from gputop.model import Gpu, format_time
from gputop.sampler.config import SamplerConfig
from gputop.sources.filters import choose_gpus
from gputop.sources.live import Live
from gputop.text import storable, storable_command
from gputop.units import precise_duration


class JobWatch:
    def __init__(self, config: SamplerConfig) -> None:
        self._config = config
        self._patience_s = config.timeout_s + 2
        self._tally = Tally(longest_span_s=config.interval_s + self._patience_s)
        self._changed = threading.Condition()
        self._live: Live | None = None
        self._gpus: tuple[Gpu, ...] | None = None
        self._wanted: list[str] | None = None
        self._stopped = False
        self._failure: str | None = None

    def __enter__(self) -> JobWatch:
        threading.Thread(target=self._sample, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop()

    def _stop(self, failure: str | None = None) -> None:
        with self._changed:
            if not self._stopped:
                self._stopped, self._failure = True, failure
            self._changed.notify_all()
        if self._live:
            with suppress(Exception):
                self._live.close()

    def _sample(self) -> None:
        try:
            with Live(self._config) as self._live:
                for snapshot in self._live:
                    with self._changed:
                        if self._stopped or self._tally.complete:
                            break
                        self._gpus = snapshot.gpus or self._gpus or ()
                        self._tally.add(snapshot)
                        self._changed.notify_all()
            self._stop()
        except Exception as error:
            self._stop(str(error) if isinstance(error, GputopError) else repr(error))

    def wait_for_baseline(self, wanted: list[str] | None) -> None:
        """Also refuses a `--gpu` that names none, while that still costs nothing."""
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._gpus is not None, self._patience_s)
            self._wanted = wanted
            if wanted and self._gpus:
                choose_gpus(self._gpus, wanted)

    def begin(self, job: Launch) -> None:
        with self._changed:
            self._tally.begin(job.start_time, job.owns)

    def end(self) -> None:
        with self._changed:
            self._tally.end(time.time())
        if self._live and self._gpus and not self._stopped:
            self._live.sample_now()
            with self._changed:
                self._changed.wait_for(lambda: self._stopped or self._tally.complete, self._patience_s)
        self._stop()

    def busy_alone_s(self) -> float:
        """For how long the GPUs that only the job used were busy, in all."""
        gpus = self._tally.gpu_reports(self._tally.used_gpus(), wall_s=0)
        return sum((gpu.util_pct or 0) / 100 * gpu.sampled_s for gpu in gpus if not gpu.shared_with)

    def report(self, command: list[str], job: Launch, status: int, traced_gpus: Collection[str]) -> Report:
        tally, notes = self._tally, []
        uuids = {*tally.used_gpus(), *(gpu.uuid for gpu in self._gpus or () if gpu.uuid in traced_gpus)}
        if self._wanted and self._gpus:
            try:
                uuids = {gpu.uuid for gpu in choose_gpus(self._gpus, self._wanted)}
            except GputopError as error:
                notes.append(str(error))
        if not uuids and self._gpus:
            uuids = set(tally.visible_gpus())
            interval = precise_duration(self._config.interval_s)
            notes.append(
                f"No process of the job was seen on a GPU, in samples {interval} apart: it may have used none."
            )
        if self._failure or self._gpus is None:
            notes.append(f"The GPUs could not be read: {self._failure or 'the driver had not answered yet'}")
        gpus = tally.gpu_reports(uuids, job.wall_s)
        energies = [gpu.energy_j for gpu in gpus if gpu.energy_j is not None]
        return Report(
            schema=REPORT_SCHEMA,
            command=storable_command(command),
            start_time=format_time(job.start_time),
            wall_s=round(job.wall_s, 4),
            exit_code=128 - status if status < 0 else status,
            signal=next((s.name for s in signal.Signals if s == -status), f"signal {-status}") if status < 0 else None,
            gpus=gpus,
            peak_memory_bytes=tally.peak_memory(gpus),
            energy_j=round(sum(energies), 1) if gpus and len(energies) == len(gpus) else None,
            main_limit=tally.limit(uuids, working=False),
            working_limit=tally.limit(uuids, working=True),
            notes=[storable(note, 1000) for note in notes + tally.notes(gpus, job.wall_s)],
        )
