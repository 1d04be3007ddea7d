import contextlib
from functools import partial

import pytest
import trio

from cachewatch import Kind, NotReady, PushSource, Put, Source, WaitTimeout, all_of, any_of, open_cache
from cachewatch.cache import Query
from cachewatch.reading import _log, engine_of
from cachewatch.tasks import wall_clock
from tests.pipeline.test_feeds import Fleet, Part, site
from tests.support.hosts import KINDS, Host, Site, drain, feed_of, names, settle, story, upstream
from tests.support.link import MemoryLink, publishing


@pytest.fixture
def link():
    return MemoryLink(classes=KINDS)


@pytest.mark.parametrize("link_name", ["link", "one"])
async def test_a_replica_holds_the_same_keys_and_values(autojump_clock, link_name):
    one, two, link = upstream("one", "ab"), upstream("two", "a"), MemoryLink(link_name, KINDS)
    one.put("site", "shop", Site("ops/shop"), "u1")
    one.put("host", "c", Host(2**70, labels={"k": "\ud800"}), "u1")
    async with publishing(one, two, links=[link]) as origin, open_cache(link) as replica:
        with pytest.raises(NotReady):
            replica.list(Host, source="two")
        await replica.ready()
        assert replica.items(Host, fresh=True) == origin.items(Host)
        one.remove("host", "a")
        two.put("host", "a", Host(role="db"))
        await settle()
        assert replica.items(Host) == replica.items(Host, source=link_name) == origin.items(Host)
        assert names(replica, scope="one:shop") == ["c"]
        assert names(replica, index={"role": "db"}) == ["a"]


async def test_kinds_without_a_class_pass_through_a_chain_as_plain_data(autojump_clock):
    source, first, second = upstream(), MemoryLink(), MemoryLink(classes=KINDS)
    source.put("host", "a", Host(labels={"k": "v"}))
    async with (
        publishing(source, links=[first]),
        publishing(first, links=[second]) as middle,
        open_cache(second) as end,
    ):
        await end.ready()
        assert middle.list("hosts", labels="k=v", where="load=0")[0]["disks"] == []
        assert end.get(Host, "a", source="lab") == Host(labels={"k": "v"})
        first.publisher, publisher = None, first.publisher
        first.cut()
        await settle()
        assert end.list(Host).stale
        first.publisher = publisher
        await trio.sleep(2)
        assert not end.list(Host).stale


async def test_replicas_never_see_a_secret_and_still_learn_that_it_changed(autojump_clock):
    source, first, second = upstream(reveal=["port"]), MemoryLink(), MemoryLink(classes=KINDS)
    source.put("host", "a", Host(config={"password": "old", "port": "80"}))
    async with (
        publishing(source, links=[first]),
        publishing(first, links=[second]),
        open_cache(second) as end,
        end.watch(Host) as changes,
    ):
        await end.ready()
        await drain(changes)
        source.put("host", "a", Host(config={"password": "new", "port": "80"}))
        (change,) = await drain(changes)
        assert change.old.config == {"password": "<redacted>", "port": "80"} == change.new.config
        assert change.old.config["password"] != change.new.config["password"]


async def test_staleness_and_readiness_are_inherited(autojump_clock, link):
    source = upstream(hosts="a")
    async with publishing(source, links=[link], max_staleness=20), open_cache(link) as replica:
        await replica.ready()
        with source.outage():
            await settle()
            assert replica.list(Host).stale
            assert (feed_of(replica, "lab").error, bool(replica.readiness())) == ("connection refused", True)
            with pytest.raises(WaitTimeout, match="lab/main is stale"):
                await replica.wait_for(any_of(Host), timeout=31)
            assert "[-]link/(link) live: the upstream is not ready" in replica.readiness().lines
        await replica.wait_for(any_of(Host), timeout=2)
        await settle()
        assert replica.readiness()


async def test_a_silent_link_makes_everything_behind_it_stale(autojump_clock, link):
    async with publishing(upstream(hosts="a"), links=[link]), open_cache(link) as replica:
        await trio.sleep(300)
        assert link.frames.count("hello") == 1
        with link.stall():
            await trio.sleep(30.1)
            assert replica.list(Host, source="lab").stale
            assert feed_of(replica, "lab").state == "stale"
        await trio.sleep(1)
        assert names(replica, fresh=True) == ["a"]


