"""The answer of `gputop why`, for the job that was selected."""

import threading
import time
from collections.abc import Iterator
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop import units
from gputop.errors import GputopError
from gputop.text.document import Block, Heading, Paragraph
from gputop.text.styles import DIM, PLAIN, bold
from gputop.tui.data.store import Store
from gputop.tui.data.view import View
from gputop.tui.drawing import status
from gputop.tui.screens.keys import key
from gputop.tui.screens.page import DetailsPage
from gputop.tui.widgets.document import DocumentView
from gputop.why import text
from gputop.why.answer import Answer, JobAnswer
from gputop.why.inquiry import DEFAULT_SECONDS, Inquiry


class WhyPage(DetailsPage):
    BINDINGS: ClassVar[list[BindingType]] = [key("y", "ask_again", footer="Again")]

    def __init__(self, store: Store, view: View, pid: int | None) -> None:
        """Without a PID it is about each of the user's jobs."""
        super().__init__(store, view)
        self._pid = pid
        self._document = DocumentView()
        self._inquiry: Inquiry | None = None
        self._outcome: Answer | GputopError | None = None
        self._changed_at = time.monotonic()
        """When the watching began, and then when it ended."""

    def compose_details(self) -> ComposeResult:
        yield self._document

    def on_mount(self) -> None:
        self.action_ask_again()

    def on_unmount(self) -> None:
        if self._inquiry:
            self._inquiry.close()

    def action_ask_again(self) -> None:
        if self._inquiry and self._outcome is None:
            return
        self._outcome = None
        self._changed_at = time.monotonic()
        config = self.store.sampler_config
        if config.counters == "profiler":  # the screen's own has the counters, and there can be only one
            config = config._replace(counters="auto")
        try:
            self._inquiry = Inquiry(config, self._pid, DEFAULT_SECONDS)
        except GputopError as error:
            self._outcome = error
        else:
            # Textual would wait for a worker at exit, and a driver can be stuck for good.
            threading.Thread(target=self._watch, args=[self._inquiry], daemon=True).start()

    def _watch(self, inquiry: Inquiry) -> None:
        try:
            inquiry.watch()
            self._outcome = inquiry.answer()
        except GputopError as error:
            self._outcome = error
        self._changed_at = time.monotonic()
        self.outdated()

    def show_details(self) -> None:
        self._document.show(list(self._blocks()))

    def _blocks(self) -> Iterator[Block]:
        outcome = self._outcome
        passed = units.duration(time.monotonic() - self._changed_at)
        if outcome is None:
            yield f"Reading Python stacks for {units.duration(DEFAULT_SECONDS)}: {passed} so far…"
        elif isinstance(outcome, GputopError):
            yield str(outcome)
        elif not outcome.jobs:
            yield "No job of yours is on a GPU."
        else:
            yield Paragraph([(f"Watched for {units.duration(outcome.seconds)}, until {passed} ago.", DIM)])
            for job in outcome.jobs:
                yield from _job_blocks(job)


def _job_blocks(job: JobAnswer) -> Iterator[Block]:
    verdict_style = bold(status.style_of(job.verdict.code))
    yield ""
    yield Heading(text.title(job))
    yield Paragraph([(text.verdict_name(job), verdict_style), (f"  {job.verdict.text}", PLAIN)])
    yield from text.remarks(job)
