import pytest
import trio

from cachewatch import Added, BadQuery, Key, PushSource, Put, Remove, Removed, Updated, open_cache
from cachewatch.reading import engine_of
from tests.support.hosts import KINDS, Host, Site, drain, follow, settle, story, upstream


async def test_a_watch_gives_the_state_then_each_change_and_no_noise():
    source = upstream(hosts="a")
    async with open_cache(source) as cache, cache.watch(Host) as changes:
        assert not changes.synced
        key = Key("lab", "host", "", "a")
        assert await drain(changes) == [Added(key, Host(), 1)]
        assert changes.synced
        source.put("host", "a", Host())
        source.put("host", "a", Host(load=1))
        source.put("site", "x", Site("x"), "x")
        source.remove("host", "a")
        source.remove("host", "never there")
        assert await drain(changes) == [Updated(key, Host(), Host(load=1), 2), Removed(key, Host(load=1), 4)]


async def test_entering_a_filter_is_an_addition_and_leaving_it_a_removal():
    source = upstream(hosts="a")
    async with open_cache(source) as cache, cache.watch(Host, where="role=db") as changes:
        await settle()
        for host in (Host(load=1), Host(role="db"), Host(role="db", load=1), Host()):
            source.put("host", "a", host)
        assert story(await drain(changes)) == ["Added a", "Updated a", "Removed a"]


async def test_removing_a_scopes_owner_removes_its_children_first():
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache, cache.watch() as changes:
        hosts = [Put("host", "a", Host(), "x"), Put("host", "b", Host(), "x"), Put("host", "c", Host(), "y")]
        await source.snapshot([*hosts, Put("site", "x", Site("x"), "x")])
        await drain(changes)
        await source.push([Remove("site", "x", "x")])
        assert story(await drain(changes)) == ["Removed b", "Removed a", "Removed x"]


async def test_a_watch_on_a_name_follows_the_scope_that_comes_to_have_it():
    source = upstream()
    async with open_cache(source) as cache, cache.watch(Host, scope="shop") as changes:
        await settle()
        source.put("host", "early", Host(), "uuid-1")
        source.put("site", "shop", Site("ops/shop"), "uuid-1")
        assert story(await drain(changes)) == ["Added early"]
        source.remove("site", "shop", "uuid-1")
        source.put("site", "shop", Site("ops/shop"), "uuid-2")
        source.put("host", "again", Host(), "uuid-2")
        assert story(await drain(changes)) == ["Removed early", "Added again"]


@pytest.mark.slow
async def test_a_reader_that_stops_costs_bounded_memory_and_misses_no_deletion():
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache, cache.watch(Host) as changes:
        await source.snapshot([Put("host", name, Host()) for name in ("busy", "doomed", "reborn")])
        mirror = {}
        for change in await drain(changes):
            follow(mirror, change)
        for n in range(0, 20_000, 1000):
            churn = [(Put("host", f"t{m}", Host()), Remove("host", f"t{m}")) for m in range(n, n + 1000)]
            await source.push([op for m, pair in enumerate(churn) for op in (*pair, Put("host", "busy", Host(n + m)))])
        await source.push([Remove("host", "doomed"), Put("host", "reborn", Host(uid=2))])
        assert 1000 < engine_of(cache).unread() < 1010
        backlog = await drain(changes)
        for change in backlog:
            follow(mirror, change)
        assert mirror == dict(cache.items(Host))
        assert story(backlog)[-3:] == ["Removed doomed", "Removed reborn", "Added reborn"]


async def test_a_predicate_that_raises_costs_that_entity_alone():
    source = upstream()
    async with open_cache(source) as cache, cache.watch(Host, predicate=lambda host: 1 / host.load) as changes:
        await settle()
        source.put("host", "a", Host(load=0))
        source.put("host", "b", Host(load=1))
        assert (await anext(changes)).key.name == "b"
        assert changes.incomplete == ("host a: the test failed: ZeroDivisionError: division by zero",)
        assert cache.get(Host, "a", fresh=True) == Host()


async def test_a_bad_watch_is_refused_on_entry():
    async with open_cache(upstream()) as cache:
        with pytest.raises(BadQuery, match='did you mean "host'):
            async with cache.watch("hots"):
                await trio.sleep_forever()


async def test_a_watch_by_name_loses_the_entities_of_a_scope_that_is_renamed():
    source = upstream()
    source.put("site", "x", Site("ops/shop"), "u1")
    source.put("host", "a", Host(), "u1")
    async with open_cache(source) as cache, cache.watch(Host, scope="shop") as changes:
        assert story(await drain(changes)) == ["Added a"]
        source.put("site", "x", Site("ops/mall"), "u1")
        assert story(await drain(changes)) == ["Removed a"]
        source.put("site", "x", Site("ops/shop"), "u1")
        assert story(await drain(changes)) == ["Added a"]


async def test_a_watch_whose_source_has_gone_is_stale():
    kept = upstream("kept")
    async with open_cache(kept, upstream(hosts="a")) as cache, cache.watch(Host, source="lab") as changes:
        await drain(changes)
        await engine_of(cache).set_sources([kept])
        assert (story(await drain(changes)), changes.stale) == (["Forgotten a"], True)
        await engine_of(cache).set_sources([kept, upstream(hosts="b")])
        assert (story(await drain(changes)), changes.stale) == (["Added b"], False)


async def test_a_watch_cannot_be_entered_again_as_it_would_have_a_gap():
    async with open_cache(upstream(hosts="a")) as cache:
        async with cache.watch(Host) as changes:
            pass
        with pytest.raises(RuntimeError, match="only once"):
            await changes.__aenter__()


async def test_a_value_that_came_back_while_the_reader_was_behind_is_no_change(autojump_clock):
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache, cache.watch(Host) as changes:
        await source.snapshot([Put("host", "a", Host(load=1))])
        await drain(changes)
        filler = [Put("host", f"n{n}", Host()) for n in range(1000)]
        await source.push([*filler, Put("host", "a", Host(load=2)), Put("host", "a", Host(load=1))])
        assert [change.key.name for change in await drain(changes)] == [put.name for put in filler]
