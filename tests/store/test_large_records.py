"""Jobs with large, nested bodies cost about their JSON; they and large records read as any others."""

import copy
import gc
import json
import tracemalloc

import msgspec
import pytest
import trio

import cachewatch
from cachewatch.control import Control, open_control
from cachewatch.store import Record, RecordKind, SQLiteStore, _packed, _sqlite

ROWS = [{"n": [number]} for number in range(400)]


@pytest.mark.parametrize(
    "spec", [{"size": 2, "rows": ROWS}, {"size": 2, "rows": ROWS, **{f"k{n}": {} for n in range(99)}}]
)
@pytest.mark.parametrize("name", ["note", "job"], ids=["plain", "packed"])
async def test_a_large_record_reads_as_it_was_written(make_store, spec, name):
    async with make_store() as store, cachewatch.open_cache(store.source([name])) as cache:
        await cache.ready()
        written = await store.create(name, "a", spec=spec, status={"rows": ROWS})
        await store.wait_until_cached(cache, written)
        kind = RecordKind(name)
        for record in (cache.get(name, "a"), await store.get(name, "a"), kind.unpack(kind.pack(written))):
            assert written == record == copy.deepcopy(record)
            assert hash(record) == hash(written)
            assert_msgspec_sees(record, "spec", spec)
            assert json.loads(json.dumps(record.spec)) == spec
            assert json.loads(kind.to_json(record))["spec"] == kind.encode(record)["spec"] == spec
            with pytest.raises(TypeError):
                record.status["rows"][0]["n"].append(1)
        for size, count in ((2, 1), (3, 0)):
            assert len(cache.list(name, where=[f"spec.size={size}", "status.rows[7].n[0]=7", "name=a"])) == count
            assert len(cache.list(name, expr=f"spec.size == {size} && spec.rows[7].n[0] == 7 && name == 'a'")) == count
        updated = await store.update(cache.get(name, "a"), status={"done": True})
        assert updated == await store.get(name, "a")
        unchanged, [listed] = await store.update(updated), await store.list(name)
        for record in (updated, unchanged, listed, await store.delete(written, any_version=True)):
            assert_msgspec_sees(record, "spec", spec)
        assert (updated.spec, updated.status, updated.generation) == (spec, {"done": True}, 1)


def assert_msgspec_sees(struct, field, expected):
    assert msgspec.structs.asdict(struct)[field] == expected
    assert msgspec.to_builtins(struct)[field] == expected
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(struct))[field] == expected


async def test_msgspec_can_convert_a_programs_large_records_and_single_jobs(tmp_path):
    control, handled = Control(), []
    control.handler("note")(lambda job, context: handled.append(job))
    async with open_control(control, store=tmp_path / "store.db"):
        written = await control.store.create("note", "a", spec={"rows": ROWS})
        for record in (written, await control.store.get("note", "a")):
            assert_msgspec_sees(record, "spec", {"rows": ROWS})
        submitted = await control.jobs.submit("note", "a", ROWS)
        for job in (submitted, await control.jobs.wait(submitted), await control.jobs.get(submitted), handled[0]):
            assert_msgspec_sees(job, "input", ROWS)


