"""What every back end promises."""

import pytest
import trio

import cachewatch
from cachewatch.store import AlreadyExists, Conflict, InvalidRecord, NotFound, Owner, StoreError
from tests.support.waiting import until

DATA = {"text": "é <\"'\\\0 😀", "none": None, "big": 2**63 - 1, "half": 0.5, "deep": {"a.b": [{}, [], None, True]}}


async def test_a_record_reads_back_as_it_was_written(store, make_store):
    made = await store.create("note", "a", spec=DATA, status={"metadata": {"x": 1}}, labels={"x.io/team": "db"})
    assert (made.kind, made.name, made.generation, made.spec, made.labels) == (
        "note",
        "a",
        1,
        DATA,
        {"x.io/team": "db"},
    )
    assert made.status == {"metadata": {"x": 1}}
    async with make_store() as other:
        assert await other.get("note", "a") == made
        assert await other.get("note", "b") is None
        assert await other.get("other", "a") is None


async def test_records_are_immutable_and_share_nothing_with_the_caller(store):
    spec = {"list": [1]}
    for record in (await store.create("note", "a", spec=spec), await store.get("note", "a")):
        spec["list"].append(2)
        assert record.spec == {"list": [1]}
        with pytest.raises(TypeError):
            record.spec["list"].append(2)
        with pytest.raises(TypeError):
            record.labels["a"] = "b"


async def test_any_printable_name_is_its_own_record(store):
    names = ["mysql/0", "mysql-0", "MySQL/0", "..", "名前", "a b?c=%2F", "'; DROP TABLE records; --", "x" * 1024]
    for name in names:
        await store.create("note", name, spec={"name": name})
    assert [(each.name, each.spec["name"]) for each in await store.list("note")] == [(n, n) for n in sorted(names)]


async def test_a_taken_name_is_refused(store):
    first = await store.create("note", "a", spec={"n": 1})
    with pytest.raises(AlreadyExists, match='note "a"'):
        await store.create("note", "a", spec={"n": 2})
    assert await store.get("note", "a") == first


@pytest.mark.parametrize(
    ("selector", "names"),
    [(None, "abc"), ("n=1", "a"), ({"n": "2"}, "b"), ("n!=1", "bc"), ("n in (1,2),n>1", "b"), ("!n", "c"), ("n=", "")],
)
async def test_a_list_selects_by_kind_and_label(store, selector, names):
    await store.create("note", "b", labels={"n": "2"})
    await store.create("note", "a", labels={"n": "1"})
    await store.create("note", "c", spec={"n": "1"})
    await store.create("other", "d", labels={"n": "1"})
    assert [each.name for each in await store.list("note", labels=selector)] == list(names)


async def test_a_list_is_whole_however_long(store):
    async def create(start):
        for number in range(start, 520, 8):
            await store.create("note", f"{number:03}")

    async with trio.open_nursery() as nursery:
        for start in range(8):
            nursery.start_soon(create, start)
    assert [each.name for each in await store.list("note")] == [f"{number:03}" for number in range(520)]


async def test_status_and_spec_are_separate_and_only_the_spec_counts_generations(store):
    made = await store.create("note", "a", spec={"want": 1})
    reported = await store.update(made, status={"have": 1}, labels={"a": "b"})
    assert (reported.spec, reported.generation) == ({"want": 1}, 1)
    changed = await store.update(reported, spec={"want": 2})
    assert (changed.status, changed.labels, changed.generation) == ({"have": 1}, {"a": "b"}, 2)
    assert made.version < reported.version < changed.version
    emptied = await store.update(changed, status={}, labels={})
    assert (emptied.status, emptied.labels, emptied.created_at) == ({}, {}, made.created_at)
    assert await store.get("note", "a") == emptied


async def test_a_write_that_changes_nothing_keeps_the_version_yet_checks_it(store):
    made = await store.create("note", "a", spec={"n": 1, "list": [1]})
    assert await store.update(made, spec={"list": (1,), "n": 1.0}) == made
    changed = await store.update(made, spec={"n": True, "list": [1]})
    assert (await store.get("note", "a")).spec["n"] is True
    with pytest.raises(Conflict):
        await store.update(made)
    await store.delete(changed)
    with pytest.raises(NotFound):
        await store.update(changed)


async def test_an_old_version_can_neither_update_nor_delete(store):
    old = await store.create("note", "a")
    new = await store.update(old, spec={"n": 1})
    with pytest.raises(Conflict):
        await store.update(old, status={"n": 2})
    with pytest.raises(Conflict):
        await store.delete(old)
    assert await store.get("note", "a") == new
    assert (await store.delete(old, any_version=True)).gone
    assert await store.get("note", "a") is None


async def test_a_deleted_record_is_never_revived_and_never_mistaken_for_its_successor(store):
    old = await store.create("note", "a")
    await store.delete(old)
    for write in (lambda: store.update(old, spec={"n": 1}), lambda: store.delete(old)):
        with pytest.raises(NotFound):
            await write()
    new = await store.create("note", "a")
    for write in (lambda: store.update(old, spec={"n": 1}), lambda: store.delete(old, any_version=True)):
        with pytest.raises(Conflict):
            await write()
    assert new.uid != old.uid
    assert await store.get("note", "a") == new


