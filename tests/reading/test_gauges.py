"""Gauges that users define."""

import contextlib
import itertools

import pytest
import trio
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from cachewatch import ConfigError, Gauge, open_cache
from cachewatch.daemon._config import load_config
from cachewatch.reading import _gauges
from cachewatch.tasks import WALL_CLOCK
from tests.support.hosts import Host, upstream
from tests.support.juju.views import registry_of, series


@contextlib.asynccontextmanager
async def measured(hosts, **settings):
    source = upstream()
    for name, host in hosts.items():
        source.put("host", name, host, scope=name[0])
    async with open_cache(source, gauges=[Gauge("g", "host", **settings)]) as cache:
        assert series(cache, "cachewatch_gauge_g") == series(cache, "cachewatch_gauges_left_out") == {}
        assert not is_complete(cache)
        await cache.ready()
        yield cache, source


def is_complete(cache):
    return series(cache, "cachewatch_gauges_complete", "gauge") == {"g": 1}


async def test_values_are_summed_by_label_and_only_changes_are_evaluated_again(autojump_clock, monkeypatch):
    hosts = {"a1": Host(1), "a2": Host(2), "a3": Host(4, "db"), "a4": Host(99), "b1": Host(8)}
    async with measured(hosts, expr="load < 50", by={"role": "role"}, value="load * 10") as (cache, source):
        assert series(cache, "cachewatch_gauge_g", "scope", "role") == {"a web": 30, "a db": 40, "b web": 80}
        seen, part_of = [], _gauges._part_of
        monkeypatch.setattr(_gauges, "_part_of", lambda row, *rest: seen.append(row.name) or part_of(row, *rest))
        source.put("host", "a1", Host(3), scope="a")
        source.remove("host", "a3", scope="a")
        await trio.sleep(1)
        assert series(cache, "cachewatch_gauge_g", "scope", "role") == {"a web": 50, "b web": 80}
        assert (seen, is_complete(cache)) == (["a1"], True)


async def test_a_count_is_zero_only_while_that_is_known(autojump_clock):
    async with measured({"a1": Host(), "b1": Host(role="down")}, where="role=down") as (cache, source):
        assert series(cache, "cachewatch_gauge_g", "scope") == {"a": 0, "b": 1}
        with source.outage():
            await trio.sleep(1)
            assert (series(cache, "cachewatch_gauge_g", "scope"), is_complete(cache)) == ({"b": 1}, False)
        await trio.sleep(60)
        source.corrupt("host", "a2", scope="a")
        await trio.sleep(1)
        assert (series(cache, "cachewatch_gauge_g", "scope"), is_complete(cache)) == ({"b": 1}, False)


@pytest.mark.parametrize(
    "settings",
    [{"value": "int(labels.n)"}, {"expr": "labels.n == '1'"}, {"by": {"role": "role", "n": "labels.n"}}],
)
async def test_a_series_that_an_unknown_may_belong_to_is_left_out(autojump_clock, settings, caplog):
    hosts = {"a1": Host(labels={"n": "1"}), "a2": Host(), "a3": Host(role="db", labels={"n": "1"})}
    async with measured(hosts, **{"by": {"role": "role"}, **settings}) as (cache, _):
        assert (series(cache, "cachewatch_gauge_g", "role"), is_complete(cache)) == ({"db": 1}, False)
    assert "a2" in caplog.text


async def test_a_secret_is_no_label_and_text_stays_text(autojump_clock):
    hosts = {"a1": Host(role='x"} 1\nup{', config={"password": "hunter2"})}
    async with measured(hosts, by={"p": "config.password"}) as (cache, _):
        assert b"hunter2" not in generate_latest(registry_of(cache))
    async with measured(hosts, by={"role": "role"}) as (cache, _):
        families = text_string_to_metric_families(generate_latest(registry_of(cache)).decode())
        [[sample]] = [family.samples for family in families if family.name == "cachewatch_gauge_g"]
        assert sample.labels["role"] == hosts["a1"].role


async def test_the_largest_series_are_kept_and_the_rest_counted(autojump_clock):
    hosts = {f"a{number}": Host(number) for number in range(10)}
    async with measured(hosts, by={"load": "load"}, value="load", max_series=2) as (cache, _):
        assert series(cache, "cachewatch_gauge_g", "load") == {"9": 9, "8": 8}
        assert series(cache, "cachewatch_gauges_left_out", "gauge") == {"g": 8}


async def test_a_value_may_follow_the_time(autojump_clock):
    now = 0
    WALL_CLOCK.set(lambda: now)
    async with measured({"a1": Host()}, value="now - timestamp('1970-01-01T00:01:00Z')") as (cache, _):
        for now in (100, 200):
            assert series(cache, "cachewatch_gauge_g", "scope") == {"a": now - 60}


async def test_a_scrape_that_runs_out_of_time_gives_no_part_of_a_sum_and_the_next_goes_on(autojump_clock, monkeypatch):
    async with measured({f"a{number}": Host() for number in range(10)}) as (cache, _):
        with monkeypatch.context() as patch:
            patch.setattr(_gauges.time, "monotonic", itertools.count(step=0.5).__next__)
            scrapes = [series(cache, "cachewatch_gauge_g", "scope") for _ in range(4)]
    assert (scrapes[0], scrapes[-1]) == ({}, {"a": 10})


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('by = { unit = "name" }', None),
        ('value = "size(nmae)"', r'gauges.g.value.*did you mean "name"'),
        ("value = \"'text'\"", r"gauges.g.value.*a number"),
        ('by = { unit = "nmae" }', r'gauges.g.*by.unit.*did you mean "name"'),
        ('by = { "a-b" = "name" }', r"gauges.g.by"),
        ('by = { scope = "name" }', r"gauges.g.by"),
        ('expr = "life =="', r"gauges.g.expr"),
        ('source = "prdo"', r"gauges.g.source"),
        ("max_series = 0", r"gauges.g.max_series"),
    ],
)
def test_the_config_is_checked_at_the_start(tmp_path, line, problem):
    (path := tmp_path / "c.toml").write_text(f'[sources.prod]\ntype = "demo"\n[gauges.g]\nkind = "unit"\n{line}\n')
    with pytest.raises(ConfigError, match=problem) if problem else contextlib.nullcontext():
        assert len(load_config(path).cache["gauges"]) == 1