@pytest.mark.parametrize(("missed", "snapshots"), [(5, 1), (500, 2)])
async def test_a_cut_link_resumes_from_the_log_or_is_told_to_resync(
    autojump_clock, link, monkeypatch, missed, snapshots
):
    monkeypatch.setattr(_log, "CAPACITY", 50)
    source = upstream(hosts="ab")
    async with publishing(source, links=[link]) as origin, open_cache(link) as replica, replica.watch(Host) as changes:
        await replica.ready()
        await drain(changes)
        link.cut()
        source.remove("host", "a")
        for load in range(missed):
            source.put("host", "b", Host(load + 1))
        await trio.sleep(1)
        assert replica.items(Host, fresh=True) == origin.items(Host)
        assert story(await drain(changes)).count("Removed a") == 1
        assert (link.frames.count("snapshot"), link.frames.count("resync")) == (snapshots, snapshots - 1)


async def test_an_upstream_that_restarts_cold_deletes_nothing_until_it_knows(autojump_clock, link):
    async with open_cache(link) as replica, replica.watch(Host) as changes:
        async with publishing(upstream(hosts="a"), upstream("extra", "xy", required=False), links=[link]):
            await replica.ready()
            await drain(changes)
        extra = upstream("extra", "x", required=False)
        async with publishing(upstream(hosts="a"), extra, links=[link]):
            with extra.outage():
                await trio.sleep(5)
                assert await drain(changes) == []
                assert (names(replica, source="extra"), replica.list(Host, source="extra").stale) == (["x", "y"], True)
                assert not replica.list(Host, source="lab").stale
            await trio.sleep(2)
            assert story(await drain(changes)) == ["Removed y"]


async def test_half_a_first_snapshot_upstream_is_incomplete_here_too(autojump_clock, link):
    extra = upstream("extra", "xy", required=False, page_size=1, restart_min=10, restart_max=10)
    extra.cut_next_snapshot(after=1)
    async with publishing(upstream(hosts="a"), extra, links=[link]), open_cache(link) as replica:
        await replica.ready()
        assert (names(replica), replica.list(Host).incomplete) == (["a"], ("extra/main",))
        await replica.wait_for(all_of(Host))
        assert names(replica) == ["x", "y", "a"]


async def test_a_wait_on_a_replica_never_sees_half_a_batch(autojump_clock, link, nursery):
    source = PushSource("pushed", KINDS)
    async with publishing(source, links=[link]), open_cache(link) as replica:
        await source.snapshot([Put("host", "a", Host())])
        await replica.ready()
        filler = [Put("host", f"n{n}", Host()) for n in range(4000)]
        nursery.start_soon(source.push, [Put("host", "a", Host(1)), *filler, Put("host", "a", Host(2))])
        with pytest.raises(WaitTimeout):
            await replica.wait_for(lambda reader: reader.get(Host, "a").load == 1, timeout=5)
        assert replica.get(Host, "a").load == 2


async def test_feeds_and_sources_that_go_upstream_go_here_in_the_same_way(autojump_clock, link):
    fleet = Fleet(site("x", "a"), site("y", "b"))
    async with publishing(fleet, upstream(hosts="c"), links=[link]) as origin, open_cache(link) as replica:
        await replica.ready()
        async with replica.watch() as changes:
            await drain(changes)
            await fleet.find([Part("x-poll", [Put("host", "a", Host(), "x")], "x", kinds=["host"])])
            await engine_of(origin).set_sources([fleet])
            assert sorted(story(await drain(changes))) == ["Forgotten c", "Forgotten x", "Removed b", "Removed y"]
        assert [(source.name, [feed.name for feed in source.feeds]) for source in replica.health()] == [
            ("fleet", ["finder", "x-poll"]),
            ("link", ["(link)"]),
        ]
        assert names(replica, fresh=True) == ["a"]