async def test_racing_writers_lose_no_update(store, make_store):
    async def count(through):
        for _ in range(10):
            while True:
                record = await through.get("counter", "c")
                try:
                    await through.update(record, status={"n": record.status["n"] + 1})
                    break
                except Conflict:
                    pass

    await store.create("counter", "c", status={"n": 0})
    async with make_store() as other, trio.open_nursery() as nursery:
        for through in (store, store, other, other):
            nursery.start_soon(count, through)
    assert (await store.get("counter", "c")).status == {"n": 40}


async def test_finalizers_hold_a_deletion(store):
    made = await store.create("note", "a", finalizers=["x.io/one", "two"])
    held = await store.delete(made)
    assert held.deleted_at and not held.gone and held.version > made.version
    assert await store.delete(held) == held == await store.get("note", "a")
    with pytest.raises(AlreadyExists):
        await store.create("note", "a")
    with pytest.raises(InvalidRecord, match="being deleted"):
        await store.update(held, finalizers=[*held.finalizers, "three"])
    held = await store.update(held, finalizers=["two"], status={"step": 1})
    assert held.deleted_at and await store.get("note", "a") == held
    assert (await store.update(held, finalizers=[])).gone
    assert await store.get("note", "a") is None


async def test_a_finalizer_added_meanwhile_holds_a_deletion_of_any_version(store):
    old = await store.create("note", "a")
    await store.update(old, finalizers=["x.io/hold"], spec={"n": 1})
    held = await store.delete(old, any_version=True)
    assert (held.gone, held.spec) == (False, {"n": 1})


async def test_owned_records_go_with_their_last_owner(store):
    async with cachewatch.open_cache(store.source(["note"])) as cache:

        def names():
            return [each.name for each in cache.list("note")]

        await cache.ready()
        one, two = await store.create("note", "one"), await store.create("note", "two")
        child = await store.create("note", "child", owners=[one.as_owner()])
        await store.create("note", "grandchild", owners=[child.as_owner()])
        await store.create("note", "held", owners=[one.as_owner()], finalizers=["x.io/hold"])
        await store.create("note", "shared", owners=[one.as_owner(), two.as_owner(controller=False)])
        await store.update(await store.create("note", "freed", owners=[one.as_owner()]), owners=[])
        await store.wait_until_cached(cache, await store.delete(one))
        await until(
            lambda: names() == ["freed", "held", "shared", "two"] and cache.get("note", "held").deleted_at, names
        )
        await store.delete(two)
        await store.create("note", "one")
        await store.wait_until_cached(cache, await store.create("note", "late", owners=[one.as_owner()]))
        await until(lambda: names() == ["freed", "held", "one"], names)


async def test_an_owner_of_an_uncached_kind_keeps_its_records(store):
    owner, dead = await store.create("other", "owner"), await store.create("other", "dead")
    await store.create("note", "a-orphan", owners=[dead.as_owner()])
    await store.create("note", "kept", owners=[owner.as_owner()])
    await store.delete(dead)
    async with cachewatch.open_cache(store.source(["note"])) as cache:
        await cache.ready()
        await until(lambda: cache.get("note", "a-orphan") is None)
    assert [each.name for each in await store.list("note")] == ["kept"]


def cyclic():
    data = {}
    data["self"] = data
    return data


BAD = [
    ({"kind": "Note"}, "kind"),
    ({"name": ""}, "name"),
    ({"name": "a\nb"}, "name"),
    ({"name": "x" * 1025}, "name"),
    ({"spec": [1]}, "spec"),
    ({"spec": {"a": {"b": float("nan")}}}, "spec.a.b"),
    ({"spec": {"a": 2**64}}, "spec.a"),
    ({"status": {"a": [b"bytes"]}}, "status.a"),
    ({"status": {1: 2}}, "status"),
    ({"spec": cyclic()}, "spec.self"),
    ({"spec": {"a": "\ud800"}}, "record"),
    ({"spec": {"a": "x" * 2**20}}, "record"),
    ({"labels": {"a": "b c"}}, "labels.a"),
    ({"labels": {"a/b/c": "d"}}, "labels"),
    ({"labels": {"cachewatch.dev/kind": "job"}}, "labels"),
    ({"finalizers": "one"}, "finalizers"),
    ({"finalizers": ["orphan"]}, "finalizers"),
    ({"owners": ["a"]}, "owners"),
    ({"owners": [Owner("note", "a", "1"), Owner("note", "b", "2")]}, "owners"),
]


async def test_bad_input_names_the_field_and_writes_nothing(store):
    for arguments, field in BAD:
        with pytest.raises(InvalidRecord) as raised:
            await store.create(**{"kind": "note", "name": "a", **arguments})
        assert raised.value.field.startswith(field)
    assert await store.list("note") == []


async def test_a_record_near_the_size_limit_is_stored(store):
    await store.create("note", "a", spec={"a": "x" * (2**20 - 1000)})
    assert len((await store.get("note", "a")).spec["a"]) == 2**20 - 1000


async def test_a_shielded_write_works_while_all_else_is_cancelled(make_store):
    with trio.CancelScope() as everything:
        async with make_store() as store:
            everything.cancel()
            with trio.CancelScope(shield=True):
                await store.create("note", "last-words")
            await store.create("note", "never")
    async with make_store() as store:
        assert [each.name for each in await store.list("note")] == ["last-words"]


async def test_a_store_that_is_not_open_says_so(make_store):
    with pytest.raises(StoreError, match="not open"):
        await make_store().get("note", "a")
