"""The catalog covers the model and the code, and nothing else."""

import ast

from gputop.analysis.warnings.slowdown import SLOWDOWNS
from gputop.catalog import fields
from gputop.catalog.codes import CLOCK_LIMITS, REASONS, VERDICTS, WARNINGS
from gputop.catalog.readings import GPU_READINGS
from gputop.model import Unknown
from tests.conftest import ROOT


def codes_given_to(names, folder):
    """The strings that calls of these names have as their first argument."""
    found = set()
    for path in (ROOT / "gputop" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            is_such_a_call = isinstance(node, ast.Call) and ast.unparse(node.func) in names
            if is_such_a_call and isinstance(node.args[0], ast.Constant):
                found.add(node.args[0].value)
    return found


def test_every_field_of_the_model_has_a_row_and_every_row_a_field():
    rows = fields.READINGS.keys() | fields._DESCRIPTIONS.keys()
    as_the_gpus = {
        field for field in fields.FIELDS if field.startswith(("mig.memory.", "mig.activity.", "mig.verdict."))
    }
    assert set(fields.FIELDS) - as_the_gpus == rows


def test_every_warning_that_the_code_gives_has_a_row_and_every_row_a_rule():
    from gputop.analysis.warnings.rules import _RULES

    assert codes_given_to({"GpuWarning", "_LoadFault"}, "") | set(_RULES) | set(SLOWDOWNS) == WARNINGS.keys()
    assert set(SLOWDOWNS) < CLOCK_LIMITS.keys()


def test_every_verdict_that_the_rules_give_has_a_row_and_every_row_a_rule():
    assert codes_given_to({"Conclusion", "seen.conclude", "seen.estimate"}, "analysis") == VERDICTS.keys()


def test_every_reason_has_a_row():
    assert {reason.value for reason in Unknown} == REASONS.keys()


def test_rows_refer_to_readings_that_exist():
    paths = {reading.share_of for reading in GPU_READINGS.values()} | {code.needs for code in WARNINGS.values()}
    paths |= {path for verdict in VERDICTS.values() for path in (*verdict.rests_on, verdict.estimated_from)}
    assert paths - {None} <= {*GPU_READINGS, "processes"}


def test_no_two_readings_share_a_metric_or_a_label():
    metrics = [reading.metric for reading in GPU_READINGS.values() if reading.metric]
    labels = [reading.label for reading in GPU_READINGS.values()]
    assert (len(set(metrics)), len(set(labels))) == (len(metrics), len(labels))
