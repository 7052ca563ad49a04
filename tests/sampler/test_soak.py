"""Memory over a day. SOAK_INTERVAL=1 runs all 86,400 ticks of the default interval, which takes over an hour."""

import json
import os

import pytest

from tests.support.faults import helper


@pytest.mark.slow
def test_memory_is_flat_over_a_day_of_processes_coming_and_going(machine):
    (line,) = helper(machine(), "sampler.soak", os.environ.get("SOAK_INTERVAL", "120"), timeout=3 * 3600)
    day = json.loads(line)
    print(day)
    assert day["named"] > 3.6 * day["ticks"]
    assert day["lost"] > 0
    assert len(day["resident"]) == 24
    assert max(day["resident"]) - day["resident"][1] < 5 * 2**20
