"""Desktops, inference servers and odd cards on the simulated driver. Each GPU of one machine is one case."""

import ctypes
import shutil
import sys

import pynvml
import pytest

from gputop.backends.nvml.shares import _NEWER_SAMPLE, _OLDER_SAMPLE, _REQUEST_VERSION, _Request
from tests.support.faults import codes, leaves, once, reason

A, B = "{first_pid}", "{second_pid}"
NO_PID = 2**22 + 1  # past the highest that Linux gives out
STILL = ("util 0", "mem_util 0", "sm_activity 0", "tensor_activity 0", "sm_occupancy 0")
XORG = f"proc {A} mem=300M type=G"
SMALL_CARD = ("power_limit 150000", "power_max 150000")
CASES = {
    "desktop": ("util 40", "clock_sm 400", "reasons 0x1", "power 21000", "power_limit 170000", "gpm_supported 0",
                "mem_used 900M", XORG, f"proc {B} mem=500M type=G"),
    "mps server": (*STILL, "mem_used 27M", f"proc {A} mem=27M"),
    "unowned memory": (*STILL, "mem_used 450M"),
    "mps client": ("util 98", f"proc {A} mem=27M sm=98", f"proc {B} mem=9G type=M sm=0"),
    "mps client, old driver": ("util 98", f"proc {A} mem=27M sm=98", f"proc {B} mem=9G sm=0"),
    "transcoder": (*STILL, "enc_util 60", f"proc {A} enc=60", f"proc {B}"),
    "no shares": ("util 10", XORG, f"proc {B} sm=10", "fail *Process*Utilization* NOT_FOUND"),
    "newer shares": ("util 10", XORG, f"proc {B} sm=10", "fail *ProcessUtilization NOT_FOUND"),
    "only newer shares": (f"proc {A} sm=30 dec=45", "fail *ProcessUtilization NOT_SUPPORTED"),
    "stuck": ("util 100", "clock_sm 139", "power 90000", f"proc {A} sm=100"),
    "stuck, no counters": ("util 100", "clock_sm 139", "power 90000", "gpm_supported 0", "reasons 0x1", f"proc {A}"),
    "capped": ("util 100", "clock_sm 139", "reasons 0x4", f"proc {A} sm=100"),
    "cool": (*STILL, "mem_used 0", "temp 38", "temp_mem 40", "reasons 0x21"),
    "hot": (*STILL, "mem_used 0", "temp 91", "reasons 0x21"),
    "wild power": (*SMALL_CARD, "power 593000"),
    "peak": (*SMALL_CARD, "power 240000"),
    "wild power, no range": ("power_limit 80000", "power_max NOT_SUPPORTED", "power 752000"),
    "limit just lowered": ("power_limit 200000", "power 690000"),
    "no power sensor": ("util 100", "power 0"),
    "gb10": ("mem_total NOT_SUPPORTED", "util 96", "mem_util 0", f"proc {A} sm=96"),
    "busy for nobody": ("util 100", "mem_util 0", "mem_used 0", "power 70000", "gpm_supported 0"),
    "busy for nobody, counted": (*STILL, "util 100", "sm_activity 1", "mem_used 0", "power 70000"),
    "busy for nobody, gb10": ("mem_total NOT_SUPPORTED", "util 96", "power 10000", "sm_activity 12"),
    "at the power cap": ("reasons 0x4",),
    "new reasons": ("reasons 0x10404",),
    "margin": ("temp_slowdown 2",),
    "xids": ("xid 95", *["xid 45"] * 12),
    "storm of grave xids": ("xid 79", *["xid 119"] * 12, "xid 154"),
}  # fmt: skip


@pytest.fixture(scope="module")
def cards():
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the simulated driver needs Linux and a C compiler")
    from tests.rig import Rig

    with Rig(len(CASES), moving=False) as rig:
        rig.add("* sleep * 0")
        for index, lines in enumerate(CASES.values()):
            pids = {"first_pid": NO_PID + 2 * index, "second_pid": NO_PID + 2 * index + 1}
            rig.add(*(f"{index} {line}".format(**pids) for line in lines))
        return dict(zip(CASES, once(rig, "--driver-timeout", "20")["gpus"], strict=True))


def shares(gpu):
    return [process["util_pct"] for process in gpu["processes"]]


@pytest.mark.parametrize("case", ["desktop", "mps server", "unowned memory", "cool"])
def test_a_card_at_rest_is_idle(cards, case):
    assert (cards[case]["verdict"]["code"], cards[case]["warnings"]) == ("idle", [])


