"""A SQLite file that has lost writes."""

import shutil

import pytest

import cachewatch
from cachewatch.control import Control, _standing, open_control
from cachewatch.store import SQLiteStore, StoreError, _losses, _sqlite
from tests.support.hosts import feed_of, upstream
from tests.support.waiting import until


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(_sqlite, "INTERVAL", 0)
    return tmp_path / "store.db"


async def write(path, name):
    async with SQLiteStore(path) as store:
        await store.create("note", name)


def warning(cache):
    return feed_of(cache, "store").warning


@pytest.mark.parametrize("how", ["empty", "missing", "an older copy"])
async def test_a_loss_is_told_at_every_start_until_it_is_acknowledged(path, how, caplog):
    await write(path, "a")
    backup = shutil.copy(path, path.with_name("backup"))
    await write(path, "b")
    assert not caplog.records
    path.unlink()
    if how != "missing":
        path.write_bytes(b"" if how == "empty" else backup.read_bytes())
    await write(path, "c")
    async with SQLiteStore(path) as store, cachewatch.open_cache(store.source(["note"])) as cache:
        await cache.ready()
        assert f"{path} was {how}" in warning(cache)
        assert "of at least 2" in warning(cache)
        assert [each.message for each in caplog.records if each.levelname == "ERROR"] == [warning(cache)] * 2
        path.with_name("store.db-lost").unlink()
        await until(lambda: warning(cache) is None)


async def test_a_loss_and_a_trigger_that_cannot_match_both_show(path, monkeypatch):
    monkeypatch.setattr(_standing, "_HEALTH_INTERVAL", 0.01)
    await write(path, "a")
    path.write_bytes(b"")
    control = Control()
    control.trigger("hots", action="page", name="pager")

    @control.handler("page")
    async def page(job, context):
        pass

    async with SQLiteStore(path) as store, open_control(control, upstream(), store=store) as cache:
        await until(lambda: all(part in (warning(cache) or "") for part in ("was empty", "cannot match")))
        path.with_name("store.db-lost").unlink()
        await until(lambda: (warning(cache) or "").startswith("trigger pager"))
        assert warning(cache).count("cannot match") == 1


async def test_an_empty_file_without_a_mark_is_told_and_its_log_is_saved(path, caplog):
    path.touch()
    path.with_name("store.db-wal").write_bytes(b"the latest writes")
    await write(path, "a")
    assert "was empty (0 bytes)" in caplog.text
    assert path.with_name("store.db-lost-wal").read_bytes() == b"the latest writes"


async def test_a_file_that_is_deleted_in_use_takes_no_more_writes(path, monkeypatch):
    monkeypatch.setattr(_losses, "INTERVAL", 0)
    async with SQLiteStore(path) as store:
        await store.create("note", "a")
        path.unlink()
        with pytest.raises(StoreError, match="deleted, emptied or replaced while in use"):
            await store.create("note", "b")