@pytest.mark.parametrize("workers", [0, 4], ids=["waiting", "finished"])
async def test_msgspec_can_convert_lists_of_jobs_and_their_records_however_they_are_reached(tmp_path, workers):
    control, kind, seen, passed = Control(workers=workers), "job-history" if workers else "job", [], trio.Event()
    control.handler("note")(lambda job, context: None)

    def see(record):
        seen.append(record)
        return True

    @control.reconciler(kind, when=lambda change: see(change.value))
    async def reconcile(key, context):
        seen.extend([context.get(key), *context.list(kind)])
        passed.set()

    async with open_control(control, store=tmp_path / "store.db") as cache:
        await control.jobs.submit("note", "a", ROWS)
        await passed.wait()
        [job] = await (control.jobs.history(limit=1) if workers else control.jobs.list())
        assert_msgspec_sees(job, "input", ROWS)
        [(key, record)] = cache.items(kind)
        seen += [record, cache.get(kind, key.name), *cache.list(kind, predicate=see)]
        seen += await cache.wait_for(cachewatch.all_of(kind, see)) + await cache.wait_for(cachewatch.any_of(kind))
        cache.add_index(kind, "seen", see)
        assert cache.count(kind, by="seen") == {True: 1}
        async with cache.watch(kind) as changes:
            added = await anext(changes)
            await control.store.delete(await control.store.update(record, labels={"a": "b"}))
            updated, removed = await anext(changes), await anext(changes)
        for record in (*seen, added.value, updated.old, updated.new, removed.value):
            assert type(record) is Record
            assert msgspec.to_builtins(record)["spec"]["input"] == ROWS


async def test_the_hooks_of_a_programs_kind_for_jobs_get_plain_records(tmp_path):
    class Own(RecordKind):
        def labels(self, value):
            return {"rows": str(len(msgspec.to_builtins(value)["spec"]["rows"]))}

    async with SQLiteStore(tmp_path / "store.db") as store, cachewatch.open_cache(store.source([Own("job")])) as cache:
        await store.wait_until_cached(cache, await store.create("job", "a", spec={"rows": ROWS}))
        await cache.ready()
        assert len(cache.list("job", labels="rows=400")) == 1


@pytest.mark.parametrize("workers", [0, 4], ids=["waiting", "finished"])
@pytest.mark.slow
async def test_jobs_cost_about_their_json(tmp_path, workers):
    control, count, size = Control(workers=workers), 20, len(msgspec.json.encode(ROWS))
    control.handler("count")(lambda job, context: str(len(job.input)))
    async with open_control(control, store=tmp_path / "store.db") as cache:
        await cache.ready()
        tracemalloc.start()
        try:
            for number in range(count):
                job = await control.jobs.submit("count", f"s{number}", ROWS)
                if workers:
                    assert (await control.jobs.wait(job)).message == "400"
            served = control.jobs.__for_json__()
            jobs = await (served.history() if workers else served.list())
            _packed._recent.clear()
            gc.collect()
            held, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert held < 8 * count * size  # unpacked, it is over 25 times
        assert [job.input for job in jobs] == [ROWS] * count


async def test_large_inputs_of_namesakes_are_replaced_and_handed_on(tmp_path):
    control, go_on, inputs = Control(), trio.Event(), []

    @control.handler("note")
    async def note(job, context):
        inputs.append(job.input)
        await go_on.wait()

    async with open_control(control, store=tmp_path / "store.db") as cache:
        await control.jobs.submit("note", "a", ROWS)
        await cache.wait_for(lambda reader: reader.list("job", where="status.state=working"))
        second = await control.jobs.submit("note", "a", ROWS[1:], again=True)
        assert (await control.jobs.submit("note", "a", ROWS[2:], again=True)).id == second.id
        go_on.set()
        assert (await control.jobs.wait(second)).input == ROWS[2:]
    assert inputs == [ROWS, ROWS[2:]]


async def test_commits_are_limited_in_bytes_and_the_cache_still_gets_all(tmp_path, monkeypatch):
    sizes, apply = [], _sqlite.Committer._apply
    monkeypatch.setattr(_sqlite.Committer, "_apply", lambda self, w: sizes.append(len(w)) or apply(self, w))
    async with SQLiteStore(tmp_path / "store.db") as store, cachewatch.open_cache(store.source(["note"])) as cache:
        await cache.ready()
        async with trio.open_nursery() as nursery:
            for number in range(30):
                nursery.start_soon(lambda name: store.create("note", name, spec={"text": "x" * 10**6}), str(number))
        await cache.wait_for(lambda reader: len(reader.list("note")) == 30)
    assert max(sizes) <= 5
