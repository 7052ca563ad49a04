"""Samples the simulated driver with a source of counters that isn't GPM. Prints the snapshots, then what it was told.

It runs in a process of its own, where the simulated driver is the one that loads.
"""

import json
import os
import time
from pathlib import Path

from gputop.analysis.usage import Peaks
from gputop.backends.nvml.counters import choice
from gputop.backends.nvml.counters.source import CounterSource
from gputop.codec import encode
from gputop.sampler.config import SamplerConfig
from gputop.sampler.sampler import Sampler
from tests.support.faults import set_scenario

SM_PCT_BY_UUID = {"GPU-whole": 12.5, "GPU-parent": 0.0, "MIG-slice": 75.0}
calls_by_uuid = {}


class StandIn(CounterSource):
    """Knows its targets by UUID, and has one reading."""

    def __init__(self, target, caller, wanted):
        self._uuid = target.uuid
        self._calls = calls_by_uuid.setdefault(target.uuid, [])

    def start(self, gpu_handle):
        self._calls.append("start")

    def read(self, gpu_handle, readings, has_nvlink):
        self._calls.append("read")
        readings.set("activity.sm_pct", SM_PCT_BY_UUID[self._uuid])

    def close(self):
        self._calls.append("close")


def main():
    choice.choose_source = StandIn
    sampler = Sampler(SamplerConfig(interval_s=60, timeout_s=60))
    print(encode(Peaks().apply(sampler.sample())).decode())
    scenario = Path(os.environ["FAKE_NVML_SCENARIO"]).read_text()
    set_scenario(scenario.replace("1.0 uuid MIG-slice", "1 mig 1"))
    time.sleep(0.1)  # the analysis takes a reading that comes any sooner for the same one
    print(encode(Peaks().apply(sampler.sample())).decode())
    print(json.dumps(calls_by_uuid))


if __name__ == "__main__":
    main()
