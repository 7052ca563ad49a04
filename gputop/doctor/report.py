"""The doctor's report as text and as JSON. It names no user, so that it can go into a bug report."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from gputop.text import printable, to_ascii
from gputop.text.document import Fields

CELLS = 100
"""Whatever the terminal, since the report is meant to be pasted."""
_LABEL_CELLS = 16
_USER_VARIABLES = ("USER", "LOGNAME", "USERNAME", "SUDO_USER")


class Diagnosis(NamedTuple):
    label: str
    text: str
    remedy: str = ""
    is_problem: bool = False


def section(title: str, findings: Sequence[Diagnosis]) -> Fields:
    rows = []
    for finding in findings:
        mark = "!" if finding.is_problem else " "
        rows.append((f"{mark} {finding.label}", shareable(finding.text)))
        if finding.remedy:
            rows.append(("", shareable(f"Remedy: {finding.remedy}")))
    return Fields(rows, shareable(title), _LABEL_CELLS)


def as_json(title: str, findings: Sequence[Diagnosis]) -> dict[str, object]:
    shared = [each._replace(text=shareable(each.text), remedy=shareable(each.remedy)) for each in findings]
    return {"title": shareable(title), "findings": [each._asdict() for each in shared]}


def shareable(text: str) -> str:
    """In ASCII, and without the user's name, which would slip in through paths."""
    home = os.path.expanduser("~")
    for folder in (home, os.path.realpath(home)):
        if len(folder) > len("C:\\"):  # a home at the root would match every path
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?=[/\\])", "~", text)
    text = re.sub(r"(/home/|[/\\]Users[/\\])[^/\\]+", r"\1USER", text)
    for variable in _USER_VARIABLES:
        if name := os.environ.get(variable):
            text = re.sub(rf"(?<=[/\\]){re.escape(name)}(?![A-Za-z])", "USER", text)
    return to_ascii(printable(text))
