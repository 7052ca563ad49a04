"""What `gputop why --json` prints."""

from msgspec import Struct

from gputop.model import Verdict

ANSWER_SCHEMA = 1


class Line(Struct, frozen=True):
    """`calls` is the Python function that the line had called, and `source` the line's text.

    `inside` is the function, deeper in an installed package, in which most of the line's time went, if there is one.
    """

    file: str
    line: int
    function: str
    calls: str | None
    inside: str | None
    share_pct: float
    source: str | None


class RankGroup(Struct, frozen=True):
    """The processes that stand at one line. Those without a rank come last in `pids`, and are not in `ranks`."""

    ranks: list[int]
    pids: list[int]
    file: str
    line: int
    function: str
    calls: str | None
    source: str | None


class JobAnswer(Struct, frozen=True):
    """`stacks` is sampled, denied, not_python or unavailable.

    `still_pct` is the share of the sampled time in which the GPU stood still, and the lines' shares are of that time.
    `library_lines` are where the main thread was when none of the user's own code was on its stack.
    """

    pids: list[int]
    command: tuple[str, ...] | None
    gpus: list[int]
    verdict: Verdict
    stacks: str
    still_pct: float | None
    lines: list[Line]
    library_lines: list[Line]
    worker_lines: list[Line]
    ranks: list[RankGroup]
    advice: str | None
    notes: list[str]


class WhyAnswer(Struct, frozen=True):
    schema: int
    seconds: float
    jobs: list[JobAnswer]
