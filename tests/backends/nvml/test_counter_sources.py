"""A GPU and its MIG slices know their source of counters only by its interface."""

import json

from tests.support.faults import helper, once, sound


def gpm_calls(rig):
    return [function for function in rig.counts() if "Gpm" in function]


def test_another_source_takes_the_place_of_gpm(machine):
    rig = machine("0 uuid GPU-whole", "1 uuid GPU-parent", "1.0 uuid MIG-slice", gpus=2, count_calls=True)
    with_slice, without_slice, calls = helper(rig, "backends.nvml.stand_in_counters")

    whole, parent = sound(with_slice)["gpus"]
    assert (whole["activity"]["sm_pct"], whole["missing"]["activity.dram_pct"]) == (12.5, "unsupported")
    assert (parent["activity"]["sm_pct"], parent["mig"][0]["activity"]["sm_pct"]) == (None, 75)
    # The source has no figures for the links, so they are NVML's.
    assert (whole["pcie"]["rx_bytes_per_s"], whole["nvlink"]["rx_bytes_per_s"]) == (400_000 * 1024, 0)

    assert sound(without_slice)["gpus"][1]["mig"] == []
    assert json.loads(calls) == {
        "GPU-whole": ["start", "read", "read"],
        "GPU-parent": ["start", "read"],
        "MIG-slice": ["start", "read", "close"],
    }
    assert gpm_calls(rig) == []


def test_with_counters_off_no_gpu_or_slice_calls_gpm(machine):
    rig = machine("1.0 sm_activity 11", gpus=2, count_calls=True)
    whole, parent = once(rig, "--no-counters")["gpus"]
    assert (whole["missing"]["activity"], parent["mig"][0]["missing"]["activity"]) == ("unsupported", "unsupported")
    assert gpm_calls(rig) == []
