"""Shows the log for `--debug`. Modules write to it through `logging`, whenever they work around an error."""

import logging

from gputop.text import printable

_WITH_TIME = "debug %(asctime)s %(message)s"


class _PrintableFormatter(logging.Formatter):
    """A message can hold text from a driver or from another process."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def log_to(handler: logging.Handler, line_format: str = _WITH_TIME) -> None:
    """From now on the whole log goes to this handler, and to no other."""
    handler.setFormatter(_PrintableFormatter(line_format, "%H:%M:%S"))
    logger = logging.getLogger("gputop")
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG)
