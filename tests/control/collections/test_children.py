import pytest
import trio

from cachewatch.control import ReadFailed
from cachewatch.store import Unavailable
from tests.support.control.collections import NOON_TEXT, MemoryRecords, collecting
from tests.support.control.reconcilers import metric
from tests.support.stores import InlineStore

HASHED = "r-b5d4045c3f46"  # of ABC


async def test_each_live_entry_gets_an_owned_child(autojump_clock):
    async with collecting(MemoryRecords("shop", "ABC")) as sites:
        shop = sites.children["shop"]
        assert shop.spec == {"source": "memory", "record_address": "memory/shop", "record": {"title": "shop"}}
        assert (shop.owners, shop.labels) == ((sites.record.as_owner(),), {"cachewatch.dev/collection": "sites"})
        assert sites.indexed == ("True", "Indexed")
        assert {**sites.status, "conditions": None} == {
            "observed_generation": 1,
            "source_identity": "memory:1",
            "index": "memory/self",
            "live": 2,
            "entries": [
                {"key": "shop", "outcome": "Bound", "name": "shop"},
                {"key": "ABC", "outcome": "Bound", "name": HASHED},
            ],
            "conditions": None,
        }


async def test_records_lie_beside_the_index_that_is_named(autojump_clock):
    source = MemoryRecords("other")
    source["eu/list"], source["eu/shop"] = {"entries": [{"key": "shop", "kind": "site"}]}, {}
    async with collecting(source, index="eu/list") as sites:
        assert [child.spec["record_address"] for child in sites.children.values()] == ["memory/eu/shop"]


async def test_an_idle_collection_makes_no_pass_and_a_second_pass_writes_nothing(autojump_clock):
    source = MemoryRecords("shop", "blog")
    source["blog"] = None
    async with InlineStore() as store:
        async with collecting(source, store=store) as sites:
            passes, before = metric(sites.cache, "passes_total"), (sites.record, sites.children)
            await trio.sleep(200)
            assert metric(sites.cache, "passes_total") == passes > 0
        async with collecting(source, store=store) as sites:
            assert metric(sites.cache, "passes_total") and (sites.record, sites.children) == before


async def test_a_child_that_is_deleted_or_edited_is_put_right_without_a_read(autojump_clock):
    async with collecting(source := MemoryRecords("shop", "blog")) as sites:
        await sites.store.delete(old := sites.children["shop"])
        await sites.store.update(blog := sites.children["blog"], spec={**blog.spec, "record": {}, "note": "mine"})
        await trio.sleep(1)
        assert sites.children["shop"].uid != old.uid
        assert sites.children["blog"].spec == {**blog.spec, "note": "mine"}
        assert len(source.reads) == 3


async def test_a_changed_record_updates_its_child(autojump_clock):
    async with collecting(source := MemoryRecords("shop")) as sites:
        uid, source["shop"] = sites.children["shop"].uid, {"title": "new"}
        await trio.sleep(60)
        assert (sites.children["shop"].uid, sites.children["shop"].spec["record"]) == (uid, {"title": "new"})


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("theirs", {"status": {"record_address": "memory/shop"}, "spec": {"record_address": "memory/blog"}}),
        ("theirs", {"spec": {"record_address": "memory/shop"}}),
        ("shop", {"spec": {"source": "memory"}}),
    ],
)
async def test_a_record_that_another_is_bound_to_is_never_taken_over(name, parts, autojump_clock):
    async with InlineStore() as store:
        theirs = await store.create("site", name, **parts)
        async with collecting(MemoryRecords("shop", "blog"), store=store, prune=True) as sites:
            assert sites.status["entries"][0] == {"key": "shop", "outcome": "BoundBy", "name": name}
            assert sites.children.keys() == {name, "blog"} and sites.children[name] == theirs
            await store.delete(theirs)
            await trio.sleep(1)
            assert sites.outcomes == {"shop": "Bound", "blog": "Bound"}


async def test_of_two_collections_on_one_index_one_owns_each_child(autojump_clock):
    async with collecting(MemoryRecords("shop")) as sites:
        await sites.store.create("collection", "second", spec={"source": "memory", "kind": "site"})
        await trio.sleep(1)
        assert (sites.outcomes, sites.named("second").outcomes) == ({"shop": "Bound"}, {"shop": "BoundBy"})


async def test_a_name_that_is_taken_is_a_conflict_until_it_is_free(autojump_clock):
    async with InlineStore() as store:
        theirs = await store.create("site", "shop", spec={"source": "elsewhere"})
        async with collecting(source := MemoryRecords("shop"), store=store) as sites:
            assert (sites.outcomes, sites.children) == ({"shop": "NameConflict"}, {"shop": theirs})
            assert sites.indexed == ("True", "Indexed") and not source.times_read("shop")
            await store.delete(theirs)
            await trio.sleep(1)
            assert sites.outcomes == {"shop": "Bound"}


async def test_two_entries_of_one_pass_cannot_share_a_name(autojump_clock):
    async with collecting(MemoryRecords("ABC", HASHED)) as sites:
        assert sites.outcomes == {"ABC": "Bound", HASHED: "NameConflict"}
        assert sites.children[HASHED].spec["record"] == {"title": "ABC"}


