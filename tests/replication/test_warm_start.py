import errno
import os
import stat

import msgpack
import pytest
import trio

from cachewatch import ConfigError, Kind, NotReady, Put, Source, Stale, open_cache
from cachewatch.replication._warm_start import SnapshotWriter
from cachewatch.testing import ScriptedSource
from tests.pipeline.test_feeds import Fleet, site
from tests.support.hosts import KINDS, Host, Site, drain, feed_of, names, settle, story, upstream
from tests.support.link import MemoryLink, publishing


async def save(directory, *sources):
    async with open_cache(*sources, state_dir=directory) as cache:
        await cache.ready()


async def test_a_restart_answers_at_once_flagged_stale_until_the_feed_confirms(tmp_path, autojump_clock):
    before = upstream(hosts="ab")
    before.put("host", "c", Host(config={"password": "hunter2"}), "u1")
    before.put("site", "shop", Site("ops/shop"), "u1")
    await save(tmp_path, before)
    assert stat.S_IMODE((tmp_path / "lab.snapshot").stat().st_mode) == 0o600
    before.remove("host", "a")
    async with open_cache(before, state_dir=tmp_path) as cache, cache.watch(Host) as changes:
        with before.outage():
            assert (names(cache), cache.list(Host).stale) == (["a", "b", "c"], True)
            assert cache.get(Host, "c", scope="shop").config == {"password": "hunter2"}
            with pytest.raises(Stale):
                cache.list(Host, fresh=True)
            assert not cache.readiness()
            await drain(changes)
        await cache.ready()
        assert story(await drain(changes)) == ["Removed a"]
        assert cache.readiness()


async def test_restored_data_may_count_as_ready_while_it_is_young_enough(tmp_path, autojump_clock):
    await save(tmp_path, source := upstream(hosts="a"))
    with source.outage():
        async with open_cache(source, state_dir=tmp_path, ready_when_restored=True, max_staleness="1h") as cache:
            assert cache.readiness()
            await trio.sleep(3601)
            assert not cache.readiness()


async def test_values_and_version_are_saved_from_one_boundary(tmp_path):
    seen = []

    class Counter(Source):
        kinds = KINDS

        async def watch(self, sink):
            seen.append(sink.version)
            if sink.version is not None:
                await sink.resume()
                await trio.sleep_forever()
            await sink.snapshot([], version="0")
            for step in range(1, 10**6):
                await sink.send([Put("host", str(n), Host(step)) for n in range(1500)], version=str(step))

    async with open_cache(Counter("counter"), state_dir=tmp_path, save_interval=0.01) as cache:
        await cache.wait_for(lambda reader: reader.get(Host, "0") and (tmp_path / "counter.snapshot").exists())
    async with open_cache(Counter("counter"), state_dir=tmp_path) as cache:
        await cache.ready()
        assert [host.load for host in cache.list(Host)] == [int(seen[1])] * (1500 if seen[1] != "0" else 0)


async def test_discovered_feeds_are_restored_and_go_only_with_a_discovery(tmp_path, autojump_clock):
    await save(tmp_path, Fleet(site("x", "a"), site("y", "b")))
    async with open_cache(Fleet(site("x", "a")), state_dir=tmp_path) as cache:
        assert names(cache) == ["a", "b"]
        await cache.ready()
        assert names(cache, fresh=True) == ["a"]


async def test_half_a_first_snapshot_is_not_saved(tmp_path, autojump_clock):
    source = upstream(hosts="ab", page_size=1, restart_min=9, restart_max=9)
    source.cut_next_snapshot(after=1)
    async with open_cache(source, state_dir=tmp_path):
        await settle()
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


async def test_a_replica_restores_the_sources_that_it_hosts(tmp_path, autojump_clock):
    source, link = upstream(hosts="b"), MemoryLink(classes=KINDS[1:])
    source.put("site", "shop", Site("ops/shop"), "u1")
    source.put("host", "a", Host(config={"password": "old"}))
    async with publishing(source, links=[link]):
        await save(tmp_path, link)
        source.put("host", "a", Host(config={"password": "new"}))
        source.remove("host", "b")
        async with open_cache(link, state_dir=tmp_path) as cache:
            with link.stall():
                assert (names(cache, source="lab"), cache.list(Host).stale) == (["a", "b"], True)
                assert cache.get("site", "shop") == {"title": "ops/shop"}
                changes = await cache.watch(Host).__aenter__()
                await drain(changes)
            await cache.ready()
            assert story(await drain(changes)) == ["Updated a", "Removed b"]


