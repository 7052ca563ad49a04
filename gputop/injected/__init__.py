"""All the code that gputop ever puts into a job, which only `run --why` and `run --kernels` do.

The C files make up the tracer, which the CUDA driver loads. As each Python process starts, `sitecustomize.py`
runs `gputop_startup.py`.
"""

import os
from pathlib import Path

FOLDER = Path(__file__).parent


def python_environment() -> dict[str, str]:
    """The variables that make a job's Python run `sitecustomize.py`."""
    folders = [str(FOLDER), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
