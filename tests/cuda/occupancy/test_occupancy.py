"""`gputop occupancy`, against NVIDIA's own calculator and compiler where they are installed."""

import io
import json
import random
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from msgspec.structs import replace

from gputop.cli import main
from gputop.cuda.kernels import readable_names
from gputop.cuda.occupancy.advice import improvements
from gputop.cuda.occupancy.architectures import ARCHS, parse_arch
from gputop.cuda.occupancy.calculator import Block, CannotLaunch, ceiling, occupancy
from gputop.cuda.occupancy.reader import read_kernels
from gputop.errors import GputopError
from tests.conftest import ROOT
from tests.support.toolkits import each_toolkit, find, includes

# From the table of compute capabilities in NVIDIA's programming guide: threads, KiB of shared memory on an SM and for
# a block. The header takes these as its input, so they must not come from the code under test.
PROPERTIES = {
    60: (2048, 64, 48), 61: (2048, 96, 48), 62: (2048, 64, 48), 70: (2048, 96, 96), 72: (2048, 96, 96),
    75: (1024, 64, 64), 80: (2048, 164, 163), 86: (1536, 100, 99), 87: (1536, 164, 163), 88: (1536, 100, 99),
    89: (1536, 100, 99), 90: (2048, 228, 227), 100: (2048, 228, 227), 101: (1536, 228, 227), 103: (2048, 228, 227),
    107: (1024, 228, 227), 110: (1536, 228, 227), 120: (1536, 100, 99), 121: (1536, 100, 99),
}  # fmt: skip
FACTORS = {"warps": 1, "registers": 2, "shared_memory": 4, "blocks": 8}
PTX = """.version 6.0
.target sm_60
.address_size 64
.visible .func helper() { ret; }
.visible .entry _Z4tilePf(.param .u64 p) .maxntid 256, 1, 1 {
    .shared .align 4 .b8 s[2048]; .reg .b32 a; .reg .b64 q;
    ld.param.u64 q, [p]; mov.u32 a, %tid.x; st.volatile.shared.u32 [s+8], a; bar.sync 3;
    ld.volatile.shared.u32 a, [s+4]; st.global.u32 [q], a; ret;
}
.visible .entry plain() .reqntid 32, 4, 1 { ret; }
"""
PTXAS_OUTPUT = """ptxas info    : 0 bytes gmem
ptxas info    : Compiling entry function '_ZN2cv4blurILi3EEEvPf' for 'sm_80'
ptxas info    : Function properties for _ZN2cv4blurILi3EEEvPf
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 40 registers, 8192 bytes smem, 360 bytes cmem[0]
1>ptxas info    : Compiling entry function '_ZN2cv4blurILi3EEEvPf' for 'sm_90a'\r
1>ptxas info    : Used 128 registers, used 1 barriers, 8192 bytes smem\r
"""


def launches(count, seed):
    draw = random.Random(seed)
    for _ in range(count):
        threads = draw.choice([draw.randint(1, 1025), 32 * draw.randint(1, 32), 32 * draw.randint(1, 3)])
        edge = 1024 * draw.choice([48, 64, 96, 99, 163, 227]) + draw.randint(-1, 1)
        shared = draw.choice([0, 0, draw.randint(1, 12_000), draw.randint(1, 120_000), edge])
        registers = draw.choice([draw.randint(0, 255), draw.randint(0, 64)])
        yield Block(threads, registers, shared, draw.choice([0, 1, 1, draw.randint(2, 16)]))


