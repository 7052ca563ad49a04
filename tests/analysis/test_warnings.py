"""Warnings beside the verdict, idle times, and CUDA_VISIBLE_DEVICES."""

import pytest
from msgspec.structs import replace

from gputop.analysis.timeline import seconds_between
from gputop.analysis.visibility import cuda_view
from gputop.analysis.warnings.detector import Detector
from gputop.analysis.warnings.stage import DETECTORS, WarningStage
from gputop.backends.device import blank
from gputop.model import Event, GpuWarning, Host, Job, Memory, NvLink, Pcie, Unknown, format_time
from gputop.units import GIB
from tests.support import streams
from tests.support.scenes import EPOCH, follow, gpu, process, snapshot

SPINNING = {"util": 100.0, "sm": 12.0, "tensor": 0.0, "dram": 0.0, "watts": 125.0}
STILL = SPINNING | {"util": 0.0, "sm": 0.0}


def warned(result):
    return {warning.code: warning.text for warning in result.warnings}


@pytest.mark.parametrize("sm", [12.0, None])
def test_a_spinning_gpu_is_suspected_after_a_minute(sm):
    results = follow(gpu(**SPINNING | {"sm": sm, "watts": 125 + second / 20}) for second in range(130))
    assert not warned(results[57])
    assert warned(results[62])["possibly_hung"].startswith("Possibly hung: busy for 6")
    assert "2 min" in warned(results[-1])["possibly_hung"]


@pytest.mark.parametrize(
    "sign_of_life",
    [{"tensor": 5.0}, {"dram": 5.0}, {"util": 60.0}, {"watts": 200.0}, {"pcie": Pcie(GIB, 0, 5, 16)},
     {"nvlink": NvLink(18, 18, GIB, GIB)}],
)  # fmt: skip
def test_a_sign_of_life_every_half_minute_is_no_hang(sign_of_life):
    results = follow(([gpu(**SPINNING)] * 30 + [gpu(**SPINNING | sign_of_life)]) * 5)
    assert not any(map(warned, results))


@pytest.mark.parametrize(
    ("counters", "is_suspected"),
    [({"integer_pct": 85.0}, False), ({"fp32_pct": 40.0}, False), ({"issue_pct": 70.0}, False),
     ({"integer_pct": 12.0, "issue_pct": 20.0}, True)],
)  # fmt: skip
def test_a_password_search_is_no_hang_but_a_collective_that_spins_is(counters, is_suspected):
    card = gpu(**SPINNING)
    card = replace(card, activity=replace(card.activity, **counters))
    assert ("possibly_hung" in warned(follow([card] * 70)[-1])) is is_suspected


def test_without_counters_a_password_search_is_known_by_its_power():
    assert not warned(follow([gpu(**SPINNING | {"sm": None, "watts": 440.0})] * 70)[-1])


def test_a_link_has_time_to_speed_up_when_a_load_starts():
    resting, slow = (gpu(**load, pcie=Pcie(0, 0, 1, 16, 5, 16)) for load in (STILL, {}))
    fast = gpu(pcie=Pcie(0, 0, 5, 16, 5, 16))
    assert not any(map(warned, follow(([resting] * 10 + [slow] * 6 + [fast] * 10) * 3)))
    assert list(warned(follow([resting] * 10 + [slow] * 9)[-1])) == ["pcie_degraded"]
    assert list(warned(follow([resting] * 10 + ([slow] * 4 + [resting] * 2) * 3)[-1])) == ["pcie_degraded"]


def test_healthy_training_at_the_power_cap_has_no_warning():
    assert not any(map(warned, follow([gpu(limited_by=("power_cap",))] * 90)))


def test_a_slowdown_is_a_warning_and_an_event_and_then_passes():
    results = follow([gpu(limited_by=("thermal", "hardware_slowdown"), mhz=900)] + [gpu()] * 8)
    assert list(warned(results[0])) == list(warned(results[3])) == ["thermal"]
    assert "900 MHz" in warned(results[0])["thermal"]
    assert results[0].verdict.code == "busy"
    assert not warned(results[-1])
    assert [event.code for event in results[-1].events] == ["throttle", "throttle"]


def ranks(*differences, job="launcher:7"):
    def rank(index):
        return (process(index + 10, rank=index, job=Job(job or f"launcher:{index}", "launcher", "torchrun")),)

    return follow([[gpu(index, **each, processes=rank(index)) for index, each in enumerate(differences)]] * 5)[-1]