async def test_creating_never_overwrites_what_the_cache_has_yet_to_see(autojump_clock):
    async with collecting(source := MemoryRecords()) as sites:
        source.list("shop")
        source["shop"], sites.store.delay = {}, 12
        theirs = await sites.store.create("site", "shop", spec={"mine": True})
        await trio.sleep(30)
        assert (sites.outcomes, sites.children) == ({"shop": "NameConflict"}, {"shop": theirs})


@pytest.mark.parametrize("versioned", [True, False])
async def test_a_missing_record_is_remembered_only_for_an_index_with_a_version(versioned, autojump_clock):
    source = MemoryRecords("shop", "blog")
    source["blog"], source.versioned = None, versioned
    async with collecting(source) as sites:
        assert (sites.outcomes["blog"], sites.indexed) == ("NotFound", ("True", "Indexed"))
        source["blog"] = {}
        await sites.store.delete(sites.children["shop"])  # which brings about a pass
        await trio.sleep(1)
        assert sites.outcomes["blog"] == ("NotFound" if versioned else "Bound")


@pytest.mark.parametrize(("index_changes", "delay"), [(True, 10), (False, 60)])
async def test_a_record_that_comes_after_its_entry_is_found(index_changes, delay, autojump_clock):
    source = MemoryRecords()
    source.list("shop")
    async with collecting(source) as sites:
        source["shop"] = {}
        if index_changes:
            source.list("shop")
        await trio.sleep(delay)
        assert sites.outcomes == {"shop": "Bound"}


@pytest.mark.parametrize(("ephemeral", "aged"), [(False, "Bound"), (True, "Ended")])
async def test_a_record_that_has_ended_gets_no_child(ephemeral, aged, autojump_clock):
    source = MemoryRecords("reserved", "over", "aged", "young")
    source["reserved"], source["over"] = {"reserved": True}, {"ended_at": NOON_TEXT}
    source["aged"] = {"created_at": "2030-01-01T11:00:00Z", "ttl": "1h"}
    source["young"] = {"created_at": "2030-01-01T11:00:00Z", "ttl": "2h"}
    async with collecting(source, ephemeral=ephemeral) as sites:
        assert sites.outcomes == {"reserved": "Ended", "over": "Ended", "aged": aged, "young": "Bound"}
        assert sites.children.keys() == {key for key, outcome in sites.outcomes.items() if outcome == "Bound"}


async def test_ended_outlasts_a_restart_but_not_its_entry_nor_a_change_of_the_record(autojump_clock):
    source = MemoryRecords("a", "b", "c")
    source["a"] = source["b"] = source["c"] = {"reserved": True}
    async with InlineStore() as store:
        async with collecting(source, store=store):
            source["a"] = source["c"] = None
            await store.create("site", "a")
        async with collecting(source, store=store) as sites:
            assert sites.outcomes == dict.fromkeys("abc", "Ended")
            source["b"] = {}
            source.list("a", "b")
            await trio.sleep(10)
            assert sites.outcomes == {"a": "Ended", "b": "Bound"}
            reads = len(source.times_read("c"))
            await trio.sleep(200)
            assert len(source.times_read("c")) == reads


async def test_bad_entries_stop_no_others_and_leave_the_condition_true(monkeypatch, autojump_clock):
    source = MemoryRecords("undecodable", "unclear", "denied", "crash", "refused", "good")
    source.list("../up", "undecodable", "unclear", "denied", "crash", "refused", "good")
    source["undecodable"], source["unclear"] = ReadFailed("line 1", "invalid"), {"reserved": "maybe"}
    source["denied"], source["crash"] = ReadFailed("403", "denied"), KeyError("\ud800")
    async with InlineStore() as store:
        create = store._create

        async def refuse_one(record, body):
            if record.name == "refused":
                raise Unavailable("locked")
            return await create(record, body)

        monkeypatch.setattr(store, "_create", refuse_one)
        async with collecting(source, store=store) as sites:
            expected = ["Invalid", "Invalid", "ReadFailed", "ReadFailed", "CreateFailed", "Bound"]
            assert list(sites.outcomes.values()) == expected
            assert (sites.indexed, list(sites.children)) == (("True", "Indexed"), ["good"])
            assert sites.status["dropped"][0].startswith("entry 1: expected a key")
            monkeypatch.undo()
            await trio.sleep(2)
            assert sites.outcomes["refused"] == "Bound"


async def test_children_go_with_their_collection_and_its_watch_ends(autojump_clock):
    async with collecting(source := MemoryRecords("shop")) as sites:
        await sites.store.delete(sites.record)
        await trio.sleep(100)
        assert sites.children == {} and len(source.reads) == 2


async def test_a_collection_that_is_being_deleted_does_nothing(autojump_clock):
    async with collecting(source := MemoryRecords()) as sites:
        await sites.store.delete(await sites.store.update(sites.record, finalizers=["example.com/hold"]))
        source.list("shop")
        source["shop"] = {}
        await trio.sleep(100)
        assert sites.children == {} and len(source.reads) == 1
