"""The command line. Each command is a module with `build_parser()` and `run(args)`, imported only when used."""

import argparse
import gc
import io
import logging
import os
import sys
from contextlib import suppress
from importlib import import_module

from gputop import debug
from gputop.errors import GputopError, UsageError

COMMANDS = {
    "load": "put a load of known size on a GPU",
    "validate": "hold the readings against known loads",
    "run": "run a job, then report on its use of the GPU",
    "occupancy": "work out a kernel's occupancy and what limits it",
    "pick": "choose free GPUs, or run a command on them",
    "serve": "export metrics for Prometheus",
    "doctor": "say what works on this machine, and how to mend the rest",
    "completion": "print a completion script for bash or zsh",
}


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    name, words = (words[0], words[1:]) if words and words[0] in COMMANDS else ("monitor", words)
    _replace_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # a process name must not break a narrow code page
    command = import_module(f"gputop.cli.{name}")
    try:
        args = _parse(command.build_parser(), words)
        if getattr(args, "debug", False):
            debug.log_to(logging.StreamHandler())
        code: int = command.run(args)
        sys.stdout.flush()
    except GputopError as error:
        complain(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        return _output_failed(error)
    if argv is None:
        gc.freeze()  # the process is ending, and a last search for garbage would only delay that
    return code


def _replace_closed_streams() -> None:
    """After `<&-` or `>&-`, the next file to be opened would take that stream's number."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            nothing = open(os.devnull, mode)  # noqa: SIM115 - it stays open for good
            setattr(sys, name, nothing)
            setattr(sys, f"__{name}__", nothing)


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """Every command takes the flags that an alias might carry, whether or not it has a use for them."""
    for flag in ("--ascii", "--no-color", "--readonly"):
        with suppress(argparse.ArgumentError):
            parser.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    return parser.parse_args(words)


def complain(message: str) -> None:
    from gputop.text import printable

    print(f"gputop: {printable(message)}", file=sys.stderr)


def _output_failed(error: OSError) -> int:
    import errno

    closed = error.errno == errno.EPIPE or (sys.platform == "win32" and error.errno == errno.EINVAL)
    if not closed:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO):
            raise error
        complain(f"can't write the output: {error.strerror}")
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own last flush fails too
    return 0 if closed else 1