@pytest.mark.parametrize(
    ("difference", "words"),
    [({"util": 60.0}, "utilization 60% against 99%"), ({"mhz": 1100}, "clock 1100 MHz against 1980"),
     ({"limited_by": ("thermal",)}, "thermal throttling"), ({"sm": 30.0}, "SMs 30% against 90%")],
)  # fmt: skip
def test_the_gpu_that_stands_out_from_its_job_is_named(difference, words):
    found = [warned(each).get("job_outlier") for each in ranks({}, {}, difference, {})]
    assert words in found.pop(2)
    assert found == [None] * 3


def test_gpus_of_different_jobs_or_all_alike_are_not_compared():
    assert not any(map(warned, ranks({}, {"util": 30.0}, {}, job=None)))
    assert not any("job_outlier" in warned(each) for each in ranks(*[{"limited_by": ("thermal",), "mhz": 900}] * 4))


def test_idle_time_is_a_lower_bound_only_where_its_start_was_not_seen():
    old, young = process(1, util_pct=0.0), process(2, util_pct=0.0)
    results = follow([gpu(**STILL, processes=(old,))] * 5 + [gpu(**STILL, processes=(old, young))] * 4)
    assert [(each.idle_s, each.idle_is_lower_bound) for each in results[-1].processes] == [(8, True), (3, False)]


def test_a_process_is_idle_beside_a_busy_one_but_not_where_nobody_is_credited():
    def idle_s(other_pct):
        return (
            follow([gpu(processes=(process(1, util_pct=0.0), process(2, util_pct=other_pct)))] * 6)[-1]
            .processes[0]
            .idle_s
        )

    assert (idle_s(95.0), idle_s(0.0)) == (5, 0)


NO, UNSURE = (False, None), (None, None)


@pytest.mark.parametrize(
    ("setting", "names", "order", "expected"),
    [
        ("2,0", "AAA", None, [(True, 1), NO, (True, 0)]),
        ("2,0", "AAB", "PCI_BUS_ID", [(True, 1), NO, (True, 0)]),
        ("2,0", "AAB", None, [UNSURE] * 3),
        ("0,1,2", "AAB", None, [(True, None)] * 3),
        ("GPU-00000001", "AAB", None, [NO, (True, 0), NO]),
        ("1,7,0", "AAA", None, [NO, (True, 0), NO]),
        ("", "AAA", None, [NO] * 3),
        ("-1", "AAB", None, [NO] * 3),
    ],
)
def test_cuda_visible_devices(setting, names, order, expected):
    gpus = [gpu(index, name=name) for index, name in enumerate(names)]
    assert list(cuda_view(gpus, {"CUDA_VISIBLE_DEVICES": setting, "CUDA_DEVICE_ORDER": order}).values()) == expected
    assert cuda_view(gpus, {}) == {}


def test_arithmetic_at_full_power_is_no_hang_and_one_blip_hides_none():
    assert not any(map(warned, follow([gpu(**SPINNING | {"watts": 690.0})] * 90)))
    blip = gpu(**SPINNING, pcie=Pcie(150 * 2**20, 0, 5, 16))
    assert "possibly_hung" in warned(follow(([gpu(**SPINNING)] * 40 + [blip]) * 2)[-1])


def test_a_slowdown_keeps_the_clock_that_it_was_seen_at():
    assert "900 MHz" in warned(follow([gpu(limited_by=("thermal",), mhz=900), gpu()])[-1])["thermal"]


def test_an_outlier_on_the_line_does_not_flicker():
    def tick(util):
        job = Job("launcher:7", "launcher", "torchrun")
        return [
            gpu(index, util=each, processes=(process(index, job=job),)) for index, each in enumerate((97.0, 97.0, util))
        ]

    results = follow(tick(70.0 if second < 15 or second % 30 < 15 else 82.0) for second in range(120))
    assert all("job_outlier" in warned(gpus[2]) for gpus in results)


