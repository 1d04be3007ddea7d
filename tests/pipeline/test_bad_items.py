import logging

import pytest
import trio

from cachewatch import Bad, Feed, Ignored, PushSource, Put, Remove, Source, open_cache
from tests.support.hosts import KINDS, Host, drain, feed_of, names, settle, upstream


async def test_an_entity_that_turns_bad_is_flagged_and_kept_until_it_is_repaired(autojump_clock):
    source = upstream(hosts="ab")
    async with open_cache(source) as cache, cache.watch(Host) as changes:
        await drain(changes)
        source.corrupt("host", "a")
        await settle()
        source.fail()
        await trio.sleep(1)
        assert await drain(changes) == []
        assert feed_of(cache).undecodable == {"host a": "corrupted on purpose"}
        source.put("host", "a", Host())
        await settle()
        assert (feed_of(cache).undecodable, names(cache)) == ({}, ["a", "b"])


async def test_a_bad_entity_that_a_snapshot_leaves_out_is_gone():
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        await source.snapshot([Put("host", "a", Host())])
        await source.push([Put("host", "a", "not a host")])
        assert feed_of(cache).undecodable == {"host a": "expected a Host, got a str"}
        await source.snapshot([])
        assert (feed_of(cache).undecodable, names(cache)) == ({}, [])


async def test_the_sweep_spares_whatever_an_unidentified_item_may_be():
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        await source.snapshot([Put("host", "a", Host(), "x"), Put("host", "b", Host(), "y")])
        await source.snapshot([Bad("no name", kind="host", scope="x")])
        assert names(cache) == ["a"]
        await source.snapshot([])
        assert names(cache) == []


async def test_a_translation_that_raises_costs_one_item():
    source = PushSource("pushed", KINDS, translate=lambda n: Put("host", str(n), Host(load=6 // n)))
    async with open_cache(source) as cache:
        await source.snapshot([1, 0, 2])
        assert names(cache, fresh=True) == ["1", "2"]
        assert "ZeroDivisionError" in feed_of(cache).undecodable["an item"]


async def test_unknown_kinds_are_logged_once_each(caplog):
    source = PushSource("pushed", KINDS)
    with caplog.at_level(logging.INFO, "cachewatch"):
        async with open_cache(source) as cache:
            await source.snapshot([Put("tractor", "t", 1), Ignored("kind boat"), Put("host", "a", Host())] * 5000)
            assert names(cache) == ["a"]
    ignoring = [record.message for record in caplog.records if "ignoring" in record.message]
    assert ignoring == ["pushed/main: ignoring kind tractor", "pushed/main: ignoring kind boat"]


async def test_a_resync_translates_only_what_changed(autojump_clock):
    translated = []

    class Digesting(Feed):
        digest = staticmethod(hash)

        async def watch(self, sink):
            await sink.snapshot(["a=1", "b=1", "c=1"])
            await sink.snapshot(["a=1", "b=2"])
            await sink.send(["a=3"])
            await sink.snapshot(["a=1", "b=2"])
            await trio.sleep_forever()

        def translate(self, delta):
            translated.append(delta)
            return Put("host", delta[0], Host(load=int(delta[2])))

    class Lines(Source):
        kinds = KINDS

        def feeds(self):
            return [Digesting()]

    async with open_cache(Lines("lines")) as cache:
        await trio.sleep(1)
        assert translated == ["a=1", "b=1", "c=1", "b=2", "a=3", "a=1"]
        assert cache.list(Host) == [Host(load=1), Host(load=2)]


@pytest.mark.parametrize(
    "op",
    [
        Remove("host", ["a"]),
        Remove("host", 7),
        Put("host", "x", Host(), {"id": 1}),
        Put(["host"], "x", Host()),
        Bad("unreadable", "host", 7),
        Bad("unreadable", "host", ["a"]),
    ],
    ids=repr,
)
async def test_a_key_that_is_not_text_is_one_bad_item(op):
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        await source.snapshot([Put("host", "a", Host())])
        await source.push([op, Put("host", "b", Host())])
        assert names(cache, fresh=True) == ["a", "b"]
        assert len(feed_of(cache).undecodable) == 1


async def test_a_good_value_clears_a_partial_key_only_if_that_can_mean_no_other_entity():
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        await source.snapshot([Bad("x", "host", "a")])
        await source.push([Put("host", "a", Host())])
        assert feed_of(cache).undecodable == {}
        await source.snapshot([Bad("x", "host", "a")])
        await source.push([Put("host", "a", Host(), "one of several scopes")])
        assert feed_of(cache).undecodable == {"host a": "x"}
