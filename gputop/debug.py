"""The log of what gputop works around, for `--debug`."""

import sys
import time
from collections.abc import Callable

sink: Callable[[str], None] | None = None


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def swallowed(where: str, error: BaseException | str) -> None:
    if sink:
        cause = error if isinstance(error, str) else f"{type(error).__name__}: {error}"
        sink(f"debug {time.strftime('%H:%M:%S')} {ascii(f'{where}: {cause}')[1:-1]}")
