"""TFLOP/s and bytes a second. The expected peaks are those of NVIDIA's data sheets, at the clocks given."""

import pytest

from tests.support.faults import once, reason

CARDS = {
    # name, capability, CUDA cores, highest SM clock, bus width, memory clock: peak TFLOP/s, peak GB/s
    ("H100 80GB HBM3", 9, 0, 16896, 1830, 5120, 2619): (989, 3350),
    ("A30", 8, 0, 3584, 1440, 3072, 1215): (165, 933),
    ("GeForce RTX 4090", 8, 9, 16384, 2520, 384, 10501): (None, 1008),
    ("H20", 9, 0, 9984, 1980, 6144, 2619): (None, 4000),
}
KEYS = ("name", "cc_major", "cc_minor", "cores", "max_clock_sm", "bus_width", "max_clock_mem")


def test_the_peaks_are_those_of_the_data_sheets_or_unknown(machine):
    lines = [
        f"{index} {key} {value}" for index, card in enumerate(CARDS) for key, value in zip(KEYS, card, strict=True)
    ]
    for gpu, (tflops, gigabytes) in zip(once(machine(*lines, gpus=len(CARDS)))["gpus"], CARDS.values(), strict=True):
        activity = gpu["activity"]
        assert activity["tensor_peak_tflops"] == (tflops and pytest.approx(tflops, rel=0.01))
        assert activity["dram_peak_bytes_per_s"] == pytest.approx(gigabytes * 1e9, rel=0.01)
        assert reason(gpu, "activity.tensor_tflops") == (None if tflops else "unsupported")


def test_a_rate_follows_the_present_clock_and_is_unknown_without_it(machine):
    lines = ("* tensor_activity 50", "* clock_sm 990", "1 fail *GetClockInfo UNKNOWN", "2 cores 0", "3 gpm_supported 0")
    halved, no_clock, no_cores, no_counters = once(machine(*lines, gpus=4))["gpus"]
    assert halved["activity"]["tensor_tflops"] == pytest.approx(halved["activity"]["tensor_peak_tflops"] / 4, abs=0.1)
    assert (reason(no_clock, "activity.tensor_tflops"), no_clock["activity"]["tensor_peak_tflops"]) == ("error", 1070.5)
    assert reason(no_cores, "activity.tensor_tflops") == "invalid"
    assert (set(no_counters["activity"].values()), no_counters["missing"]["activity"]) == ({None}, "unsupported")


def test_fp64_on_the_tensor_cores_is_named_and_is_not_counted_as_bf16(machine):
    lines = ("* util 99", "* sm_activity 98", "* tensor_activity 96", "0 gpm 6 96", "1 gpm 6 24", "2 gpm 6 0")
    fp64, mixed, bf16, unread = once(machine(*lines, "3 gpm 6 NOT_SUPPORTED", gpus=4, procs=4))["gpus"]
    assert [gpu["activity"]["tensor_fp64_pct"] for gpu in (fp64, mixed, bf16, unread)] == [96, 24, 0, None]
    whole = bf16["activity"]["tensor_tflops"]
    rates = [gpu["activity"]["tensor_tflops"] for gpu in (fp64, mixed, unread)]
    assert rates == pytest.approx([0, whole * 0.75, whole], abs=0.1)
    assert fp64["verdict"]["text"] == "Its FP64 tensor pipes are 96% active, near their limit."
    assert mixed["verdict"]["text"] == "Its tensor pipes are 96% active, near their limit."
