"""The verdicts, causes and warnings of inference servers, and of other programs that take requests."""

import gzip
from itertools import groupby

import pytest
from msgspec.structs import replace

from gputop.codec import decode
from gputop.model import Job, Memory, Progress
from gputop.units import GIB
from tests.conftest import ROOT
from tests.support.hosts import MadeUpHost, job
from tests.support.scenes import follow, gpu, holding, process
from tests.support.servers import serving

DECODING = {"util": 85.0, "sm": 60.0, "tensor": 3.0, "dram": 30.0}
STARVED = {"util": 2.0, "sm": 1.0, "tensor": 0.0, "dram": 1.0}
STILL = {"util": 0.0, "sm": 0.0, "tensor": 0.0, "dram": 0.0}
FULL = Memory(23 * GIB, 0, GIB, 24 * GIB)
SPINS = MadeUpHost(job(main=100))


def verdict_on(*processes, load=DECODING, host=SPINS, **fields):
    return follow([gpu(processes=processes, **load | fields)] * 12, probe=host)[-1].verdict


def at_rest(kind="llama.cpp", **own):
    return serving(kind, tokens=0.0, running=0, own={"util_pct": 0.0, "cpu_pct": 0.0} | own)


def warned(results):
    return {warning.code for card in results for warning in card.warnings}


# --- Causes


def test_one_client_is_fine():
    verdict = verdict_on(serving())
    assert (verdict.code, verdict.cause) == ("busy", "few_requests")
    assert verdict.text == "It runs only 1 request, and none waits: it is fine, and the GPU has room for more at once."


def test_many_requests_that_all_run_have_no_cause():
    assert verdict_on(serving(running=16)).cause is None
    assert verdict_on(serving("vllm", running=200, waiting=3, kv_cache_pct=50.0)).cause is None


@pytest.mark.parametrize(
    ("kind", "cache", "text"),
    [
        ("llama.cpp", None, "with 125 GiB free: raise -np and -c."),
        ("vllm", 40.0, "with its KV cache 40% full: raise --max-num-seqs."),
        ("sglang", 40.0, "with its KV cache 40% full: raise --max-running-requests."),
    ],
)
def test_a_queue_names_the_servers_own_setting(kind, cache, text):
    verdict = verdict_on(serving(kind, running=2, waiting=14, kv_cache_pct=cache))
    assert (verdict.cause, verdict.text) == ("requests_queue", f"14 requests wait while it runs 2, {text}")


@pytest.mark.parametrize(
    ("server", "fields"),
    [
        (serving(running=2, waiting=14), {"memory": FULL}),
        (serving(running=2, waiting=14), {"tensor": 75.0}),
        (serving(running=32, waiting=14), {"dram": 80.0}),
        (serving("vllm", running=2, waiting=14, kv_cache_pct=85.0), {}),
    ],
)
def test_more_slots_are_not_advised_where_memory_or_the_gpu_is_full(server, fields):
    verdict = verdict_on(server, **fields)
    assert verdict.cause == "requests_queue"
    assert not any(flag in verdict.text for flag in ("-np", "--max-num-seqs"))


def test_more_slots_help_a_gpu_that_only_reads_the_weights_and_a_pool_is_no_full_memory():
    assert "-np" in verdict_on(serving(running=1, waiting=14), dram=80.0).advice
    assert "--max-num-seqs" in verdict_on(serving("vllm", waiting=14, kv_cache_pct=10.0), memory=FULL).advice


@pytest.mark.parametrize(
    ("figures", "cause"),
    [
        ({"waiting": 9, "kv_cache_pct": 98.0}, "kv_cache_full"),
        ({"preemptions_per_s": 0.7, "kv_cache_pct": 86.0}, "kv_cache_full"),
        ({"kv_cache_pct": 98.0}, None),
    ],
)
def test_a_full_cache_is_a_cause_once_it_holds_requests_up(figures, cause):
    verdict = verdict_on(serving("vllm", running=30, **figures))
    assert (verdict.cause, "--gpu-memory-utilization" in verdict.text) == (cause, bool(cause))


