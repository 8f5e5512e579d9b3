"""Threads that take turns: few at a time, and never held up for good."""

import threading

import pytest

from sharded.runtime.device import turns as module
from sharded.runtime.device.turns import Sleeper, Turns
from sharded.stages.stage import Duration

BRIEF, SHORT, LONG = Duration


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(module, "_PATIENCE", 60)


def started(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def test_longer_stages_run_beside_brief_ones(patient):
    turns, taken = Turns(2), []
    turns.before(BRIEF)
    for duration in LONG, SHORT, LONG:
        started(lambda duration=duration: (turns.before(duration), taken.append(turns.mine))).join()
    assert taken == [LONG, SHORT, LONG] and turns.mine is BRIEF
    turns.before(LONG)
    assert turns.mine is LONG


@pytest.mark.parametrize(("cores", "duration"), [(2, BRIEF), (1, SHORT)])
def test_a_thread_that_is_stuck_loses_its_turn(cores, duration):
    turns, taken = Turns(cores), []
    turns.before(duration)
    started(lambda: (turns.before(duration), taken.append(turns.mine))).join(30)
    assert taken == [duration] and turns.mine is LONG


@pytest.mark.parametrize(("cores", "duration"), [(2, BRIEF), (1, SHORT)])
def test_a_sleeper_lends_its_turn_and_wakes_with_it(patient, cores, duration):
    turns, events = Turns(cores), []
    turns.before(duration)
    sleeper = Sleeper(duration)

    def other():
        turns.before(duration)
        turns.wake(sleeper)
        events.append("other")
        turns.leave()

    thread = started(other)
    turns.sleep(sleeper)
    assert events == ["other"] and turns.mine is duration
    thread.join()


@pytest.mark.parametrize("duration", Duration)
def test_a_sleeper_may_be_woken_before_it_sleeps(patient, duration):
    turns = Turns(2)
    turns.before(duration)
    turns.wake(sleeper := Sleeper(duration))
    turns.sleep(sleeper)
    assert turns.mine is duration
