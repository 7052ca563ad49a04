"""Fails each NVML function that gputop calls with each error code, and prints each case with its snapshot.

It runs in a process of its own, where the simulated driver is the one that loads.
"""

import os
import re
from pathlib import Path

from msgspec.structs import replace

from gputop.analysis.annotator import Annotator
from gputop.analysis.no_readings import errors_of
from gputop.analysis.usage import Peaks
from gputop.analysis.warnings.stage import WarningStage
from gputop.backends.nvml import device
from gputop.backends.nvml.counters import gpm
from gputop.codec import encode
from gputop.errors import GputopError
from gputop.model import SCHEMA, Error, Host, Snapshot, format_time
from tests.rig import SOURCE
from tests.support.faults import set_scenario

CODES = re.findall(r'X\((\w+), [1-9]\d*, "', SOURCE.read_text())
# This one comes first, so that older calls are swept as an old driver would need them.
CODES.remove("NOT_SUPPORTED")
CODES.insert(0, "NOT_SUPPORTED")


def _read(gpu):
    gpu.prepare()
    reading = gpu.read()
    joules = gpu.read_energy() if reading.status == "ok" else None
    if joules is None:
        return reading
    del reading.missing["power.energy_j"]
    return replace(reading, power=replace(reading.power, energy_j=joules))


def sample(scenario):
    """With new devices each time, since what never changes is asked only once."""
    set_scenario(scenario)
    try:
        devices = device.discover(device.WantedCounters(), lambda: None)
        gpus = tuple(Annotator().annotate([_read(gpu) for gpu in devices], 0))
        errors = tuple(errors_of(gpus))
    except GputopError as error:
        gpus = ()
        errors = (Error(error.code, str(error)),)
    snapshot = Snapshot(schema=SCHEMA, time=format_time(0), host=Host("sweep"), gpus=gpus, errors=errors)
    return encode(WarningStage().apply(Peaks().apply(snapshot))).decode()


def main():
    gpm.MIN_WINDOW_S = 0
    seen = set()
    waiting = []

    def note_calls(scenario):
        """A function first called under some failure, such as an older version, is swept under that failure."""
        new = set(Path(os.environ["FAKE_NVML_COUNTS"]).read_text().split()[::2]) - seen
        seen.update(new)
        waiting.extend((function, scenario) for function in sorted(new))

    healthy = Path(os.environ["FAKE_NVML_SCENARIO"]).read_text()
    print("none", "SUCCESS", sample(healthy))
    note_calls(healthy)
    for function, before in waiting:
        for code in CODES:
            scenario = f"{before}sys fail {function} {code}\n* fail {function} {code}\n"
            print(function, code, sample(scenario))
            note_calls(scenario)


if __name__ == "__main__":
    main()