@pytest.mark.parametrize("figures", [{}, {"tokens": None, "running": None, "waiting": None}, {"waiting": 14}])
@pytest.mark.parametrize("load", [STARVED, STILL])
def test_a_model_that_is_half_on_the_cpu(figures, load):
    verdict = verdict_on(serving(own={"cpu_pct": 800.0}, **figures), load=load)
    assert (verdict.code, verdict.cause) == ("waiting", "partly_on_cpu")
    assert ("while 8 cores compute" in verdict.evidence, "-ngl" in verdict.advice) == (True, True)


@pytest.mark.parametrize(
    ("flags", "util", "running", "fields", "cause"),
    [
        ("-ngl 20", 15.0, 1, {}, "partly_on_cpu"),
        ("-ngl 33", 60.0, 1, {}, None),
        ("-ngl 33", 15.0, 16, {}, None),
        ("-ngl 99", 2.0, 1, {}, None),
        ("--n_gpu_layers 99", 2.0, 1, {}, None),
        ("-ngl 20 -ngl all", 50.0, 1, {}, "few_requests"),
        ("-ngl 99 --cpu-moe", 40.0, 16, {}, "partly_on_cpu"),
        ("-ngl auto", 40.0, 1, {"memory": FULL}, "partly_on_cpu"),
        ("", 40.0, 16, {"memory": FULL}, None),
        ("", 50.0, 1, {}, "few_requests"),
        ("", 15.0, 1, {}, None),
    ],
)
def test_threads_that_may_only_spin_need_more_evidence_of_a_split_model(flags, util, running, fields, cause):
    server = serving(running=running, own={"cpu_pct": 800.0, "command": ("llama-server", *flags.split())})
    assert verdict_on(server, util=util, sm=util * 0.6, dram=util * 0.3, **fields).cause == cause


@pytest.mark.parametrize("shows_its_flags", [True, False])
def test_llama_cpp_as_it_was_recorded_on_a_real_gpu(shows_its_flags):
    """From every starting point. All layers are on the GPU, except in the second state."""
    with gzip.open(ROOT / "tests" / "data" / "h200-llama-cpp.jsonl.gz") as file:
        cards = [decode(line).gpus[0] for line in file]
    states = [list(own) for _, own in groupby(cards, key=lambda card: card.processes[0].pid)]
    for ticks, cause in zip(states, ["few_requests", "partly_on_cpu", "requests_queue", None], strict=True):
        if not shows_its_flags:
            ticks = [replace(card, processes=(replace(*card.processes, command=("llama-server",)),)) for card in ticks]
        for start in range(len(ticks) - 8):
            verdicts = [card.verdict for card in follow(ticks[start:])]
            assert not any("lack of requests" in verdict.text for verdict in verdicts)
            causes = [verdict.cause for verdict in verdicts]
            assert (set(causes[6:]), "partly_on_cpu" in causes) == ({cause}, cause == "partly_on_cpu")


def test_it_shows_without_asking_the_server_and_at_a_single_look():
    unasked = replace(serving(own={"cpu_pct": 800.0}), server=None)
    assert follow([gpu(processes=(unasked,), **STARVED)])[0].verdict.cause == "partly_on_cpu"


def test_ollama_says_so_itself_even_at_rest():
    half = serving("ollama", on_gpu_pct=48.0, own={"cpu_pct": 0.0})
    verdict = verdict_on(half, load=STILL, memory=FULL)
    assert (verdict.code, verdict.evidence) == ("holding", "Only 48% of its model is on the GPU, with 1.0 GiB free")
    assert "num_gpu" not in verdict.advice
    assert verdict_on(serving("ollama", on_gpu_pct=100.0, own={"cpu_pct": 800.0}), load=STARVED).cause is None


@pytest.mark.parametrize(
    "server",
    [
        serving("vllm", own={"cpu_pct": 800.0}),
        serving(
            tokens=None, running=None, own={"cpu_pct": 800.0, "missing": {"server.requests_running": "warming_up"}}
        ),
        serving(own={"cpu_pct": 100.0}),
    ],
    ids=["it can't split a model", "it is loading", "one core works"],
)
def test_a_starved_server_gets_no_cause_on_weak_evidence(server):
    assert verdict_on(server, load=STARVED).cause is None


