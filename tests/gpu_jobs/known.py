"""The jobs with one known mistake or none, and the finding that is right for each. The findings are model-labelled."""

from pathlib import Path
from typing import NamedTuple

TORCH, JAX, CUPY = "mistakes.py", "mistakes_jax.py", "mistakes_cupy.py"
VISION = ("torchvision",)
COMPILER = ("torch._inductor.compile_fx", "torch._inductor.codegen.triton")


class KnownJob(NamedTuple):
    file: str
    code: str | None  # None for a healthy job
    planted: bool = False  # whether the finding should name a line with the comment "planted: NAME"
    imports: tuple[str, ...] = ()  # slow imports that only this job needs


JOBS = {
    "item_loop": KnownJob(TORCH, "frequent_syncs", True, VISION),
    "empty_cache": KnownJob(TORCH, "cache_emptied", True),
    "anomaly": KnownJob(TORCH, "debug_mode"),
    "cudnn_shapes": KnownJob(TORCH, "changing_shapes", True, VISION),
    "jax_shapes": KnownJob(JAX, "changing_shapes", True),
    "remote_reward": KnownJob(TORCH, "blocked", True),
    "simulators": KnownJob(TORCH, "workers_in_turn", True),
    "pageable": KnownJob(TORCH, "pageable_copies", True, VISION),
    "naive_attention": KnownJob(TORCH, "unfused_kernels", True),
    "odd_vocabulary": KnownJob(TORCH, "unaligned_shapes", True),
    "float64": KnownJob(TORCH, "float64", True),
    "launch_blocking": KnownJob(TORCH, "debug_mode"),
    "no_amp": KnownJob(TORCH, "tensor_unused"),
    "nchw": KnownJob(TORCH, "layout_conversions", False, VISION),
    "conv_bias": KnownJob(TORCH, "redundant_bias", True),
    "handmade_gelu": KnownJob(TORCH, "unfused_kernels", True),
    "looped_optimizer": KnownJob(TORCH, "unfused_kernels", True),
    "made_on_cpu": KnownJob(TORCH, "main_thread", True),
    "grad_norms": KnownJob(TORCH, "frequent_syncs", True),
    "masked_select": KnownJob(TORCH, "frequent_syncs", True),
    "round_trip": KnownJob(TORCH, "pageable_copies", True),
    "pinned_serial": KnownJob(TORCH, "serial_copies", True),
    "tiny_kernels": KnownJob(TORCH, "launch_bound", True),
    "small_batch": KnownJob(TORCH, "small_grids", True),
    "recompiles": KnownJob(TORCH, "changing_shapes", True, COMPILER),
    "no_workers": KnownJob(TORCH, "main_thread", False, (*VISION, "slow_jobs")),
    "oversubscribed": KnownJob(TORCH, "too_many_threads"),
    "cupy_syncs": KnownJob(CUPY, "frequent_syncs", True),
    "cupy_no_pool": KnownJob(CUPY, "cache_emptied", True),
    "cupy_stencil": KnownJob(CUPY, "unfused_kernels", True),
    "healthy_transformer": KnownJob(TORCH, None),
    "healthy_resnet": KnownJob(TORCH, None, False, VISION),
    "healthy_llama": KnownJob(TORCH, None, False, ("transformers.models.llama.modeling_llama",)),
    "healthy_graph": KnownJob(TORCH, None),
    "healthy_compiled": KnownJob(TORCH, None, False, COMPILER),
    "healthy_inference": KnownJob(TORCH, None, False, VISION),
    "healthy_jax": KnownJob(JAX, None),
    "healthy_cupy": KnownJob(CUPY, None),
}


def planted_lines(name):
    """The numbers of the lines in the job's file, any of which its finding may name."""
    lines = Path(__file__).with_name(JOBS[name].file).read_text().splitlines()
    return [number for number, line in enumerate(lines, 1) if line.endswith(f"# planted: {name}")]
