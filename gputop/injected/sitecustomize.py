"""Python runs this as it starts, in each process of a job under `gputop run --why` or `--kernels`.

That may be any Python, even a helper script's 2.7, which would complain of newer syntax. So the work is elsewhere.
"""

import os
import sys

if __name__ == "sitecustomize":  # and not a module of gputop, which a tool such as pydoc may import
    # Nothing that fails here may touch the job.
    try:  # noqa: SIM105, since importing contextlib would slow each start
        __import__("gputop_startup").prepare_this_process()
    except Exception:
        pass

    # From here on the job starts as it would have, with the sitecustomize that this one hides.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _this = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # if there is none, Python expects just that ImportError
    finally:
        sys.modules.setdefault("sitecustomize", _this)
