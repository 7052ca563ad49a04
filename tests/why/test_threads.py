"""Which thread of a process stands for it."""

import pytest

from gputop.why.stacks import Frame, StackSpan, stretch_of

LIB = "/usr/lib/python3.12"


def own(*functions):
    return tuple(Frame("/home/ann/train.py", len(name), name) for name in functions)


def library(file, *functions):
    return tuple(Frame(f"{LIB}/{file}", 1, name) for name in functions)


def spans(*stacks):
    return [StackSpan(n / len(stacks), (n + 1) / len(stacks), stack) for n, stack in enumerate(stacks)]


TOP, DEEP = own("<module>"), own("<module>", "main", "serve")
LOOP = library("asyncio/base_events.py", "run_forever", "_run_once") + library("selectors.py", "select")
EVENT = library("threading.py", "Event.wait", "Condition.wait")
FUTURE = library("concurrent/futures/_base.py", "Future.result") + EVENT[1:]
QUEUE = library("queue.py", "Queue.get") + EVENT[1:]
TORCH = library("site-packages/torch/distributed/distributed_c10d.py", "all_reduce")
RAY = library("site-packages/ray/_private/workers/default_worker.py", "<module>", "main_loop")

THREAD = library("threading.py", "Thread._bootstrap")
WATCHDOG = spans(THREAD + own("watch"))
MONITOR = spans(*[THREAD + own("monitor"), THREAD + own("monitor", "poll")] * 5)
POOL = [spans(THREAD + own("pooled", "next_task", "take") + QUEUE)] * 3
HUNG = spans(THREAD + own("train", "step"))
IN_TORCH = spans(THREAD + own("train") + TORCH)


@pytest.mark.parametrize(
    ("main", "has_slept", "gives_way"),
    [
        ([DEEP + LOOP], False, True),
        ([DEEP + LOOP] * 19 + [DEEP + LOOP[:2] + own("heartbeat")], False, True),
        ([DEEP + library("asyncio/runners.py", "Runner.run")], False, True),  # uvloop has no frames
        ([DEEP + library("socketserver.py", "serve_forever")], False, True),
        ([RAY], False, True),
        ([DEEP + EVENT], False, True),
        ([DEEP + FUTURE], False, True),
        ([TOP], True, True),
        ([TOP + QUEUE], True, True),
        ([TOP], False, False),  # it spins in a call that waits for the GPU
        ([TOP + TORCH], True, False),
        ([DEEP], True, False),
        ([DEEP + QUEUE], True, False),
        ([DEEP + FUTURE] * 19 + [own("<module>", "step")], False, False),
        ([TOP + LOOP[:2] + own("train")], False, False),  # as a notebook's cell does
        ([RAY, RAY + TORCH], False, False),
    ],
)
def test_only_a_main_thread_that_has_no_part_in_the_work_gives_way(main, has_slept, gives_way):
    main = spans(*main)
    stretch = stretch_of([WATCHDOG, *POOL, HUNG, main], main_has_slept=has_slept)
    assert stretch.main_thread == (HUNG if gives_way else main)


@pytest.mark.parametrize("main", [[TOP], [DEEP + EVENT], [TOP + LOOP] * 19 + [TOP + LOOP[:2] + own("train")]])
def test_a_watchdog_or_an_idle_pool_does_not_stand_for_a_job(main):
    assert stretch_of([WATCHDOG, *POOL, spans(*main)], main_has_slept=True).main_thread == spans(*main)


def test_a_thread_that_hangs_in_the_framework_comes_before_one_that_moves():
    assert stretch_of([MONITOR, IN_TORCH, HUNG, spans(RAY)]).main_thread == IN_TORCH
