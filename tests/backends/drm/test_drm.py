"""AMD and Intel GPUs on Linux, read from small trees of files."""

import errno
import json
import os
import shutil
import sys
import threading
import time

import pytest

from gputop.backends import drm
from gputop.backends.drm import device as drm_device
from gputop.backends.drm import files
from tests.conftest import GPUTOP
from tests.support.faults import Stream

if sys.platform != "linux":
    pytest.skip("DRM is part of Linux", allow_module_level=True)
from tests.rig.drm import AMD, APU, GIB, MIB, Tree, write

SECOND = 10**9
OTHER = "0000:0a:00.0"


@pytest.fixture
def tree(tmp_path, monkeypatch):
    tree = Tree(tmp_path)
    for name, value in tree.env.items():
        monkeypatch.setenv(name, value)
    return tree


@pytest.fixture
def watch(tree, monkeypatch):
    """Starts watching the tree. The function that it returns lets time pass, and reads every GPU."""
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(time, "thread_time", lambda: 0.0)

    def start():
        devices = drm.discover(drm.cards(), 0)
        for device in devices:
            device.prepare()

        def tick(seconds=1.0):
            now[0] += seconds
            gpus = [device.read() for device in devices]
            return gpus if len(gpus) > 1 else gpus[0]

        tick.now = now
        return tick

    return start


@pytest.fixture
def opened(monkeypatch):
    return record_paths(monkeypatch, "open")


def record_paths(monkeypatch, function):
    """The list to which each path is added that this function of `os` is called with."""
    paths = []
    real = getattr(os, function)

    def recording(path, *rest, **more):
        paths.append(str(path))
        return real(path, *rest, **more)

    monkeypatch.setattr(os, function, recording)
    return paths


def refuse(monkeypatch, function, ending, number):
    real = getattr(os, function)

    def guarded(path, *rest, **more):
        if str(path).endswith(ending):
            raise OSError(number, os.strerror(number))
        return real(path, *rest, **more)

    monkeypatch.setattr(os, function, guarded)


def by_pid(gpu):
    return {process.pid: process for process in gpu.processes}


def test_an_amd_card(tree, watch, opened):
    tree.card("amdgpu").set({"device/pcie_bw": "1 1 256"})
    gpu = watch()()
    assert (gpu.uuid, gpu.vendor, gpu.pci_bus_id) == ("GPU-amd-0000:03:00.0", "amd", "0000:03:00.0")
    assert (gpu.util_pct, gpu.memory_controller_pct, gpu.fan_pct) == (87, 31, 40)
    assert (gpu.memory.used_bytes, gpu.memory.free_bytes, gpu.memory.shared_bytes) == (6 * GIB, 18 * GIB, 80 * MIB)
    assert (gpu.clocks.sm_mhz, gpu.clocks.sm_max_mhz, gpu.clocks.memory_mhz) == (2304, 2400, 1249)
    assert (gpu.power.draw_w, gpu.power.limit_w) == (281, 303)
    assert (gpu.temperature.gpu_c, gpu.temperature.memory_c, gpu.temperature.slowdown_c) == (61, 70, 100)
    assert (gpu.pcie.generation, gpu.pcie.width) == (3, 8)  # the slot's link, not the one inside the card
    assert gpu.missing["activity"] == "unsupported"
    assert not [path for path in opened if path.endswith("pcie_bw")]  # reading it takes a second


def test_other_amd_cards_have_other_files(tree, watch):
    card = tree.card("amdgpu")
    card.set({"hwmon/freq1_input": None, "device/pp_dpm_sclk": "S: 25Mhz *\n0: 500Mhz\n1: 2100Mhz"})
    card.set({"hwmon/power1_average": None, "hwmon/power1_input": 12_340_000, "hwmon/power1_cap": 0})
    card.set({"hwmon/temp1_input": None, "device/pp_dpm_pcie": "", "device/gpu_busy_percent": "7\n" + "\0" * 99})
    gpu = watch()()
    assert (gpu.clocks.sm_mhz, gpu.clocks.sm_max_mhz, gpu.util_pct) == (25, 2100, 7)
    assert (gpu.power.draw_w, gpu.missing["power.limit_w"]) == (12.3, "unsupported")
    assert (gpu.temperature.gpu_c, gpu.temperature.slowdown_c, gpu.pcie.generation) == (79, 110, 4)


