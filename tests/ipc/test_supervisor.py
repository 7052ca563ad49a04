from types import SimpleNamespace

import pytest

from gputop.ipc import supervisor as module
from gputop.ipc.supervisor import Supervisor


class FakeChild:
    def __init__(self, started_at=0, killable=True):
        self.started_at = started_at
        self.killable = killable
        self.alive = True

    def stop(self):
        self.alive = not self.killable


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100)
    monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.fixture
def wait_after(clock):
    """Gives the whole seconds that pass between one more failure and the next try."""

    def measure(supervisor, *bounds):
        failed_at = clock.now
        supervisor.record_failure(*bounds)
        while not supervisor.is_due:
            clock.now += 1
        return clock.now - failed_at

    return measure


def test_waits_double_up_to_the_longest(wait_after):
    supervisor = Supervisor()
    assert supervisor.is_due
    assert [wait_after(supervisor) for _ in range(7)] == [1, 2, 4, 8, 16, 30, 30]


@pytest.mark.parametrize(("worked_s", "wait_s"), [(59, 4), (60, 1)])
def test_waits_start_anew_only_after_a_child_has_worked_for_a_while(clock, wait_after, worked_s, wait_s):
    supervisor = Supervisor()
    assert [wait_after(supervisor) for _ in range(2)] == [1, 2]
    supervisor.start_if_due(lambda: FakeChild(clock.now))
    clock.now += worked_s
    supervisor.record_success()
    assert wait_after(supervisor) == wait_s


def test_a_failure_may_bring_its_own_bounds(wait_after):
    supervisor = Supervisor()
    assert [wait_after(supervisor, 30, 100) for _ in range(3)] == [30, 60, 100]
    assert wait_after(supervisor) == 30


def test_a_skipped_wait_still_counts(wait_after):
    supervisor = Supervisor()
    supervisor.record_failure()
    supervisor.skip_wait()
    assert supervisor.is_due
    assert wait_after(supervisor) == 2


def test_unkillable_children_do_not_pile_up():
    supervisor, started = Supervisor(most_unkillable=2), []
    for _ in range(3):
        started.append(supervisor.start_if_due(lambda: FakeChild(killable=False)))
        supervisor.stop_child()
    assert [child is not None for child in started] == [True, True, False]
    started[0].alive = False
    assert supervisor.is_due


def test_there_is_no_child_during_a_pause_and_none_after_the_close():
    supervisor = Supervisor()
    first = supervisor.start_if_due(FakeChild)
    assert supervisor.start_if_due(FakeChild) is first
    supervisor.set_paused(True)
    assert (first.alive, supervisor.start_if_due(FakeChild)) == (False, None)
    supervisor.set_paused(False)
    second = supervisor.start_if_due(FakeChild)
    supervisor.close()
    supervisor.set_paused(False)
    assert (second.alive, supervisor.start_if_due(FakeChild)) == (False, None)


def test_a_child_that_is_taken_over_replaces_the_old_one():
    supervisor, standby = Supervisor(), Supervisor()
    old, new = supervisor.start_if_due(FakeChild), standby.start_if_due(FakeChild)
    supervisor.take_over(standby)
    standby.close()
    assert (supervisor.child, old.alive, new.alive) == (new, False, True)
