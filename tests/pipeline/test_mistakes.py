"""Mistakes that a program may make with the API. Each is named, and none gives a wrong answer."""

import dataclasses

import attrs
import pytest

from cachewatch import BadQuery, ConfigError, Kind, Source, any_of, open_cache
from tests.pipeline.test_feeds import Fleet, Part
from tests.support.hosts import KINDS, Host, feed_of, names, settle, upstream


@pytest.mark.parametrize(
    ("attribute", "value"),
    [("kinds", "host"), ("kinds", KINDS), ("scope", 7), ("name", None), ("idle_timeout", "30s"), ("idle_timeout", -1)],
)
async def test_a_feed_that_misdescribes_itself_is_refused(attribute, value):
    feed, source = Part("part", []), Source("own")
    setattr(feed, attribute, value)
    source.kinds, source.feeds = KINDS, lambda: [feed]
    with pytest.raises(ConfigError, match=attribute):
        async with open_cache(source):
            await settle()
    async with open_cache(Fleet(feed)) as cache:
        await settle()
        assert attribute in feed_of(cache).error


async def test_an_async_function_is_not_taken_for_a_test_that_passes():
    async def never(_):
        return False

    async with open_cache(upstream(hosts="a")) as cache:
        await cache.ready()
        with pytest.raises(BadQuery, match="condition: expected a plain function"):
            await cache.wait_for(never)
        with pytest.raises(BadQuery, match="on_progress: expected a plain function"):
            await cache.wait_for(any_of(Host), on_progress=never)
        with pytest.raises(BadQuery, match="predicate: expected a plain function"):
            await cache.wait_for(any_of(Host, never))


def test_a_class_that_only_checks_assignments_is_not_frozen():
    @attrs.define
    class Checked:
        load: int = attrs.field(converter=int)

    @dataclasses.dataclass
    class Logged:
        load: int

        def __setattr__(self, name, value):
            super().__setattr__(name, value)

    for cls in (Checked, Logged):
        with pytest.raises(ConfigError, match="expected a frozen"):
            Kind("thing", cls)


async def test_an_index_that_could_never_match_is_an_error_rather_than_empty():
    source = upstream(hosts="a")
    async with open_cache(source) as cache:
        await cache.ready()
        with pytest.raises(BadQuery, match='unknown field "lode"; did you mean "load"'):
            cache.add_index(Host, "load", "lode")
        cache.add_index(Host, "load", "load")
        with pytest.raises(BadQuery, match="keys are text"):
            cache.list(Host, index={"load": 0})
        assert names(cache, index={"load": "0"}) == ["a"]
        cache.add_index(Host, "idle", lambda host: host.load == 0)
        assert (cache.count(Host, by="idle"), names(cache, index={"idle": True})) == ({True: 1}, ["a"])
    source.kinds = [Kind("host", Host, indexes={"load": "lode"})]
    with pytest.raises(ConfigError, match="index load of kind host"):
        async with open_cache(source):
            pass


async def test_a_gate_that_raises_does_not_end_the_cache(caplog):
    class Gate:
        def set(self):
            raise RuntimeError("the loop is closed")

    async with open_cache(upstream(hosts="a"), gate=Gate()) as cache:
        await cache.ready()
        await settle()
        assert names(cache, fresh=True) == ["a"]
    assert "the loop is closed" in caplog.text
