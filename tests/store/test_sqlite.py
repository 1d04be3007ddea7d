"""What is particular to SQLite: the file, its lock and its change log."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
import trio
import trio.testing

import cachewatch
from cachewatch.store import (
    AlreadyExists,
    Owner,
    SQLiteStore,
    StoreError,
    Unavailable,
    _sqlite,
    _sqlite_file,
)
from tests.support.kubernetes.watching import take
from tests.support.waiting import until


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state" / "store.db"


def run_sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


@contextlib.contextmanager
def child(program, path):
    with subprocess.Popen([sys.executable, "-c", program, path], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


async def test_the_file_is_private_and_every_commit_is_synced(path):
    async with SQLiteStore(path) as store:
        await store.create("note", "a")
        assert {file.stat().st_mode & 0o777 for file in path.parent.iterdir()} == {0o600}
        assert store._committer._db.execute("PRAGMA synchronous").fetchone() == (2,)


async def test_a_version_1_file_is_read_and_written(path):
    path.parent.mkdir()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript((Path(__file__).parent / "version_1.sql").read_text())
    async with SQLiteStore(path) as store:
        parent, kid = await store.get("site", "shop"), await store.get("page", "shop/home")
        assert (parent.spec, parent.status, parent.labels) == ({"size": 2}, {"ready": True}, {"team": "web"})
        assert (parent.version, parent.generation, parent.finalizers) == (5, 2, ("example.com/drain",))
        assert kid.owners == (Owner("site", "shop", parent.uid),)
        assert (await store.update(await store.delete(parent), finalizers=[])).version == 7
        assert await store.list("page") == []


async def test_a_newer_file_is_refused_at_the_start_and_while_running(path):
    async with SQLiteStore(path) as store:
        run_sql(path, "PRAGMA user_version = 2")
        with pytest.raises(StoreError, match=r"schema version 2.*newer cachewatch"):
            await store.create("note", "a")
    before = path.read_bytes()
    with pytest.raises(StoreError, match="schema version 2"):
        await SQLiteStore(path).__aenter__()
    assert path.read_bytes() == before


async def test_a_file_that_is_not_a_store_is_named_and_left_alone(tmp_path):
    run_sql(tmp_path / "other.db", "CREATE TABLE mine (a)")
    (tmp_path / "text").write_text("not a database, but long enough to be taken for one " * 20)
    for name, problem in [("other.db", "another program's"), ("text", "not a database")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=f"{name}.*{problem}"):
            await SQLiteStore(tmp_path / name).__aenter__()
        assert (tmp_path / name).read_bytes() == before
    for unusable in (tmp_path, tmp_path / "text" / "below"):
        with pytest.raises(StoreError, match="cannot use"):
            await SQLiteStore(unusable).__aenter__()


async def test_stores_may_make_one_file_at_once(path):
    async def use(name):
        async with SQLiteStore(path, timeout=60) as store:
            await store.create("note", name)

    async with trio.open_nursery() as nursery:
        for name in "abcdefgh":
            nursery.start_soon(use, name)
    assert run_sql(path, "SELECT count(*) FROM records") == [(8,)]


async def test_waiting_writes_share_one_commit_and_fail_alone(path, monkeypatch):
    sizes, refused, apply = [], [], _sqlite.Committer._apply
    monkeypatch.setattr(_sqlite.Committer, "_apply", lambda self, w: sizes.append(len(w)) or apply(self, w))

    async def create(name):
        try:
            await store.create("note", name)
        except AlreadyExists:
            refused.append(name)

    async with SQLiteStore(path, timeout=60) as store, trio.open_nursery() as nursery:
        with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as blocker:
            blocker.execute("BEGIN IMMEDIATE")
            for name in [*map(str, range(200)), "7"]:
                nursery.start_soon(create, name)
            await trio.testing.wait_all_tasks_blocked()
            with trio.move_on_after(0.01):
                await create("cancelled")
    assert (sizes, refused, run_sql(path, "SELECT count(*) FROM records")) == ([201], ["7"], [(200,)])


WRITER = """
import itertools, sys, trio
from cachewatch.store import SQLiteStore