async def test_a_filter_by_name_follows_a_scope_that_is_made_anew(autojump_clock):
    source, link = upstream(hosts="z"), MemoryLink(classes=KINDS, query=Query(scope="shop"))
    async with publishing(source, links=[link]), open_cache(link) as replica:
        await replica.ready()
        for scope, host in (("u1", "a"), ("u2", "b")):
            source.remove("site", "shop", "u1")
            source.put("host", host, Host(), scope)
            source.put("site", "shop", Site("ops/shop"), scope)
            await trio.sleep(1)
            assert names(replica, fresh=True) == [host]


async def test_a_clash_of_source_names_asks_for_a_prefix(autojump_clock):
    clashing, prefixed = MemoryLink("one", KINDS, required=False), MemoryLink("two", KINDS, prefix="far.")
    async with (
        publishing(upstream(hosts="a"), links=[clashing, prefixed]),
        open_cache(upstream(hosts="b"), clashing, prefixed) as replica,
    ):
        await trio.sleep(5)
        assert 'a source "lab", and so has this cache; set a prefix' in feed_of(replica, "one").error
        assert [(key.source, key.name) for key, _ in replica.items(Host)] == [("far.lab", "a"), ("lab", "b")]
        await engine_of(replica).set_sources([upstream()])
        assert [source.name for source in replica.health()] == ["lab"]


async def test_a_change_of_reveal_reaches_readers_that_are_up_to_date(autojump_clock, link):
    def source(**options):
        scripted = upstream(**options)
        scripted.put("host", "a", Host(config={"port": "80"}))
        return scripted

    async with publishing(source(reveal=["port"]), links=[link]) as origin, open_cache(link) as replica:
        await replica.ready()
        await engine_of(origin).set_sources([source()])
        await trio.sleep(1)
        assert replica.get(Host, "a").config == {"port": "<redacted>"}


async def test_a_link_that_has_never_connected_fails_alone_further_down_the_chain(autojump_clock):
    first, second = MemoryLink("far", KINDS, required=False), MemoryLink(classes=KINDS)
    async with publishing(upstream("near", "a"), first, links=[second]), open_cache(second) as end:
        await end.ready(timeout=10)
        assert (names(end), len(end.list(Host).incomplete)) == (["a"], 1)
        async with publishing(upstream("lab", "b"), links=[first]):
            await trio.sleep(2)
            assert names(end, fresh=True) == ["b", "a"]
        assert second.frames.count("hello") == 1


@pytest.mark.parametrize("joins", ["before", "during"])
async def test_half_a_snapshot_of_a_link_is_incomplete_further_down_the_chain(autojump_clock, joins):
    first, second = MemoryLink("far", KINDS, required=False), MemoryLink(classes=KINDS)
    first.stall_before = "synced"
    async with publishing(upstream("near", "a"), first) as middle, open_cache(second) as end:
        second.publisher = middle.publisher if joins == "before" else None
        await trio.sleep(2)
        async with publishing(upstream("lab", "bc"), links=[first]):
            await trio.sleep(2)
            second.publisher = middle.publisher
            await trio.sleep(2)
            assert (names(end), len(end.list(Host).incomplete)) == (["a"], 1)
            first.go_on.set()
            await trio.sleep(1)
            assert names(end, fresh=True) == ["b", "c", "a"]


async def test_a_source_that_gets_its_first_selected_feed_later_brings_its_entities(autojump_clock):
    class Sites(Source):
        kinds = KINDS

        def __init__(self, *scopes):
            super().__init__("sites")
            self.feeds = lambda: [site(scope, "a") for scope in scopes]

    link, everywhere = MemoryLink(classes=KINDS, query=Query(scope="y")), upstream()
    async with publishing(Sites("x"), everywhere, links=[link]) as origin, open_cache(link) as replica:
        await replica.ready()
        await engine_of(origin).set_sources([Sites("x", "y"), everywhere])
        await settle()
        assert names(replica, scope="y", fresh=True) == ["a"]


async def test_losing_an_upstream_that_is_not_ready_does_not_make_a_replica_ready(autojump_clock, link):
    source = upstream(hosts="a")
    async with open_cache(link) as replica:
        with contextlib.ExitStack() as outage:
            async with publishing(source, links=[link], max_staleness=5):
                await replica.ready()
                outage.enter_context(source.outage())
                await trio.sleep(20)
                assert not replica.readiness()
            await trio.sleep(1)
            assert not replica.readiness()
        async with publishing(source, links=[link]):
            await trio.sleep(2)
            assert replica.readiness()


