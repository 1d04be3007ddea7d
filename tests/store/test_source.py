"""The store as a source, on every back end."""

import subprocess
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import cachewatch
from cachewatch.store import Record, RecordKind
from tests.support.docs import define, examples
from tests.support.kubernetes.watching import take


async def test_records_are_cached_with_their_indexes_and_counted(store):
    first = await store.create("note", "a", status={"state": "new"}, labels={"team": "db"})
    await store.create("uncached", "b")
    kind, registry = RecordKind("note", indexes={"state": "status.state"}), CollectorRegistry()
    async with cachewatch.open_cache(store.source([kind]), registry=registry) as cache:
        await cache.ready()
        child = await store.create("note", "c", status={"state": "old"}, owners=[first.as_owner()])
        await store.wait_until_cached(cache, child)
        assert cache.list(Record) == [first, child]
        assert cache.list("note", labels="team=db") == cache.list("note", where="status.state=new") == [first]
        assert cache.list("note", index={"owner": first.uid}) == [child]
        assert cache.count("note", by="state") == {"new": 1, "old": 1}
        assert b'kind="note",source="store"} 2.0' in generate_latest(registry)
        assert kind.unpack(kind.pack(child)) == child


async def test_a_read_tied_to_a_write_sees_it_deletes_too(store):
    async with cachewatch.open_cache(store.source(["note"])) as cache:
        for number in range(20):
            made = await store.create("note", "a", finalizers=["x.io/hold"] * (number % 2))
            await store.wait_until_cached(cache, made)
            assert cache.get("note", "a") == made
            last = await store.delete(await store.update(made, status={"n": 1}))
            await store.wait_until_cached(cache, last if last.gone else await store.update(last, finalizers=[]))
            assert cache.get("note", "a") is None
        await store.wait_until_cached(cache, made, timeout=0)  # a later write stands for it


async def test_another_process_s_writes_wake_a_watch(store, make_store):
    async with make_store() as other, cachewatch.open_cache(store.source(["note"])) as cache:
        await cache.ready()
        async with cache.watch("note") as changes:
            made = await other.create("note", "a")
            assert await take(changes, 1) == ["Added a"]
            made = await other.update(made, spec={"n": 1})
            await store.create("note", "own")
            assert await take(changes, 2) == ["Updated a", "Added own"]
            await other.delete(made)
            await other.create("note", "a")
            assert await take(changes, 2) == ["Removed a", "Added a"]


async def test_waiting_for_a_kind_that_is_not_cached_is_refused(store):
    async with cachewatch.open_cache(store.source(["note"])) as cache:
        with pytest.raises(cachewatch.ConfigError, match='kind "other"'):
            await store.wait_until_cached(cache, await store.create("other", "a"))


async def test_records_are_never_restored_from_a_warm_start(store, tmp_path):
    made = await store.create("note", "a")
    async with cachewatch.open_cache(store.source(["note"]), state_dir=tmp_path / "state") as cache:
        await store.wait_until_cached(cache, made)
    assert not any(made.uid.encode() in file.read_bytes() for file in (tmp_path / "state").iterdir())


def test_a_program_that_only_caches_loads_no_store():
    program = (
        "import sys, cachewatch, cachewatch.daemon._daemon; from cachewatch import juju, kubernetes\n"
        "cachewatch.open_cache, juju.Source, kubernetes.Source\n"
        "print([m for m in sys.modules if m.startswith(('cachewatch.store', 'cachewatch.control', 'sqlite3'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"


async def test_the_example_in_the_manual_runs(tmp_path, monkeypatch, capsys):
    names = define(examples("store.md")[0])
    monkeypatch.chdir(tmp_path)
    await names["main"]()
    assert capsys.readouterr().out == "{'ready': 1}\n[]\n"
