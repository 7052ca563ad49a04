"""Tells which machine-learning framework a process has loaded, from its libraries. It may block."""

import logging
import re
import sys
from pathlib import Path

import psutil

logger = logging.getLogger(__name__)

_LIBRARIES = {
    "PyTorch": r"(lib)?torch_(cuda|hip|cpu|python)",
    "TensorFlow": r"(lib|_pywrap_)tensorflow",
    "JAX": r"xla_(cuda_plugin|extension)|libjax_common",
    "ONNX Runtime": r"(lib)?onnxruntime",
    "TensorRT": r"(lib)?nvinfer",
    "PaddlePaddle": r"libpaddle",
}


def framework_of(pid: int) -> str | None:
    """None if it has loaded none, or if that can't be read."""
    try:
        paths = _mapped_files(pid)
    except (psutil.Error, OSError) as error:
        logger.debug("libraries of PID %s: %r", pid, error)
        return None
    for name, library in _LIBRARIES.items():
        if re.search(rf"[/\\](?:{library})[^/\\\n]*\.(so|dll|pyd)\b", paths):
            return name
    return None


def _mapped_files(pid: int) -> str:
    if sys.platform == "linux":  # psutil reads smaps, for which the kernel walks all of the job's pages
        return Path(f"/proc/{pid}/maps").read_text(errors="replace")
    return "\n".join(mapping.path for mapping in psutil.Process(pid).memory_maps())