@pytest.mark.parametrize("driver", ["amdgpu", "radeon", "i915", "xe"])
def test_a_card_without_files_has_no_readings(tree, watch, driver):
    tree.card(driver, files={})
    gpu = watch()()
    assert (gpu.status, gpu.util_pct, gpu.memory.used_bytes, gpu.fan_pct) == ("ok", None, None, None)
    assert set(gpu.missing.values()) == {"unsupported"}


@pytest.mark.parametrize("content", ["garbage", "--1", "65535", "-3", "1e2"])
def test_nonsense_is_dropped(tree, watch, content):
    tree.card("amdgpu").set({"device/gpu_busy_percent": content, "hwmon/temp1_input": 511000, "hwmon/pwm1": 65535})
    gpu = watch()()
    assert [gpu.missing[path] for path in ("util_pct", "temperature.gpu_c", "fan_pct")] == ["invalid"] * 3
    assert gpu.power.draw_w == 281


@pytest.mark.parametrize(
    ("number", "reason"),
    [(errno.EBUSY, "error"), (errno.EPERM, "error"), (errno.EACCES, "denied"), (errno.EOPNOTSUPP, "unsupported")],
)
def test_a_refusal_costs_one_field(tree, watch, monkeypatch, number, reason):
    tree.card("amdgpu")
    refuse(monkeypatch, "open", "power1_average", number)
    gpu = watch()()
    assert (gpu.power.draw_w, gpu.missing["power.draw_w"], gpu.util_pct) == (None, reason, 87)


def test_a_slow_file_is_left_to_another_thread_until_it_is_quick(tree, watch, monkeypatch):
    tree.card("amdgpu")
    tick = watch()
    real = files._read
    released = threading.Event()

    def slow(path):
        if path.endswith("power1_average") and not released.is_set():
            if threading.current_thread() is threading.main_thread():
                tick.now[0] += 1
            else:
                released.wait()
        return real(path)

    monkeypatch.setattr(files, "_read", slow)
    tick()
    before = tick.now[0]
    gpu = tick(0)
    assert (gpu.missing["power.draw_w"], gpu.util_pct, tick.now[0]) == ("timeout", 87, before)
    released.set()
    for _ in range(3000):
        time.sleep(0.01)
        gpu = tick(0)
        if gpu.power.draw_w is not None:
            break
    assert gpu.power.draw_w == 281


def test_names_come_from_the_lists_that_are_there(tree, watch, tmp_path, monkeypatch):
    write(tmp_path / "amdgpu.ids", "744C,\tC0,\tAMD Radeon Other\n744C,\tC8,\tAMD Radeon RX 7900 XTX")
    write(
        tmp_path / "pci.ids",
        "# list\n1002  AMD\n\t56a0  Wrong\n8086  Intel\n# note\n\t56a0  DG2 [Arc A770]\n9005  X\n\te20c  Wrong",
    )
    monkeypatch.setattr(drm_device, "AMDGPU_IDS", [tmp_path / "absent", tmp_path / "amdgpu.ids"])
    monkeypatch.setattr(drm_device, "PCI_IDS", [tmp_path / "pci.ids"])
    monkeypatch.setattr(drm_device, "_listed", drm_device._listed.__wrapped__)
    for bus, driver in enumerate(["amdgpu", "i915", "xe"], 1):
        tree.card(driver, f"0000:0{bus}:00.0")
    assert [gpu.name for gpu in watch()()] == ["AMD Radeon RX 7900 XTX", "Intel Arc A770", "Intel GPU 8086:e20c"]


