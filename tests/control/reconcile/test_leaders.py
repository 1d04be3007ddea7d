"""Replicas that stand by."""

from unittest.mock import Mock, call

import pytest
import trio

from cachewatch import ConfigError
from cachewatch.control import Control, open_control
from cachewatch.store import Unavailable
from tests.support.control.reconcilers import metric, recording, running
from tests.support.hosts import Host, upstream
from tests.support.stores import InlineStore
from tests.support.waiting import until


def replica(**timing):
    control = Control()
    control.elect_leader(**timing)
    return control


async def test_a_standby_does_nothing_until_the_leader_leaves_and_then_passes_over_everything(make_store):
    first, second = (
        replica(retry=0.05, renew_deadline=200, lease=300),
        replica(retry=0.05, renew_deadline=200, lease=300),
    )
    (_, led), (_, stood_by) = recording(first), recording(second)
    leave = trio.Event()

    async def lead():
        async with make_store() as store, open_control(first, upstream(hosts="ab"), store=store):
            await leave.wait()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lead)
        await until(lambda: len(led) == 2)
        async with make_store() as store, open_control(second, upstream(hosts="ab"), store=store) as cache:
            store.get = reads = Mock(wraps=store.get)
            # It has been refused the lease twice once it asks a third time.
            await until(lambda: reads.call_args_list.count(call("lease", "reconcilers/default")) >= 3)
            assert (stood_by, metric(cache, "active")) == ([], 0)
            leave.set()
            await until(lambda: len(stood_by) == 2)
            assert metric(cache, "active") == 1


async def test_a_leader_that_cannot_renew_is_cut_off_before_its_lease_ends_and_stands_again(autojump_clock):
    control, lab, spans = replica(), upstream(hosts="a"), []

    @control.reconciler("host", timeout="1h")
    async def endless(key, context):
        spans.append(None)
        try:
            await trio.sleep_forever() if context.get(key).load == 0 else None
        finally:
            spans[-1] = trio.current_time()

    async with InlineStore() as store, running(control, lab, store=store) as cache:
        await trio.sleep(60)
        store.failure, failed_at = Unavailable("down"), trio.current_time()
        await trio.sleep(60)
        assert 8 <= spans[0] - failed_at <= 10
        assert (len(spans), metric(cache, "active")) == (1, 0)
        lab.put("host", "a", Host(load=1))
        store.failure = None
        await trio.sleep(5)
        assert len(spans) == 2


async def test_the_lease_is_held_through_the_grace_of_a_shutdown(autojump_clock):
    first, second, story = replica(), replica(), []

    @first.reconciler("host")
    async def slow(key, context):
        await trio.sleep(28)
        story.append("first ended")

    @second.reconciler("host")
    async def eager(key, context):
        story.append("second began")

    async def lead_briefly():
        async with running(first, upstream(hosts="a"), store=store):
            await trio.sleep(2)

    async with InlineStore() as store, trio.open_nursery() as nursery:
        nursery.start_soon(lead_briefly)
        await trio.sleep(1)
        async with running(second, upstream(hosts="a"), store=store):
            await trio.sleep(30)
    assert story == ["first ended", "second began"]


@pytest.mark.parametrize(("timing", "setting"), [({"lease": 10}, "lease"), ({"retry": 9}, "renew_deadline")])
def test_durations_that_would_allow_two_leaders_are_refused(timing, setting):
    with pytest.raises(ConfigError) as raised:
        replica(**timing)
    assert raised.value.setting == setting