@pytest.mark.parametrize("case", ["mps client", "mps client, old driver"])
def test_an_mps_clients_share_is_unknown_and_it_is_not_idle(cards, case):
    client = cards[case]["processes"][1]
    assert (client["util_pct"], client["idle_s"], client["missing"]["util_pct"]) == (None, None, "unsupported")


def test_work_on_a_video_engine_is_work(cards):
    assert shares(cards["transcoder"]) == [60, 0]
    assert [process["idle_is_lower_bound"] for process in cards["transcoder"]["processes"]] == [False, True]


def test_shares_are_unknown_where_the_driver_credits_nobody_on_a_working_gpu(cards):
    assert (shares(cards["no shares"]), cards["no shares"]["verdict"]["code"]) == ([None, None], "waiting")


def test_the_newer_call_stands_in_for_the_older(cards):
    assert (shares(cards["newer shares"]), shares(cards["only newer shares"])) == ([10, 0], [45])


def test_the_records_of_shares_are_laid_out_as_in_nvidias_binding():
    assert pynvml.ProcessesUtilizationInfo_v1 == _REQUEST_VERSION
    older = pynvml.c_nvmlProcessUtilizationSample_t(7, 99, 1, 2, 3, 4)
    newer = pynvml.c_nvmlProcessUtilizationInfo_v1_t(99, 7, 1, 2, 3, 4, 5, 6)
    assert _OLDER_SAMPLE.unpack(bytes(older)) == (7, 1, 2, 3, 4)
    assert _NEWER_SAMPLE.unpack(bytes(newer)) == (7, 1, 2, 3, 4, 5, 6)
    assert ctypes.sizeof(_Request) == ctypes.sizeof(pynvml.c_nvmlProcessesUtilizationInfo_v1_t)


@pytest.mark.parametrize("case", ["stuck", "stuck, no counters"])
def test_a_stuck_clock_is_named_and_gets_no_advice_about_batches(cards, case):
    (warning,) = cards[case]["warnings"]
    assert (warning["code"], "139 of 1980 MHz" in warning["text"]) == ("clock_stuck", True)
    assert cards[case]["verdict"]["text"] == "Busy 100% of the time, but at only 139 of 1980 MHz."


def test_a_clock_with_a_reason_is_not_stuck(cards):
    assert (cards["capped"]["warnings"], "batch" in cards["capped"]["verdict"]["text"]) == ([], False)


def test_heat_slows_a_card_at_rest_only_if_it_is_hot(cards):
    assert (cards["cool"]["clocks"]["limited_by"], codes(cards["hot"]["warnings"])) == ([], ["thermal"])


@pytest.mark.parametrize(
    ("case", "path", "value", "why"),
    [
        ("wild power", "power.draw_w", None, "invalid"),
        ("wild power, no range", "power.draw_w", None, "invalid"),
        ("peak", "power.draw_w", 240, None),
        ("limit just lowered", "power.draw_w", 690, None),
        ("no power sensor", "power.draw_w", None, "unsupported"),
        ("gb10", "memory_controller_pct", None, "unsupported"),
        ("gb10", "activity.dram_pct", None, "unsupported"),
        ("cool", "memory_controller_pct", 0, None),
        ("margin", "temperature.slowdown_c", None, "invalid"),
        ("new reasons", "clocks.limited_by", ["power_cap", "reliability", "0x10000"], None),
    ],
)
def test_a_reading_is_held_against_the_others(cards, case, path, value, why):
    assert (leaves(cards[case])[path], reason(cards[case], path)) == (value, why)


def test_the_gravest_xid_stands_and_stays_in_the_log(cards):
    assert cards["xids"]["warnings"][0]["text"].startswith("Xid 95")
    assert [event["xid"] for event in cards["storm of grave xids"]["events"]] == [79, *[119] * 8, 154]


@pytest.mark.parametrize("case", ["busy for nobody", "busy for nobody, counted", "busy for nobody, gb10"])
def test_a_gpu_that_is_busy_for_nobody_gets_no_advice_about_a_job(cards, case):
    text = cards[case]["verdict"]["text"]
    assert ("no process" in text, "batch" in text) == (True, False)


def test_tensor_work_from_gpm_is_an_upper_bound_only_under_the_power_cap(cards):
    bounds = [cards[case]["activity"]["tensor_tflops_is_upper_bound"] for case in ("at the power cap", "margin")]
    assert bounds == [True, False]


def test_the_hosts_own_use_of_unified_memory_is_nobodys_job(machine):
    (gb10,) = once(machine("0 mem_total NOT_SUPPORTED", *(f"0 {line}" for line in STILL)))["gpus"]
    assert (gb10["memory"]["used_bytes"] > 0, gb10["verdict"]["code"], gb10["warnings"]) == (True, "idle", [])
