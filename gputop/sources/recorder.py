"""Saves another source's snapshots as they pass."""

from collections.abc import Iterator

from msgspec.structs import replace

from gputop import units
from gputop.errors import GputopError, UsageError
from gputop.model import Error, Snapshot
from gputop.recording.writer import RecordingWriter
from gputop.sources.filters import redacted
from gputop.sources.source import Source
from gputop.text import MAX_MESSAGE, storable


class Recorder(Source):
    """It never pauses: what nobody looked at is what a recording is for."""

    def __init__(self, source: Source, recording: RecordingWriter, redact: bool) -> None:
        self._source = source
        self._recording = recording
        self._redact = redact
        self._saw_a_gpu = False
        self._lost_count = 0
        self._why_lost: str | None = None
        self.hosts_count = source.hosts_count

    def __iter__(self) -> Iterator[Snapshot]:
        for snapshot in self._source:
            if snapshot.gpus:
                self._saw_a_gpu = True
            try:
                self._recording.add(redacted(snapshot) if self._redact else snapshot)
            except OSError as error:
                self._lost_count += 1
                self._why_lost = error.strerror
                message = f"Not recording to {self._recording.path}: {error.strerror}. It resumes when it can."
                failure = Error("record_failed", storable(message, MAX_MESSAGE))
                snapshot = replace(snapshot, errors=(*snapshot.errors, failure))
            yield snapshot

    def set_power_samples(self, wanted: bool) -> None:
        self._source.set_power_samples(wanted)

    def close(self) -> None:
        self._source.close()
        self._recording.close()

    def __exit__(self, *exception: object) -> None:
        """A command that was refused, or found no driver, leaves no file to block the corrected one."""
        _type, error, _traceback = exception
        was_refused = isinstance(error, UsageError)
        found_no_gpu = isinstance(error, GputopError) and not self._saw_a_gpu
        if was_refused or found_no_gpu:
            self._recording.close(keep=False)
        self.close()
        if self._lost_count and error is None:
            lost = units.plural(self._lost_count, "snapshot")
            raise GputopError(f"{lost} could not be saved to {self._recording.path}: {self._why_lost}", "record_failed")
