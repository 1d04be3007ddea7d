import gc
import logging
import signal
import threading

import pytest
import trio
from prometheus_client import REGISTRY, CollectorRegistry

from cachewatch import (
    Closed,
    ConfigError,
    FeedError,
    Kind,
    NotReady,
    PushSource,
    Put,
    Remove,
    Source,
    SourceStopped,
    open_cache,
)
from cachewatch.pipeline._translator import TRACE
from tests.support.hosts import KINDS, Host, feed_of, names, settle, upstream


class Mutable:
    pass


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: upstream(restart_min=0), "restart_min is not valid"),
        (lambda: upstream(restart_min=2, restart_max=1), "restart_max is not valid"),
        (lambda: upstream(idle_timeout="soon"), "idle_timeout is not valid"),
        (lambda: upstream(reveal="password"), "reveal is not valid"),
        (lambda: upstream("a:b"), "name is not valid"),
        (lambda: Kind("thing", Mutable), "expected a frozen"),
    ],
)
def test_a_bad_setting_is_named(build, message):
    with pytest.raises(ConfigError, match=message):
        build()


@pytest.mark.parametrize(
    ("sources", "options", "setting"),
    [
        (["prod"], {}, "sources"),
        ([Source("bare")], {}, "source bare"),
        ([], {"max_staleness": -1}, "max_staleness"),
        ([], {"gate": object()}, "gate"),
        ([], {"on_batch": trio.sleep}, "on_batch"),
        ([], {"registry": "default"}, "registry"),
    ],
)
async def test_nothing_starts_if_anything_is_wrong(sources, options, setting):
    good = upstream()
    with pytest.raises(ConfigError) as raised:
        async with open_cache(good, *sources, **options):
            pass
    assert (raised.value.setting, good.attempts) == (setting, [])


async def test_an_embedder_gets_its_gate_callbacks_and_metrics(autojump_clock):
    source, gate, registry, batches, exits = upstream(hosts="ab"), threading.Event(), CollectorRegistry(), [], []

    def sample(name, **labels):
        return registry.get_sample_value(f"cachewatch_{name}", {"source": "lab", **labels})

    async with open_cache(source, gate=gate, registry=registry, on_batch=batches.append, on_exit=exits.append) as cache:
        assert not gate.is_set()
        await cache.ready()
        assert gate.is_set()
        source.corrupt("host", "b")
        source.send([Put("tractor", "t", 1)])
        await settle()
        with source.outage():
            await settle()
            source.remove("host", "a")
        await trio.sleep(1)
        assert [batch.revision for batch in batches] == [2, 2, 3]
        counters = ("watcher_starts", "watcher_errors", "deltas_applied", "deltas_ignored", "deltas_undecodable")
        assert [sample(f"{name}_total") for name in (*counters, "sweeps", "evictions")] == [2, 1, 2, 1, 2, 2, 1]
        assert (sample("entities", kind="host"), sample("source_ready")) == (1, 1)
        assert sample("last_contact_timestamp_seconds") > 0
        assert sample("apply_seconds_total") > 0
    assert list(registry.collect()) == []
    assert exits == [None]


async def test_it_is_a_good_guest():
    def process_state():
        return (
            signal.getsignal(signal.SIGTERM),
            (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
            (list(logging.root.handlers), logging.root.level),
            sorted(family.name for family in REGISTRY.collect()),
            len(trio.lowlevel.current_task().child_nurseries),
        )

    before = process_state()
    async with open_cache(upstream(hosts="a")) as one, open_cache(upstream(hosts="b")) as two:
        await one.ready()
        await two.ready()
        assert (names(one), names(two)) == (["a"], ["b"])
        assert process_state()[:-1] == before[:-1]
    assert process_state() == before
    assert one.list(Host).stale
    assert not one.readiness()
    with pytest.raises(Closed):
        await one.wait_for(lambda _: False)


async def test_the_blocks_own_errors_come_out_as_they_are():
    group = ExceptionGroup("mine", [KeyError()])
    for error in (KeyError("mine"), group):
        with pytest.raises(type(error)) as raised:
            async with open_cache(upstream()):
                raise error
        assert raised.value is error


async def test_trace_logs_each_delta_redacted(caplog):
    source = upstream(reveal=["p?rt"])
    source.put("host", "a", Host(config={"password": "hunter2", "port": "8080"}))
    with caplog.at_level(TRACE, "cachewatch"):
        async with open_cache(source) as cache:
            await cache.ready()
            assert cache.get(Host, "a").config["password"] == "hunter2"
    assert '"config":{"password":"<redacted>","port":"8080"}' in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_program_pushes_batches(autojump_clock):
    source = PushSource("pushed", KINDS)
    async with open_cache(source) as cache:
        with pytest.raises(NotReady, match="needs a snapshot"):
            await source.push([])
        await source.snapshot([Put("host", "a", Host()), Put("host", "b", Host())])
        await source.push([Remove("host", "a")])
        await trio.sleep(10_000)
        assert names(cache, fresh=True) == ["b"]
        await source.fail("link down")
        assert (feed_of(cache).state, feed_of(cache).error) == ("stale", "link down")
        with pytest.raises(NotReady):
            await source.push([])
        await source.snapshot([])
        assert names(cache, fresh=True) == []
    with pytest.raises(Closed):
        await source.push([])


async def test_a_pusher_hears_of_its_own_broken_batch_and_can_stop_the_cache(autojump_clock):
    def broken():
        yield "a"
        raise FeedError("ran dry")

    source = PushSource("pushed", KINDS, translate=lambda name: Put("host", name, Host()))
    with pytest.raises(SourceStopped, match="enough"):
        async with open_cache(source) as cache:
            with pytest.raises(FeedError, match="ran dry"):
                await source.snapshot(broken())
            await source.snapshot("xy")
            assert names(cache) == ["x", "y"]
            await source.stop("enough")
            await trio.sleep_forever()
