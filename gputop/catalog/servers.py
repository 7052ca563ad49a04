"""One description for each inference server. Another that publishes Prometheus metrics needs only its own here."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from gputop.model import Process
from gputop.text.commands import TELLING_WORDS, flag_among, short_command, value_of_flag


class Metric(NamedTuple):
    name: str
    mode: str | None = None
    """Only the series that have this label count."""
    is_late: bool = False
    """It moves only when a request ends."""


class Metrics(NamedTuple):
    """What `/metrics` gives. Releases differ, so of each figure the first that is there counts."""

    tokens: Sequence[Metric]
    prompt_tokens: Sequence[Metric]
    running: Sequence[Metric]
    waiting: Sequence[Metric]
    kv_cache: Sequence[Metric] = ()
    """From 0 to 1."""
    preemptions: Sequence[Metric] = ()
    decodes: Sequence[Metric] = ()
    requests_per_decode: Sequence[Metric] = ()
    """The mean since the start. With `decodes` it counts the tokens of answers that have not ended."""


class Offload(NamedTuple):
    """What to do about a model that is partly on the CPU."""

    with_room: str
    without_room: str
    flags: tuple[str, ...] = ()
    """Those that put weights there, however many layers the GPU is given."""
    layer_flags: tuple[str, ...] = ()

    def flag_in(self, command: Sequence[str]) -> str | None:
        return flag_among(command, self.flags)

    def layers_in(self, command: Sequence[str]) -> float | None:
        """How many the GPU is given. It is None where the program chooses."""
        given = value_of_flag(command, self.layer_flags) or ""
        if given == "all":
            return math.inf
        return float(given) if given.isdecimal() else None


LLAMA_CPP_OFFLOAD = Offload(
    with_room="raise -ngl until all layers are on the GPU",
    without_room="lower -c or use a smaller quantization, so that -ngl can take all layers",
    flags=("--cpu-moe", "-cmoe", "--n-cpu-moe", "-ncmoe", "--override-tensor", "-ot"),
    layer_flags=("-ngl", "--n-gpu-layers", "--gpu-layers"),
)


class ServerKind(NamedTuple):
    label: str
    listener: str
    """A pattern for the start of the command that listens, without an interpreter or a folder."""
    worker: str | None
    """Likewise for its descendant on the GPU, or for the name of that one's job."""
    default_ports: tuple[int, ...]
    metrics: Metrics | None
    more_slots: str = ""
    """What to change so that it runs more requests at once."""
    more_cache: str = ""
    offload: Offload | None = None
    """Only for a server that can compute a part of its model on the CPU."""
    metrics_on_flag: str = ""
    metrics_off_flag: str = ""
    if_it_is_late: str = ""
    """A sentence for when it gives no answer in time."""
    model_flags: tuple[str, ...] = ()
    """The word after the first of these names the model, unless the server does."""
    not_http_flags: tuple[str, ...] = ()
    """With one of these, it has no one port that speaks plain HTTP."""
    binds_before_loading: bool = True
    """Then it would not have got as far as the GPU if another program had its port."""


# Ollama comes first, since its runner may be llama.cpp's server.
SERVERS = {
    "ollama": ServerKind(
        "Ollama",
        listener=r"ollama(\.exe)? (serve|start)\b",
        worker=r"ollama(\.exe)? runner\b|ollama_llama_server",
        default_ports=(11434,),
        metrics=None,
        offload=Offload(
            with_room="raise num_gpu or lower num_ctx, and load the model again",
            without_room="lower num_ctx or OLLAMA_NUM_PARALLEL, or use a smaller model or quantization",
        ),
    ),
    "llama.cpp": ServerKind(
        "llama.cpp",
        listener=r"llama-server(\.exe)?( |$)|llama(\.exe)? server?\b",
        worker=None,
        default_ports=(8080, 9931),
        metrics=Metrics(
            tokens=[Metric("llamacpp:tokens_predicted_total", is_late=True)],
            prompt_tokens=[Metric("llamacpp:prompt_tokens_total")],
            running=[Metric("llamacpp:requests_processing")],
            waiting=[Metric("llamacpp:requests_deferred")],
            decodes=[Metric("llamacpp:n_decode_total")],
            requests_per_decode=[Metric("llamacpp:n_busy_slots_per_decode")],
        ),
        more_slots="raise -np and -c",
        offload=LLAMA_CPP_OFFLOAD,
        metrics_on_flag="--metrics",
        if_it_is_late="If it has many clients, give it more --threads-http than that.",
        model_flags=("-a", "--alias", "-hf", "--hf-repo", "-m", "--model"),
        not_http_flags=("--ssl-key-file",),
    ),
    "vllm": ServerKind(
        "vLLM",
        listener=r"vllm(\.entrypoints\.cli\.main)? serve\b|vllm\.entrypoints\.[\w.]*api_server",
        worker=r"VLLM::|vllm$",
        default_ports=(8000,),
        metrics=Metrics(
            tokens=[Metric("vllm:generation_tokens_total")],
            prompt_tokens=[Metric("vllm:prompt_tokens_total")],
            running=[Metric("vllm:num_requests_running")],
            waiting=[Metric("vllm:num_requests_waiting")],
            kv_cache=[Metric("vllm:kv_cache_usage_perc"), Metric("vllm:gpu_cache_usage_perc")],
            preemptions=[Metric("vllm:num_preemptions_total")],
        ),
        more_slots="raise --max-num-seqs",
        more_cache="raise --gpu-memory-utilization, or set --kv-cache-dtype fp8",
        metrics_off_flag="--disable-log-stats",
        model_flags=("--served-model-name", "--model", "serve"),
        not_http_flags=("--ssl-keyfile", "--uds", "--grpc", "--headless", "--data-parallel-multi-port-external-lb"),
    ),
    "sglang": ServerKind(
        "SGLang",
        listener=r"sglang\.launch_server\b|sglang serve\b",
        worker=r"sglang::|sglang$",
        default_ports=(30000,),
        metrics=Metrics(
            tokens=[
                Metric("sglang:realtime_tokens_total", mode="decode"),
                Metric("sglang:generation_tokens_total", is_late=True),
            ],
            prompt_tokens=[
                Metric("sglang:realtime_tokens_total", mode="prefill_compute"),
                Metric("sglang:prompt_tokens_total", is_late=True),
            ],
            running=[Metric("sglang:num_running_reqs")],
            waiting=[Metric("sglang:num_queue_reqs")],
            kv_cache=[Metric("sglang:token_usage")],
            preemptions=[Metric("sglang:num_retracted_requests_total")],
        ),
        more_slots="raise --max-running-requests",
        more_cache="raise --mem-fraction-static, or set --kv-cache-dtype fp8_e4m3",
        metrics_on_flag="--enable-metrics",
        model_flags=("--served-model-name", "--model-path", "--model"),
        not_http_flags=("--ssl-keyfile", "--grpc-mode"),
        binds_before_loading=False,
    ),
}


def kind_by_name(process: Process) -> str | None:
    """The server that it may be a part of. A script can also use the same engine by itself, with no port."""
    return _kind_of((process.command or ())[:TELLING_WORDS], process.job.name if process.job else "")


@lru_cache(maxsize=1024)  # it is asked about each process on each tick
def _kind_of(command: tuple[str, ...], job_name: str) -> str | None:
    names = short_command(command), job_name
    for code, kind in SERVERS.items():
        if any(re.match(pattern, name) for pattern in (kind.listener, kind.worker) if pattern for name in names):
            return code
    return None
