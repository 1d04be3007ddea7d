"""The work queue's rules."""

import pytest

from cachewatch import Key
from cachewatch.control.reconcile._queue import KeyQueue


def key(name, scope=""):
    return Key("lab", "host", scope, str(name))


def run(queue, count=1000):
    names = []
    while len(names) < count and (taken := queue.take()):
        names.append(taken[0].name)
        queue.done(taken[0], 0)
    return names


def test_a_waiting_key_appears_once():
    queue = KeyQueue()
    for name in "abab":
        queue.add(key(name), 0)
    queue.add(key("a"), 0, routine=True)
    assert run(queue) == ["a", "b"]


def test_a_key_added_while_it_runs_runs_once_more_afterwards():
    queue = KeyQueue()
    queue.add(key("a"), 0)
    queue.take()
    queue.add(key("a"), 0)
    queue.add(key("a"), 0)
    assert queue.take() is None
    queue.done(key("a"), 0)
    assert run(queue) == ["a"]


def test_of_two_delayed_adds_the_earlier_wins():
    queue = KeyQueue()
    for when in (5, 3, 9):
        queue.add_at(key("a"), when)
    ran = {}
    for now in range(12):
        queue.fire_timers(now)
        ran[now] = run(queue)
    assert {now: names for now, names in ran.items() if names} == {3: ["a"]}


def test_news_and_a_backlog_take_turns_and_news_promotes_a_key():
    queue = KeyQueue()
    for number in range(1000):
        queue.add(key(number), 0, routine=True)
    for name in ("x", 999, "y"):
        queue.add(key(name), 0)
    assert run(queue, 7) == ["x", "0", "999", "1", "y", "2", "3"]
    assert len(queue) == 995


def test_a_storm_in_one_scope_does_not_hold_up_another():
    queue = KeyQueue()
    for number in range(1000):
        queue.add(key(number, "stormy"), 0)
    queue.add(key("calm", "other"), 0)
    assert run(queue, 2) == ["0", "calm"]


def test_retries_double_from_5_ms_to_1000_s_for_each_key_alone():
    queue = KeyQueue()
    for failures in range(25):
        queue.retry(key("a"), 0)
        delay = min(0.005 * 2**failures, 1000)
        assert 0.8 * delay <= queue.next_timer <= delay
        queue.fire_timers(delay)
    queue.retry(key("b"), 0)
    assert queue.next_timer <= 0.005


def test_a_retry_rate_is_shared_after_its_burst():
    queue = KeyQueue(retry_rate=10)
    for number in range(150):
        queue.retry(key(number), 0)
    queue.fire_timers(0.01)
    assert len(queue) == 100
    queue.fire_timers(2.05)
    assert len(queue) == 120


@pytest.mark.parametrize("forget", [False, True])
def test_timers_take_memory_by_the_key_not_by_the_call(forget):
    queue = KeyQueue()
    for number in range(10_000):
        queue.add_at(key("a"), 20_000 - number)
        if forget:
            queue.forget(key("a"))
    assert len(queue._heap) < 110
