"""What the first release saved and streamed must open, whole, in every later one.

`version_1/` was written by that release, from the fake controller and a real API server. Never make it again.
`held.json` is what its cache held, and `served.json` what its readers were given. Later fields may come on top.
"""

import json
import shutil
from pathlib import Path

import trio

from cachewatch import Reader, Source, UpstreamSource, juju, kubernetes, open_cache
from cachewatch._replicas import RecordingSource
from cachewatch.pipeline import Engine
from cachewatch.pipeline._gate import ReadinessRule
from cachewatch.reading import engine_of
from cachewatch.replication import WarmStart
from cachewatch.replication._follower import Catalog, Follower
from cachewatch.replication._frames import STREAM_FRAMES, FrameTypes, MsgpackReader

FIXTURES = Path(__file__).with_name("version_1")


def contents(reader, *, redacted):
    found = {}
    for table in engine_of(reader).state.tables(None, None):
        for key, value in reader.items(table.kind.name, source=table.source.name):
            assert type(value) is not dict and isinstance(value, table.kind.cls)
            found[str(key)] = json.loads(table.kind.to_json(table.redacted(value) if redacted else value))
    return found


def assert_holds(found, expected):
    if isinstance(expected, dict):
        for key, item in expected.items():
            assert_holds(found[key], item)
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_holds(*pair)
    else:
        assert found == expected


def assert_same_entities(found, name):
    expected = json.loads((FIXTURES / name).read_text())
    assert found.keys() == expected.keys()
    assert_holds(found, expected)


async def test_the_snapshots_open_under_the_settings_that_made_them(tmp_path):
    shutil.copytree(FIXTURES, tmp_path, dirs_exist_ok=True)
    settings = json.loads((FIXTURES / "settings.json").read_text())
    sources = [
        juju.Source("prod", **settings["prod"], password="unused"),
        kubernetes.Source("cluster", **settings["cluster"], kubeconfig=FIXTURES / "kubeconfig"),
    ]
    engine = Engine(ReadinessRule(300))  # no feed is started: those addresses are long gone
    async with WarmStart(tmp_path, 60).keep(engine, sources):
        assert_same_entities(contents(Reader(engine), redacted=False), "held.json")
        assert all(feed.version for feed in engine.state.sources["cluster"].feeds.values())


class PackedStream(Source):
    async def watch(self, sink):
        frames = MsgpackReader(FrameTypes(STREAM_FRAMES)).feed((FIXTURES / "stream.msgpack").read_bytes())
        await Follower(sink, Catalog(UpstreamSource.origins)).take(frames)
        await sink.flush()
        self.played.set()
        await trio.sleep_forever()


async def test_the_packed_stream_is_followed():
    source = PackedStream("link", reveal=["*"])
    source.played = trio.Event()
    async with open_cache(source) as cache:
        await source.played.wait()
        assert_same_entities(contents(cache, redacted=True), "served.json")


async def test_the_json_stream_is_replayed():
    async with open_cache(RecordingSource(FIXTURES / "stream.jsonl")) as cache:
        await cache.ready()
        assert_same_entities(contents(cache, redacted=True), "served.json")
