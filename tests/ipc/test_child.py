import sys
import threading

import pytest

from gputop.ipc.child import ChildEndedError, ChildHungError, ChildProcess
from tests.support.streams import wait_until


@pytest.fixture
def start():
    started = []

    def run(program, **options):
        started.append(ChildProcess([sys.executable, "-S", "-u", "-c", program], **options))
        return started[-1]

    yield run
    for child in started:
        child.stop()


def next_text(child):
    return child.receive(30).text.strip()


def test_every_line_comes_before_the_end_and_its_cause(start):
    child = start("print('one'); print('two'); raise SystemExit('last words')")
    wait_until(lambda: not child.alive)
    assert [next_text(child), next_text(child)] == [b"one", b"two"]
    with pytest.raises(ChildEndedError) as end:
        child.receive(30)
    assert (end.value.status, end.value.last_stderr_line) == (1, "last words")


def test_a_request_is_owed_an_answer(start):
    child = start("print('ready'); print(input())")
    assert (child.has_answered, child.is_answer_pending) == (False, True)
    assert (next_text(child), child.has_answered, child.is_answer_pending) == (b"ready", True, False)
    child.send(b"again\n")
    assert child.is_answer_pending
    assert next_text(child) == b"again"


def test_silence_is_a_hang_only_after_the_timeout(start):
    child = start("input()")
    assert child.receive(30, wait_s=0.05) is None
    with pytest.raises(ChildHungError):
        child.receive(0.01, wait_s=0)


def test_a_stream_keeps_only_its_newest_line_that_counts(start):
    child = start("print('{1'); print('{2'); print('chatter')", keep_newest=lambda line: line.startswith(b"{"))
    wait_until(lambda: not child.alive)
    assert next_text(child) == b"{2"


def test_a_stop_from_another_thread_ends_the_wait_and_is_no_failure(start):
    child = start("import time; time.sleep(60)")
    threading.Timer(0.05, child.stop).start()
    assert child.receive(30) is None
    wait_until(lambda: not child.alive)
    assert child.receive(30) is None