async def test_a_link_that_fails_as_it_finishes_a_snapshot_leaves_nothing_live(autojump_clock, link):
    def cut_once_a_mirror_is_live(_):
        if any(not feed.runs_here and feed.status == "live" for feed in engine.state.feeds()):
            link.publisher = None
            link.cut()

    source = upstream(hosts="a")
    async with publishing(source, links=[link]), open_cache(link) as replica:
        engine = engine_of(replica)
        with engine.listen(cut_once_a_mirror_is_live):
            await trio.sleep(5)
        assert feed_of(replica, "lab").state == "stale"


async def test_a_filter_by_name_is_not_resumed_across_a_renaming(autojump_clock):
    source, link = upstream(), MemoryLink(classes=KINDS, query=Query(scope="shop"))
    source.put("site", "x", Site("ops/mall"), "u1")
    source.put("host", "a", Host(), "u1")
    async with publishing(source, links=[link]), open_cache(link) as replica:
        await replica.ready()
        link.cut()
        source.put("site", "x", Site("ops/shop"), "u1")
        await trio.sleep(1)
        assert names(replica, fresh=True) == ["a"]


async def test_an_entity_that_a_replica_cannot_decode_is_reported_by_key(autojump_clock):
    class Picky(Kind):
        def decode(self, data):
            if data["load"]:
                raise ValueError("load must be 0")
            return super().decode(data)

    source, link = upstream(hosts="a"), MemoryLink(classes=[Picky("host", Host)])
    async with publishing(source, links=[link]), open_cache(link) as replica:
        await replica.ready()
        source.put("host", "a", Host(1))
        await settle()
        assert replica.get(Host, "a") == Host()
        assert feed_of(replica, "link").undecodable == {"host a": "ValueError: load must be 0"}
        assert "[+]link/(link) live: 1 undecodable" in replica.readiness().lines


async def test_a_replica_that_restarts_without_its_link_takes_nothing_from_the_next(autojump_clock, link):
    async with open_cache(link) as end, end.watch(Host) as changes:
        far = MemoryLink("far", KINDS, required=False)
        async with (
            publishing(upstream("near", "a"), far, links=[link]),
            publishing(upstream("lab", "bc"), upstream("old", "d"), links=[far]),
        ):
            await trio.sleep(5)
            await drain(changes)
        far = MemoryLink("far", KINDS, required=False)
        async with publishing(upstream("near", "a"), far, links=[link]):
            await trio.sleep(5)
            assert await drain(changes) == []
            assert (names(end, source="lab"), end.list(Host, source="lab").stale) == (["b", "c"], True)
            async with publishing(upstream("lab", "b"), links=[far]):
                await trio.sleep(5)
                assert sorted(story(await drain(changes))) == ["Forgotten d", "Removed c"]
                assert names(end, fresh=True) == ["b", "a"]


async def test_what_a_restarted_upstream_cannot_decode_is_kept_until_it_is_really_gone(autojump_clock, link):
    source = upstream(hosts="ab")
    async with open_cache(link) as replica:
        async with publishing(source, links=[link]):
            await replica.ready()
        source.corrupt("host", "a")
        source.remove("host", "b")
        async with publishing(source, links=[link]):
            await trio.sleep(5)
            assert (names(replica, fresh=True), list(feed_of(replica, "lab").undecodable)) == (["a"], ["host a"])
            source.remove("host", "a")
            await settle()
            assert (names(replica), feed_of(replica, "lab").undecodable) == ([], {})


async def test_a_change_keeps_the_time_at_which_the_primary_saw_it(autojump_clock):
    source, first, second = upstream(), MemoryLink(classes=KINDS), MemoryLink(classes=KINDS)
    now, seen = wall_clock(), []
    async with publishing(source, links=[first]), publishing(first, links=[second]), open_cache(second) as end:
        await end.ready()
        async with end.watch(Host) as changes:
            assert {change.time for change in await drain(changes)} <= {None}
            with first.stall():
                for edit in (partial(source.put, "host", "z", Host()), partial(source.remove, "host", "z")):
                    edit()
                    seen.append(now())
                    await trio.sleep(5)
            assert [change.time for change in await drain(changes)] == seen
