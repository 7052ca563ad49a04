"""What gputop prints is what `expected/` holds, though JSON may gain keys.

After a change that is meant to show, run `UPDATE_GOLDEN=1 python -m pytest tests/golden`, and read the diff.
"""

import difflib
import gzip
import json
import os
from pathlib import Path

import pytest

pytest.importorskip("fcntl")
from tests.golden import outputs
from tests.golden.outputs import INPUTS, page, printed, printed_on, replay_screen, steady_snapshot, transcript

EXPECTED = Path(__file__).with_name("expected")
UPDATES = bool(os.environ.get("UPDATE_GOLDEN"))
DEMO = "gputop/demo.jsonl.gz"
NIGHT = "tests/data/h200-night.jsonl.gz"
OUT_OF_MEMORY = "tests/data/h200-out-of-memory.jsonl.gz"
OLD_RECORDINGS = (
    "tests/data/schema1.jsonl",
    "tests/released/0.1.0/recording.jsonl.gz",
    "tests/released/0.2.0/recording.jsonl.gz",
)
AT_REST = ("util 0", "mem_util 0", "sm_activity 0", "sm_occupancy 0", "tensor_activity 0", "power 70000")
AT_WORK = ("util 99", "mem_util 40", "sm_activity 90", "sm_occupancy 45", "tensor_activity 35", "power 650000")
GPUS = (
    AT_WORK,
    (*AT_REST, "mem_used 0"),
    (*AT_WORK, "temp 90", "reasons 0x20", "clock_sm 1200", "remap_pending 1", "xid 48"),
    ("name NVIDIA GeForce RTX 3090", "gpm_supported 0", "nvlinks 0", "ecc NOT_SUPPORTED", "power NO_PERMISSION"),
    ("fail * GPU_IS_LOST",),
)


@pytest.fixture
def mixed_machine(machine):
    """Its GPUs are working, free, sick, without counters, and lost."""
    rig = machine(*(f"{index} {line}" for index, lines in enumerate(GPUS) for line in lines), gpus=len(GPUS))
    rig.spawn(["python", "train.py", "--api-key", "secret"], gpu=0, mem="19G", sm=99)
    rig.spawn(["./render", "scene.blend"], gpu=3, mem="2G", sm=50)
    return rig


@pytest.fixture
def surroundings():
    with outputs.fixed_surroundings():
        yield


def check(name, actual):
    path = EXPECTED / name
    if path.suffix == ".json":
        document = json.loads(actual)
        if not UPDATES:
            document = with_only_the_keys_of(json.loads(path.read_bytes()), document)
        actual = json.dumps(document, indent=1) + "\n"
    if UPDATES:
        path.write_text(actual, encoding="utf-8")
    expected = path.read_text(encoding="utf-8")
    if actual != expected:
        diff = difflib.unified_diff(expected.split("\n"), actual.split("\n"), name, "now", lineterm="")
        pytest.fail("\n".join(diff), pytrace=False)


def with_only_the_keys_of(expected, actual):
    if isinstance(expected, dict) and isinstance(actual, dict):
        return {key: with_only_the_keys_of(expected[key], actual[key]) for key in expected if key in actual}
    if isinstance(expected, list) and isinstance(actual, list):
        return [*map(with_only_the_keys_of, expected, actual), *actual[len(expected) :]]
    return actual


def test_a_simulated_machine_as_json(mixed_machine):
    check("machine.json", steady_snapshot(mixed_machine))


def test_the_doctor_and_pick_on_a_simulated_machine(mixed_machine):
    doctor = printed_on(mixed_machine, "doctor")
    picks = [f"$ gputop {words}\n{printed_on(mixed_machine, words)}" for words in ("pick 2", "pick --indexes")]
    check("doctor-and-pick.txt", "\n".join([doctor[doctor.index("GPU 0") :], *picks]))


@pytest.mark.usefixtures("surroundings")
class TestSavedInput:
    @pytest.fixture
    def saved_machine(self, tmp_path):
        os.chdir(tmp_path)
        Path("machine.json").write_text(json.dumps(json.loads((EXPECTED / "machine.json").read_bytes())) + "\n")
        return "machine.json"

    def test_one_shots(self, saved_machine):
        forms = ("", " --ascii --gpu 0,2", " --line", " --csv", " --query index,name,util_pct,verdict.code", " --check")
        commands = [f"--replay {saved_machine} --once{form}" for form in forms]
        check("once.txt", transcript(*commands) + "\n" + transcript(commands[0], columns=60))

    def test_metrics(self, tmp_path):
        with gzip.open(NIGHT) as recording:
            (tmp_path / "moment").write_bytes(recording.readlines()[230])
        check("metrics.txt", outputs.metrics(tmp_path / "moment"))

    def test_old_recordings(self):
        commands = ("--replay {} --once", "--replay {} --stream --line", "report {}")
        check("old-recordings.txt", transcript(*(each.format(path) for path in OLD_RECORDINGS for each in commands)))

    def test_reports(self):
        commands = (DEMO, NIGHT, OUT_OF_MEMORY, f"{NIGHT} --pid 818 --redact --ascii", f"{NIGHT} {DEMO}")
        narrow = transcript(f"report {NIGHT}", columns=70)
        check("report.txt", transcript(*(f"report {words}" for words in commands)) + "\n" + narrow)

    def test_a_report_as_json(self):
        check("report.json", printed(f"report {NIGHT} --json"))

    def test_the_text_of_run(self):
        check("run.txt", outputs.run_text(INPUTS / "run.json"))

    def test_the_text_of_why(self):
        check("why.txt", outputs.why_text(INPUTS / "why.json"))

    def test_the_text_of_findings(self):
        path = INPUTS / "findings.json"
        check("findings.txt", outputs.why_text(path) + "\n" + outputs.why_text(path, columns=70, ascii_only=True))

    def test_the_screen_and_its_pages(self, open_screen):
        with replay_screen(open_screen, NIGHT, 230) as screen:
            sizes = [page(screen, size) for size in ((30, 4), (44, 20), (80, 24), (120, 35))]
            keys = (["enter"], ["escape", "v"], ["escape", "u"], ["escape", "tab", "enter"], ["escape", "?"])
            pages = [page(screen, (100, 35), *each) for each in keys]
        check("screen.txt", "".join(sizes + pages))

    def test_the_screen_with_several_gpus(self, saved_machine, open_screen):
        with replay_screen(open_screen, saved_machine, 0) as screen:
            check("screen-of-several.txt", "".join(page(screen, size) for size in ((50, 10), (80, 24), (160, 45))))