async def main():
    async with SQLiteStore(sys.argv[1]) as store:
        for number in itertools.count():
            print((await store.create("note", str(number))).name, flush=True)

trio.run(main)
"""


async def test_a_write_that_returned_outlives_its_process(path):
    with child(WRITER, path) as process:
        confirmed = {process.stdout.readline().strip() for _ in range(50)}
        process.kill()
        confirmed.update(process.stdout.read().split())
    async with SQLiteStore(path) as store:
        assert confirmed <= {each.name for each in await store.list("note")}


PAUSED_IN_COMMIT = """
import os, signal, sys, trio
from cachewatch.store import SQLiteStore
from cachewatch.store._sqlite_file import Batch

store_batch = Batch.store
Batch.store = lambda self: (store_batch(self), os.kill(os.getpid(), signal.SIGSTOP))[0]

async def main():
    async with SQLiteStore(sys.argv[1]) as store:
        await store.create("note", "theirs")

trio.run(main)
"""


@pytest.mark.parametrize(("ending", "names"), [(signal.SIGCONT, ["ours", "theirs"]), (signal.SIGKILL, ["ours"])])
async def test_a_process_paused_with_the_lock_stops_only_writes_and_only_until_it_moves(path, ending, names):
    with child(PAUSED_IN_COMMIT, path) as process:
        os.waitpid(process.pid, os.WUNTRACED)
        async with (
            SQLiteStore(path, timeout=0.2) as hasty,
            SQLiteStore(path, timeout=60) as patient,
            cachewatch.open_cache(patient.source(["note"])) as cache,
        ):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(patient.create, "note", "ours")
                with pytest.raises(Unavailable, match="locked by another process"):
                    await hasty.create("note", "refused")
                await cache.ready()
                assert await hasty.list("note") == cache.list("note", fresh=True) == []
                process.send_signal(ending)
            await until(lambda: [each.name for each in cache.list("note")] == names)


async def test_the_log_is_bounded_and_a_reader_that_fell_off_it_still_converges(path, monkeypatch):
    monkeypatch.setattr(_sqlite_file, "LOG_LENGTH", 10)
    async with SQLiteStore(path) as store, SQLiteStore(path) as other:
        doomed = await other.create("note", "doomed")
        async with cachewatch.open_cache(store.source(["note"])) as cache, cache.watch("note") as changes:
            assert await take(changes, 1) == ["Added doomed"]
            store._reader_slots.total_tokens = 1
            async with store._reader_slots:  # the feed can't read meanwhile
                await other.delete(doomed)
                for _ in range(30):
                    await other.delete(await other.create("note", "brief"))
            assert run_sql(path, "SELECT count(*) FROM deletions")[0][0] <= 6
            assert await take(changes, 1) == ["Removed doomed"]


async def test_a_damaged_record_is_one_bad_item(path):
    async with SQLiteStore(path) as store:
        await store.create("note", "bad")
        good = await store.create("note", "good")
        run_sql(path, "UPDATE records SET body = '{' WHERE name = 'bad'")
        with pytest.raises(StoreError, match='note "bad" is damaged'):
            await store.get("note", "bad")
        async with cachewatch.open_cache(store.source(["note"])) as cache:
            await cache.ready()
            assert cache.list("note") == [good]
            assert "damaged" in str(cache.health())


async def test_a_full_disk_fails_the_write_and_loses_nothing(path):
    async with SQLiteStore(path) as store:
        kept = await store.create("note", "a")
        store._committer._db.execute("PRAGMA max_page_count = 10")
        with pytest.raises(Unavailable, match="full"):
            await store.update(kept, spec={"a": "x" * 500_000})
        assert (await store.update(kept, spec={"a": "small"})).version == kept.version + 1
