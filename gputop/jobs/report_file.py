"""The file that `gputop run --report` writes."""

import os
from collections.abc import Sequence

from msgspec.structs import asdict

from gputop.codec import encode
from gputop.errors import UsageError
from gputop.host.private_files import open_privately
from gputop.jobs.report import Report
from gputop.text import MAX_MESSAGE, storable


def check_writable(path: str) -> None:
    """This is for before the job, not after its hours. It leaves an older report as it is."""
    if path == "-":
        raise UsageError("--report needs a file: stdout belongs to the job")
    try:
        if not os.path.lexists(path):
            open(path, "x").close()
            os.remove(path)
        elif os.path.isfile(path) or os.path.isdir(path):  # opening a pipe could block
            open(path, "a").close()
    except OSError as error:
        raise UsageError(f"can't write the report to {path}: {error.strerror}") from None


def save(path: str, report: Report, trace: object, why: object, more_notes: Sequence[str]) -> None:
    document = asdict(report)
    document["notes"] = report.notes + [storable(note, MAX_MESSAGE) for note in more_notes]
    document["trace"] = trace
    document["why"] = why
    with open(path, "wb", opener=open_privately) as file:
        file.write(encode(document) + b"\n")
