"""Slots and steps are shared among keys, and among the users of one key."""

from collections import Counter

import pytest

from shoal.engine.results import join
from tests.support.scripted import Harness, expected


def flood(harness, limit, length=2, count=200, **sender):
    return [harness.add([[number % 90, number // 90] + [1] * (length - 2)], limit, **sender) for number in range(count)]


def test_a_key_gets_a_slot_at_once_from_one_that_has_them_all():
    harness = Harness(parallel=4)
    crowd = flood(harness, 100, count=12, key="ann")
    harness.tick(), harness.tick()
    assert harness.ticks_until_done(harness.add([[7, 7, 7]], 3, key="bob")) <= 4
    harness.drain()
    assert [join(each.mailbox.take())[0].tokens for each in crowd] == [expected([n, 0], 100) for n in range(12)]
    assert harness.loop.stats.preemptions == 1


@pytest.mark.parametrize(("parallel", "sender"), [(1, {"key": "bob"}), (4, {"key": "ann", "user": "other"})])
def test_another_key_or_user_takes_the_next_free_place(parallel, sender):
    harness = Harness(parallel=parallel)
    flood(harness, 10, key="ann")
    harness.tick(), harness.tick()
    assert harness.ticks_until_done(harness.add([[7, 7, 7]], 1, **sender)) <= 11
    assert not harness.loop.stats.preemptions


def test_keys_that_all_have_a_backlog_get_equal_slots_however_many_users_they_name():
    harness = Harness(parallel=6)
    flood(harness, 20, key="ann")
    for number in range(100):
        harness.add([[number % 90, 5]], 5, key="bob", user=str(number))
    harness.add([[6, number] for number in range(80)], 50, key="cat")
    for _ in range(3):
        harness.tick()
    for _ in range(60):
        harness.tick()
        assert Counter(each.group.sender.key_name for each in harness.scheduler.running) == {
            "ann": 2,
            "bob": 2,
            "cat": 2,
        }


def test_a_keys_long_prompt_gets_half_of_the_steps_beside_anothers_many_short_ones():
    harness = Harness(parallel=8, budget=16)
    flood(harness, 1, length=32, key="ann")
    for _ in range(100):
        harness.tick()
    assert 100 < harness.ticks_until_done(harness.add([[7] * 1600], 1, key="bob")) <= 200


def test_keys_that_send_one_request_at_a_time_dont_starve_one_with_a_backlog():
    harness = Harness(parallel=1)
    crowd, latest = flood(harness, 4, key="ann"), {}
    for _ in range(300):
        for key in ("bob", "cat"):
            if key not in latest or latest[key].has_ended:
                latest[key] = harness.add([[7, 7]], 4, key=key)
        harness.tick()
    assert 20 <= sum(each.has_ended for each in crowd) <= 30  # of 75


def test_a_keys_own_priority_orders_only_its_own_requests():
    harness = Harness(parallel=1)
    bobs = harness.add([[1]], 10, key="bob")
    harness.tick()
    later, urgent = harness.add([[2]], 10, key="ann"), harness.add([[3]], 10, key="ann", rank=-1)
    harness.drain()
    assert list(harness.loop.stats.recent) == [bobs.trace, urgent.trace, later.trace]


def test_a_request_that_bypasses_the_cache_resumes_from_its_own_pages():
    harness = Harness(parallel=1)
    private = harness.add([[1] * 400], 20)
    private.group.reuses_prefixes = False
    for _ in range(30):
        harness.tick()
    harness.add([[2]], 1, priority=-1)
    harness.drain()
    assert harness.loop.stats.preemptions == 1 and harness.computed < 430
