"""The watch stream, recordings and snapshot files."""

import functools
import io
import json
import tempfile
import zlib
from pathlib import Path

import msgpack
import pytest
import trio

from cachewatch import Feed, FeedError, Source, open_cache
from cachewatch._replicas import RecordingSource, UpstreamSource
from cachewatch.replication._carried import LINK_NAME
from cachewatch.replication._follower import Catalog, Follower
from cachewatch.replication._frames import STREAM_FRAMES, FormatError, FrameTypes, MsgpackReader, to_msgpack
from tests.fuzz.mutation import damage_bytes, damage_data, damage_json, fuzzed
from tests.fuzz.serving import check_serving, open_filled, record, run, sources


class Played(Source):
    """A link whose every connection brings the next of these streams."""

    def __init__(self, *streams):
        super().__init__("link", restart_min=0.01, restart_max=0.01)
        self._streams, self._catalog = list(streams), Catalog(UpstreamSource.origins)
        self.surprises = []

    def restore_kind(self, name, origin, details):
        return self._catalog.rebuild(name, origin, details)

    def feeds(self):
        feed = Feed()
        feed.name, feed.watch = LINK_NAME, self._watch
        return [feed]

    async def _watch(self, sink):
        if self._streams:
            try:
                frames = MsgpackReader(FrameTypes(STREAM_FRAMES)).feed(self._streams.pop(0))
                await Follower(sink, self._catalog).take(frames)
            except (FormatError, FeedError) as error:
                raise FeedError(str(error)) from None
            except Exception as error:
                self.surprises.append(error)
        await trio.sleep(0.5)
        if self._streams:
            raise FeedError("connection reset")
        await trio.sleep_forever()


def unpack(data):
    return list(msgpack.Unpacker(io.BytesIO(data)))


def damage_frames(chance, data):
    if chance.random() < 0.2:
        return damage_bytes(chance, data)
    return b"".join(map(to_msgpack, damage_data(chance, unpack(data))))


@pytest.fixture(scope="module")
def streams():
    return [run(record, f"/v1/watch?{query}", b"msgpack") for query in ("", "packed=juju&packed=kubernetes")]


@pytest.fixture(scope="module")
def recording():
    return [json.loads(line) for line in run(record, "/v1/watch", b"*/*").splitlines()]


@pytest.fixture(scope="module")
def snapshots(streams, tmp_path_factory):
    async def save():
        async with open_filled(state_dir=directory):
            pass
        async with open_cache(Played(streams[1]), state_dir=directory):
            await trio.sleep(1)

    directory = tmp_path_factory.mktemp("state")
    run(save)
    return {path.stem: path.read_bytes() for path in sorted(directory.glob("*.snapshot"))}


@fuzzed(40)
def test_a_damaged_stream_ends_only_its_connection(streams, chance):
    async def follow():
        async with open_cache(link) as cache:
            await trio.sleep(2)
            await check_serving(cache)

    sound = chance.choice(streams)
    link = Played(*[sound] * chance.randint(0, 1), damage_frames(chance, sound))
    run(follow)
    for error in link.surprises:
        raise error


@fuzzed(40)
def test_a_damaged_recording_is_played_or_its_fault_is_named(recording, tmp_path, chance):
    async def play():
        async with open_cache(RecordingSource(path)) as cache:
            await trio.sleep(0.5)
            await check_serving(cache)

    (path := tmp_path / "recording").write_bytes(damage_json(chance, recording, lines=True))
    run(play)


@fuzzed(40)
def test_a_damaged_snapshot_is_restored_or_set_aside(snapshots, chance):
    async def start():
        async with open_cache(source, state_dir=directory, ready_when_restored=True) as cache:
            await check_serving(cache)

    source = chance.choice([*sources()[:2], Played()])
    saved = snapshots[source.name]
    data = damage_frames(chance, saved[:-5])
    checksum = b"\xce" + zlib.crc32(data).to_bytes(4) if chance.random() < 0.9 else saved[-5:]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, f"{source.name}.snapshot").write_bytes(data + checksum)
        run(start)


def test_the_undamaged_samples_are_read_whole(streams, snapshots, tmp_path):
    """Or the tests above would never get past the first check."""

    async def units(source, **options):
        async with open_cache(source, **options) as cache:
            await trio.sleep(0.5)
            return [unit.name for unit in cache.list("unit")]

    for name, data in snapshots.items():
        (tmp_path / f"{name}.snapshot").write_bytes(b"".join(map(to_msgpack, unpack(data[:-5]))) + data[-5:])
    found = [run(units, Played(stream)) for stream in streams]
    found += [run(functools.partial(units, source, state_dir=tmp_path)) for source in (sources()[0], Played())]
    assert found == [["log/0", "web/0"]] * 4