def test_a_flag_that_keeps_weights_on_the_cpu_is_named():
    own = {"cpu_pct": 800.0, "command": ("llama-server", "-ngl", "99", "--cpu-moe")}
    assert verdict_on(serving(own=own), load=STARVED).advice.startswith("--cpu-moe keeps weights there")


def test_a_gpu_that_crawls_has_no_room():
    assert verdict_on(serving(), mhz=400).cause is None


def test_two_servers_on_one_gpu_get_no_advice_about_their_code():
    assert verdict_on(serving("vllm"), serving("vllm", pid=8, own={"pid": 101}), util=40.0, sm=35.0).cause is None


def test_a_quota_holds_a_server_back_like_any_job():
    host = MadeUpHost(job(main=50, quota=0.5, throttled=90))
    assert verdict_on(serving(), util=40.0, sm=30.0, host=host).cause == "cpu_limit"


def test_a_server_speaks_for_its_gpu_only_while_nothing_else_works_there():
    queue = serving(running=2, waiting=14)
    assert verdict_on(queue, process(101)).cause is None
    assert verdict_on(queue, process(101, cpu_pct=0.0)).cause == "requests_queue"


def test_a_passing_queue_does_not_replace_the_cause():
    waiting = [0] * 6 + [3] * 3 + [0] * 6 + [3] * 6
    results = follow([gpu(processes=(serving(waiting=count),), **DECODING) for count in waiting])
    assert [cause for cause, _ in groupby(card.verdict.cause for card in results)] == ["few_requests", "requests_queue"]


def test_a_moment_in_which_most_answers_have_just_ended_is_no_cause():
    results = follow([gpu(processes=(serving(running=count),), **DECODING) for count in [16] * 6 + [1] * 9 + [16] * 6])
    assert {card.verdict.cause for card in results} == {None}
    results = follow([gpu(processes=(serving(running=count),), **DECODING) for count in [1] * 6 + [16]])
    assert [card.verdict.cause for card in results[-2:]] == ["few_requests", None]


# --- Programs that aren't Python


@pytest.mark.parametrize(
    ("host", "load", "cause"),
    [
        (job(main=100, threads=[100] * 7), STARVED, "partly_on_cpu"),
        (job(main=100, threads=[100] * 7), {"util": 50.0, "sm": 40.0}, "main_thread"),
        (job(main=100), STARVED, "main_thread"),
        (job(main=100), {"util": 30.0, "sm": 2.0}, "launch_bound"),
    ],
)
def test_a_program_that_is_not_python_gets_no_advice_about_python(host, load, cause):
    program = process(name="llama-cli", command=("./llama-cli", "-m", "a.gguf"))
    verdict = verdict_on(program, load=load, host=MadeUpHost(host))
    assert verdict.cause == cause
    assert not any(word in verdict.text for word in ("torch", "gputop why"))


def test_busy_threads_alone_make_no_model():
    program = process(name="gmx", command=("gmx", "mdrun"))
    verdict = verdict_on(program, load=STARVED, host=MadeUpHost(job(main=100, threads=[100] * 7)))
    assert (verdict.cause, "`perf`" in verdict.advice) == ("main_thread", True)


@pytest.mark.parametrize("fields", [{}, {"name": "ray::Trainer", "command": ("ray::Trainer",)}])
def test_a_python_job_with_busy_threads_has_no_model_on_the_cpu(fields):
    verdict = verdict_on(process(**fields), load=STARVED, host=MadeUpHost(job(main=100, threads=[100] * 7)))
    assert (verdict.cause, verdict.advice) == ("main_thread", "`gputop why` finds the line")


# --- At rest


def works_then_rests(own, cycles=1, rest_s=200):
    working = gpu(processes=(replace(own, util_pct=90.0, cpu_pct=100.0),))
    resting = gpu(processes=(replace(own, util_pct=0.0),), **STILL)
    return follow(([working] * 12 + [resting] * 12) * (cycles - 1) + [working] * 60 + [resting] * rest_s, probe=SPINS)