def test_amd_clients(tree, watch):
    card = tree.card("amdgpu")
    memory = ("memory-vram: 1024 MiB", "resident-vram: 524288 KiB", "total-vram: 9 GiB", "memory-gtt: 4096")
    card.client(50, 1, *memory, "engine-gfx: 0 ns")
    card.client(50, 2, "memory-vram: 1 MiB", fd=6)
    card.client(60, 3, "memory-vram: 0 KiB")  # has only opened it
    tick = watch()
    card.client(50, 1, *memory, f"engine-gfx: {SECOND // 4} ns", f"engine-dec: {SECOND // 10} ns")
    card.client(50, 2, "memory-vram: 1 MiB", f"engine-gfx: {SECOND // 4} ns", fd=6)
    gpu = tick()
    (process,) = gpu.processes
    assert (process.pid, process.kinds, process.util_pct) == (50, ("graphics",), 50)
    assert (process.memory_bytes, process.shared_memory_bytes) == (513 * MIB, 4096)
    assert (gpu.util_pct, gpu.decoder_pct, gpu.encoder_pct) == (87, 10, 0)
    assert gpu.memory.unattributed_bytes == 6 * GIB - 513 * MIB


def test_a_shared_client_counts_once_and_for_its_real_user(tree, watch):
    card = tree.card("amdgpu")
    for pid, fd in ((1, 5), (700, 5), (900, 5), (900, 6), (901, 5)):
        card.client(pid, 8, "memory-vram: 100 MiB", fd=fd)
    write(tree.proc / "700/comm", "systemd-logind")
    assert [(each.pid, each.memory_bytes) for each in watch()().processes] == [(900, 100 * MIB)]


def test_a_counter_that_steps_back_is_waited_for(tree, watch):
    card = tree.card("amdgpu")
    card.client(50, 1, f"engine-gfx: {SECOND} ns")
    tick = watch()
    loads = []
    for seconds in (0.5, 1.2, 2.3):
        card.client(50, 1, f"engine-gfx: {int(seconds * SECOND)} ns")
        loads.append(tick().processes[0].util_pct)
    assert loads == [0, 20, 100]


def test_processes_come_and_go(tree, watch):
    card = tree.card("amdgpu")
    tree.open_file(50, 1, "/dev/null")
    tick = watch()
    assert tick().processes == ()
    for pid in (50, 51):  # an old process and a new one
        card.client(pid, pid, "memory-vram: 1 MiB", f"engine-compute: {99 * SECOND} ns")
    assert [(each.util_pct, each.missing["util_pct"]) for each in tick().processes] == [(None, "warming_up")] * 2
    shutil.rmtree(tree.proc / "50")
    assert [(each.pid, each.kinds, each.util_pct) for each in tick().processes] == [(51, ("compute",), 0)]


def test_unchanged_processes_are_searched_seldom_but_not_never(tree, watch, monkeypatch):
    card = tree.card("amdgpu")
    tree.open_file(50, 1, "/dev/null")
    tick = watch()
    links = record_paths(monkeypatch, "readlink")
    card.client(50, 1, "memory-vram: 1 MiB")
    os.utime(tree.proc / "50/fd", ns=(1, 1))  # as when it has closed another file meanwhile
    assert [tick() for _ in range(125)][-1].processes
    assert len(links) == 2


def test_an_old_kernel_gives_processes_without_figures(tree, watch):
    tree.card("radeon", files={})
    tree.open_file(50, 4, "/dev/dri/card0")
    tree.open_file(51, 4, "/dev/dri/card9")
    (process,) = watch()().processes
    assert (process.pid, process.memory_bytes, process.missing["memory_bytes"]) == (50, None, "unsupported")


def test_rocm_has_memory_but_no_load(tree, watch):
    first, second = tree.card("amdgpu"), tree.card("amdgpu", OTHER)
    first.client(50, 1, "memory-vram: 2 GiB")
    first.rocm(50, 3 * GIB)
    second.client(50, 2, "memory-vram: 12 KiB", "memory-gtt: 2 MiB", fd=6)
    second.rocm(50, 0)
    second.rocm(70, GIB)  # another user's, whose files can't be seen
    ours, theirs = (by_pid(gpu) for gpu in watch()())
    assert (list(ours), list(theirs)) == ([50], [70])
    assert (ours[50].memory_bytes, theirs[70].memory_bytes, ours[50].kinds) == (3 * GIB, GIB, ("compute",))
    assert (ours[50].util_pct, ours[50].missing["util_pct"]) == (None, "unsupported")


def held_by_pid(gpu):
    return {process.pid: process.memory_bytes for process in gpu.processes}


