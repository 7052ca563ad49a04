"""The file that `gputop run --report` writes. Nothing but an older report is ever replaced, and that in one step."""

import errno
import json
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict

from gputop.codec import encode
from gputop.errors import GputopError, UsageError
from gputop.run.report import Report
from gputop.text import MAX_MESSAGE, storable
from gputop.units import MIB

_KEYS_OF_EVERY_REPORT = {"schema", "command", "exit_code", "gpus"}
_LARGEST_REPORT_BYTES = 128 * MIB  # a trace of the most kernels, with the longest names, takes half as much
_OPEN_FILES = ("/dev/fd/", "/proc/self/fd/")


def check_writable(path: str) -> None:
    """This is for before the job, not after its hours. It leaves an older report as it is."""
    if path == "-":
        raise UsageError("--report needs a file: stdout belongs to the job")
    if not path:
        raise UsageError("a file's name is empty")
    try:
        if _is_a_stream(path):
            os.stat(path)  # opening a pipe could block
            return
        if os.path.exists(path) or not os.path.basename(path):
            open(path, "a").close()
        if _holds_something_else(path):
            raise UsageError(f"{path} is not a report, so --report won't replace it: choose another name")
        tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(path))).close()
    except OSError as error:
        raise UsageError(f"can't write the report to {path}: {error.strerror}") from None


def save(path: str, report: Report, trace: object, why: object, more_notes: Sequence[str]) -> None:
    document = asdict(report)
    document["notes"] = report.notes + [storable(note, MAX_MESSAGE) for note in more_notes]
    document["trace"] = trace
    document["why"] = why
    data = encode(document) + b"\n"
    if _is_a_stream(path):
        with open(path, "ab") as stream:  # a shell may have pointed it at a file, which has the job's output
            stream.write(data)
    elif _holds_something_else(path):
        raise GputopError("something else was written there while the job ran")
    else:
        _replace(os.path.realpath(path), data)


def _is_a_stream(path: str) -> bool:
    if not os.path.exists(path) or os.path.isdir(path):
        return path.startswith(_OPEN_FILES)
    is_the_jobs_output = any(os.path.samestat(os.stat(path), os.fstat(number)) for number in (1, 2))
    return is_the_jobs_output or not os.path.isfile(path) or path.startswith(_OPEN_FILES)


def _holds_something_else(path: str) -> bool:
    size_bytes = os.path.getsize(path) if os.path.exists(path) else 0
    if size_bytes > _LARGEST_REPORT_BYTES:
        return True
    try:
        return size_bytes > 0 and not json.loads(Path(path).read_bytes()).keys() >= _KEYS_OF_EVERY_REPORT
    except (ValueError, AttributeError):  # it is no JSON, or no object
        return True


def _replace(path: str, data: bytes) -> None:
    """Only its owner may read a file from `mkstemp`."""
    descriptor, new = tempfile.mkstemp(prefix=".gputop-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)  # a network's disk may tell only now that it is full
        os.replace(new, path)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        Path(path).write_bytes(data)  # the file alone is mounted into a container, where nothing can take its place
    finally:
        Path(new).unlink(missing_ok=True)
