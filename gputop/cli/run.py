"""`gputop run`: `time` for GPUs. Once the command line is accepted, nothing that fails here may touch the job."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING

from gputop.cli import complain, options
from gputop.errors import GputopError, UsageError

if TYPE_CHECKING:
    from gputop.cuda.trace.summary import Trace
    from gputop.jobs.report import Report

_EXAMPLES = """examples:
  gputop run -- python train.py
  gputop run --kernels --report report.json -- ./app"""


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("run", "Run a job, then report on its use of the GPU, on stderr.", _EXAMPLES)
    parser.usage = "%(prog)s [--kernels] [--report FILE] [options] -- CMD..."
    parser.add_argument("--kernels", action="store_true", help="also trace the job's kernels (Linux)")
    parser.add_argument("--report", metavar="FILE", help="save the report as JSON")
    options.add_gpu(parser, "report on these GPUs (default: those that the job uses)")
    options.add_sampling(parser)
    options.add_style(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD", help="the job and its arguments")
    return parser


def run(args: argparse.Namespace) -> int:
    import tempfile
    from pathlib import Path

    from gputop.host.launch import Launch, NotStarted, end_as
    from gputop.jobs.watch import JobWatch

    command = args.command[args.command[:1] == ["--"] :]
    if not command:
        raise UsageError("give the job to run, as in: gputop run -- python train.py")
    if args.report is not None:
        _check_writable(args.report)
    notes: list[str] = []
    with ExitStack() as stack:
        variables: dict[str, str] = {}
        if args.kernels:
            with _contained("kernels are not traced", args, notes):
                from gputop.cuda.trace import injection

                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gputop-", ignore_cleanup_errors=True))
                variables = injection.environment(command[0], Path(folder))
        watch = stack.enter_context(JobWatch(options.sampler_config(args)._replace(energy=True)))
        watch.wait_for_baseline(args.gpu)
        try:
            job = Launch(command, variables)
        except NotStarted as error:
            complain(str(error))
            return error.exit_code
        with _contained("the job is not watched", args, notes):
            watch.begin(job)
        status = job.wait()
        with _contained("no report", args, notes):
            watch.end()
            trace = None
            if variables:
                with _contained("the kernel trace can't be read", args, notes):
                    from gputop.cuda.trace import records, summary

                    trace = summary.summarize(records.read(Path(folder)), watch.busy_alone_s())
            report = watch.report(command[:1] if args.redact else command, job, status, trace.gpus if trace else ())
            with _contained(f"can't save {args.report}", args, notes):
                _save(args.report, report, trace, notes)
            _show(report, trace, args)
    return end_as(status)


@contextmanager
def _contained(consequence: str, args: argparse.Namespace, notes: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        notes.append(f"{consequence}: {error if isinstance(error, GputopError | OSError) else repr(error)}")
        with suppress(OSError):
            complain(notes[-1])
            if args.debug:
                sys.excepthook(type(error), error, error.__traceback__)


def _check_writable(path: str) -> None:
    """Before the job, not after its hours; and without emptying an older report yet."""
    if path == "-":
        raise UsageError("--report needs a file: stdout belongs to the job")
    try:
        if not os.path.lexists(path):
            open(path, "x").close()
            os.remove(path)
        elif os.path.isfile(path) or os.path.isdir(path):
            open(path, "a").close()
    except OSError as error:
        raise UsageError(f"can't write the report to {path}: {error.strerror}") from None


def _save(path: str | None, report: Report, trace: Trace | None, notes: list[str]) -> None:
    from msgspec.structs import asdict

    from gputop.model import encode
    from gputop.text import storable

    if path:
        data = encode(asdict(report) | {"notes": report.notes + [storable(n, 1000) for n in notes], "trace": trace})
        # Only for its owner, like a recording: the command line can hold secrets.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data + b"\n")


def _show(report: Report, trace: Trace | None, args: argparse.Namespace) -> None:
    from gputop.jobs.report_text import render
    from gputop.text import to_ascii

    cells = 160  # a log has room for more of each kernel's name
    with suppress(OSError):
        cells = os.get_terminal_size(sys.stderr.fileno()).columns or cells
    lines = render(report, cells)
    if trace:
        from gputop.cuda.trace import table

        lines += ["", *table.render(trace, cells)]
    text = "\n".join(lines)
    try:
        print(to_ascii(text) if options.wants_ascii(args) else text, file=sys.stderr, flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # or Python's last flush fails too, and changes the exit code
