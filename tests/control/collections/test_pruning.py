import pytest
import trio

from cachewatch.control import Control, ReadFailed
from cachewatch.store import Unavailable
from tests.support.control.collections import NOON_TEXT, MemoryRecords, collecting
from tests.support.control.jobs import Link
from tests.support.stores import InlineStore


@pytest.mark.parametrize(("options", "left"), [({}, ["blog", "over", "shop"]), ({"prune": True}, ["shop"])])
async def test_children_are_deleted_only_if_the_collection_says_so(options, left, autojump_clock):
    async with collecting(source := MemoryRecords("shop", "blog", "over"), **options) as sites:
        source.list("shop", "over")
        source["over"] = {"ended_at": NOON_TEXT}
        await trio.sleep(20)
        assert list(sites.children) == left
        assert sites.outcomes == {"shop": "Bound", "over": "Ended" if options else "Bound"}


async def test_an_index_that_is_explicitly_empty_prunes_only_what_the_collection_made(autojump_clock):
    async with collecting(source := MemoryRecords("shop"), prune=True) as sites:
        await sites.store.create("site", "theirs", spec={"source": "memory"})
        await sites.store.create("site", "unbound", owners=[sites.record.as_owner()])
        source.list()
        await trio.sleep(20)
        assert (list(sites.children), sites.indexed) == (["theirs", "unbound"], ("True", "IndexEmpty"))


@pytest.mark.parametrize(
    "index",
    [ReadFailed("no", reason) for reason in ("invalid", "transient", "denied", "gone", "other")]
    + [None, {}, {"entries": [{"kye": "shop", "kind": "site"}]}, {"entries": [{"key": "shop", "kind": "Site"}]}],
    ids=repr,
)
async def test_nothing_is_pruned_on_doubt(index, autojump_clock):
    async with collecting(source := MemoryRecords("shop"), prune=True) as sites:
        before, source["self"] = sites.children, index
        await trio.sleep(200)
        assert sites.children == before != {}


async def test_a_malformed_entry_whose_key_is_clear_spares_only_its_own_child(autojump_clock):
    async with collecting(source := MemoryRecords("shop", "blog"), prune=True) as sites:
        source.list({"key": "shop", "kind": "site", "expires_at": "tomorrow"})
        await trio.sleep(20)
        assert list(sites.children) == ["shop"]


@pytest.mark.parametrize("record", [None, ReadFailed("line 1", "invalid"), ReadFailed("503", "transient")], ids=repr)
async def test_a_child_outlasts_a_fault_of_its_record(record, autojump_clock):
    async with collecting(source := MemoryRecords("shop"), prune=True) as sites:
        before, source["shop"] = sites.children, record
        await trio.sleep(200)
        assert sites.children == before and sites.status["entries"][0]["message"]


async def test_an_index_that_was_caught_half_written_prunes_nothing(autojump_clock):
    async with collecting(source := MemoryRecords("shop", "blog"), prune=True) as sites:
        before = sites.children
        source.list("shop")
        await trio.sleep(10)
        assert sites.status["live"] == 1
        source.list("shop", "blog")
        await trio.sleep(100)
        assert sites.children == before


async def test_a_timer_fires_at_each_expiry(autojump_clock):
    source = MemoryRecords("entry", "record")
    source.list({"key": "entry", "kind": "site", "expires_at": "2030-01-01T12:00:33Z"}, "record")
    source["record"] = {"created_at": NOON_TEXT, "ttl": 47}
    async with collecting(source, prune=True, ephemeral=True) as sites:
        for when, left in [(32.9, ["entry", "record"]), (33.1, ["record"]), (46.9, ["record"]), (47.1, [])]:
            await trio.sleep_until(when)
            assert list(sites.children) == left
        assert (sites.outcomes, sites.status["live"]) == ({"record": "Ended"}, 1)


async def test_an_entry_that_returns_waits_for_its_old_child_to_go(autojump_clock):
    async with collecting(source := MemoryRecords("shop"), prune=True) as sites:
        old = await sites.store.update(sites.children["shop"], finalizers=["example.com/hold"])
        source.list()
        await trio.sleep(20)
        source.list("shop")
        await trio.sleep(10)
        assert sites.outcomes == {"shop": "Deleting"}
        await sites.store.update(sites.children["shop"], finalizers=[])
        await trio.sleep(1)
        assert sites.outcomes == {"shop": "Bound"} and sites.children["shop"].uid != old.uid


async def test_children_follow_their_collection_to_another_index(autojump_clock):
    source = MemoryRecords("shop", "blog")
    source["new/self"], source["new/shop"] = {"entries": [{"key": "shop", "kind": "site"}]}, {"moved": True}
    async with collecting(source, prune=True) as sites:
        uid = sites.children["shop"].uid
        await sites.store.update(sites.record, spec={**sites.record.spec, "index": "new/self"})
        await trio.sleep(20)
        [shop] = sites.children.values()
        assert (shop.uid, shop.spec["record_address"], shop.spec["record"]) == (uid, "memory/new/shop", {"moved": True})


async def test_an_expiry_that_was_put_off_since_the_last_read_prunes_nothing(autojump_clock):
    source = MemoryRecords("entry", "record")
    source.list({"key": "entry", "kind": "site", "expires_at": "2030-01-01T12:00:33Z"}, "record")
    source["record"] = {"created_at": NOON_TEXT, "ttl": 27}
    async with collecting(source, prune=True, ephemeral=True) as sites:
        before = {name: child.uid for name, child in sites.children.items()}
        await trio.sleep_until(26)
        source["record"] = {"created_at": NOON_TEXT, "ttl": "1h"}
        await trio.sleep_until(32)
        source.list({"key": "entry", "kind": "site", "expires_at": "2030-01-01T13:00:00Z"}, "record")
        await trio.sleep(100)
        assert {name: child.uid for name, child in sites.children.items()} == before


async def test_the_policy_of_the_last_run_is_not_applied_while_the_new_one_is_on_its_way(autojump_clock):
    def refuse(record):
        if record.kind == "collection" and not record.spec["prune"] and trio.current_time() < 60:
            raise Unavailable("not now")

    source = MemoryRecords("shop")
    async with InlineStore() as store:
        async with collecting(source, store=store, prune=True):
            source.list()
        link = Link(store)
        link.before_write = refuse
        async with collecting(source, store=link, prune=False) as sites:
            await trio.sleep(100)
            assert (list(sites.children), sites.indexed) == (["shop"], ("True", "IndexEmpty"))


async def test_a_slip_in_an_entrys_kind_keeps_its_child_and_a_move_to_another_collection_does_not(autojump_clock):
    control = Control()
    control.collection("pages", source="memory", kind="page")
    async with collecting(source := MemoryRecords("shop", "blog"), control=control, prune=True) as sites:
        source.list({"key": "shop", "kind": "stie"}, {"key": "blog", "kind": "page"}, {"key": "x", "kind": "theirs"})
        await trio.sleep(60)
        assert list(sites.children) == ["shop"]
        assert sites.status["message"] == '"shop" has the kind "stie", which no collection takes; its child stays'
        source.list()
        await trio.sleep(60)
        assert not sites.children
