"""`gputop report`: the jobs and events of a recording, or the jobs of two side by side."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from gputop.cli import complain, options
from gputop.codec import encode
from gputop.errors import UsageError
from gputop.recording.reader import Reader
from gputop.report import comparison, text
from gputop.report.model import REPORT_SCHEMA, JobsReport
from gputop.report.reading import read_report
from gputop.sources.filters import Filter
from gputop.text import printable
from gputop.text.printer import Printer

_EXAMPLES = """examples:
  gputop --record night.jsonl.gz       # until stopped
  gputop report night.jsonl.gz
  gputop report fp32.jsonl.gz bf16.jsonl.gz"""
_LOG_CELLS = 140


def build_parser() -> argparse.ArgumentParser:
    parser = options.new_parser("report", "Tell the jobs and events of a recording, or compare two.", _EXAMPLES)
    parser.add_argument("file", metavar="FILE", help="a recording, or any saved JSON output")
    parser.add_argument("other", nargs="?", metavar="OTHER", help="another, whose jobs are set beside the first's")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    options.add_selection(parser)
    parser.add_argument("--redact", action="store_true", help="drop the arguments of commands")
    options.add_style(parser)
    return parser


def run(args: argparse.Namespace) -> int:
    paths = [args.file] if args.other is None else [args.file, args.other]
    if "" in paths:
        raise UsageError("a file's name is empty")
    options.obey_redact_setting(args)
    with ExitStack() as stack:
        readers = [stack.enter_context(closing(Reader(path))) for path in paths]  # a bad second file is refused at once
        stories = [_read(reader, path, options.filter_of(args)) for reader, path in zip(readers, paths, strict=True)]
    if args.json:
        print(encode(stories[0] if len(stories) == 1 else {"schema": REPORT_SCHEMA, "reports": stories}).decode())
        return 0
    printer = Printer.for_terminal(sys.stdout, options.wants_ascii(args), _LOG_CELLS)
    if len(stories) == 1:
        printer.print(text.document(stories[0], paths[0], printer.cells))
    else:
        first, second = map(comparison.Named, paths, stories)
        printer.print(comparison.document(first, second, printer.cells))
    return 0


def _read(reader: Reader, path: str, wanted: Filter) -> JobsReport:
    with _progress_bar(path) as on_progress:
        return read_report(reader, wanted, on_progress, on_skipped=complain)


@contextmanager
def _progress_bar(path: str) -> Iterator[Callable[[float], None]]:
    """Gives the function that takes the share that is done."""
    if not sys.stderr.isatty():
        yield lambda share: None
        return
    from rich import progress
    from rich.console import Console

    name = progress.TextColumn("{task.description}", markup=False)
    parts = (name, progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
    with progress.Progress(*parts, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(printable(f"Reading {path}"), total=1)
        yield lambda share: bar.update(task, completed=share)