async def test_a_source_that_had_yet_to_sync_is_not_restored_as_empty(tmp_path, autojump_clock):
    late, link = ScriptedSource("late", KINDS, required=False), MemoryLink(classes=KINDS)
    with late.outage():
        async with publishing(upstream(hosts="a"), late, links=[link]):
            await save(tmp_path, link)
            with link.stall():
                async with open_cache(link, state_dir=tmp_path) as cache:
                    assert (names(cache), cache.list(Host).incomplete) == (["a"], ("late/main",))
                    with pytest.raises(NotReady):
                        cache.list(Host, source="late")


def flip_a_bit(data):
    return data[:-30] + bytes([data[-30] ^ 1]) + data[-29:]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "checksum does not match"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: b"", "not a cachewatch snapshot"),
        (lambda data: b"cos\nsystem\n(S'true'\ntR.", "damaged"),
        (lambda data: msgpack.packb({"type": "cachewatch-snapshot", "version": 2}) + b"?????", "has format 2"),
    ],
)
async def test_a_snapshot_that_cannot_be_trusted_is_set_aside(tmp_path, caplog, damage, message):
    await save(tmp_path, upstream(hosts="abc"), upstream("other", "x"))
    path = tmp_path / "lab.snapshot"
    path.write_bytes(damaged := damage(path.read_bytes()))
    async with open_cache(upstream(), upstream("other"), state_dir=tmp_path) as cache:
        with pytest.raises(NotReady):
            cache.list(Host, source="lab")
        assert names(cache, source="other") == ["x"]
    assert message in caplog.text
    assert (tmp_path / "lab.snapshot.rejected").read_bytes() == damaged


@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("identity", lambda: "elsewhere", "configured differently"),
        ("kinds", KINDS[:1], "no longer has the kind 'host'"),
        ("kinds", (KINDS[0], Kind("host", Site)), "host 'a' in it can't be read"),
    ],
)
async def test_so_is_one_from_a_source_that_has_changed(tmp_path, caplog, attribute, value, message):
    await save(tmp_path, upstream(hosts="a"))
    setattr(source := upstream(), attribute, value)
    async with open_cache(source, state_dir=tmp_path) as cache:
        with pytest.raises(NotReady):
            cache.list("site")
    assert message in caplog.text


async def test_two_caches_cannot_share_a_directory(tmp_path):
    async with open_cache(upstream(), state_dir=tmp_path):
        with pytest.raises(ConfigError, match="another cachewatch is using"):
            await save(tmp_path, upstream())
    await save(tmp_path, upstream())


async def test_a_full_disk_is_reported_and_costs_neither_serving_nor_the_last_snapshot(tmp_path, caplog, monkeypatch):
    def full(self, data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    await save(tmp_path, upstream(hosts="a"))
    saved = (tmp_path / "lab.snapshot").read_bytes()
    monkeypatch.setattr(SnapshotWriter, "write", full)
    async with open_cache(upstream(hosts="b"), state_dir=tmp_path, save_interval=0.01) as cache:
        while "No space left on device; serving goes on" not in caplog.text:
            await trio.sleep(0.01)
        assert names(cache, fresh=True) == ["b"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["lab.snapshot", "lock"]
    assert (tmp_path / "lab.snapshot").read_bytes() == saved


async def test_a_kind_that_cannot_be_saved_does_not_end_the_cache(tmp_path, caplog):
    class Odd(Kind):
        def details(self):
            return {"since": object()}

    source = upstream(hosts="a")
    source.kinds = [Odd("host", Host)]
    await save(tmp_path, source)
    assert "lab.snapshot: TypeError: cannot encode" in caplog.text
    assert [path.name for path in tmp_path.iterdir()] == ["lock"]


async def test_a_replica_is_not_told_of_a_deletion_when_a_warm_start_brings_back_a_predecessor(
    tmp_path, autojump_clock
):
    source, link = upstream(hosts="a"), MemoryLink(classes=KINDS)
    await save(tmp_path, source)
    source.put("host", "a", Host(uid=2))
    async with open_cache(link) as replica, replica.watch(Host) as changes:
        async with publishing(source, links=[link]):
            await replica.ready()
            await drain(changes)
        with source.outage():
            async with publishing(source, links=[link], state_dir=tmp_path):
                await replica.wait_for(lambda _: feed_of(replica, "link").state == "live")
                assert (story(await drain(changes)), replica.list(Host).stale) == (["Forgotten a", "Added a"], True)
