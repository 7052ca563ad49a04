"""Causes, lines and advice for PyTorch jobs on a real GPU 0 that nobody else uses, with at least 16 cores."""

import importlib.util
import json
import subprocess
import time
from functools import cache
from typing import NamedTuple

import pytest

from tests.conftest import GPUTOP
from tests.gpu_jobs.waiting import waiting_jobs

pytestmark = pytest.mark.gpu
# The causes that are right for each job, and the comment on the line that `why` should name.
EXPECTED = {
    "no_workers": ({"main_thread"}, "decoding"),
    "one_worker": ({"loader_workers"}, "decoding"),
    "few_cores": ({"cpu_limit"}, None),
    "slow_reads": ({"input_wait"}, "slow storage"),
    "tiny": ({"launch_bound"}, None),
    "decoding": ({"launch_bound"}, None),
    "logged_gradients": ({"main_thread"}, "logging"),
    "checkpoints": ({"pauses"}, "saving"),
    "fp32": ({"tensor_unused"}, None),
    "many_workers": ({None, "loader_workers"}, None),
    "bf16": ({None}, None),
    "growing": ({None}, None),
    "hugging_face": ({"loader_workers"}, "decoding"),
    "lightning": ({"main_thread"}, "decoding"),
}


class Observation(NamedTuple):
    answer: dict
    steps_per_s: float


@pytest.fixture(scope="module")
def observe():
    """Runs a job, once, and asks `gputop why` about it."""
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "lightning"))):
        pytest.skip("needs PyTorch, Transformers and Lightning")

    @cache
    def observation_of(name):
        with jobs[name].running() as job:
            time.sleep(2)
            began_at, steps_before = time.monotonic(), job.steps
            seconds = "20" if name == "checkpoints" else "10"  # a rhythm shows only after several cycles
            why = [*GPUTOP, "why", str(job.pid), "--seconds", seconds, "--json"]
            [answer] = json.loads(subprocess.check_output(why))["jobs"]
            steps_per_s = (job.steps - steps_before) / (time.monotonic() - began_at)
        print(f"\n{name}, {steps_per_s:.2f} steps a second: {json.dumps(answer)}")
        return Observation(answer, steps_per_s)

    with waiting_jobs(*EXPECTED, "stuck_rank", "tiny_as_a_graph") as jobs:
        yield observation_of


@pytest.mark.parametrize("name", EXPECTED)
def test_the_cause_and_the_line(observe, name):
    causes, planted = EXPECTED[name]
    answer = observe(name).answer
    assert answer["verdict"]["cause"] in causes
    if planted:
        assert f"planted: {planted}" in (answer["worker_lines"] or answer["lines"])[0]["source"]


def test_the_stuck_rank_of_four(observe):
    others, stuck = observe("stuck_rank").answer["ranks"]
    assert (others["ranks"], stuck["ranks"], stuck["function"]) == ([0, 1, 3], [2], "next_batch")


def test_a_graph_of_tiny_kernels_is_not_stuck(observe):
    assert observe("tiny_as_a_graph").answer["ranks"] == []


@pytest.mark.parametrize(
    ("slow", "advised"), [("one_worker", "many_workers"), ("fp32", "bf16"), ("tiny", "tiny_as_a_graph")]
)
def test_following_the_advice_gives_more_steps(observe, slow, advised):
    assert observe(advised).steps_per_s > 1.5 * observe(slow).steps_per_s
