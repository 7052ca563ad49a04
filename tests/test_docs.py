"""The manual's links, and the parts of it that are generated. UPDATE_DOCS=1 writes those anew."""

import json
import os
import re

import msgspec
import pytest

from gputop.catalog.codes import CAUSES, FINDINGS, PROFILER_ERRORS, REASONS, STATUSES, VERDICTS, WARNINGS
from gputop.catalog.readings import GPU_READINGS, PROCESS_READINGS
from gputop.model import Snapshot
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "screenshots" / "README.md", *ROOT.glob("docs/*.md")]


def table(headings, rows):
    lines = [f"| {' | '.join(row)} |\n" for row in (headings, *rows)]
    return "".join([lines[0], "|" + "---|" * len(headings) + "\n", *lines[1:]])


def readings(rows, name):
    return table(["label", "in JSON", "meaning"], [(name(each), f"`{each.path}`", each.help) for each in rows.values()])


def codes(meanings):
    return table(["code", "meaning"], [(f"`{code}`", meaning) for code, meaning in meanings.items()])


TABLES = {
    "gpu readings": readings(GPU_READINGS, lambda reading: reading.label),
    "process readings": readings(PROCESS_READINGS, lambda reading: reading.heading),
    "metrics": table(
        ["metric", "meaning"],
        [(f"`{each.metric}`", each.help) for each in GPU_READINGS.values() if each.metric]
        + [(f"`gputop_process_{each.metric}`", each.help) for each in PROCESS_READINGS.values() if each.metric],
    ),
    "verdicts": codes({code: verdict.help for code, verdict in VERDICTS.items()}),
    "causes": codes(CAUSES),
    "findings": codes(FINDINGS),
    "warnings": codes({code: warning.help for code, warning in WARNINGS.items()}),
    "profiler errors": codes({code: error.help for code, error in PROFILER_ERRORS.items()}),
    "reasons": codes({code: reason.text for code, reason in REASONS.items()}),
    "statuses": codes({code: status.text for code, status in STATUSES.items()}),
}


def check(path, expected):
    if os.environ.get("UPDATE_DOCS"):
        path.write_text(expected, "utf-8", newline="\n")
    assert path.read_text("utf-8") == expected, "run this test with UPDATE_DOCS=1"


def test_the_tables_from_the_catalog_are_current():
    marked = re.compile(r"(<!-- catalog: ([a-z ]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    names = []
    for page in PAGES:
        text = page.read_text("utf-8")
        names += [match[2] for match in marked.finditer(text)]
        check(page, marked.sub(lambda match: match[1] + TABLES[match[2]] + match[3], text))
    assert sorted(names) == sorted(TABLES)


def test_the_schema_is_current():
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Snapshot)}
    check(ROOT / "docs" / "snapshot.schema.json", json.dumps(schema, indent=1) + "\n")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
