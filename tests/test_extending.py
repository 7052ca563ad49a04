"""A warning that remembers, and a fact about a process, each take three edits. They are made here, in a copy."""

import json
import re
import shutil
import sys
from textwrap import dedent

import pytest

from gputop.analysis.warnings import stage
from gputop.analysis.warnings.detector import Detector
from gputop.catalog.readings import COUNT, PROCESS_READINGS, Reading
from gputop.events.tracker import EventTracker
from gputop.model import GpuWarning, Job
from tests.conftest import ROOT
from tests.outputs.test_metrics import exported, values
from tests.support.scenes import gpu, process, snapshot
from tests.support.streams import lines

RUN = "runpy.run_module('gputop', run_name='__main__')"

NEW_WARNING = [
    (
        "analysis/warnings/rules.py",
        "class XidDetector",
        dedent("""\
        class FanDetector(Detector):
            def __init__(self) -> None:
                self._still_ticks: dict[int, int] = {}

            def update(self, tick: HostTick) -> Warnings:
                for each in tick.answering:
                    gpu = each.gpu
                    self._still_ticks[gpu.index] = self._still_ticks.get(gpu.index, 0) + 1 if gpu.fan_pct == 0 else 0
                    if self._still_ticks[gpu.index] >= 3:
                        yield gpu, GpuWarning("fan_stopped", "Its fan stands still.")
        """),
    ),
    (
        "analysis/warnings/stage.py",
        "class WarningStage",
        "from gputop.analysis.warnings.rules import FanDetector\nDETECTORS.append(FanDetector)",
    ),
    ("catalog/codes.py", '    "job_outlier": ', '"fan_stopped": WarningCode("fan", "The fan stands still."),'),
]

NEW_FACT = [
    ("model.py", "\n    @property\n    def job_key", "    answer: Count | None = None"),
    (
        "sampler/facts.py",
        "# --- Asking them",
        dedent("""\
        @fact_source
        class Answer(FactSource):
            field = "answer"
            every_s = 1.0

            def read(self, process: Process, gpu_pids: Collection[int]) -> int:
                return 42
        """),
    ),
    ("catalog/readings.py", '    Reading("run_time_s"', 'Reading("answer", "Answer", COUNT, "Made up."),'),
]


def edited(tmp_path, edits):
    """The command of a copy of gputop, with each edit's text before its anchor."""
    package = shutil.copytree(ROOT / "gputop", tmp_path / "copy" / "gputop")
    for path, anchor, text in edits:
        before, after = (package / path).read_text("utf-8").split(anchor)
        (package / path).write_text(f"{before}{text}\n{anchor}{after}", "utf-8")
    return [sys.executable, "-c", f"import runpy, sys; sys.path.insert(0, {str(package.parent)!r}); {RUN}"]


def output(rig, gputop, *words):
    result = rig.run([*gputop, *words])
    assert result.stdout, result.stderr
    return result.stdout.decode()


def test_a_new_warning_is_given_live_and_once_for_any_recording(machine, tmp_path):
    rig, gputop = machine("0 fan 0"), edited(tmp_path, NEW_WARNING)
    live = output(rig, gputop, "--json", "--count", "3", "--interval", "0.1")
    warned = [[each["code"] for each in json.loads(line)["gpus"][0]["warnings"]] for line in live.splitlines()]
    assert warned == [[], [], ["fan_stopped"]]
    (tmp_path / "newer").write_text(live)
    (tmp_path / "older").write_bytes(lines(snapshot(gpu(fan_pct=0), at=second) for second in range(5)))
    for recording in ("newer", "older"):
        events = json.loads(output(rig, gputop, "report", tmp_path / recording, "--json"))["events"]
        assert [event["code"] for event in events] == ["fan_stopped"]


def test_a_new_warning_is_given_for_a_host_with_an_older_gputop_and_is_never_doubled(monkeypatch):
    class MadeUp(Detector):
        def update(self, tick):
            return [(each, GpuWarning("made_up", "Found here.")) for each in tick.gpus]

    monkeypatch.setattr(stage, "DETECTORS", [*stage.DETECTORS, MadeUp])
    remote = snapshot(gpu(0), gpu(1, warnings=(GpuWarning("made_up", "Found there."),)), host="far")
    shown = EventTracker().follow(remote).snapshot
    assert [[warning.text for warning in each.warnings] for each in shown.gpus] == [["Found here."], ["Found there."]]


def test_a_new_fact_is_in_the_json_and_can_be_queried(machine, tmp_path):
    rig, gputop = machine(procs=1), edited(tmp_path, NEW_FACT)
    ticks = ("--count", "5", "--interval", "0.1")
    last = json.loads(output(rig, gputop, "--json", *ticks).splitlines()[-1])
    assert last["gpus"][0]["processes"][0]["answer"] == 42
    assert output(rig, gputop, "--query", "processes.answer", *ticks).splitlines()[-1] == "42"


@pytest.fixture
def with_a_new_row(monkeypatch):
    """A snapshot with a process that has the row's value, and one that lacks its whole group."""
    monkeypatch.setitem(PROCESS_READINGS, "job.step", Reading("job.step", "Made up", COUNT, "Made up.", metric="step"))
    return snapshot(gpu(processes=(process(5, job=Job("slurm:1.42", "slurm", "job", step=42)), process(6))))


def test_a_new_row_is_in_prometheus(with_a_new_row):
    text = exported(with_a_new_row)
    assert values(text, "gputop_process_step") == values(text, "gputop_process_step", gpu="0", pid="5") == [42]


def test_a_new_row_is_on_the_page_of_a_process_that_has_a_value(with_a_new_row, open_screen):
    screen = open_screen(with_a_new_row)
    assert re.search("Made up +42", screen.press("down", "enter"))
    other = screen.press("escape", "down", "enter")
    assert ("Process 6" in other, "Made up" in other) == (True, False)
