"""The stacks of one process over a few seconds, and which of its threads is the one that feeds the GPU."""

from collections import Counter
from typing import NamedTuple

from gputop.why.chrometrace import Stay
from gputop.why.places import file_name, place_of

_MAIN_FUNCTIONS = ("<module>", "_run_module_as_main")
_JOINING_FUNCTIONS = ("join", "_shutdown")


class Stretch(NamedTuple):
    pid: int
    """That of the process on the GPU, also for a worker."""
    main_thread: list[Stay]
    """If Python's main thread only waits for another to end, it is that other thread."""
    other_threads: list[list[Stay]]
    """Those that were in the user's own code. Libraries keep many threads that only wait."""
    is_of_a_worker: bool

    @property
    def end(self) -> float:
        return max(stays[-1].end for stays in (self.main_thread, *self.other_threads))


def stretch_of(pid: int, threads: list[list[Stay]], is_of_a_worker: bool = False) -> Stretch:
    main_then_liveliest = sorted(threads, key=lambda stays: (_is_main(stays), len(stays)), reverse=True)
    main, *others = map(_without_torn, main_then_liveliest)
    others = list(filter(_runs_own_code, others))
    if others and all(map(_joins_a_thread, main)):
        main = others.pop(0)
    return Stretch(pid, main, others, is_of_a_worker)


def moves(stays: list[Stay]) -> bool:
    return len({stay.frames for stay in stays}) > 1


def _is_main(stays: list[Stay]) -> bool:
    """Once the script has ended, the main thread waits for the others in `threading._shutdown`."""
    return any(stay.frames[0].function in (*_MAIN_FUNCTIONS, "_shutdown") for stay in stays)


def _runs_own_code(stays: list[Stay]) -> bool:
    return any(place_of(stay.frames).is_own for stay in stays)


def _joins_a_thread(stay: Stay) -> bool:
    return any(
        frame.function.endswith(_JOINING_FUNCTIONS) and file_name(frame.file) == "threading.py" for frame in stay.frames
    )


def _without_torn(stays: list[Stay]) -> list[Stay]:
    """A thread runs on while it is read, so now and then its stack lacks the outer frames."""
    [(outermost, _)] = Counter(stay.frames[0].function for stay in stays).most_common(1)
    return [stay for stay in stays if stay.frames[0].function in (outermost, *_MAIN_FUNCTIONS)]
