"""`version_1.db` is a history file of format 1, which every release must open. Never make it again."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

import pytest

import cachewatch
from cachewatch.testing import ScriptedSource


def at(minute):
    return datetime(2026, 1, 1, 3, minute, tzinfo=UTC)


@pytest.fixture
async def cache(tmp_path):
    """None of the sample's sources is configured."""
    shutil.copy(Path(__file__).with_name("version_1.db"), tmp_path / "history.db")
    history = cachewatch.History(directory=tmp_path, retention="36500d")
    async with cachewatch.open_cache(ScriptedSource("new", [cachewatch.Kind("other", dict)]), history=history) as cache:
        await cache.ready()
        yield cache


async def test_its_moments_are_rebuilt(cache):
    units = [cache.at(at(minute)).list("unit", scope="shop") for minute in (5, 15, 25, 35)]
    assert [(len(each), each.stale) for each in units] == [(200, False), (200, False), (200, True), (199, False)]
    assert [each[0].workload_status.current for each in units[:2]] == ["active", "blocked"]
    assert cache.at(at(5)).get("secrets", "db", scope="shop")["data"] == {"password": "<redacted>"}
    assert cache.at(at(15)).list("item") == [{"n": 2**70}]


async def test_its_changes_are_read(cache):
    found = cache.history(since=at(5), until=at(35))
    assert [(change.type, change.key.name, change.after, change.time) for change in found] == [
        ("updated", "web/0", None, at(10)),
        ("updated", "db", None, at(11)),
        ("forgotten", "b", None, at(12)),
        ("removed", "web/1", at(20), at(30)),
    ]