@pytest.mark.parametrize("pasid", [32769, 0, None])
def test_rocm_in_a_container_is_one_process(tree, watch, pasid):
    card = tree.card("amdgpu")
    card.client(7, 1, "memory-vram: 2 GiB")
    card.rocm(123456, 2 * GIB, pasid=pasid)
    gpu = watch()()
    assert (held_by_pid(gpu), gpu.processes[0].kinds) == ({7: 2 * GIB}, ("compute",))
    assert gpu.memory.unattributed_bytes == 4 * GIB


def test_a_containers_rocm_processes_are_told_from_others_by_size(tree, watch):
    card = tree.card("amdgpu")
    for pid, client, mib in ((7, 1, 1030), (8, 2, 1030), (9, 3, 2060), (10, 4, 1), (11, 3, 2060)):  # 11 is 9's fork
        card.client(pid, client, f"memory-vram: {mib} MiB")
        tree.open_file(pid, 3, "/dev/kfd")
    card.client(12, 5, "memory-vram: 500 MiB")  # only draws
    tree.open_file(9003, 1, "/dev/null")  # has a PID of the host's by chance
    for host_pid, mib in ((9000, 512), (9001, 1024), (9002, 1024), (9003, 2048), (9004, 0)):
        card.rocm(host_pid, mib * MIB)
    held = {pid: size // MIB for pid, size in held_by_pid(watch()()).items()}
    assert held == {7: 1030, 8: 1030, 9: 2060, 12: 500, 9000: 512}


def test_an_orphaned_worker_is_not_taken_for_another_users_job(tree, watch):
    card = tree.card("amdgpu")
    card.client(51, 1, "memory-vram: 1 GiB")
    tree.open_file(51, 3, "/dev/kfd")
    tree.open_file(70, 1, "/dev/null")
    card.rocm(70, 4 * GIB)
    assert held_by_pid(watch()()) == {51: GIB, 70: 4 * GIB}


@pytest.mark.parametrize("carve_out", [512 * MIB, 2 * GIB])
def test_an_apu_has_its_carve_out_and_its_gtt_as_one_memory(tree, watch, carve_out):
    card = tree.card("amdgpu", files=APU | {"device/mem_info_vram_total": carve_out})
    card.client(50, 1, "memory-vram: 100 MiB", "memory-gtt: 200 MiB")
    card.client(60, 2, "memory-vram: 2 MiB", "memory-gtt: 2 GiB")
    tree.open_file(60, 3, "/dev/kfd")
    card.rocm(9000, 2 * GIB)  # ROCm calls it VRAM, though it lies in the GTT
    gpu = watch()()
    memory = gpu.memory
    assert (memory.unified, memory.used_bytes, memory.total_bytes) == (True, 3 * GIB + 500 * MIB, 15 * GIB + carve_out)
    assert (memory.shared_bytes, held_by_pid(gpu)) == (3 * GIB, {50: 300 * MIB, 60: 2 * GIB + 2 * MIB})


@pytest.mark.parametrize("vram", [0, None])
def test_an_apu_without_a_carve_out(tree, watch, vram):
    files = {"hwmon/in1_label": None, "device/mem_info_vram_total": vram, "device/mem_info_vram_used": vram}
    tree.card("amdgpu", files=APU | files)
    memory = watch()().memory
    assert (memory.unified, memory.used_bytes, memory.total_bytes) == (True, 3 * GIB, 15 * GIB)


def test_a_small_card_is_no_apu(tree, watch):
    tree.card("amdgpu", files=APU | {"hwmon/in1_label": None})
    memory = watch()().memory
    assert (memory.unified, memory.used_bytes, memory.total_bytes) == (False, 500 * MIB, 512 * MIB)


@pytest.mark.parametrize(
    ("driver", "files", "path"),
    [
        ("amdgpu", {"hwmon/power1_average": 0}, "power.draw_w"),
        ("amdgpu", {"hwmon/temp3_input": 0}, "temperature.memory_c"),
        ("amdgpu", {"hwmon/temp1_crit": 0}, "temperature.slowdown_c"),
        ("amdgpu", {"hwmon/freq1_input": 0, "device/pp_dpm_sclk": "0: 0Mhz *"}, "clocks.sm_mhz"),
        ("amdgpu", {"hwmon/freq2_input": 0, "device/pp_dpm_mclk": None}, "clocks.memory_mhz"),
        ("amdgpu", {"device/pp_dpm_mclk": "0: 0Mhz *"}, "clocks.memory_max_mhz"),
        ("amdgpu", {"hwmon/pwm1": 0, "hwmon/fan1_input": 0, "hwmon/fan1_max": 0}, "fan_pct"),
        ("amdgpu", {"hwmon/pwm1": 0, "hwmon/fan1_input": None}, "fan_pct"),
        ("i915", {"hwmon/power1_max": 0}, "power.limit_w"),
        ("i915", {"gt_RP0_freq_mhz": 0}, "clocks.sm_max_mhz"),
        ("xe", {"hwmon/energy2_input": 0}, "power.draw_w"),
    ],
)
def test_a_zero_that_cannot_be_a_reading_is_unsupported(tree, watch, driver, files, path):
    tree.card(driver).set(files)
    assert watch()().why_missing(path) == "unsupported"


def test_a_resting_card_has_true_zeros(tree, watch):
    zeros = ("device/gpu_busy_percent", "device/mem_busy_percent", "hwmon/freq1_input", "hwmon/pwm1")
    tree.card("amdgpu").set(dict.fromkeys((*zeros, "hwmon/fan1_input"), 0))
    gpu = watch()()
    assert (gpu.util_pct, gpu.memory_controller_pct, gpu.clocks.sm_mhz, gpu.fan_pct) == (0, 0, 0, 0)


def test_another_file_stands_in_for_a_sensor_that_gives_zero(tree, watch):
    tree.card("amdgpu").set({"hwmon/power1_average": 0, "hwmon/power1_input": 90_000_000, "hwmon/freq1_input": 0})
    gpu = watch()()
    assert (gpu.power.draw_w, gpu.clocks.sm_mhz) == (90, 2400)


def test_an_apus_memory_load_counts_only_above_0(tree, watch):
    card = tree.card("amdgpu", files=APU)
    tick = watch()
    loads = []
    for percent in (0, 12, 0):
        card.set({"device/mem_busy_percent": percent})
        loads.append(tick().memory_controller_pct)
    assert loads == [None, 12, None]


ENGINES = {
    "amdgpu": ("gfx", "compute", "dma", "dec", "enc", "enc_1", "jpeg", "vpe"),
    "i915": ("render", "copy", "video", "video-enhance", "compute"),
    "xe": ("rcs", "bcs", "vcs", "vecs", "ccs"),
}


@pytest.mark.parametrize("driver", ENGINES)
def test_work_on_any_engine_counts(tree, watch, driver):
    card = tree.card(driver)
    card.set({"device/gpu_busy_percent": 0})

    def count(seconds_by_engine, now):
        lines = []
        for engine, seconds in seconds_by_engine.items():
            if driver == "xe":
                lines += [f"cycles-{engine}: {int(seconds * 1000)}", f"total-cycles-{engine}: {now * 1000}"]
            else:
                lines.append(f"engine-{engine}: {int(seconds * SECOND)} ns")
        card.client(50, 1, *lines)

    worked = dict.fromkeys(ENGINES[driver], 1.0)
    count(worked, 0)
    tick = watch()
    for now, engine in enumerate(worked, 1):
        worked[engine] += 0.25
        count(worked, now)
        gpu = tick()
        assert (gpu.processes[0].util_pct, max(gpu.util_pct, gpu.encoder_pct, gpu.decoder_pct)) == (25, 25), engine


def test_a_rocm_process_has_a_load_only_where_fdinfo_shows_one(tree, watch):
    card = tree.card("amdgpu", files=AMD | {"device/gpu_busy_percent": None})
    card.client(50, 1, "memory-vram: 1 GiB")
    card.rocm(50, GIB)
    tick = watch()
    gpu = tick()
    assert (gpu.util_pct, gpu.processes[0].util_pct) == (None, None)
    card.client(50, 1, "memory-vram: 1 GiB", f"engine-dec: {SECOND // 4} ns")
    assert tick().processes[0].util_pct == 25


def test_an_i915_card(tree, watch):
    card = tree.card("i915")
    write(card.path / "device/hwmon/hwmon1/name", "i915_gt0")
    memory = ("resident-local0: 300 MiB", "resident-system0: 8 MiB", "resident-stolen-local0: 1 MiB")
    card.client(50, 1, *memory, "engine-render: 0 ns", "engine-video: 0 ns", "engine-capacity-video: 2")
    card.client(51, 2, "engine-render: 0 ns")
    tick = watch()
    card.client(50, 1, *memory, f"engine-render: {SECOND} ns", f"engine-video: {SECOND} ns", "engine-capacity-video: 2")
    card.client(51, 2, f"engine-render: {SECOND // 2} ns")
    card.set({"hwmon/energy1_input": 209_000_000, "gt/gt0/throttle_reason_status": 1, "gt/gt0/throttle_reason_pl1": 1})
    gpu = tick(2)
    assert (gpu.util_pct, gpu.decoder_pct, by_pid(gpu)[50].util_pct, by_pid(gpu)[51].util_pct) == (75, 25, 50, 25)
    assert (gpu.power.draw_w, gpu.power.limit_w, gpu.temperature.gpu_c) == (100, 190, 48)
    assert (gpu.clocks.sm_mhz, gpu.clocks.limited_by, gpu.warnings) == (2000, ("power_cap",), ())
    assert (gpu.memory.used_bytes, gpu.memory.shared_bytes, gpu.memory.total_bytes) == (300 * MIB, 8 * MIB, None)
    assert gpu.pcie.generation is None  # its own link is a dummy


def test_an_xe_card(tree, watch):
    card = tree.card("xe")
    switch = tree.sys / "devices/switch"
    write(switch / "current_link_speed", "16.0 GT/s PCIe")
    write(switch / "current_link_width", 8)
    (card.path / "device").symlink_to(shutil.move(card.path / "device", switch / "port/chip"))
    card.client(50, 1, "cycles-ccs: 100", "total-cycles-ccs: 1000", "engine-capacity-ccs: 4")
    tick = watch()
    card.client(50, 1, "cycles-ccs: 2500", "total-cycles-ccs: 2000", "engine-capacity-ccs: 4", "resident-vram0: 1 GiB")
    card.set({"hwmon/energy2_input": 37_000_000})
    gpu = tick()
    assert (gpu.util_pct, gpu.processes[0].kinds, gpu.processes[0].memory_bytes) == (60, ("compute",), GIB)
    assert (gpu.power.draw_w, gpu.power.limit_w, gpu.fan_pct, gpu.clocks.sm_mhz) == (30, 150, 25, 0)
    assert (gpu.temperature.gpu_c, gpu.temperature.memory_c, gpu.pcie.generation, gpu.pcie.width) == (44, 50, 4, 8)
    assert tick().missing["power.draw_w"] == "invalid"  # a counter that stands still is not 0 W


def test_an_integrated_intel_gpu_uses_the_hosts_memory(tree, watch):
    tree.card("i915", "0000:00:02.0").client(50, 1, "resident-system0: 200 MiB", "engine-render: 5 ns")
    gpu = watch()()
    assert (gpu.memory.unified, gpu.memory.used_bytes, gpu.processes[0].memory_bytes) == (True, None, 200 * MIB)


@pytest.mark.parametrize(
    ("idle_ms", "mhz", "util", "warnings"),
    [(1000, 0, 0, []), (200, 2000, 80, ["util_estimated"]), (0, 2000, 100, ["util_estimated"]), (0, 600, None, [])],
)
def test_hidden_work_on_intel_is_estimated_or_unknown(tree, watch, monkeypatch, idle_ms, mhz, util, warnings):
    card = tree.card("i915")
    card.client(50, 1, "engine-render: 0 ns", "resident-local0: 1 GiB")
    refuse(monkeypatch, "listdir", "50/fd", errno.EACCES)
    tick = watch()
    card.set({"gt/gt0/rc6_residency_ms": 5000 + idle_ms, "gt_act_freq_mhz": mhz})
    gpu = tick()
    assert (gpu.util_pct, [each.code for each in gpu.warnings]) == (util, warnings)
    assert gpu.why_missing("memory.used_bytes") == "denied"
    assert gpu.missing.get("util_pct") == ("denied" if util is None else None)


def test_an_idle_desktop_does_not_hide_another_users_job(tree, watch, monkeypatch):
    card = tree.card("i915")
    card.client(50, 1, "engine-render: 7 ns")
    card.client(60, 2, "engine-compute: 7 ns")
    refuse(monkeypatch, "listdir", "60/fd", errno.EACCES)
    assert watch()().util_pct == 100


@pytest.mark.parametrize("driver", ["amdgpu", "xe"])
@pytest.mark.parametrize("state", ["suspended", "suspending"])
def test_a_sleeping_card_is_not_touched(tree, watch, opened, driver, state):
    sleeper, awake = tree.card(driver), tree.card("amdgpu", OTHER)
    sleeper.set({"device/power/runtime_status": state})
    sleeper.client(50, 1, "resident-vram0: 1 MiB", fd=77)
    awake.client(50, 2, "memory-vram: 1 MiB")
    tick = watch()
    gpus = tick()
    assert [(gpu.status, gpu.util_pct) for gpu in gpus] == [("asleep", None), ("ok", 87)]
    touched = {os.path.basename(path) for path in opened if "/card0/" in path or path.endswith("/77")}
    assert touched <= {"uevent", "revision", "product_name", "runtime_status"}
    sleeper.set({"device/power/runtime_status": "active"})
    assert tick()[0].processes[0].memory_bytes == MIB


ABLE_TO_SLEEP = {
    "device/gpu_busy_percent": 0,
    "device/power/control": "auto",
    "device/power/runtime_suspended_time": 9,
    "device/power/autosuspend_delay_ms": 5000,
}


def test_an_idle_card_gets_its_chance_to_sleep(tree, watch, opened):
    tree.card("amdgpu", files=AMD | ABLE_TO_SLEEP)
    tick = watch()
    ages = [tick().age_s for _ in range(20)]
    assert ages == [0, 0, 0, 1, 2, 3, 4, 5, 6, *[0] * 11]  # it stayed awake even so, and is watched again
    assert sum(path.endswith("gpu_busy_percent") for path in opened) == 1 + ages.count(0)


def test_a_new_job_ends_the_pause(tree, watch):
    card = tree.card("amdgpu", files=AMD | ABLE_TO_SLEEP)
    tick = watch()
    assert [tick() for _ in range(4)][-1].age_s == 1
    card.set({"device/mem_info_vram_used": 7 * GIB, "device/gpu_busy_percent": 99})
    assert tick().util_pct == 99


@pytest.mark.parametrize(
    "cause",
    [{"card0-DP-1/enabled": "enabled"}, {"device/power/control": "on"}, {"device/gpu_busy_percent": 3}],
    ids=str,
)
def test_a_card_that_would_not_sleep_is_read_on_every_tick(tree, watch, cause):
    tree.card("amdgpu", files=AMD | ABLE_TO_SLEEP | cause)
    tick = watch()
    assert {tick().age_s for _ in range(8)} == {0}


def test_an_unplugged_card_is_lost_and_comes_back_under_another_number(tree, watch):
    card = tree.card("amdgpu")
    tick = watch()
    shutil.rmtree(card.path)
    assert (tick().status, tick().util_pct) == ("lost", None)
    tree.card("amdgpu")
    assert (tick().index, tick().temperature.gpu_c) == (0, 61)


def once(rig, tree):
    result = rig.run([*GPUTOP, "--json"], env=tree.env)
    return result, json.loads(result.stdout or "null")


def test_vendors_mix_and_management_chips_are_left_out(tree, machine):
    tree.card("ast", "0000:01:00.0")
    tree.card("radeon", "0000:02:00.0", pci_id="1002:515E")
    tree.card("amdgpu", OTHER).client(os.getpid(), 1, "memory-vram: 5 MiB")
    tree.card("nvidia", "0000:10:00.0")
    tree.card("i915", "0000:00:02.0")
    result, snapshot = once(machine(gpus=2), tree)
    vendors = ["nvidia", "nvidia", "intel", "amd"]
    assert [(gpu["index"], gpu["vendor"]) for gpu in snapshot["gpus"]] == list(enumerate(vendors))
    assert snapshot["gpus"][3]["processes"][0]["memory_bytes"] == 5 * MIB
    assert (result.rc, snapshot["errors"]) == (0, [])


@pytest.mark.parametrize(
    ("failure", "nvidia_card", "codes"),
    [("12", False, []), ("12", True, ["library_missing"]), ("DRIVER_NOT_LOADED", False, ["driver_not_loaded"])],
)
def test_nvidias_driver_is_missed_only_where_it_belongs(tree, machine, failure, nvidia_card, codes):
    tree.card("amdgpu")
    if nvidia_card:
        tree.card("nvidia", OTHER)
    result, snapshot = once(machine(f"sys fail nvmlInit* {failure}"), tree)
    assert (result.rc, len(snapshot["gpus"]), [error["code"] for error in snapshot["errors"]]) == (0, 1, codes)


@pytest.mark.parametrize("failure", ["sys fail nvmlInit* DRIVER_NOT_LOADED", "sys hang *GetCount*"])
def test_nvidias_driver_holds_nobody_up_and_is_tried_again(tree, machine, failure):
    tree.card("amdgpu")
    rig = machine(failure)
    with Stream(rig, env=tree.env) as stream:
        first = stream.next()
        assert ([gpu["vendor"] for gpu in first["gpus"]], len(first["errors"])) == (["amd"], 1)
        rig.remove(failure)
        mended = stream.until(lambda snapshot: not snapshot["errors"])
    assert [(gpu["index"], gpu["vendor"], gpu["status"]) for gpu in mended["gpus"]] == [
        (0, "amd", "ok"),
        (1, "nvidia", "ok"),
    ]


def test_a_start_that_hangs_gets_less_time_beside_another_vendors_gpu(tree, machine):
    tree.card("amdgpu")
    call = "devices, failures = discover(WantedCounters(), NvidiaTimeouts(600, 0.1, 5), int)"
    code = f"from gputop.backends.discovery import *; {call}; print(len(devices), *failures)"
    said = machine("sys hang nvmlInit*").run([sys.executable, "-c", code], env=tree.env).stdout
    assert said.startswith(b"1 The NVIDIA driver did not start within 0.1 s.")


def test_a_management_chip_does_not_shorten_the_wait_for_nvidias_driver(tree, machine):
    tree.card("radeon", pci_id="1002:515E")
    call = "devices, failures = discover(WantedCounters(), NvidiaTimeouts(0.2, 0.1, 5), int)"
    code = f"from gputop.backends.discovery import *; {call}; print(len(devices), *failures)"
    said = machine("sys hang nvmlInit*").run([sys.executable, "-c", code], env=tree.env).stdout
    assert said.startswith(b"0 The NVIDIA driver did not start within 0.2 s.")


def test_a_draw_far_above_the_highest_limit_is_invalid(tree, watch):
    card = tree.card("amdgpu")
    card.set({"hwmon/power1_cap": 100_000_000, "hwmon/power1_cap_max": 200_000_000})
    tick = watch()
    card.set({"hwmon/power1_average": 350_000_000})
    assert tick().power.draw_w == 350
    card.set({"hwmon/power1_average": 593_000_000})
    assert tick().missing["power.draw_w"] == "invalid"


def test_without_any_gpu_the_message_fits_every_vendor(tree, machine):
    tree.card("mgag200")
    result, _ = once(machine("sys fail nvmlInit* 12"), tree)
    assert result.rc == 1
    assert all(vendor in result.stderr for vendor in (b"AMD", b"Intel", b"NVIDIA"))


def test_without_such_a_gpu_the_backend_is_not_imported(tree, machine):
    tree.card("ast")
    call = "discover(WantedCounters(), NvidiaTimeouts(60, 60, 60), int)"
    code = f"import sys; from gputop.backends.discovery import *; {call}; print(*sys.modules)"
    modules = machine().run([sys.executable, "-c", code], env=tree.env).stdout.decode().split()
    assert [name for name in modules if ".drm" in name or ".windows" in name] == ["gputop.backends.drm"]