@pytest.mark.parametrize(
    "own",
    [
        process(command=("python", "main.py"), listens=True, cpu_pct=0.0),
        process(command=("python", "main.py"), listens=True, cpu_pct=0.0, progress=Progress(12, 30)),
        process(command=("python", "main.py", "--listen"), missing={"listens": "denied"}, cpu_pct=0.0),
        process(name="sglang::schedul", command=("sglang::scheduler",), cpu_pct=100.0),
        at_rest("sglang", cpu_pct=100.0),
    ],
    ids=["a web app", "one whose bar was cut short", "another user's", "a scheduler that spins", "one with figures"],
)
@pytest.mark.parametrize("cycles", [1, 4])
def test_what_takes_requests_only_holds_memory_after_its_last(own, cycles):
    results = works_then_rests(own, cycles)
    assert {(card.verdict.code, card.verdict.cause) for card in results[-194:]} == {("holding", None)}
    assert not any(word in card.verdict.text for card in results for word in ("checkpoint", "stops", "feed"))
    assert warned(results) == set()


@pytest.mark.parametrize(
    "fields", [{"rank": 0, "job": Job("launcher:7", "launcher", "torchrun", 7)}, {"listens": False}]
)
def test_a_flag_makes_no_server_of_a_job(fields):
    own = process(command=("python", "train.py", "--port", "29500"), cpu_pct=0.0, **fields)
    assert warned(works_then_rests(own)) == {"job_stalled"}


@pytest.mark.parametrize("fields", [{"progress": Progress(4100, 90_000)}, {"command": ("ray::Trainer",)}])
def test_a_port_on_the_side_makes_no_server_of_a_job(fields):
    assert warned(works_then_rests(process(listens=True, cpu_pct=0.0, **fields))) == {"job_stalled"}


@pytest.mark.parametrize(
    ("processes", "code"),
    [
        ((), "holding"),
        ((process(util_pct=None, cpu_pct=0.3),), "holding"),
        ((replace(at_rest("sglang", util_pct=None, cpu_pct=100.0), server=None),), "holding"),
        ((process(util_pct=None, cpu_pct=1.5),), "waiting"),
        ((process(util_pct=None, cpu_pct=None),), "waiting"),
    ],
)
def test_rocm_keeps_a_resting_gpu_a_little_busy(processes, code):
    assert verdict_on(*processes, load={"util": 4.0, "sm": None, "dram": 0.0}, vendor="amd").code == code


def test_a_pool_is_no_leak_and_no_lack_of_memory():
    def ticks(own):
        return [holding(replace(own, memory_bytes=min(second * GIB // 2, 79 * GIB))) for second in range(1, 200)]

    assert warned(follow(ticks(process()))) == {"memory_growing", "memory_near_full"}
    assert warned(follow(ticks(serving("vllm")))) == warned(follow(ticks(replace(serving(), server=None)))) == set()


# --- Stalls


def stalled_from(server, load, seconds=400):
    results = follow([gpu(processes=(server,), **load)] * seconds)
    return next((second for second, card in enumerate(results, 1) if warned([card]) == {"job_stalled"}), None)


def test_a_server_whose_requests_wait_while_it_makes_no_token_has_stalled():
    stuck = serving("sglang", tokens=0.0, running=2, waiting=14)
    cards = follow([[gpu(index, processes=(replace(stuck, pid=100 + index),), **STILL) for index in range(2)]] * 95)[-1]
    text = "Stalled: sglang::scheduler (PID 100) has 16 requests, and has made no token for 95 s."
    assert [[warning.text for warning in card.warnings] for card in cards] == [[text]] * 2
    assert cards[0].verdict.cause is None


def test_a_server_that_computes_may_be_reading_a_long_prompt():
    assert stalled_from(serving(tokens=0.0), STILL) == 90
    assert stalled_from(serving(tokens=0.0), DECODING) == 300
    assert stalled_from(serving(tokens=0.0, prompt_tokens_per_s=900.0), STILL) is None
    assert stalled_from(serving("sglang", tokens=None), DECODING) is None


@pytest.mark.parametrize(("before", "codes"), [(serving(), {"job_stalled"}), (at_rest(), set())])
def test_a_server_that_freezes_with_requests_has_stalled(before, codes):
    own = {"cpu_pct": 0.0, "missing": {"server.requests_running": "timeout"}}
    frozen = gpu(processes=(serving(tokens=None, running=None, waiting=None, own=own),), **STILL)
    assert warned(follow([gpu(processes=(before,))] + [frozen] * 95)) == codes