@each_toolkit("include/cuda_occupancy.h")
def test_equals_nvidias_header(toolkit, tmp_path):
    header = find(toolkit, "include/cuda_occupancy.h").read_text()
    version = int(
        re.search(r"define CUDART_VERSION +(\d+)", find(toolkit, "include/cuda_runtime_api.h").read_text())[1]
    )
    source, oracle = ROOT / "tests" / "rig" / "occupancy_oracle.c", tmp_path / "oracle"
    barriers = "numBlockBarriers" in header
    flags = [] if barriers else ["-DnumBlockBarriers=maxThreadsPerBlock"]
    subprocess.run(["cc", *includes(toolkit), *flags, source, "-o", oracle], check=True)
    # An older header answers for a newer chip of a family that it knows, but with that family's figures.
    since = {88: 13000, 100: 12080, 101: 12080, 103: 12090, 107: 13050, 110: 13000, 120: 12080, 121: 12090}
    known = [capability for capability in PROPERTIES if version >= since.get(capability, 0)]
    assert PROPERTIES.keys() == ARCHS.keys()
    cases = []
    for capability in known:
        unsure = not barriers or (capability == 103 and version < 13050)  # its barriers were halved after 13.0
        cases += [(capability, replace(b, barriers=1) if unsure else b) for b in launches(1200, capability + version)]
    lines = []
    for capability, block in cases:
        threads, per_sm, per_block = PROPERTIES[capability]
        gpu = (*divmod(capability, 10), threads, 32768 if capability == 62 else 65536, per_sm << 10, per_block << 10)
        launch = (block.threads, block.registers, block.shared_bytes, block.barriers)
        reserved_shared = 1024 if capability >= 80 else 0
        lines.append(" ".join(map(str, (*gpu, reserved_shared, *launch))))
    answers = subprocess.run([oracle], input="\n".join(lines), text=True, capture_output=True, check=True).stdout
    for (capability, block), answer in zip(cases, answers.splitlines(), strict=True):
        blocks, factors = map(int, answer.split())
        try:
            ours = occupancy(ARCHS[capability], block)
        except CannotLaunch:
            assert blocks <= 0, (capability, block)
        else:
            assert ours.blocks_per_sm == blocks > 0, (capability, block)
            if ours.limited_by == ("barriers",):  # the header then also keeps what was the limit before them
                assert factors & 16, (capability, block)
            else:
                assert sum(FACTORS.get(name, 0) for name in ours.limited_by) == factors & 15, (capability, block)


def test_every_suggested_change_raises_occupancy_and_no_smaller_cut_would():
    tried = set()
    for arch in (ARCHS[61], ARCHS[86], ARCHS[90]):
        for block in launches(60, arch.capability):
            with suppress(CannotLaunch):
                before = occupancy(arch, block).occupancy_pct
                for change in improvements(arch, block):
                    changed = replace(block, **change.to)
                    assert occupancy(arch, changed).occupancy_pct == change.occupancy_pct > before
                    for field in change.to.keys() - {"threads"}:
                        assert (
                            occupancy(arch, replace(changed, **{field: change.to[field] + 1})).occupancy_pct == before
                        )
                    tried |= change.to.keys()
    assert tried == {"threads", "registers", "shared_bytes", "barriers"}


@pytest.mark.parametrize(
    ("block", "grid", "sm_pct", "occupancy_pct", "too_small"),
    [
        (Block(1024, 16), 66, 50, 25, True),
        (Block(32, 16), 132, 100, 1.5625, True),
        (Block(384, 168, 200_000), 128, 96.9697, 18.1818, False),  # a fast matrix kernel
        (Block(256, 16), 100_000, 100, 100, False),
    ],
)
def test_ceiling(block, grid, sm_pct, occupancy_pct, too_small):
    most = ceiling(occupancy(ARCHS[90], block), grid, 132)
    assert (most.sm_pct, most.occupancy_pct, most.too_small) == (sm_pct, occupancy_pct, too_small)


