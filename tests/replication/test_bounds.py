"""What the log, snapshots and stalled readers keep alive, in counted bytes."""

import contextlib
import math
import weakref

import attrs
import pytest
import trio

from cachewatch import Kind, PushSource, Put, Remove, open_cache
from cachewatch.cache import Query, weigh
from cachewatch.kubernetes import Object
from cachewatch.reading import LOG_SIZE
from cachewatch.reading._log import TAIL_SIZE
from cachewatch.replication._frames import STREAM_FRAMES, Entities, FrameTypes, MsgpackReader
from cachewatch.replication._warm_start import read_frames
from cachewatch.tasks import open_background
from tests.support.hosts import Host, settle
from tests.support.link import publishing

MIB = 2**20


@attrs.frozen
class Blob:
    number: int
    text: str


class Blobs(PushSource):
    """It knows how much of what it made is still alive, and how much has been encoded."""

    def __init__(self):
        encoded = self.encoded = []

        class Counting(Kind):
            def encode(self, value):
                encoded.append(value.number)
                return super().encode(value)

        super().__init__("blobs", [Counting("blob", Blob)])
        self._made = weakref.WeakValueDictionary()
        self._count = 0

    def puts(self, count, size):
        for name in range(count):
            self._count += 1
            blob = self._made[self._count] = Blob(self._count, "x" * size)
            yield Put("blob", str(name), blob)

    def alive(self):
        return sum(len(blob.text) for blob in self._made.values())


class Reader:
    def __init__(self, cache, nursery, *, stalled=False, binary=False, **filters):
        self.writes, self.reading = [], trio.Event()
        if not stalled:
            self.reading.set()
        nursery.start_soon(
            cache.publisher.serve, cache.publisher.open(Query("blob", **filters), binary=binary), self._take
        )

    async def _take(self, data):
        self.writes.append(data)
        await self.reading.wait()

    def copy(self):
        """By name, the number of each blob; None unless it is synced."""
        copy, synced = {}, False
        for frame in map(FrameTypes(STREAM_FRAMES).from_json, b"".join(self.writes).splitlines()):
            match frame.__struct_config__.tag:
                case "snapshot":
                    copy, synced = {}, False
                case "added" | "updated":
                    copy[frame.name] = frame.value["number"]
                case "synced":
                    synced = True
        return copy if synced else None


def truth(cache):
    return {key.name: blob.number for key, blob in cache.items(Blob)}


@contextlib.asynccontextmanager
async def blobs(count, size):
    source = Blobs()
    async with publishing(source) as cache, open_background() as nursery:
        await source.snapshot(source.puts(count, size))
        yield source, cache, nursery


def test_a_value_weighs_what_it_does_not_share_with_its_successor():
    old = Host(config={str(number): "x" * 1000 for number in range(100)})
    assert 100_000 < weigh(old) < 130_000
    assert weigh(old, attrs.evolve(old, load=1)) < 200
    assert 50_000 < weigh(Object("a", "", "", "", {}, b"x" * 50_000)) < 51_000


async def test_a_tail_outlasts_its_age_within_its_size_and_the_log_goes_on_after_a_flood(autojump_clock):
    async with blobs(1, 500_000) as (source, cache, _):
        log = cache.publisher.log
        log.keeps_tail = True
        for _ in range(20):
            await source.push(source.puts(1, 500_000))
        await trio.sleep(3600)
        assert TAIL_SIZE - 600_000 < log.size <= TAIL_SIZE
        assert log.begins < trio.current_time() - 3000

        await source.push(source.puts(15_000, 1))
        await settle()
        assert (log.size, log.begins) == (0, math.inf)
        await trio.sleep(61)
        await source.push(source.puts(1, 2))
        await settle()
        assert sum(entry.type == "change" for entry in log.read(log.first, 10)) == 1


