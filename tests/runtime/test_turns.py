"""Threads that take turns: one at a time, and never held up for good."""

import threading
from types import SimpleNamespace

from sharded.runtime.device.turns import Sleeper, Turns

BRIEF, LONG = SimpleNamespace(is_brief=True), SimpleNamespace(is_brief=False)


def started(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def test_a_long_stage_leaves_the_turn_and_needs_none():
    turns = Turns()
    turns.before(BRIEF)
    assert turns.is_mine
    started(lambda: turns.before(LONG)).join()
    assert turns.is_mine
    turns.before(LONG)
    assert not turns.is_mine


def test_a_thread_that_is_stuck_loses_the_turn():
    turns, taken = Turns(), []
    turns.before(BRIEF)
    started(lambda: (turns.before(BRIEF), taken.append(turns.is_mine))).join(30)
    assert taken == [True] and not turns.is_mine


def test_a_sleeper_lends_the_turn_and_wakes_with_it():
    turns, events = Turns(), []
    turns.before(BRIEF)
    sleeper = Sleeper(wants_turn=True)

    def other():
        turns.before(BRIEF)
        events.append("other")
        turns.wake(sleeper)
        turns.leave()

    thread = started(other)
    turns.sleep(sleeper)
    thread.join()
    assert events == ["other"] and turns.is_mine


def test_a_sleeper_may_be_woken_before_it_sleeps():
    turns = Turns()
    for wants_turn in (False, True):
        turns.before(BRIEF if wants_turn else LONG)
        turns.wake(sleeper := Sleeper(wants_turn))
        turns.sleep(sleeper)
        assert turns.is_mine == wants_turn
