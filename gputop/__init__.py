"""See whether a GPU is really working, and why not.

The names in `__all__` are the public interface. Everything else in this package is private.
"""

TYPE_CHECKING = False  # importing `typing` for this would slow down every start of the command
if TYPE_CHECKING:
    from gputop.api import snapshot, watch
    from gputop.collector import Collector
    from gputop.errors import GputopError
    from gputop.model import Gpu, Host, Process, Snapshot, Verdict

__version__ = "0.3.0"
__all__ = [
    "Collector",
    "Gpu",
    "GputopError",
    "Host",
    "Process",
    "Snapshot",
    "Verdict",
    "__version__",
    "snapshot",
    "watch",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    homes = {"snapshot": "api", "watch": "api", "Collector": "collector", "GputopError": "errors"}
    return getattr(import_module(f"gputop.{homes.get(name, 'model')}"), name)


def __dir__() -> list[str]:
    return __all__