async def test_the_log_keeps_no_more_alive_than_its_size(autojump_clock):
    async with blobs(1, 500_000) as (source, cache, nursery):
        Reader(cache, nursery, name="another")
        for step in range(400):
            await source.push([Remove("blob", "0")] * (step % 2) + list(source.puts(1, 500_000)))
            assert cache.publisher.log.size <= LOG_SIZE
        assert 0.8 * LOG_SIZE < source.alive() - 500_000 <= cache.publisher.log.size


@pytest.mark.parametrize("options", [{}, {"binary": True}, {"where": "number!=3"}])
async def test_snapshots_and_changes_are_written_in_small_pieces(autojump_clock, options):
    async with blobs(40, 200_000) as (source, cache, nursery):
        reader = Reader(cache, nursery, **options)
        await settle()
        await source.push(source.puts(40, 200_000))
        await settle()
    assert sum(map(len, reader.writes)) > 79 * 200_000
    assert max(map(len, reader.writes)) < MIB / 2


async def test_stalled_snapshots_keep_only_what_the_log_does_and_then_start_over(autojump_clock):
    async with blobs(100, 200_000) as (source, cache, nursery):
        readers = []
        for _ in range(8):
            readers.append(Reader(cache, nursery, stalled=True))
            await settle()
            await source.push(source.puts(100, 200_000))
        assert source.alive() - 100 * 200_000 <= LOG_SIZE
        readers[0].reading.set()
        await settle()
        assert b'"resync"' in b"".join(readers[0].writes)
        assert readers[0].copy() == truth(cache)


async def test_a_herd_shares_a_few_encodings_and_passes_those_that_stall(autojump_clock):
    async with blobs(600, 300) as (source, cache, nursery):
        for _ in range(20):
            Reader(cache, nursery, stalled=True)
        herd = []
        for _ in range(60):
            herd.append(Reader(cache, nursery))
            await source.push(source.puts(1, 300))
            await trio.sleep(0.001)
        await trio.sleep(2)
        assert all(reader.copy() == truth(cache) for reader in herd)
        assert source.encoded.count(600) <= 3


async def test_a_shared_snapshot_is_never_older_than_its_reader(autojump_clock):
    async with blobs(600, 300) as (source, cache, nursery):
        for _ in range(20):
            Reader(cache, nursery, stalled=True)
        await settle()
        await source.push(source.puts(1, 300))
        late = Reader(cache, nursery)
        await trio.sleep(2)
        assert b'"updated"' not in b"".join(late.writes)
        assert late.copy() == truth(cache)


async def test_readers_with_other_filters_or_forms_get_their_own_pieces(autojump_clock):
    async with blobs(600, 300) as (_, cache, nursery):
        Reader(cache, nursery, stalled=True)
        readers = [Reader(cache, nursery, where=f"number!={number}") for number in (7, 8)]
        packed = Reader(cache, nursery, binary=True)
        await settle()
        assert [truth(cache).keys() - reader.copy().keys() for reader in readers] == [{"6"}, {"7"}]
        frames = MsgpackReader(FrameTypes(STREAM_FRAMES)).feed(b"".join(packed.writes))
        assert sum(len(frame.names) for frame in frames if isinstance(frame, Entities)) == 600


async def test_a_stalled_watch_in_the_process_merges_large_changes_early(autojump_clock):
    source = Blobs()
    async with open_cache(source) as cache, cache.watch(Blob) as watch:
        await source.snapshot(source.puts(1, 100_000))
        for _ in range(200):
            await source.push(source.puts(1, 100_000))
        assert source.alive() < 1.5 * MIB
        async for change in watch:
            if change.value.number == 201:
                break


async def test_a_saved_snapshot_has_small_frames(autojump_clock, tmp_path):
    source = Blobs()
    source.warm_start = True
    async with open_cache(source, state_dir=tmp_path):
        await source.snapshot(source.puts(20, 200_000))
    with (tmp_path / "blobs.snapshot").open("rb") as file:
        assert [len(frame.names) for frame in read_frames(file) if isinstance(frame, Entities)] == [2] * 10
