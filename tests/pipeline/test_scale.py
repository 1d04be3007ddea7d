"""Work that must not grow faster than the fleet, counted rather than timed."""

import pytest
import trio

from cachewatch import PushSource, Put, open_cache
from cachewatch.cache import FeedState, Patches, Query, SourceState, read_page
from cachewatch.reading import engine_of
from tests.pipeline.test_feeds import Fleet, Part, site
from tests.support.hosts import KINDS, Host, feed_of, names


def count_calls(monkeypatch, cls, name):
    calls, method = [], getattr(cls, name)
    monkeypatch.setattr(cls, name, lambda *arguments: calls.append(None) or method(*arguments))
    return calls


async def test_handing_a_fleet_over_to_a_feed_per_scope_is_linear(autojump_clock, monkeypatch):
    parts = [site(f"s{number}", "a") for number in range(100)]
    fleet = Fleet(Part("all", [op for part in parts for op in part.ops]))
    async with open_cache(fleet) as cache:
        await cache.ready()
        calls = count_calls(monkeypatch, FeedState, "covers")
        await fleet.find(parts)
        assert len(names(cache, fresh=True)) == 100
        assert len(calls) < 20 * len(parts)


@pytest.mark.slow
async def test_dropping_many_small_feeds_lets_other_tasks_run():
    fleet = Fleet(*(site(f"s{number}", *map(str, range(300))) for number in range(20)))
    async with open_cache(fleet) as cache:
        await cache.ready()
        fleet.finder.tell.send_nowait([])
        counts = set()
        while count := len(names(cache)):
            counts.add(count)
            await trio.lowlevel.checkpoint()
        assert len(counts) > 2


async def test_many_edits_in_one_op_let_other_tasks_run_and_one_that_fails_stops_no_other():
    source, hosts = PushSource("pushed", KINDS), [str(number) for number in range(2500)]
    edits = dict.fromkeys(["absent", *hosts], lambda _: Host(load=7)) | {"5": lambda _: 1 / 0}
    async with open_cache(source) as cache, trio.open_nursery() as nursery:
        await source.snapshot([Put("host", name, Host()) for name in hosts])
        nursery.start_soon(source.push, [Patches("host", "", edits)])
        counts = set()
        while (count := sum(host.load == 7 for host in cache.list(Host))) < 2499:
            counts.add(count)
            await trio.lowlevel.checkpoint()
        assert counts > {0}
        assert (len(names(cache)), feed_of(cache).undecodable) == (2500, {"host 5": "division by zero"})


async def test_finding_a_scope_by_name_does_not_go_through_the_fleet(autojump_clock, monkeypatch):
    fleet = Fleet(site("x", "a"), site("y", "b"))
    async with open_cache(fleet) as cache:
        await cache.ready()
        calls = count_calls(monkeypatch, SourceState, "named_scopes")
        assert [names(cache, scope=name) for name in ("x-site", "ops/x-site", "y-site")] == [["a"], ["a"], ["b"]]
        assert len(calls) <= 1
        await fleet.find([site("x", "a"), site("z", "c")])
        assert [names(cache, scope=name) for name in ("y-site", "z-site")] == [[], ["c"]]


async def test_the_first_indexed_page_pauses_after_each_large_index_that_it_builds():
    async with open_cache(Fleet(*(site(scope, *map(str, range(1000))) for scope in "xyz"))) as cache:
        await cache.ready()

        def pauses():
            return len(list(read_page(engine_of(cache).state, Query(Host, where="role=db"), None, 10, False)))

        assert (pauses(), pauses()) == (3, 0)