def test_a_stray_context_makes_no_peers():
    stray = [gpu(0, processes=(process(1, 40 * GIB),)), gpu(1, **STILL, processes=(process(1, GIB // 2),))]
    assert not any(map(warned, follow([stray])[0]))


def test_an_xid_stands_for_ten_minutes_whatever_the_wall_clock_does():
    faulty, stage = gpu(events=(Event(format_time(EPOCH), "xid", "Xid 31", 31),)), WarningStage()
    ticks = [
        streams.snapshot(second, Host("node", monotonic_s=monotonic_s), [faulty])
        for monotonic_s, second in [(0, 0), (599, 7200), (601, -7200)]
    ]
    assert ["xid" in warned(stage.apply(tick).gpus[0]) for tick in ticks] == [True, True, False]


@pytest.mark.parametrize(("os", "expected"), [("windows", ["memory_spill"]), ("linux", [])])
def test_only_on_windows_has_a_full_card_spilled(os, expected):
    full = gpu(memory=Memory(23 * GIB, 0, GIB, 24 * GIB, shared_bytes=5 * GIB))
    assert list(warned(WarningStage().apply(streams.snapshot(0, Host("node", os), [full])).gpus[0])) == expected


def test_an_xid_that_a_new_sampler_knows_nothing_of_stands_for_the_rest_of_its_ten_minutes():
    results = follow([gpu(events=(Event(format_time(EPOCH), "xid", "Xid 79", 79),)), *[gpu()] * 11], seconds=60)
    assert [warned(each).get("xid") for each in results] == ["Xid 79"] * 10 + [None] * 2


def test_a_reading_that_comes_again_is_no_new_evidence():
    blip = gpu(**SPINNING, pcie=Pcie(150 * 2**20, 0, 5, 16))
    results = follow([gpu(**SPINNING)] * 70 + [blip, replace(blip, age_s=1.0), replace(blip, age_s=2.0)])
    assert "possibly_hung" in warned(results[-1])
    assert warned(results[-1]) == warned(results[-3])


def test_what_a_gpu_did_before_a_gap_is_no_evidence_of_a_hang_or_of_heat():
    stage = WarningStage()
    ticks = [snapshot(gpu(**SPINNING, limited_by=("thermal",)), at=second) for second in range(70)]
    *_, before, after = [stage.apply(tick).gpus[0] for tick in [*ticks, snapshot(gpu(**SPINNING), at=600)]]
    assert (list(warned(before)), warned(after)) == (["thermal", "possibly_hung"], {})


@pytest.mark.parametrize(("second", "monotonic_s", "step_s"), [(1, 5.1, 1), (60, 5.0, 60), (3600, 6.0, 1)])
def test_a_time_that_was_edited_counts_but_a_step_of_the_clock_does_not(second, monotonic_s, step_s):
    earlier = streams.snapshot(0, Host("node", monotonic_s=5.0))
    assert seconds_between(earlier, streams.snapshot(second, Host("node", monotonic_s=monotonic_s))) == step_s


def test_a_reader_that_is_always_late_is_warned_of_a_hang_and_not_of_a_link_that_is_waking():
    def read_late(gpus):
        stage = WarningStage()
        return [warned(stage.apply(snapshot(card, at=10 * number)).gpus[0]) for number, card in enumerate(gpus)]

    assert "possibly_hung" in read_late([gpu(**SPINNING)] * 8)[-1]
    resting, slow = (gpu(**load, pcie=Pcie(0, 0, 1, 16, 5, 16)) for load in (STILL, {}))
    assert not any(read_late([resting, resting, slow, gpu()]))


def test_heat_that_ended_in_an_outage_is_not_shown_after_it_and_heat_that_goes_on_is_one_event():
    hot, silent = gpu(limited_by=("thermal",)), blank(gpu(), "unresponsive", Unknown.TIMEOUT, 1)
    assert not warned(follow([hot, *[silent] * 20, gpu()])[-1])
    still_hot = follow([hot, *[silent] * 20, hot])[-1]
    assert (list(warned(still_hot)), len(still_hot.events)) == (["thermal"], 1)


@pytest.mark.parametrize("away", [gpu(2, **STILL, processes=()), blank(gpu(2), "unresponsive", Unknown.TIMEOUT, 1)])
@pytest.mark.parametrize(("share", "outliers"), [(1.0, set()), (0.5, {2})])
def test_a_gpu_that_joins_its_job_late_is_compared_once_it_has_been_watched_as_long(away, share, outliers):
    def tick(second):
        util = 0.0 if second % 5 == 0 else 95.0  # all ranks stop together
        job = Job("launcher:7", "launcher", "torchrun")
        cards = [
            gpu(index, util=own, sm=own, processes=(process(index, job=job),))
            for index, own in enumerate((util, util, util * share))
        ]
        return cards if second >= 20 else [*cards[:2], away]

    results = follow(map(tick, range(31)))
    assert {each.index for gpus in results for each in gpus if "job_outlier" in warned(each)} == outliers


def test_a_detector_sees_the_warnings_of_those_before_it_on_the_gpus_that_answer(monkeypatch):
    class Last(Detector):
        def update(self, tick):
            return [(each.gpu, GpuWarning("seen", " ".join(warned(each.gpu)))) for each in tick.answering]

    monkeypatch.setattr("gputop.analysis.warnings.stage.DETECTORS", [*DETECTORS, Last])
    assert warned(follow([gpu(recovery_action="reset")])[0])["seen"] == "reset_needed"