@pytest.fixture
def command(capsys, monkeypatch):
    def run(words, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        code = main(["occupancy", *(words.split() if isinstance(words, str) else words)])
        return code, *capsys.readouterr()

    return run


def test_json_of_one_launch(command):
    code, out, _ = command("--arch sm_90 --threads 8x8 --registers 13 --shared 2048 --grid 20 --sms 132 --json")
    answer = json.loads(out)
    assert (code, answer["blocks_per_sm"], answer["occupancy_pct"]) == (0, 32, 100)
    assert answer["limited_by"] == ["warps", "blocks"]
    assert (answer["grid"]["sm_pct"], answer["grid"]["blocks_to_fill"]) == (15.1515, 4224)


def test_text_names_the_limit_and_the_change(command):
    _, out, _ = command("--arch 8.0 --threads 256 --registers 33")
    assert "75%: 6 blocks and 48 of 64 warps" in out
    assert re.search(r"Limited by +registers .*\nTo raise it +100% with at most 32 registers", out)


def test_a_grid_on_a_gpu_that_is_not_here_asks_for_sms(command):
    code, out, err = command("--arch sm_62 --threads 64 --registers 13 --grid 20 --json")
    assert (code, json.loads(out)["grid"]) == (0, None)
    assert "--sms" in err


@pytest.mark.parametrize(
    ("words", "code", "reason"),
    [
        ("--arch sm_90 --threads 2048 --registers 8", 1, "1 to 1024 threads"),
        ("--arch sm_90 --threads 1024 --registers 65", 1, "use at most 896 threads, or 64 registers"),
        ("--arch sm_90 --threads 32 --registers 256", 1, "at most 255 registers"),
        ("--arch sm_86 --threads 32 --registers 8 --shared 100KiB", 1, "101,376 bytes"),
        ("--arch sm_52 --threads 32 --registers 8", 2, "unknown architecture"),
        ("--arch sm_90 --threads 32", 2, "--registers"),
        ("--arch sm_90 --registers 32", 2, "--threads"),
        ("missing.cubin", 1, "can't read missing.cubin"),
        ([str(ROOT / "tests" / "conftest.py")], 1, "no kernel in"),
    ],
)
def test_refusals(command, words, code, reason):
    exit_code, out, err = command(words)
    assert (exit_code, out, err.count("\n")) == (code, "", 1)
    assert reason in err


@pytest.mark.parametrize("spelling", ["sm_120", "SM_120a", "compute_120f", "12.0", "120"])
def test_spellings_of_an_architecture(spelling):
    assert parse_arch(spelling).capability == 120


def test_piped_ptxas_output(command):
    kernels = json.loads(command("--threads 256 --shared 100 --json", PTXAS_OUTPUT)[1])["kernels"]
    found = [(k["arch"], k["registers"], k["shared_bytes"], k["occupancy_pct"]) for k in kernels]
    assert found == [("sm_80", 40, 8292, 75), ("sm_90", 128, 8292, 25)]
    assert [k["registers"] for k in json.loads(command("--arch sm_90 --json", PTXAS_OUTPUT)[1])["kernels"]] == [128]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize(
    ("log", "expected"),
    [
        (PTXAS_OUTPUT, "sm_90"),
        ("é.cu(3): error: expected a semicolon\n1 error detected\n", "failed: é.cu(3): error: expected a semicolon\n"),
    ],
    ids=["kernels", "error"],
)
def test_a_log_saved_on_windows_reads_as_a_clean_one(command, tmp_path, log, expected, encoding):
    path = tmp_path / "ptxas.log"
    lines = log.splitlines()
    path.write_bytes("\n".join(lines).encode())
    code, out, err = command([str(path)])
    assert expected in out + err
    path.write_bytes("\r\n".join(lines).encode(encoding))
    assert command([str(path)]) == (code, out, err)


def test_a_log_in_another_code_page_still_gives_its_kernels():
    log = ("Übersetze kernels.cu\n" + PTXAS_OUTPUT).encode("cp1252")
    assert read_kernels(log, "log") == read_kernels(PTXAS_OUTPUT.encode(), "log")


def test_one_kernel_that_cannot_run_leaves_the_others(command):
    code, out, err = command("--threads 1024", PTXAS_OUTPUT.replace("_ZN2cv4blurILi3EEEvPf", "\x1b[2Jodd"))
    assert (code, "sm_80" in out, "can't run on sm_90" in err) == (1, True, True)
    assert "\x1b" not in out + err


@each_toolkit("bin/ptxas")
def test_a_cubin_says_what_ptxas_said(toolkit, tmp_path, command):
    ptxas, cubin = find(toolkit, "bin/ptxas"), tmp_path / "k.cubin"
    (tmp_path / "k.ptx").write_text(PTX)
    offered = subprocess.run([ptxas, "--help"], capture_output=True, text=True).stdout
    for target in (target for target in ("60", "80", "90", "120") if f"'sm_{target}'" in offered):
        for relocatable in (["-c"], []):
            words = [ptxas, "-v", *relocatable, f"-arch=sm_{target}", tmp_path / "k.ptx", "-o", cubin]
            said = read_kernels(subprocess.run(words, capture_output=True, check=True).stderr, "ptxas")
            tile, plain = sorted(read_kernels(cubin.read_bytes(), "cubin"))
            assert [tile[:4], plain[:4]] == sorted(kernel[:4] for kernel in said)
            assert (tile.shared_bytes, tile.barriers, tile.max_threads, plain.required_threads) == (2048, 4, 256, 128)
    code, _, err = command([str(cubin), "--threads", "512"])
    assert (code, "launch bounds allow 256" in err, "exactly 128" in err) == (1, True, True)
    whole, draw = cubin.read_bytes(), random.Random(1)
    with pytest.raises(GputopError, match="cut short"):
        read_kernels(whole[: len(whole) // 2], "cubin")
    for _ in range(200):  # damage may go unnoticed, but never ends in a traceback
        with suppress(GputopError):
            read_kernels(bytes(draw.randrange(256) if draw.random() < 0.01 else byte for byte in whole), "cubin")


@pytest.mark.skipif(sys.platform != "linux", reason="needs an ELF program")
def test_a_program_is_not_taken_for_a_cubin(command):
    assert "cuobjdump" in command(["/bin/sh"])[2]


def test_names_stay_readable_without_a_demangler(monkeypatch):
    monkeypatch.setenv("PATH", "")
    symbols = ["_ZN2cv4blurILi3EEEvPf", "_Z3addPf", "plain", "_Z", "_ZN9"]
    assert list(readable_names(symbols).values()) == ["blur", "add", "plain", "_Z", "_ZN9"]
