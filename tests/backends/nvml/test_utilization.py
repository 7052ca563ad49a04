import pytest

from gputop.backends.nvml.calls import Caller, DriverSample
from gputop.backends.nvml.utilization import Utilization

REST = [0] * 15  # three seconds


@pytest.mark.parametrize(
    ("percents", "rested_s"),
    [
        ([99] * 5 + REST, 3.0),
        ([100, *REST, 60, *REST], 3.0),
        ([*REST, 30, 30, *REST], None),
    ],
    ids=["a second of work", "two short bursts", "a context being made"],
)
def test_the_drivers_samples_tell_a_pause_from_a_gpu_that_never_worked(percents, rested_s, monkeypatch):
    samples = [DriverSample(number * 200_000, percent) for number, percent in enumerate(percents, 1)]
    monkeypatch.setattr("gputop.backends.nvml.utilization.fetch_samples", lambda *_, **__: samples)
    utilization = Utilization(Caller("GPU 0"))
    utilization.collect(handle=None)
    assert utilization.rested_s == rested_s
