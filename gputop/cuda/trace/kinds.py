"""What a kernel's name says of its work. The names are those of cuBLAS, cuDNN, CUTLASS, PyTorch, Triton, XLA and CuPy.

Mangled names hold the same words as readable ones, so none has to be demangled.
"""

import re
from functools import lru_cache
from typing import NamedTuple

# The first that matches decides.
_PATTERNS = {
    "fused": r"^triton_(poi|red|per|for)_|^(loop|input|wrapped)_|^fusion",  # named after all the operations around them
    "communication": r"nccl|nvshmem|cross_device_reduce|all_?reduce",
    "attention": r"flash|fmha|sdpa|attention",
    "layout": r"nchwToNhwc|nhwcToNchw",
    "convolution": r"fprop|dgrad|wgrad|convolve|conv[123]d|conv_depthwise|winograd|implicit_gemm|(s|\d)cudnn_",
    "matmul": r"gemm|gemv|nvjet|matmul|^triton_tem_|splitKreduce",
    "optimizer": r"Fused(Adam|Sgd|Adagrad)|multi_tensor_apply",
    "softmax": r"softmax",
    "normalization": r"(layer|batch|group|rms)_?norm|bn_(fw|bw)|GammaBeta|RowwiseMoments",
    "fft": r"fft",
    "indexing": r"index|gather|scatter|embedding|sort|topk|nll_loss",
    "reduction": r"reduc(?!ed_divisor)|pool|^cupy_(sum|mean|max|min)\b",
    "elementwise": r"elementwise|CatArray|dropout|^cupy_",
}
_KINDS = {kind: re.compile(pattern, re.IGNORECASE) for kind, pattern in _PATTERNS.items()}
MATRIX_KINDS = ("matmul", "convolution")

_FP64 = re.compile(r"f64f64|(?<![a-z])dgemm|_d\d+gemm|convolve_sgemmId|nvjet_(sm\d+_)?ddd")
_FP32_PIPES = re.compile(r"(?<![a-z])sgemm|f32f32_f32f32|scudnn")
_HALVES = re.compile(r"fp16|__half|bfloat16")  # which some shapes also send to the FP32 pipes, as in mixed precision
# Tensor cores want 16 bytes. That is 8 halves, or 4 floats, even if `s1688bf16gemm` rounds those to halves.
_UNALIGNED = re.compile(r"tensorop\w*_(bf16_|f16_|h\d+gemm)\w*align[124](?!\d)|tensorop_s\d+\w*gemm\w*align[12](?!\d)")


class KernelTraits(NamedTuple):
    """All but the kind are said only of matrix kernels."""

    kind: str
    is_fp64: bool = False
    leaves_out_tensor_cores: bool = False
    """It computes in the FP32 pipes."""
    is_unaligned: bool = False
    """It is the slow one that a library takes for sizes that its fast ones can't read."""


@lru_cache(maxsize=4096)
def traits_of(symbol: str) -> KernelTraits:
    kind = next((kind for kind, pattern in _KINDS.items() if pattern.search(symbol)), "other")
    if kind not in MATRIX_KINDS:
        return KernelTraits(kind)
    if _FP64.search(symbol):  # these are named `align1` too, as one double is all that they need
        return KernelTraits(kind, is_fp64=True)
    is_plain_fp32 = bool(_FP32_PIPES.search(symbol)) and not _HALVES.search(symbol)
    return KernelTraits(kind, leaves_out_tensor_cores=is_plain_fp32, is_unaligned=bool(_UNALIGNED.search(symbol)))
